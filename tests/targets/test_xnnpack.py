"""The default file is one XNNPACK partition. LiteRT itself says what its delegate took."""

import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model
from quantizer._targets.xnnpack import is_delegated
from tests.ops.test_operators import ROWS, build
from tests.support.judges import Parsed, worst_sqnr
from tests.support.net import RELU6, SAME, VALID, Net
from tests.support.partitions import partitions
from tests.support.planning import NO_DELEGATE, quantize_fast

WHOLE = (1, [])


@pytest.mark.parametrize("name", ROWS)
def test_we_know_what_it_takes(name):
    model, samples = build(name)
    for content in (model, quantize_fast(model, samples[:5], target=NO_DELEGATE).to_bytes()):
        left = [node.op for node in read_model(content).nodes() if not is_delegated(node)]
        assert left == partitions(content)[1]


def pooled(size, stride, **options):
    return lambda net, x: net.pool("AVERAGE_POOL_2D", x, size, stride, **options)


def attention(net, x):
    rows = net.op("RESHAPE", x, [1, 256, 64])
    keys, values = (net.op("ADD", net.dense(rows, 8), 1.5) for _ in range(2))
    scores = net.op("BATCH_MATMUL", net.dense(rows, 8, scale=0.2), net.op("TRANSPOSE", keys, [0, 2, 1]))
    return net.op("RESHAPE", net.op("BATCH_MATMUL", net.softmax(scores), values), [1, 16, 16, 8])


# What stands between two convolutions, and which operators of it are left in float.
BETWEEN = {
    "relu": (lambda net, x: net.op("RELU", net.concat(x, net.op("TANH", x))), []),
    "relu6": (lambda net, x: net.op("RELU6", net.op("TANH", x)), []),
    "whole pool": (pooled(16, 16), []),
    "clamped pool": (pooled(3, 2, padding=VALID, fusedActivationFunction=RELU6), []),
    "even pool": (pooled(2, 2, padding=SAME), []),
    "expand": (lambda net, x: net.op("EXPAND_DIMS", net.dense(net.op("RESHAPE", x, [1, 256, 64]), 8), 1), []),
    "upsampling": (lambda net, x: net.op("RESIZE_NEAREST_NEIGHBOR", x, [32, 32], halfPixelCenters=True), []),
    "hard swish": (lambda net, x: net.op("HARD_SWISH", x), ["HARD_SWISH"]),
    "prelu": (lambda net, x: net.op("PRELU", x, net.random(1, 1, 64, scale=0.3)), ["PRELU"]),
    "attention": (attention, ["SOFTMAX"]),
    "bounded right side": (lambda net, x: net.op("BATCH_MATMUL", x, net.op("LOGISTIC", x), adjY=True), []),
}


def between_layers(name):
    net = Net()
    return net.build(
        net.conv(BETWEEN[name][0](net, net.conv(net.input(1, 16, 16, 4), 64)), 4, 1)
    ), net.samples(6)


@pytest.mark.parametrize("name", BETWEEN)
def test_the_default_file_is_one_partition(name):
    model, samples = between_layers(name)
    plain, fast = (quantize_fast(model, samples, target=each).to_bytes() for each in (NO_DELEGATE, "litert"))
    assert partitions(plain) != WHOLE == partitions(fast)
    assert Parsed(fast).reading("float32") == BETWEEN[name][1]
    assert worst_sqnr(model, fast, samples) > worst_sqnr(model, plain, samples) - 1.5


@pytest.mark.parametrize("options", [{"fallback": "none"}, {"io_type": "int8"}])
def test_whoever_wants_integers_gets_them(options):
    assert Parsed(quantize_fast(*between_layers("hard swish"), **options).to_bytes()).reading("float32") == []


def test_a_padded_pool_stays():
    net = Net()
    model = net.build(net.pool("AVERAGE_POOL_2D", net.input(1, 5, 5, 4), 2, 2, padding=SAME))
    assert "AVERAGE_POOL_2D" in Parsed(quantize_fast(model, net.samples(6)).to_bytes()).names


def test_the_last_softmax_follows_the_dequantize():
    net = Net()
    model = net.build(net.op("SQUEEZE", net.softmax(net.dense(net.input(2048, 1, 8), 10)), squeezeDims=[1]))
    result = quantize_fast(model, net.samples(6))
    assert Parsed(result.to_bytes()).names == [
        "QUANTIZE",
        "FULLY_CONNECTED",
        "DEQUANTIZE",
        "SOFTMAX",
        "RESHAPE",
    ]
    assert partitions(result.to_bytes()) == WHOLE
    assert "XNNPACK" in result.report.fallbacks[0].reason
    with pytest.raises(quantizer.ModelError, match="already quantized"):
        quantize_fast(result.to_bytes(), net.samples(6))


def separable():
    net = Net()
    thin = net.conv(net.input(1, 8, 8, 3), 128)
    options = {"padding": SAME, "strideW": 1, "strideH": 1, "depthMultiplier": 1}
    spatial = net.op("DEPTHWISE_CONV_2D", thin, net.random(1, 3, 3, 128), net.random(128), **options)
    return net.build(net.dense(net.conv(spatial, 128, 1), 16))


def test_dynamic_leaves_to_float_kernels_what_hybrid_ones_run_slowly():
    content = quantize_fast(separable(), scheme="dynamic").to_bytes()
    layers = [each for each in Parsed(content).operators if len(each.inputs) == 3]
    assert [each.inputs[1].type for each in layers] == ["float32", "float32", "int8", "int8"]
    assert partitions(content) == WHOLE and len(content) < len(separable()) / 2


def test_fp16_has_float16_biases():
    parsed = Parsed(quantize_fast(separable(), scheme="fp16").to_bytes())
    assert [each.inputs[0].type for each in parsed.all("DEQUANTIZE")] == ["float16"] * 8


def test_a_bias_beyond_float16_stays():
    net = Net()
    model = net.build(net.op("FULLY_CONNECTED", net.input(1, 64), net.random(32, 64), np.full(32, 1e6)))
    assert worst_sqnr(model, quantize_fast(model, scheme="fp16").to_bytes(), net.samples(2)) > 100


@pytest.mark.parametrize(("depth", "names"), [(64, []), (63, ["DEQUANTIZE"])])
def test_a_dense_layer_reads_its_int4_weights_if_its_rows_are_whole_bytes(depth, names):
    net = Net()
    content = quantize_fast(net.build(net.dense(net.input(2, depth), 32)), scheme="w4").to_bytes()
    assert Parsed(content).names == [*names, "FULLY_CONNECTED"]
    assert (partitions(content) == WHOLE) == (not names)
