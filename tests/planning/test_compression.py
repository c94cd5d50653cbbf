"""The weight-only schemes, by the written file and by what LiteRT computes from it."""

import numpy as np
import pytest

import quantizer
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, Parsed, outputs_of, sqnr, worst_sqnr
from tests.support.net import RELU, SAME, Net, unpack
from tests.support.planning import NO_DELEGATE, quantize_fast

WINDOW = {"padding": SAME, "strideW": 1, "strideH": 1}


def lookup(width):
    return lambda net: net.op("EMBEDDING_LOOKUP", net.input(5, dtype="int32"), net.random(8, width))


LAYERS = {
    "conv": lambda net: net.conv(net.input(2, 6, 6, 8), 8, fusedActivationFunction=RELU),
    "grouped": lambda net: net.op(
        "CONV_2D", net.input(1, 6, 6, 8), net.random(8, 3, 3, 4), net.random(8), **WINDOW
    ),
    "depthwise": lambda net: net.op(
        "DEPTHWISE_CONV_2D",
        net.input(1, 6, 6, 8),
        net.random(1, 3, 3, 8),
        net.random(8),
        depthMultiplier=1,
        **WINDOW,
    ),
    "transposed": lambda net: net.op(
        "TRANSPOSE_CONV", [1, 6, 6, 4], net.random(4, 3, 3, 8), net.input(1, 6, 6, 8), net.random(4), **WINDOW
    ),
    "dense": lambda net: net.dense(net.input(2, 3, 64), 8),
    "odd dense": lambda net: net.op("FULLY_CONNECTED", net.input(3, 63), net.random(7, 63), None),
    "matmul": lambda net: net.op("BATCH_MATMUL", net.input(2, 3, 64), net.random(64, 8)),
    "adjoint": lambda net: net.op("BATCH_MATMUL", net.input(2, 3, 64), net.random(2, 8, 64), adjY=True),
    "left matmul": lambda net: net.op("BATCH_MATMUL", net.random(8, 64), net.input(64, 3)),
    "lookup": lookup(64),
    "odd lookup": lookup(63),
    "gather": lambda net: net.op("GATHER", net.random(8, 64), net.input(2, 3, dtype="int32"), axis=0),
}
# The type of the weights, and the least SQNR.
SCHEMES = {"dynamic": ("int8", 35), "w8": ("int8", 38), "w4": ("int4", 15), "fp16": ("float16", 65)}


def build(name):
    net = Net()
    return net.build(LAYERS[name](net)), net.samples(4)


def stored_types(content):
    return {tensor.type for tensor in Parsed(content).tensors if tensor.data and len(tensor.shape) > 1}


@pytest.mark.parametrize("granularity", ["channel", "layer"])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", LAYERS)
def test_every_kind_of_weights_shrinks_without_data_and_runs_everywhere(name, scheme, granularity):
    model, samples = build(name)
    content = quantize_fast(model, scheme=scheme, granularity=granularity).to_bytes()
    stored, floor = SCHEMES["w8" if (name, scheme) == ("depthwise", "w4") else scheme]
    assert stored_types(content) == {stored}
    assert worst_sqnr(model, content, samples, (REFERENCE, BUILTIN, XNNPACK)) > floor

    ours = quantizer.Runtime(content, "reference", strict=True)
    (actual,) = ours.run(samples[0]).values()
    assert sqnr(LiteRT(content, REFERENCE).raw(samples[0])[0], actual) > 100


@pytest.mark.parametrize(
    ("name", "version"), [("conv", 5), ("depthwise", 6), ("dense", 12), ("matmul", 4), ("lookup", 4)]
)
def test_dynamic_feeds_the_codes_to_the_kernel(name, version):
    (operator,) = Parsed(
        quantize_fast(build(name)[0], scheme="dynamic", target=NO_DELEGATE).to_bytes()
    ).operators
    assert (operator.inputs[1].type, operator.version) == ("int8", version)


def test_w8_computes_in_float():
    content = quantize_fast(build("dense")[0], scheme="w8").to_bytes()
    assert Parsed(content).names == ["DEQUANTIZE", "FULLY_CONNECTED"]


@pytest.mark.parametrize("op", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_blocks_keep_small_weights_beside_large_ones(op):
    net = Net()
    weights = net.const(net.rng.normal(size=(16, 128)) * np.repeat([1, 0, 0.01, 1], 32))
    source = net.input(2, 128) if op == "FULLY_CONNECTED" else net.input(2, dtype="int32")
    model, samples = net.build(net.op(op, source, weights)), net.samples(4)
    small = np.repeat([0, 0, 1, 0], 32).astype(np.float32)
    if op == "FULLY_CONNECTED":
        samples = [[values * small] for (values,) in samples]

    def fidelity(content, resolver):
        pair = outputs_of(model, samples)[0], outputs_of(content, samples, resolver)[0]
        return sqnr(*(pair if op == "FULLY_CONNECTED" else (each.reshape(-1, 128) * small for each in pair)))

    blocks = quantize_fast(model, scheme="w4", block_size=32).to_bytes()
    assert [
        t.quantization.details.blockSize for t in unpack(blocks).subgraphs[0].tensors if t.type == 17
    ] == [32]
    assert min(fidelity(blocks, BUILTIN), fidelity(blocks, XNNPACK)) > 17
    assert fidelity(quantize_fast(model, scheme="w4").to_bytes(), BUILTIN) < 3
    (actual,) = quantizer.Runtime(blocks, strict=True).run(samples[0]).values()
    assert sqnr(LiteRT(blocks).raw(samples[0])[0], actual) > 35


@pytest.mark.parametrize(("name", "cause"), [("conv", "only FULLY_CONNECTED"), ("odd dense", "rows of 63")])
def test_a_layer_that_cannot_have_blocks_is_named(name, cause):
    model, samples = build(name)
    result = quantize_fast(model, scheme="w4", block_size=32)
    assert any("cannot have blocks" in warning and cause in warning for warning in result.report.warnings)
    assert worst_sqnr(model, result.to_bytes(), samples) > 15


def test_rounding_errors_cancel_on_inputs_of_one_sign():
    net = Net()
    weights = net.rng.normal(size=(32, 3, 3, 16))
    model = net.build(
        net.op("CONV_2D", net.input(1, 3, 3, 16), weights, np.zeros(32), strideW=1, strideH=1, padding=1)
    )
    ones = [[np.ones((1, 3, 3, 16), np.float32)]]
    # Rounding to the nearest code gives about 19 dB.
    assert worst_sqnr(model, quantize_fast(model, scheme="w4").to_bytes(), ones) > 35


def test_small_tensors_of_a_large_model_stay_float():
    net = Net()
    model = net.build(net.dense(net.dense(net.dense(net.input(1, 2), 128), 256), 8))
    layers = Parsed(quantize_fast(model, scheme="dynamic").to_bytes()).operators
    assert [layer.inputs[1].type for layer in layers] == ["float32", "int8", "int8"]


def test_a_table_that_is_also_a_layer_is_stored_once():
    net = Net()
    table = net.random(40, 64)
    model = net.build(
        net.op("FULLY_CONNECTED", net.op("EMBEDDING_LOOKUP", net.input(3, dtype="int32"), table), table)
    )
    content = quantize_fast(model, scheme="w8").to_bytes()
    assert len({tensor.buffer for tensor in Parsed(content).tensors if tensor.data}) == 1
    assert worst_sqnr(model, content, net.samples(4)) > 35


@pytest.mark.parametrize("scale", [1e-9, 1e6])
def test_fp16_leaves_what_it_cannot_hold(scale):
    net = Net()
    model = net.build(net.dense(net.input(1, 64), 8, scale=scale))
    result = quantize_fast(model, scheme="fp16")
    assert stored_types(result.to_bytes()) == {"float32"}
    assert "float16 cannot hold" in result.report.repairs[0]


@pytest.mark.parametrize(
    ("first", "second", "stored"), [("w4", "w8", "int4"), ("w8", "fp16", "int8"), ("fp16", "w8", "int8")]
)
def test_weights_never_grow(first, second, stored):
    model, samples = build("conv")
    once = quantize_fast(model, scheme=first).to_bytes()
    twice = quantize_fast(once, scheme=second).to_bytes()
    assert stored_types(twice) == {stored}
    assert worst_sqnr(once, twice, samples) > 38


@pytest.mark.parametrize("block_size", [None, 32])
def test_zero_weights_stay_zero_and_broken_ones_are_refused(block_size):
    def model(value):
        net = Net()
        return net.build(net.op("FULLY_CONNECTED", net.input(1, 32), np.full((4, 32), value)))

    content = quantize_fast(model(0.0), scheme="w4", block_size=block_size).to_bytes()
    for resolver in (BUILTIN, XNNPACK):
        assert not LiteRT(content, resolver).raw([np.ones((1, 32), np.float32)])[0].any()
    with pytest.raises(quantizer.ModelError, match="NaN"):
        quantize_fast(model(np.nan), scheme="w4", block_size=block_size)
