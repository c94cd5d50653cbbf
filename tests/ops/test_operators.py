"""One row for each operator that we quantize: right in LiteRT, and bit-exact in our runtime."""

import numpy as np
import pytest

import quantizer
from quantizer._ops import OPERATORS, Trait, operators_with
from quantizer._ops.circle import NORMALIZATIONS
from quantizer._planning import precision
from quantizer._reasons import Cause, Reason
from tests.support import layers
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, Parsed, encode, worst_sqnr
from tests.support.net import RELU, RELU6, SAME, VALID, Net
from tests.support.planning import NO_DELEGATE, quantize_fast


def image(net):
    # The offset gives it a zero point that is far from 0.
    return net.op("ADD", net.input(1, 6, 8, 4), 1.5)


def positive(net):
    return net.op("ADD", net.op("ABS", image(net)), 1.0)


def unary(code, *operands, source=image, **options):
    return lambda net: net.op(code, source(net), *operands, **options)


def binary(code, **options):
    return lambda net: net.op(code, image(net), net.input(1, 6, 1, 4), **options)


def transposed(net):
    weights, bias = net.random(5, 3, 3, 4), net.random(5)
    return net.op(
        "TRANSPOSE_CONV", [1, 12, 16, 5], weights, image(net), bias, padding=SAME, strideW=2, strideH=2
    )


def depthwise(net):
    operands = image(net), net.random(1, 3, 3, 8), net.random(8)
    return net.op("DEPTHWISE_CONV_2D", *operands, padding=VALID, strideW=2, strideH=1, depthMultiplier=2)


def select(code):
    return lambda net: net.op(code, net.input(1, 6, 8, 4, dtype="bool"), image(net), net.input(1, 6, 8, 4))


def blocks(net):
    return net.op("SPACE_TO_BATCH_ND", image(net), [2, 2], [[1, 1], [0, 2]])


NOT_IN_MICRO = "tflite-micro has no kernel for it, and no rewrite avoids it"

# Operator: (its version in int8, how to build it, and maybe NOT_IN_MICRO).
ROWS = {
    "CONV_2D": (3, lambda net: net.conv(image(net), 5, fusedActivationFunction=RELU6)),
    "DEPTHWISE_CONV_2D": (3, depthwise),
    "TRANSPOSE_CONV": (3, transposed),
    "FULLY_CONNECTED": (5, lambda net: net.dense(image(net), 7, fusedActivationFunction=RELU)),
    "BATCH_MATMUL": (2, lambda net: net.op("BATCH_MATMUL", image(net), net.input(1, 6, 3, 4), adjY=True)),
    "ADD": (2, binary("ADD", fusedActivationFunction=RELU)),
    "SUB": (2, binary("SUB")),
    "MUL": (2, binary("MUL")),
    "SQUARED_DIFFERENCE": (2, binary("SQUARED_DIFFERENCE")),
    "PRELU": (1, lambda net: net.op("PRELU", image(net), net.random(1, 1, 4, scale=0.3))),
    "MAXIMUM": (2, binary("MAXIMUM")),
    "MINIMUM": (2, binary("MINIMUM")),
    **{name: (2, binary(name, dtype="bool")) for name in ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")},
    **{name: (2, unary(name, 0.0, source=unary("RELU"), dtype="bool")) for name in ("EQUAL", "NOT_EQUAL")},
    **{name: (2, unary(name, source=lambda net: net.input(2, 40))) for name in ("RELU", "RELU6", "EXP")},
    **{
        name: (1, unary(name, source=lambda net: net.input(2, 40)))
        for name in ("RELU_N1_TO_1", "RELU_0_TO_1")
    },
    **{name: (2, unary(name)) for name in ("ABS", "LOGISTIC", "TANH", "GELU", "LOG_SOFTMAX")},
    **{name: (2, unary(name, source=positive)) for name in ("LOG", "SQRT", "RSQRT")},
    "HARD_SWISH": (1, unary("HARD_SWISH")),
    "LEAKY_RELU": (1, unary("LEAKY_RELU", alpha=0.2)),
    "SOFTMAX": (2, unary("SOFTMAX", beta=0.7)),
    "L2_NORMALIZATION": (2, unary("L2_NORMALIZATION", fusedActivationFunction=0)),
    "MAX_POOL_2D": (2, lambda net: net.pool("MAX_POOL_2D", image(net), 3, padding=SAME)),
    "AVERAGE_POOL_2D": (2, lambda net: net.pool("AVERAGE_POOL_2D", image(net), 3, padding=SAME)),
    "RESIZE_BILINEAR": (3, unary("RESIZE_BILINEAR", [9, 20], halfPixelCenters=True)),
    "RESIZE_NEAREST_NEIGHBOR": (2, unary("RESIZE_NEAREST_NEIGHBOR", [12, 16], alignCorners=False)),
    **{
        name: (2, unary(name, [1, 2], keepDims=False)) for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
    },
    "REDUCE_PROD": (
        2,
        unary("REDUCE_PROD", [1], source=lambda net: net.input(30, 2), keepDims=False),
        NOT_IN_MICRO,
    ),
    **{name: (2, unary(name, 3, dtype="int32", outputType=2)) for name in ("ARG_MAX", "ARG_MIN")},
    "SHAPE": (1, unary("SHAPE", dtype="int32", outType=2)),
    "RANK": (1, unary("RANK", dtype="int32"), NOT_IN_MICRO),
    "RESHAPE": (1, unary("RESHAPE", [-1, 8])),
    "SQUEEZE": (1, unary("SQUEEZE", squeezeDims=[0])),
    "EXPAND_DIMS": (1, unary("EXPAND_DIMS", -1)),
    "TRANSPOSE": (2, unary("TRANSPOSE", [0, 3, 1, 2])),
    "PAD": (2, unary("PAD", [[0, 0], [1, 2], [0, 1], [0, 0]])),
    "PADV2": (2, unary("PADV2", [[0, 0], [1, 2], [0, 1], [0, 0]], 7.0)),
    "MIRROR_PAD": (2, unary("MIRROR_PAD", [[0, 0], [1, 2], [0, 1], [0, 0]], mode=0)),
    "TILE": (3, unary("TILE", [1, 2, 1, 1])),
    "REVERSE_V2": (3, unary("REVERSE_V2", [2])),
    "BROADCAST_TO": (3, unary("BROADCAST_TO", [3, 6, 8, 4])),
    "FILL": (3, lambda net: net.op("FILL", [2, 3], net.input())),
    "SPACE_TO_DEPTH": (2, unary("SPACE_TO_DEPTH", blockSize=2)),
    "DEPTH_TO_SPACE": (2, unary("DEPTH_TO_SPACE", blockSize=2)),
    "SPACE_TO_BATCH_ND": (2, blocks),
    "BATCH_TO_SPACE_ND": (2, unary("BATCH_TO_SPACE_ND", [2, 2], [[0, 1], [0, 0]], source=blocks)),
    "SLICE": (2, unary("SLICE", [0, 1, 2, 0], [1, 3, -1, 2])),
    "STRIDED_SLICE": (2, unary("STRIDED_SLICE", [0, 1, 0, 0], [1, 6, 8, 4], [1, 2, 3, 1], beginMask=0)),
    "GATHER": (2, unary("GATHER", [3, 0], axis=2)),
    "GATHER_ND": (1, unary("GATHER_ND", [[0, 1], [0, 4]])),
    "EMBEDDING_LOOKUP": (
        1,
        lambda net: net.op("EMBEDDING_LOOKUP", net.input(3, dtype="int32"), net.random(5, 8)),
    ),
    "SPLIT": (2, lambda net: net.op("SPLIT", 2, image(net), count=2, numSplits=2)),
    "SPLIT_V": (2, unary("SPLIT_V", [1, 3], 3, count=2, numSplits=2)),
    "UNPACK": (2, unary("UNPACK", count=4, num=4, axis=3)),
    "TOPK_V2": (2, lambda net: net.op("TOPK_V2", image(net), 2, dtype=["float32", "int32"])[0], NOT_IN_MICRO),
    "CONCATENATION": (2, lambda net: net.concat(image(net), net.input(1, 6, 8, 2))),
    "PACK": (2, lambda net: net.op("PACK", image(net), net.input(1, 6, 8, 4), valuesCount=2, axis=1)),
    "ONE_HOT": (
        1,
        lambda net: net.op("ONE_HOT", net.input(5, dtype="int32"), 3, 2.5, -0.5, axis=-1),
        NOT_IN_MICRO,
    ),
    "SELECT": (2, select("SELECT")),
    "SELECT_V2": (1, select("SELECT_V2")),
    "DYNAMIC_UPDATE_SLICE": (
        1,
        lambda net: net.op("DYNAMIC_UPDATE_SLICE", image(net), net.input(1, 2, 8, 4), [0, 3, 0, 0]),
    ),
    "MATRIX_SET_DIAG": (
        1,
        lambda net: net.op("MATRIX_SET_DIAG", image(net), net.input(1, 6, 4)),
        NOT_IN_MICRO,
    ),
    "SCATTER_ND": (
        1,
        lambda net: net.op("SCATTER_ND", [[2], [2]], net.op("ADD", net.input(2, 9), 2.0), [4, 9]),
        NOT_IN_MICRO,
    ),
}
# Their results are decisions, so a near tie can go either way.
FLOORS = {
    "ARG_MAX": 12,
    "ARG_MIN": 12,
    **dict.fromkeys(("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), 12),
}
FLOORS |= {"EQUAL": 10, "NOT_EQUAL": 12, "REDUCE_PROD": 24}
# LiteRT 2.3 has no reference kernel for our versions of these.
NEWER = ("TILE", "DEPTH_TO_SPACE")


def build(name):
    net = Net()
    outputs = ROWS[name][1](net)
    return net.build(*outputs if isinstance(outputs, list) else [outputs]), net.samples()


def test_every_operator_that_we_quantize_has_a_row():
    quantized = {name for name, operator in OPERATORS.items() if operator.constraint}
    quantized -= operators_with(Trait.RECURRENT)  # They have state: see test_recurrent.py.
    assert set(ROWS) == quantized - set(NORMALIZATIONS)  # LiteRT cannot judge those: see test_circle.py.


@pytest.mark.parametrize("name", ROWS)
def test_int8_is_close_to_float_in_litert(name):
    model, samples = build(name)
    content = quantize_fast(model, samples, target=NO_DELEGATE).to_bytes()

    parsed = Parsed(content)
    assert parsed.reading("float32") == []
    assert parsed.all("MEAN" if name == "SUM" else name)[-1].version == ROWS[name][0]
    resolvers = (BUILTIN, XNNPACK) if name in NEWER else (REFERENCE, BUILTIN, XNNPACK)
    assert worst_sqnr(model, content, samples, resolvers) > FLOORS.get(name, 28)


@pytest.mark.parametrize("name", [name for name in ROWS if OPERATORS[name].versions.int16])
def test_int16_is_closer_still(name, monkeypatch):
    monkeypatch.setattr(
        precision,
        "find_sensitive",
        lambda model, _: dict.fromkeys(model.nodes(), Reason(Cause.NORMALIZATION)),
    )
    model, samples = build(name)
    content = quantize_fast(model, samples, fallback="int16", target=NO_DELEGATE).to_bytes()

    operator = Parsed(content).all(name)[-1]
    assert "int16" in [tensor.type for tensor in operator.inputs]
    if roles := OPERATORS[name].weights:
        assert [operator.inputs[at].type for at in (roles.position, roles.bias_position)] == ["int8", "int64"]
    assert worst_sqnr(model, content, samples) > (
        40 if roles else 45 if name == "RESIZE_BILINEAR" else 55
    )  # 10-bit weights
    assert_equal_to_litert(content, samples, name)


@pytest.mark.parametrize("name", [name for name in ROWS if OPERATORS[name].versions.uint8])
def test_uint8_is_close_to_float_in_litert_and_exact_in_our_kernels(name):
    model, samples = build(name)
    content = quantize_fast(model, samples[:8], scheme="uint8", io_type="uint8").to_bytes()
    assert Parsed(content).reading("float32") == []
    assert worst_sqnr(model, content, samples[:8]) > FLOORS.get(name, 28)
    if name != "SUM":
        judge = LiteRT(content)
        codes = [[judge.encoded(at, value) for at, value in enumerate(sample)] for sample in samples[6:12]]
        assert_equal_to_litert(content, codes, name)


def assert_equal_to_litert(content, samples, name, device="reference"):
    judge = LiteRT(content, BUILTIN if name in NEWER else REFERENCE)
    ours = quantizer.Runtime(content, device, strict=True)
    for sample in samples:
        for actual, expected in zip(ours.run(sample).values(), judge.raw(sample), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", [name for name in ROWS if name != "SUM"])
def test_our_int8_kernels_equal_the_reference_kernels(name):
    model, samples = build(name)
    # The other samples also saturate. The builtin conversions differ in their last bit, so do without them.
    ends = {"input_type": "int8", "output_type": "int8"} if name in NEWER else {}
    content = quantize_fast(model, samples[:8], **ends).to_bytes()
    if ends:
        (detail,) = LiteRT(content).interpreter.get_input_details()
        samples = [[encode(value, detail)] for (value,) in samples]
    assert_equal_to_litert(content, samples, name)
    if OPERATORS[name].has(Trait.MOVES_DATA):  # That trait alone gives it a generated kernel.
        assert_equal_to_litert(content, samples[:2], name, "cpu")


@pytest.mark.parametrize("name", ROWS)
def test_our_float_kernels_are_close_to_the_reference_kernels(name):
    net = Net()
    layers.assert_close(net, ROWS[name][1](net), "reference", "numpy", samples=net.samples(2))


def test_sum_is_within_a_step_of_the_builtin_kernel_and_avoids_the_faulty_reference():
    model, samples = build("SUM")
    content = quantize_fast(model, samples, output_type="int8").to_bytes()
    ours, judge = quantizer.Runtime(content, "reference", strict=True), LiteRT(content, BUILTIN)
    for sample in samples:
        (actual,) = ours.run(sample).values()
        assert np.abs(actual.astype(int) - judge.raw(sample)[0]).max() <= 1


@pytest.mark.parametrize("spread", [1e-5, 1e-2, 1e3])
@pytest.mark.parametrize("name", ["LESS", "GREATER_EQUAL", "MAXIMUM", "ADD", "MUL", "SQUARED_DIFFERENCE"])
def test_binary_operators_hold_at_any_magnitude(name, spread):
    net = Net()
    dtype = "bool" if name in FLOORS else "float32"
    model = net.build(net.op(name, net.input(1, 64), net.input(1, 64), dtype=dtype))
    samples = [[np.float32(spread) * left, np.float32(2 * spread) * right] for left, right in net.samples()]
    content = quantize_fast(model, samples, target=NO_DELEGATE).to_bytes()
    assert worst_sqnr(model, content, samples) > FLOORS.get(name, 24)


def test_equal_values_stay_equal():
    net = Net()
    model = net.build(net.op("EQUAL", net.input(8), 3.0, dtype="bool"))
    values = np.arange(8, dtype=np.float32)
    content = quantize_fast(model, [values]).to_bytes()
    assert Parsed(content).reading("float32") == []
    np.testing.assert_array_equal(LiteRT(content).real([values])[0], values == 3)
