"""Operators that move values, count or convert, in the plain types and with their rarer options."""

import numpy as np
import pytest

import quantizer
from tests.support import layers
from tests.support.net import Net

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def strided_slice(net, x):
    rng = net.rng
    begin, end, strides = rng.integers(-6, 7, 4), rng.integers(-6, 7, 4), rng.choice([1, 1, 2, -1, -2], 4)
    masks = {"beginMask": rng.integers(16) | rng.integers(16), "endMask": rng.integers(16) | rng.integers(16)}
    if rng.random() < 0.5:
        begin[1], strides[1], masks["shrinkAxisMask"] = rng.integers(-4, 4), 1, 2
    return net.op("STRIDED_SLICE", x(3, 4, 5, 6), begin, end, strides, **masks)


def slice_with_new_axes(net, x):
    ellipsis, new_axis = 1 << net.rng.permutation(3)[:2]
    masks = {"ellipsisMask": ellipsis, "newAxisMask": new_axis}
    return net.op("STRIDED_SLICE", x(3, 4, 5), [1, 0, 1], [3, -1, 4], [1, 1, 2], **masks)


def slice_by_lengths(net, x):
    begin = [net.rng.integers(-5, 3), net.rng.integers(3, 6)]
    return net.op(
        "STRIDED_SLICE", x(5, 6), begin, [2, -3], [1, -1], offset=True, beginMask=net.rng.integers(4)
    )


def gather(net, x):
    axis, batch_rank = [(0, 0), (-1, 0), (1, 1), (2, 1), (2, 2), (2, -1)][net.rng.integers(6)]
    return net.op("GATHER", x(3, 4, 5), net.rng.integers(3, size=(3, 4, 2)), axis=axis, batchDims=batch_rank)


def blocks(net, x):
    if net.rng.random() < 0.5:
        spread = net.op("SPACE_TO_BATCH_ND", x(2, 5, 3), [3], [[1, 0]])
        return [spread, net.op("BATCH_TO_SPACE_ND", spread, [2], [[0, 1]])]
    spread = net.op("SPACE_TO_BATCH_ND", x(2, 5, 4, 3), [2, 3], [[1, 0], [1, 1]])
    return [spread, net.op("BATCH_TO_SPACE_ND", spread, [3, 2], [[1, 2], [0, 1]])]


def top_k(net, x):
    rows = x(6, 20)
    rows.feed = net.rng.integers(5, size=rows.shape).astype(rows.dtype)  # With many ties.
    return net.op("TOPK_V2", rows, net.rng.integers(1, 21), dtype=[rows.dtype, "int32"])


def select(code, *condition_shape):
    def build(net, x):
        condition, chosen = net.input(*condition_shape, dtype="bool"), x(4, 4)
        return net.op(code, condition, chosen, x(4, 4), dtype=chosen.dtype)

    return build


def fill(net, x):
    value = x()
    return net.op("FILL", [2, 3], value, dtype=value.dtype)


def one_hot(net, x):
    on = x()
    return net.op("ONE_HOT", [[0, 2], [-1, 3]], 3, on, x(), dtype=on.dtype, axis=net.rng.integers(-1, 3))


def split(net, x):
    whole = x(2, 6)
    return net.op("SPLIT", -1, whole, dtype=whole.dtype, count=3, numSplits=3)


MOVES = {
    **{
        build.__name__: build
        for build in (
            strided_slice,
            slice_with_new_axes,
            slice_by_lengths,
            gather,
            blocks,
            top_k,
            fill,
            one_hot,
            split,
        )
    },
    "select_rows": select("SELECT", 4),
    "select_columns": select("SELECT_V2", 4),
    "gather_scalar": lambda net, x: net.op("GATHER", x(4), 2, axis=0),
    "gather_nd": lambda net, x: net.op(
        "GATHER_ND", x(3, 4, 5), net.rng.integers(3, size=(2, net.rng.integers(1, 4)))
    ),
    "split_v": lambda net, x: net.op("SPLIT_V", x(7, 2), [2, -1, 1], -2, count=3, numSplits=3),
    "unpack": lambda net, x: net.op("UNPACK", x(3, 3), count=3, num=3, axis=net.rng.integers(-2, 2)),
    "pack": lambda net, x: net.op("PACK", x(), x(), valuesCount=2, axis=0),
    "concatenation": lambda net, x: net.concat(x(2), x(3)),
    "mirror_pad": lambda net, x: net.op(
        "MIRROR_PAD", x(3, 4), net.rng.integers(3, size=(2, 2)), mode=net.rng.integers(2)
    ),
    "tile": lambda net, x: net.op("TILE", x(2, 3), net.rng.integers(1, 4, 2)),
    "reverse": lambda net, x: net.op("REVERSE_V2", x(2, 3, 4), [net.rng.integers(-3, 3)]),
    "broadcast": lambda net, x: net.op("BROADCAST_TO", x(3, 1), [2, 3, 4]),
    "depth": lambda net, x: net.op(
        "DEPTH_TO_SPACE", net.op("SPACE_TO_DEPTH", x(2, 4, 8, 3), blockSize=4), blockSize=2
    ),
    "update": lambda net, x: net.op("DYNAMIC_UPDATE_SLICE", x(4, 5), x(2, 3), net.rng.integers(-2, 6, 2)),
    "shape": lambda net, x: net.op("SHAPE", x(2, 3), dtype="int64", outType=4),
}
# LiteRT has no bool kernel for these.
NUMBERS_ONLY = ("blocks", "top_k", "split", "split_v", "pack", "mirror_pad", "depth")


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (kind, dtype)
        for kind in MOVES
        for dtype in ("int32", "float32", "bool")
        if dtype != "bool" or kind not in NUMBERS_ONLY
    ],
)
def test_values_of_any_type_are_moved_as_litert_moves_them(kind, dtype):
    for seed in range(12 if dtype == "int32" else 1):
        net = Net(seed)
        output = MOVES[kind](net, lambda *shape, net=net: net.input(*shape, dtype=dtype))
        layers.assert_exact(net, output, "reference", "numpy")


def small(net, dtype, *shape):
    x = net.input(*shape, dtype=dtype)
    x.feed = net.rng.integers(-9, 10, shape).astype(dtype)
    return x


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_counters_and_shapes_are_computed_exactly(dtype):
    net = Net()
    left, right = small(net, dtype, 9, 1), small(net, dtype, 7)
    outputs = [
        *(
            net.op(code, left, right, fusedActivationFunction=at)
            for code in ("ADD", "SUB", "MUL")
            for at in (0, 3)
        ),
        *(net.op(code, left, right) for code in ("MAXIMUM", "MINIMUM")),
        *(net.op(code, left, right, dtype="bool") for code in ("LESS", "EQUAL", "GREATER_EQUAL")),
        *(net.op(code, right, [0], keepDims=False) for code in ("SUM", "REDUCE_PROD", "REDUCE_MAX")),
    ]
    layers.assert_exact(net, outputs, "reference", "numpy")


def test_sizes_are_multiplied_by_segments():
    net = Net()
    products = net.op("UNSORTED_SEGMENT_PROD", small(net, "int32", 5, 2), [0, 3, -1, 3, 1], 4)
    layers.assert_exact(net, products, "reference", "numpy")


def test_truth_values_are_combined():
    net = Net()
    left, right = net.input(9, 1, dtype="bool"), net.input(7, dtype="bool")
    outputs = [net.op(code, left, right) for code in ("LOGICAL_AND", "LOGICAL_OR", "EQUAL", "NOT_EQUAL")]
    layers.assert_exact(net, [*outputs, net.op("LOGICAL_NOT", left)], "reference", "numpy")


CAST_TYPES = ("float32", "int64", "int32", "int16", "int8", "uint8", "bool")


@pytest.mark.parametrize("source", CAST_TYPES)
def test_casts(source):
    net = Net()
    x = net.input(200, dtype=source)
    # What a negative float becomes in an unsigned type is not defined.
    targets = [target for target in CAST_TYPES if (source, target) != ("float32", "uint8")]
    layers.assert_exact(net, [net.op("CAST", x, dtype=target) for target in targets], "reference", "numpy")


def test_a_float_beyond_an_integer_type_saturates():
    net = Net()
    x = net.input(4)
    x.feed = np.float32([1e20, -1e20, 40000, -40000])
    layers.assert_exact(net, [net.op("CAST", x, dtype=target) for target in ("int32", "int16")], "reference")


@pytest.mark.parametrize("code", ["ADD", "SUB", "MUL", "DIV", "POW", "SQUARED_DIFFERENCE"])
def test_overflow_and_division_by_zero_give_what_litert_gives(code):
    net = Net()
    left, right = net.input(5, 1), net.input(5)
    right.feed = np.float32([0, -1, 3e38, np.inf, -np.inf])
    left.feed = right.feed.reshape(5, 1)
    layers.assert_close(net, net.op(code, left, right), "reference")


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize("code", ["GATHER", "GATHER_ND", "EMBEDDING_LOOKUP", "SCATTER_ND"])
def test_an_index_out_of_range_is_an_error(code, index):
    net = Net()
    indices, table = net.input(1, dtype="int32"), net.random(4, 3)
    operands = {"EMBEDDING_LOOKUP": (indices, table), "SCATTER_ND": (indices, net.random(3), [4, 3])}
    content = net.build(net.op(code, *operands.get(code, (table, indices)), shape=(3,)))
    with pytest.raises(quantizer.ModelError, match=f"index {index} is outside an axis of 4"):
        quantizer.Runtime(content, "reference", strict=True).run([np.int32([index])])


def test_micro_rounding_is_refused_on_the_litert_device():
    net = Net()
    with pytest.raises(quantizer.OptionError, match="micro"):
        quantizer.Runtime(net.build(net.op("RELU", net.input(3))), "litert", rounding="micro")
