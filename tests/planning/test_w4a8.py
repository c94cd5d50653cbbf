"""int4 weights under static int8 activations."""

import pytest

import quantizer
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, Parsed, decode, sqnr, worst_sqnr
from tests.support.layers import Micro
from tests.support.net import RELU, SAME, Net
from tests.support.planning import quantize_fast
from tests.support.tuning import depthwise


def network():
    net = Net()
    x = depthwise(net, net.conv(net.input(1, 4, 4, 8), 8, fusedActivationFunction=RELU))
    filters = net.random(4, 2, 2, 8, scale=0.3)
    x = net.op("TRANSPOSE_CONV", [1, 8, 8, 4], filters, x, padding=SAME, strideW=2, strideH=2)
    return net, net.build(net.dense(net.op("RESHAPE", x, [1, 256]), 32))


def types(content, position):
    layers = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
    return [Parsed(content).one(name).inputs[position].type for name in layers]


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_layers_with_a_kernel_get_int4(target):
    net, model = network()
    content = quantize_fast(model, samples := net.samples(), scheme="w4a8", target=target).to_bytes()
    assert types(content, 1) == ["int4", "int8", "int8", "int4"]
    assert Parsed(content).reading("float32") == []
    assert worst_sqnr(model, content, samples, (BUILTIN, REFERENCE, XNNPACK)) > 14
    if target == "micro":
        ends = LiteRT(content)
        (codes,) = Micro(content).raw([ends.encoded(0, samples[0][0])])
        assert sqnr(ends.real(samples[0])[0], decode(codes, ends.interpreter.get_output_details()[0])) > 30


def test_a_goal_takes_int8_weights_before_wider_activations():
    net, model = network()
    result = quantizer.quantize(model, net.samples(), scheme="w4a8", min_sqnr=28, effort="fast")
    assert result.report.goal.is_met
    assert types(result.to_bytes(), 1) == ["int8"] * 4
    assert Parsed(result.to_bytes()).reading("float32") == Parsed(result.to_bytes()).reading("int16") == []


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"target": "ethos-u55"}, "ethos-u55 cannot run the scheme w4a8, since it has no kernels for int4"),
        ({"block_size": 32}, "a block size goes with the scheme w4"),
    ],
)
def test_it_is_refused_without_kernels(options, cause):
    net, model = network()
    with pytest.raises(quantizer.OptionError, match=cause):
        quantizer.quantize(model, net.samples(), scheme="w4a8", **options)
