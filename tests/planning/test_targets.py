"""Schemes and targets: what the file looks like, and that the target's own tools take it."""

import numpy as np
import pytest

import quantizer
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, Parsed, outputs_of, sqnr, worst_sqnr
from tests.support.layers import Micro
from tests.support.net import RELU, Net
from tests.support.planning import quantize_fast


def classifier(net):
    features = net.op("HARD_SWISH", net.conv(net.input(1, 8, 8, 3), 8, scale=2))
    joined = net.concat(features, net.op("LOGISTIC", features))
    pooled = net.op("MEAN", net.op("RELU6", joined), [1, 2], keepDims=False)
    return net.softmax(net.dense(pooled, 5, keepNumDims=False))


def quantized(build, **options):
    net = Net()
    model, samples = net.build(build(net)), net.samples()
    return model, quantize_fast(model, samples, **options), samples


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int16"}, "litert cannot run the scheme int16: it runs int8, int16x8, uint8"),
        ({"scheme": "dynamic", "target": "micro"}, "it runs int8, int16x8"),
        ({"scheme": "int8", "target": "circle"}, "it runs uint8, int16"),
        ({"scheme": "uint8", "granularity": "channel"}, "per-tensor"),
        ({"scheme": "w8", "io_type": "int8"}, "computes in float"),
        ({"scheme": "w8", "block_size": 32}, "goes with the scheme w4"),
        ({"scheme": "w4", "block_size": 20}, "multiple of 32"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(quantizer.OptionError, match=message):
        quantized(classifier, **options)


def test_int16x8_has_no_float_left_even_around_hard_swish():
    model, result, samples = quantized(classifier, scheme="int16x8")
    parsed = Parsed(result.to_bytes())
    assert parsed.reading("float32") == [] and "HARD_SWISH" not in parsed.names
    assert [tensor.type for tensor in parsed.one("CONV_2D").inputs] == ["int16", "int8", "int64"]
    assert worst_sqnr(model, result.to_bytes(), samples, (REFERENCE, BUILTIN, XNNPACK)) > 45


@pytest.mark.parametrize("spread", [1e-3, 1, 1e5])
def test_an_int16_hard_swish_holds_at_any_magnitude(spread):
    model, result, samples = quantized(
        lambda net: net.op("HARD_SWISH", net.op("MUL", net.input(1, 64), float(spread))), scheme="int16x8"
    )
    assert worst_sqnr(model, result.to_bytes(), samples) > 65


@pytest.mark.parametrize(("fallback", "dtype"), [("float", "float32"), ("none", "int8")])
def test_an_operator_without_a_kernel_for_the_scheme_gets_what_the_fallback_allows(fallback, dtype):
    for scheme, op in (("int16x8", "GELU"), ("uint8", "ABS")):
        model, result, samples = quantized(
            lambda net, op=op: net.dense(net.op(op, net.dense(net.input(2, 16), 16)), 4),
            scheme=scheme,
            fallback=fallback,
        )
        assert Parsed(result.to_bytes()).one(op).output.type == dtype
        assert worst_sqnr(model, result.to_bytes(), samples) > 30


def test_int16x8_stores_an_embedding_table_in_8_bits():
    model, result, samples = quantized(
        lambda net: net.dense(net.op("EMBEDDING_LOOKUP", net.input(3, dtype="int32"), net.random(9, 32)), 4),
        scheme="int16x8",
    )
    assert Parsed(result.to_bytes()).one("EMBEDDING_LOOKUP").inputs[1].type == "int8"
    assert worst_sqnr(model, result.to_bytes(), samples) > 38


def test_early_nnapi_gets_uint8_with_one_scale_a_layer():
    model, result, samples = quantized(classifier, target="nnapi-27")
    parsed = Parsed(result.to_bytes())
    assert {tensor.type for tensor in parsed.tensors} == {"uint8", "int32"}
    assert {len(tensor.scales) for tensor in parsed.tensors} <= {0, 1}
    assert worst_sqnr(model, result.to_bytes(), samples, (REFERENCE, BUILTIN, XNNPACK)) > 30


@pytest.mark.parametrize(("target", "is_below_one"), [("nnapi-27", True), ("nnapi-29", False)])
def test_a_layer_scales_down_where_the_target_cannot_scale_up(target, is_below_one):
    def nearly_dead(net):
        weights = np.array([[1, -1], [1e-4, 0]])
        twice = net.concat(x := net.input(4, 1), x)
        return net.op("FULLY_CONNECTED", twice, weights, np.zeros(2), fusedActivationFunction=RELU)

    layer = Parsed(quantized(nearly_dead, target=target, scheme="uint8")[1].to_bytes()).one("FULLY_CONNECTED")
    source, weights, _ = layer.inputs
    assert (source.scales[0] * weights.scales[0] < layer.output.scales[0]) == is_below_one


def test_nnapi_ties_mean_and_relu_and_has_one_scale_for_a_dense_layer():
    model, result, samples = quantized(classifier, target="nnapi-30")
    parsed = Parsed(result.to_bytes())
    for operator in (parsed.one("MEAN"), parsed.one("RELU6")):
        assert operator.inputs[0].params == operator.output.params
    assert [len(parsed.one(op).inputs[1].scales) for op in ("CONV_2D", "FULLY_CONNECTED")] == [8, 1]
    assert worst_sqnr(model, result.to_bytes(), samples) > 30


@pytest.mark.parametrize(("target", "dtype"), [("nnapi-30", "float32"), ("litert", "int8")])
def test_an_operator_takes_the_type_that_keeps_it_on_the_accelerator(target, dtype):
    _, result, _ = quantized(lambda net: net.dense(net.op("EXP", net.input(2, 8)), 4), target=target)
    assert Parsed(result.to_bytes()).one("EXP").output.type == dtype


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_tflite_micro_runs_the_file_as_our_runtime_does(scheme):
    model, result, samples = quantized(classifier, target="micro", scheme=scheme)
    content = result.to_bytes()
    judge, ours = Micro(content), quantizer.Runtime(content, "reference", rounding="micro", strict=True)
    codes = [[LiteRT(content).encoded(0, values)] for (values,) in samples]
    theirs = [judge.raw(sample)[0] for sample in codes]
    for sample, expected in zip(codes, theirs, strict=True):
        np.testing.assert_array_equal(*ours.run(sample).values(), expected, strict=True)
    (output,) = Parsed(content).outputs
    reals = (np.ravel(theirs).astype(float) - output.zero_points[0]) * output.scales[0]
    assert sqnr(outputs_of(model, samples)[0], reals) > 30


def test_micro_keeps_in_float_what_it_has_no_integer_kernel_for():
    _, result, _ = quantized(lambda net: net.op("EXP", net.dense(net.input(2, 8), 4)), target="micro")
    assert Parsed(result.to_bytes()).reading("float32") == ["EXP"]
    assert "micro" in result.report.fallbacks[0].reason


def test_an_operator_that_micro_lacks_is_refused():
    with pytest.raises(quantizer.ModelError, match="micro has no TOPK_V2"):
        quantized(
            lambda net: net.op("TOPK_V2", net.input(2, 8), 2, dtype=["float32", "int32"])[0], target="micro"
        )


def test_ethos_u_gets_int16_where_others_get_float():
    model, result, samples = quantized(lambda net: net.layer_norm(net.input(1, 32)), target="ethos-u55")
    assert {tensor.type for tensor in Parsed(result.to_bytes()).tensors} == {"int8", "int16", "int32"}
    assert worst_sqnr(model, result.to_bytes(), samples) > 30
    with pytest.raises(quantizer.ModelError, match=r"SIN.*--fallback float"):
        quantized(lambda net: net.op("SIN", net.input(2, 8)), target="ethos-u55")


def test_int16x8_keeps_the_bias_of_a_channel_with_tiny_weights():
    def layer(net):
        weights = net.rng.normal(size=(2, 1, 1, 4)) * np.reshape([1, 1e-10], (2, 1, 1, 1))
        return net.op("CONV_2D", net.input(1, 4, 4, 4), weights, [0.0, 3.0], strideW=1, strideH=1)

    model, result, samples = quantized(layer, scheme="int16x8")
    assert worst_sqnr(model, result.to_bytes(), samples) > 40


def test_what_an_accelerator_leaves_to_the_cpu_stays_integer_and_is_listed():
    def strided(net):
        operands = net.input(1, 16, 16, 4), net.random(1, 3, 3, 4), net.random(4)
        return net.op("DEPTHWISE_CONV_2D", *operands, strideW=4, strideH=4, depthMultiplier=1)

    _, result, _ = quantized(strided, target="ethos-u55")
    assert Parsed(result.to_bytes()).one("DEPTHWISE_CONV_2D").output.type == "int8"
    (line,) = (warning for warning in result.report.warnings if "CPU" in warning)
    assert "DEPTHWISE_CONV_2D" in line and "stride is 4" in line
