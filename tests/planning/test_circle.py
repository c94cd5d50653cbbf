"""ONE's two schemes. onert judges uint8. Nothing runs int16, so dequantized float arithmetic judges it."""

import numpy as np
import pytest

import quantizer
from tests.planning.test_targets import classifier, quantized
from tests.support.circle import as_circle, in_onert
from tests.support.judges import LiteRT, Parsed, outputs_of, sqnr
from tests.support.net import FUSED_TANH, SAME, Net


def plain(net):
    features = net.conv(net.input(1, 8, 8, 3), 8, scale=2)
    joined = net.concat(features, net.op("LOGISTIC", features), net.op("TANH", features))
    flat = net.op("RESHAPE", net.pool("AVERAGE_POOL_2D", joined, 4, 4), [1, -1])
    return net.softmax(net.dense(flat, 5, keepNumDims=False))


def in_circle(build, **options):
    return quantized(build, target="circle", io_type="float32", **options)


def ours(content, samples, device="reference"):
    runtime = quantizer.Runtime(content, device, strict=True)
    return np.concatenate([next(iter(runtime.run(sample).values())).ravel() for sample in samples])


@pytest.mark.parametrize(("granularity", "scales"), [(None, 8), ("layer", 1)])
def test_onert_runs_uint8_as_our_runtime_does(granularity, scales, tmp_path):
    model, result, samples = in_circle(plain, granularity=granularity)
    parsed = Parsed(result.to_bytes())
    weights = parsed.one("CONV_2D").inputs[1]
    assert (weights.type, len(weights.scales), len(parsed.one("FULLY_CONNECTED").inputs[1].scales)) == (
        "uint8",
        scales,
        1,
    )
    assert len(set(weights.zero_points)) >= min(scales, 2)
    fixed = [parsed.one(op).output.params for op in ("LOGISTIC", "TANH", "SOFTMAX")]
    assert fixed == [(1 / 256, 0), (1 / 128, 128), (np.float32(1 / 255), 0)]
    assert not any("onert" in warning for warning in result.report.warnings)

    result.save(tmp_path / "model.circle")
    theirs = np.concatenate([np.ravel(in_onert(tmp_path / "model.circle", sample)[0]) for sample in samples])
    assert sqnr(outputs_of(model, samples)[0], theirs) > 30
    np.testing.assert_allclose(ours(result.to_bytes(), samples), theirs, atol=1e-6)


def test_what_onert_gets_wrong_is_named():
    _, result, _ = in_circle(classifier, granularity="channel")
    assert len(Parsed(result.to_bytes()).one("FULLY_CONNECTED").inputs[1].scales) == 5
    (warning,) = (each for each in result.report.warnings if "onert" in each)
    assert "HARD_SWISH, RELU6, per-channel FULLY_CONNECTED" in warning


def test_int16_quantizes_every_operator():
    model, result, samples = in_circle(classifier, scheme="int16")
    parsed = Parsed(result.to_bytes())
    assert parsed.reading("float32") == [] and parsed.one("HARD_SWISH").output.type == "int16"
    assert [tensor.type for tensor in parsed.one("CONV_2D").inputs] == ["int16", "int16", "int64"]
    assert parsed.one("SOFTMAX").output.params == (np.float32(1 / 32767), 0)
    assert sqnr(outputs_of(model, samples)[0], ours(result.to_bytes(), samples, "cpu")) > 65


def real(tensor):
    shape = [-1 if axis == tensor.axis else 1 for axis in range(len(tensor.shape))]
    return (tensor.value - np.reshape(tensor.zero_points, shape)) * np.reshape(tensor.scales, shape)


@pytest.mark.parametrize("scheme", ["uint8", "int16"])
@pytest.mark.parametrize(
    ("op", "shape", "options"),
    [
        ("CONV_2D", (6, 3, 3, 4), {"padding": SAME, "strideW": 2, "strideH": 1}),
        (
            "DEPTHWISE_CONV_2D",
            (1, 3, 3, 4),
            {"padding": SAME, "strideW": 1, "strideH": 1, "depthMultiplier": 1},
        ),
        ("FULLY_CONNECTED", (6, 4), {"keepNumDims": True}),
    ],
)
def test_a_layer_is_within_a_rounding_of_dequantized_float_arithmetic(op, shape, options, scheme):
    def layer(net, weights=None, bias=None):
        if weights is None:
            weights, bias = net.random(*shape), net.random(4 if shape[0] == 1 else 6)
        return net.op(op, net.input(1, 5, 5, 4), weights, bias, **options)

    _, result, samples = quantized(layer, target="circle", scheme=scheme, granularity="channel")
    (written,) = Parsed(result.to_bytes()).operators
    source, weights, bias = written.inputs
    net = Net()
    judge = LiteRT(net.build(layer(net, real(weights), real(bias))))
    for (values,) in samples[:4]:
        steps = np.round(values / source.scales[0])
        expected = judge.raw([np.float32(steps * source.scales[0])])[0] / written.output.scales[0]
        actual = ours(result.to_bytes(), [[(steps + source.zero_points[0]).astype(scheme)]])
        limits = np.iinfo(scheme)
        expected = np.clip(expected.ravel() + written.output.zero_points[0], limits.min, limits.max)
        np.testing.assert_allclose(actual, expected, atol=0.52)


def test_uint8_and_int16_mix_with_direct_conversions():
    recipe = {"version": 1, "rule": [{"operator": "CONV_2D", "type": "int16"}]}
    model, result, samples = in_circle(plain, recipe=recipe)
    parsed = Parsed(result.to_bytes())
    assert [(each.inputs[0].type, each.output.type) for each in parsed.requantizations] == [
        ("int16", "uint8")
    ] * len(parsed.requantizations)
    assert parsed.requantizations and parsed.one("CONV_2D").inputs[1].type == "int16"
    assert sqnr(outputs_of(model, samples)[0], ours(result.to_bytes(), samples)) > 30


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("MAX_POOL_2D", lambda x: x.reshape(1, 2, 2, 2, 2, 2).max((2, 4))),
        ("PAD", lambda x: np.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)])),
        ("MAXIMUM", lambda x: np.maximum(x, 1)),
        ("CONCATENATION", lambda x: np.concatenate([x, x], -1)),
        ("PRELU", lambda x: np.where(x < 0, x * [0.5, -0.25], x)),
        ("NEG", np.negative),
        ("ADD", lambda x: np.tanh(x + x)),
    ],
)
def test_a_file_from_one_is_requantized_where_it_breaks_our_rules(op, function, device):
    net = Net()
    x = net.input(1, 4, 4, 2, dtype="uint8", q=(0.02, 100))
    codes = np.random.default_rng(0).integers(256, size=x.shape).astype(np.uint8)
    expected = function((codes - 100.0) * 0.02)
    operands, options = {
        "MAX_POOL_2D": lambda: ([], {"filterWidth": 2, "filterHeight": 2, "strideW": 2, "strideH": 2}),
        "PAD": lambda: ([[[0, 0], [1, 0], [0, 1], [0, 0]]], {}),
        "MAXIMUM": lambda: ([net.const([10], "uint8", q=(0.1, 0))], {}),
        "CONCATENATION": lambda: ([x], {"axis": 3}),
        "PRELU": lambda: ([net.const([[[1, 0]]], "uint8", q=([0.5, 0.25], [0, 1], 2))], {}),
        "NEG": lambda: ([], {}),
        "ADD": lambda: ([x], {"fusedActivationFunction": FUSED_TANH}),
    }[op]()
    output = net.op(op, x, *operands, shape=expected.shape, dtype="uint8", q=(0.03, 120), **options)
    actual = ours(as_circle(net.build(output)), [[codes]], device)
    np.testing.assert_allclose((actual - 120.0) * 0.03, expected.ravel(), atol=0.0151)


@pytest.mark.parametrize("scheme", ["uint8", "int16"])
@pytest.mark.parametrize("op", ["CEIL", "COS", "DIV", "ELU", "FLOOR", "NEG", "SIN", "SQUARE"])
def test_what_only_one_quantizes_leaves_float_when_it_must(op, scheme):
    def build(net):
        x = net.op("MUL", net.input(1, 64), 10.0 if op in ("CEIL", "FLOOR") else 1.0)
        return net.op(op, x, *[np.linspace(1, 2, 64)] * (op == "DIV"))

    assert Parsed(in_circle(build, scheme=scheme)[1].to_bytes()).reading("float32") == [op]
    model, result, samples = in_circle(build, scheme=scheme, fallback="none")
    output = Parsed(result.to_bytes()).operators[-2].output  # An int16 SQUARE has become a MUL.
    assert output.type == scheme and (output.scales == (1,)) == (op in ("CEIL", "FLOOR"))
    assert sqnr(outputs_of(model, samples)[0], ours(result.to_bytes(), samples)) > 25
    assert result.report.outputs[0].sqnr_db > 25
