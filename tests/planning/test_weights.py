import numpy as np
import pytest

import quantizer
from quantizer._algorithms.candidate import Candidate, build
from quantizer._numerics import DType
from quantizer._planning import WeightFormat
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, Parsed, outputs_of, sqnr, worst_sqnr
from tests.support.net import SAME, Net, pack, unpack
from tests.support.planning import calibrated, quantize_fast

WINDOW = {"padding": SAME, "strideW": 1, "strideH": 1}
# The shape of the weights, the axis of their 4 output channels, and the positions of weights and bias.
LAYERS = {
    "CONV_2D": ((4, 3, 3, 4), 0, (1, 2)),
    "DEPTHWISE_CONV_2D": ((1, 3, 3, 4), 3, (1, 2)),
    "TRANSPOSE_CONV": ((4, 3, 3, 4), 0, (1, 3)),
    "FULLY_CONNECTED": ((4, 4), 0, (1, 2)),
}


def layer(code, factors, bias):
    net, (shape, axis, _) = Net(), LAYERS[code]
    weights = np.moveaxis(np.moveaxis(net.rng.normal(size=shape), axis, -1) * factors, -1, axis)
    x = net.input(1, 5, 5, 4)
    operands = ([1, 5, 5, 4], weights, x, bias) if code == "TRANSPOSE_CONV" else (x, weights, bias)
    options = {"keepNumDims": True} if code == "FULLY_CONNECTED" else WINDOW
    return net.build(net.op(code, *operands, **options)), net.samples(), weights


@pytest.mark.parametrize("granularity", ["channel", "layer"])
@pytest.mark.parametrize("code", LAYERS)
def test_weights_are_symmetric_and_the_bias_follows_their_scales(code, granularity):
    bias_values = np.float32([0.5, -1, 2, 0])
    model, samples, values = layer(code, [1, 0.1, 0.5, 2], bias_values)
    operator = Parsed(quantize_fast(model, samples, granularity=granularity).to_bytes()).one(code)
    _, axis, positions = LAYERS[code]
    weights, bias = (operator.inputs[position] for position in positions)
    source = operator.inputs[2 if code == "TRANSPOSE_CONV" else 0]

    largest = np.abs(np.moveaxis(values, axis, 0)).reshape(4, -1).max(1)
    expected = largest / 127 if granularity == "channel" else [largest.max() / 127]
    np.testing.assert_allclose(weights.scales, expected, rtol=1e-6)
    np.testing.assert_allclose(bias.scales, source.scales[0] * np.array(expected), rtol=1e-6)
    assert weights.axis == (axis if granularity == "channel" else 0)
    assert (np.abs(weights.value).max(), set(weights.zero_points), bias.type) == (127, {0}, "int32")
    np.testing.assert_array_equal(bias.value, np.round(bias_values / np.array(bias.scales)))


@pytest.mark.parametrize("factors", [[1e-9, 1e-30, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0], [1e-12] * 4])
@pytest.mark.parametrize("code", LAYERS)
def test_a_bias_survives_tiny_and_zero_weights(code, factors):
    model, samples, _ = layer(code, factors, [3.0, -2.0, 0.5, 0.0])
    result = quantize_fast(model, samples)
    assert len(result.report.repairs) == 1
    for resolver in (REFERENCE, BUILTIN, XNNPACK):
        channels = outputs_of(result.to_bytes(), samples, resolver)[0].reshape(-1, 4)
        assert sqnr(np.broadcast_to([3.0, -2.0], (len(channels), 2)), channels[:, :2]) > 28


@pytest.mark.parametrize("code", LAYERS)
def test_a_layer_without_a_bias_runs(code):
    with_zeros, samples, _ = layer(code, 1, [0.0] * 4)
    model = unpack(with_zeros)
    operator = model.subgraphs[0].operators[0]
    operator.inputs = operator.inputs[:-1]
    assert worst_sqnr(with_zeros, quantize_fast(pack(model), samples).to_bytes(), samples) > 30


@pytest.mark.parametrize("has_bias", [True, False])
def test_shared_weights_are_stored_once_and_each_layer_gets_its_own_bias(has_bias):
    net = Net()
    weights, bias = net.random(16, 8), net.random(16) if has_bias else None
    sources = net.input(1, 8), net.op("MUL", net.input(1, 8), 20.0)
    model = net.build(*(net.op("FULLY_CONNECTED", x, weights, bias) for x in sources))
    content = quantize_fast(model, net.samples()).to_bytes()
    first, second = Parsed(content).all("FULLY_CONNECTED")
    assert first.inputs[1].buffer == second.inputs[1].buffer
    assert not has_bias or first.inputs[2].scales != second.inputs[2].scales
    assert worst_sqnr(model, content, net.samples()) > 30


def test_weights_that_are_computed_become_symmetric():
    net = Net()
    weights = net.op("ADD", net.input(5, 8), 1.0)
    model = net.build(net.op("FULLY_CONNECTED", net.input(3, 8), weights, net.random(5)))
    content = quantize_fast(model, net.samples()).to_bytes()
    assert Parsed(content).one("FULLY_CONNECTED").inputs[1].zero_points == (0,)
    assert worst_sqnr(model, content, net.samples()) > 30


def test_weights_that_are_not_finite_are_refused():
    model, samples, _ = layer("CONV_2D", [np.nan, 1, 1, 1], [0.0] * 4)
    with pytest.raises(quantizer.ModelError, match="NaN or infinity"):
        quantize_fast(model, samples)


@pytest.mark.parametrize("granularity", ["channel", "layer"])
@pytest.mark.parametrize(
    ("code", "version"), [("CONV_2D", 7), ("DEPTHWISE_CONV_2D", 7), ("FULLY_CONNECTED", 10)]
)
def test_int4_weights_run_under_static_int8_activations(code, version, granularity):
    model, samples, _ = layer(code, np.ones(4), np.float32([0.5, -1, 0, 2]))
    graphs, plan = calibrated(model, samples)
    plan.requested_weights = dict.fromkeys(graphs.nodes(), WeightFormat(DType.INT4, granularity))
    content = build(Candidate(graphs, plan)).content[:]

    operator = Parsed(content).one(code)
    assert [tensor.type for tensor in operator.inputs] == ["int8", "int4", "int32"]
    assert (operator.version, len(operator.inputs[1].scales)) == (
        version,
        4 if granularity == "channel" else 1,
    )
    assert worst_sqnr(model, content, samples) > 17
    judge = LiteRT(content, REFERENCE)
    for device in ("reference", "cpu"):
        (actual,) = quantizer.Runtime(content, device, strict=True).run(samples[0]).values()
        np.testing.assert_array_equal(actual, judge.raw(samples[0])[0], strict=True)


def test_weights_for_which_there_is_no_kernel_are_refused():
    model, samples, _ = layer("TRANSPOSE_CONV", np.ones(4), np.zeros(4))
    graphs, plan = calibrated(model, samples)
    plan.requested_weights = dict.fromkeys(graphs.nodes(), WeightFormat(DType.INT4))
    with pytest.raises(quantizer.ModelError, match="cannot have int4 weights with int8 data"):
        build(Candidate(graphs, plan))
