"""Each rewrite gives the same floats in LiteRT, stays accurate in integers, and is taken by its target."""

import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model, write_model
from quantizer._numerics import DType
from quantizer._passes.targeting import rewrite_for_target
from quantizer._passes.targeting.choosing import REWRITES
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from quantizer._targets import load_target
from tests.support.judges import BUILTIN, LiteRT, Parsed, worst_sqnr
from tests.support.net import RELU6, SAME, Net, pack, unpack


def x(net, *shape):
    return net.input(*shape or (1, 6, 8, 4))


def unary(code, *operands, shape=(), **options):
    return lambda net: net.op(code, x(net, *shape), *operands, **options)


def select(code):
    return lambda net: net.op(code, net.input(1, 6, 8, 4, dtype="bool"), x(net), x(net))


def dilated_depthwise(net):
    options = {"strideH": 1, "strideW": 1, "dilationHFactor": 2, "dilationWFactor": 2, "depthMultiplier": 1}
    return net.op("DEPTHWISE_CONV_2D", x(net), net.random(1, 2, 3, 4), net.random(4), **options)


def grouped(depth, groups, channels):
    options = {"padding": SAME, "strideH": 1, "strideW": 2, "fusedActivationFunction": RELU6}
    return lambda net: net.op(
        "CONV_2D",
        x(net, 1, 4, 6, depth),
        net.random(channels, 1, 2, depth // groups),
        net.random(channels),
        **options,
    )


def transposed(size, stride, **options):
    options |= {"padding": SAME, "strideH": stride, "strideW": stride}
    shape = [1, 6 * stride, 8 * stride, 3]
    return lambda net: net.op(
        "TRANSPOSE_CONV", shape, net.random(3, size, size, 4), x(net), net.random(3), **options
    )


def product(left, right, **options):
    return lambda net: net.op("BATCH_MATMUL", x(net, *left), x(net, *right), **options)


FIVE = (2, 3, 2, 3, 4)

# The operator, the target that refuses it, the model, and the operators that stand in for it.
CASES = [
    ("SQUARE", "ethos-u55", unary("SQUARE"), "MUL"),
    ("REVERSE_V2", "ethos-u55", unary("REVERSE_V2", [-2], shape=(1, 12, 8)), "UNPACK PACK"),
    ("POW", "micro", unary("POW", 2.0), "MUL"),
    ("SQUARED_DIFFERENCE", "edgetpu", lambda n: n.op("SQUARED_DIFFERENCE", x(n), x(n, 4)), "SUB MUL"),
    ("SUB", "nnapi-27", unary("SUB", [1.0, -2, 0, 1]), "ADD"),
    ("PAD", "nnapi-27", unary("PAD", [[0, 0], [0, 0], [0, 0], [1, 2]]), "CONCATENATION"),
    ("NEG", "nnapi-27", unary("NEG"), "MUL"),
    ("DIV", "ethos-u55", unary("DIV", [2.0, -3, 4, 5], fusedActivationFunction=RELU6), "MUL"),
    ("RELU_0_TO_1", "micro", unary("RELU_0_TO_1"), "MAXIMUM MINIMUM"),
    ("RELU_N1_TO_1", "micro", unary("RELU_N1_TO_1"), "MAXIMUM MINIMUM"),
    ("LEAKY_RELU", "edgetpu", unary("LEAKY_RELU", alpha=0.2), "PRELU"),
    ("HARD_SWISH", "edgetpu", unary("HARD_SWISH"), "ADD MUL MUL"),
    ("GELU", "micro", unary("GELU"), "MAXIMUM MINIMUM MUL MUL ADD MUL LOGISTIC MUL"),
    ("SELECT", "micro", select("SELECT"), "SELECT_V2"),
    ("SELECT_V2", "nnapi-29", select("SELECT_V2"), "SELECT"),
    ("CONV_2D", "ethos-u55", lambda n: n.conv(x(n), 4, 5, strideH=4, strideW=4), "PAD CONV_2D"),
    ("CONV_2D", "nnapi-28", lambda n: n.conv(x(n), 4, dilationHFactor=2, dilationWFactor=3), "CONV_2D"),
    ("DEPTHWISE_CONV_2D", "nnapi-27", dilated_depthwise, "DEPTHWISE_CONV_2D"),
    ("FULLY_CONNECTED", "nnapi-29", lambda n: n.dense(x(n, -1, 3, 8), 5), "FULLY_CONNECTED RESHAPE"),
    (
        "FULLY_CONNECTED",
        "nnapi-30",
        lambda n: n.op("FULLY_CONNECTED", x(n, 2, 8), n.random(3, 8)),
        "FULLY_CONNECTED",
    ),
    (
        "BATCH_MATMUL",
        "nnapi-30",
        lambda n: n.op("BATCH_MATMUL", x(n), n.random(4, 5)),
        "FULLY_CONNECTED RESHAPE",
    ),
    (
        "MAX_POOL_2D",
        "edgetpu",
        lambda n: n.pool("MAX_POOL_2D", x(n), fusedActivationFunction=RELU6),
        "MAX_POOL_2D RELU6",
    ),
    (
        "AVERAGE_POOL_2D",
        "nnapi-28",
        lambda n: n.pool("AVERAGE_POOL_2D", n.op("RELU", x(n, 1, 17, 17, 2)), 17),
        "RELU AVERAGE_POOL_2D AVERAGE_POOL_2D",
    ),
    (
        "MEAN",
        "nnapi-27",
        unary("MEAN", [1, 2], shape=(-1, 2, 2, 4), keepDims=False),
        "AVERAGE_POOL_2D RESHAPE",
    ),
    ("MEAN", "ethos-u55", unary("MEAN", [2, 3], keepDims=False), "RESHAPE MEAN RESHAPE"),
    ("SOFTMAX", "nnapi-27", unary("SOFTMAX", shape=(2, 3, 4), beta=0.7), "RESHAPE SOFTMAX RESHAPE"),
    ("SQUEEZE", "nnapi-27", unary("SQUEEZE", squeezeDims=[0]), "RESHAPE"),
    ("EXPAND_DIMS", "nnapi-28", unary("EXPAND_DIMS", 1, shape=(-1, 4)), "RESHAPE"),
    (
        "PACK",
        "nnapi-30",
        lambda n: n.op("PACK", x(n, 2, 3), x(n, 2, 3), valuesCount=2, axis=-1),
        "RESHAPE RESHAPE CONCATENATION",
    ),
    (
        "SPLIT",
        "nnapi-28",
        lambda n: n.op("SPLIT", 2, x(n, -1, 6, 8, 4), count=2, numSplits=2),
        "STRIDED_SLICE STRIDED_SLICE",
    ),
    (
        "SPLIT_V",
        "edgetpu",
        unary("SPLIT_V", [1, -1], -1, count=2, numSplits=2),
        "STRIDED_SLICE STRIDED_SLICE",
    ),
    (
        "UNPACK",
        "nnapi-29",
        unary("UNPACK", shape=(3, 2), count=2, num=2, axis=1),
        "STRIDED_SLICE RESHAPE " * 2,
    ),
    ("CONV_2D", "micro", grouped(48, 2, 24), "SLICE CONV_2D SLICE CONV_2D CONCATENATION"),
    ("CONV_2D", "micro", grouped(4, 2, 6), "CONV_2D"),
    ("CONV_2D", "micro", grouped(3, 3, 6), "DEPTHWISE_CONV_2D"),
    ("TRANSPOSE_CONV", "micro", transposed(4, 2), "TRANSPOSE_CONV SLICE"),
    (
        "TRANSPOSE_CONV",
        "micro",
        transposed(5, 2, fusedActivationFunction=RELU6),
        "TRANSPOSE_CONV RELU6 SLICE",
    ),
    ("TRANSPOSE_CONV", "micro", transposed(3, 2, fusedActivationFunction=RELU6), "TRANSPOSE_CONV RELU6"),
    (
        "MAX_POOL_2D",
        "micro",
        lambda n: n.pool("MAX_POOL_2D", x(n, 3, 4, 6, 2)),
        "TRANSPOSE RESHAPE MAX_POOL_2D RESHAPE TRANSPOSE",
    ),
    ("CONCATENATION", "micro", lambda n: n.concat(*(x(n, 2, 3) for _ in range(21))), "CONCATENATION " * 3),
    ("TRANSPOSE", "micro", unary("TRANSPOSE", [0, 1, 3, 2, 4], shape=FIVE), "RESHAPE TRANSPOSE RESHAPE"),
    (
        "TRANSPOSE",
        "micro",
        unary("TRANSPOSE", [5, 3, 1, 4, 2, 0], shape=(2, *FIVE)),
        "RESHAPE TRANSPOSE " * 4 + "RESHAPE",
    ),
    ("MAXIMUM", "micro", lambda n: n.op("MAXIMUM", x(n, *FIVE), n.random(3, 1)), "RESHAPE MAXIMUM RESHAPE"),
    ("MINIMUM", "micro", lambda n: n.op("MINIMUM", x(n, *FIVE), n.const(0.5)), "RESHAPE MINIMUM RESHAPE"),
    ("PRELU", "micro", lambda n: n.op("PRELU", x(n, *FIVE), n.random(4)), "RESHAPE PRELU RESHAPE"),
    ("FULLY_CONNECTED", "micro", lambda n: n.dense(x(n, *FIVE), 5), "RESHAPE FULLY_CONNECTED RESHAPE"),
    ("FULLY_CONNECTED", "edgetpu", lambda n: n.dense(x(n, 1, 3, 8), 5), "RESHAPE CONV_2D RESHAPE"),
    ("BATCH_MATMUL", "micro", product(FIVE, (2, 5, 4), adjY=True), "RESHAPE RESHAPE BATCH_MATMUL RESHAPE"),
    ("BATCH_MATMUL", "micro", product((3, 4, 5), (1, 4, 2), adjX=True), "TRANSPOSE BATCH_MATMUL"),
    ("TILE", "micro", unary("TILE", [1, 2, 1, 3]), "CONCATENATION CONCATENATION"),
    (
        "SPACE_TO_BATCH_ND",
        "micro",
        unary("SPACE_TO_BATCH_ND", [2, 2], [[1, 1], [0, 2]]),
        "PAD SPACE_TO_BATCH_ND",
    ),
]
each_case = pytest.mark.parametrize(
    ("op", "target", "make", "after"), CASES, ids=[f"{c[0]} {c[1]}" for c in CASES]
)


def build(make):
    net = Net()
    outputs = make(net)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    if net.graph.tensors[0].shapeSignature:  # Converters mark an open batch on every tensor.
        for output in outputs:
            net.graph.tensors[output.index].shapeSignature = [-1, *output.shape[1:]]
    return net.build(*outputs), net.samples()


def rewritten(content, target):
    model, profile = read_model(content), load_target(target)
    rewrite_for_target(model, profile, DType.UINT8 if profile.defaults.scheme == "uint8" else DType.INT8)
    return write_model(model)


def test_every_operator_with_a_rewrite_has_a_case():
    assert {case[0] for case in CASES} == set(REWRITES)


@each_case
def test_the_floats_stay_the_same(op, target, make, after):
    content, samples = build(make)
    result = rewritten(content, target)
    assert Parsed(result).names == after.split()
    for expected, actual in zip(LiteRT(content).raw(samples[0]), LiteRT(result).raw(samples[0]), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=5e-4 if op == "GELU" else 1e-5)


@each_case
def test_a_stored_shape_of_the_wrong_rank_raises_nothing(op, target, make, after):
    content, _ = build(make)
    for end in ("inputs", "outputs"):
        (graph,) = (model := unpack(content)).subgraphs
        tensor = graph.tensors[getattr(graph, end)[0]]
        tensor.shape, tensor.shapeSignature = [], None
        assert Parsed(rewritten(pack(model), target)).names


@each_case
def test_litert_needs_none_of_them(op, target, make, after):
    content, _ = build(make)
    assert Parsed(rewritten(content, "litert")).names == Parsed(content).names


@each_case
def test_the_target_takes_the_whole_result_and_it_is_accurate(op, target, make, after):
    content, samples = build(make)
    result = quantizer.quantize(content, samples, target=target, effort="fast").to_bytes()
    assert simulate(ModelFile(result), target).fallback_lines() == []
    assert Parsed(result).reading("float32") == []
    assert worst_sqnr(content, result, samples, [BUILTIN]) > 28


def test_weights_are_expanded_for_a_runtime_that_cannot():
    net = Net()
    weights = net.op("DEQUANTIZE", net.const([1.5, -2], "float16"), dtype="float32")
    content = net.build(net.op("CUSTOM:Mine", x(net, 2), weights, shape=(2,)))
    (operator,) = Parsed(rewritten(content, "ethos-u55")).operators
    assert operator.inputs[1].value.tolist() == [1.5, -2]
    assert Parsed(rewritten(content, "nnapi-30")).names == ["DEQUANTIZE", "CUSTOM"]
