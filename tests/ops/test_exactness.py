"""The NumPy kernels against LiteRT's reference kernels and tflite-micro, with random shapes and scales."""

from functools import partial

import numpy as np
import pytest

import quantizer
from tests.support import layers
from tests.support.judges import BUILTIN, REFERENCE, LiteRT
from tests.support.layers import SIGNED_UNIT_INTERVAL, UNIT_INTERVAL, encoding
from tests.support.net import Net

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SEEDS = range(6)


def function_of(code, fixed=None, is_rescaled=True, takes_negatives=True, **options):
    def build(net, dtype="int8"):
        scale, zero_point = layers.params(net.rng, 10 ** net.rng.uniform(-2.3, -1))
        x = net.input(2000, dtype=dtype, q=encoding(dtype, scale, zero_point))
        if dtype != "float32" and not takes_negatives:
            x.feed = np.maximum(layers.codes(net.rng, x.shape, dtype), zero_point if dtype == "int8" else 0)
        # A ratio of 1.5 in float32 is not quite 1.5 in float64, which shows how a kernel divides.
        ratio = 1.5 if net.rng.random() < 0.5 else net.rng.uniform(0.7, 2)
        q = (
            (np.float32(scale) / ratio, int(net.rng.integers(-128, 0)))
            if is_rescaled
            else (scale, zero_point)
        )
        return net.op(code, x, shape=x.shape, q=fixed[dtype] if fixed else encoding(dtype, *q), **options)

    return build


def of_rows(code, fixed, **options):
    def build(net, dtype="int8"):
        x, _ = layers.source(net, 60, net.rng.choice([*layers.SIZES, 100, 500]), dtype=dtype)
        return net.op(code, x, q=fixed if dtype == "int8" else None, **options)

    return build


def prelu(net, dtype="int8"):
    x, scale = layers.source(net, 1, 20, 20, 5, dtype=dtype)
    slopes = net.const(layers.values(net.rng, (1, 1, 5), dtype), dtype, q=encoding(dtype, 1 / 256, 3))
    return net.op("PRELU", x, slopes, q=encoding(dtype, np.float32(scale) / 1.5))


def near_tie_product(net, dtype="int8"):
    (left, one), (right, other) = (layers.source(net, 4000, dtype=dtype) for _ in range(2))
    return net.op("MUL", left, right, q=encoding(dtype, np.float32(one) * np.float32(other) * 64))


def near_tie_dense(net, dtype="int8"):
    x, scale = layers.source(net, 500, 3)
    step = np.float32(net.rng.uniform(0.01, 0.1))
    weights = net.const(net.rng.integers(-3, 4, (8, 3)), "int8", q=(step,))
    return net.op("FULLY_CONNECTED", x, weights, None, q=(np.float32(scale) * step * 8, 0))


def long_sum(code, by_shifts=False):
    def build(net, dtype="int8"):
        scales = 10 ** net.rng.uniform(-2.5, -1.5, 3)
        if by_shifts:
            scales = 2.0 ** np.append(net.rng.permutation([-4, net.rng.integers(-9, -3)]), -4)
        left, right = (net.input(4000, dtype=dtype, q=encoding(dtype, scale)) for scale in scales[:2])
        options = {"potScaleInt16": by_shifts, "fusedActivationFunction": net.rng.integers(2)}
        return net.op(code, left, right, q=encoding(dtype, scales[2]), **options)

    return build


def comparison(code):
    def build(net, dtype="int8"):
        scale = 10 ** net.rng.uniform(-3, -0.5)
        left, _ = layers.source(net, 200, 1, scale=scale, dtype=dtype)
        right, _ = layers.source(net, 200, scale=scale * net.rng.choice([1, 0.7, 1.5]), dtype=dtype)
        return net.op(code, left, right, dtype="bool")

    return build


def product(net, dtype="int8"):
    x, scale = layers.source(net, 2, 40, 2, dtype=dtype)
    axes = [[0], [-1], [2, 0]][net.rng.integers(3)]
    q = layers.params(net.rng, (100 * scale) ** (2 * len(axes)) / 100, dtype)
    return net.op("REDUCE_PROD", x, axes, q=q, keepDims=net.rng.integers(2))


def position(code):
    def build(net, dtype="int8"):
        x, _ = layers.source(net, 5, 90, 7, dtype=dtype)
        return net.op(code, x, net.rng.integers(-3, 3), dtype="int32", outputType=2)

    return build


def without_bias(build_layer, bias_type):
    """The options still name a type for the bias, which may decide the width of the sums."""

    def build(net, dtype):
        output = build_layer(net, dtype, bias=bias_type)
        net.graph.operators[-1].inputs.pop()
        return output

    return build


def untyped(build_layer):
    """Older files do not name the type of the bias in the options."""

    def build(net, dtype):
        output = build_layer(net, dtype)
        net.graph.operators[-1].builtinOptions.quantizedBiasType = 0
        return output

    return build


LAYERS = {
    "conv": layers.convolution,
    "depthwise": layers.depthwise,
    "transposed": layers.transposed,
    "fully_connected": layers.fully_connected,
}
IN_EVERY_TYPE = {
    **LAYERS,
    **{f"computed_{name}": partial(build, computed=True) for name, build in LAYERS.items()},
    **{f"unbiased_{name}": partial(LAYERS[name], bias=None) for name in ("transposed", "fully_connected")},
    **{code: layers.broadcasting(code) for code in ("ADD", "SUB", "MUL")},
    **{f"long_{code}": long_sum(code) for code in ("ADD", "SUB")},
    **{code: layers.pool(code) for code in ("MAX_POOL_2D", "AVERAGE_POOL_2D")},
    **{code: function_of(code) for code in ("RELU", "RELU6", "ABS", "EXP", "LOG")},
    **{code: function_of(code, takes_negatives=False) for code in ("SQRT", "RSQRT")},
    **{code: layers.reduction(code, keeps_params=True) for code in ("REDUCE_MAX", "REDUCE_MIN")},
    "unscaled_relu6": function_of("RELU6", is_rescaled=False),
    "leaky_relu": function_of("LEAKY_RELU", alpha=0.25),
    "steep_leaky_relu": function_of("LEAKY_RELU", alpha=1 / 3),
    "LOGISTIC": function_of("LOGISTIC", UNIT_INTERVAL),
    "TANH": function_of("TANH", SIGNED_UNIT_INTERVAL),
    "SOFTMAX": layers.softmax,
    "MEAN": layers.mean,
    "SUM": layers.reduction("SUM"),
    "REDUCE_PROD": product,
    "BATCH_MATMUL": layers.batch_matmul,
    "bilinear": layers.resize,
    "nearest": partial(layers.resize, code="RESIZE_NEAREST_NEIGHBOR"),
    "near_tie_product": near_tie_product,
}
NOT_IN_INT16 = {
    **{code: function_of(code) for code in ("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "GELU")},
    **{
        code: comparison(code)
        for code in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    },
    **{code: position(code) for code in ("ARG_MAX", "ARG_MIN")},
    "approximate_gelu": function_of("GELU", approximate=True),
    "SQUARED_DIFFERENCE": layers.broadcasting("SQUARED_DIFFERENCE"),
    "LOG_SOFTMAX": of_rows("LOG_SOFTMAX", (1 / 16, 127)),
    "L2_NORMALIZATION": of_rows("L2_NORMALIZATION", (1 / 128, 0), fusedActivationFunction=0),
    "PRELU": prelu,
}
CONVERSIONS = {
    name: lambda net, dtype, build=build: build(net)
    for name, build in layers.GENERATED.items()
    if "_to_" in name
}
KINDS = {
    "int8": {**IN_EVERY_TYPE, **NOT_IN_INT16, **CONVERSIONS, "near_tie_dense": near_tie_dense},
    "int16": {
        **IN_EVERY_TYPE,
        **{f"shifting_{code}": long_sum(code, by_shifts=True) for code in ("ADD", "SUB")},
        **{
            f"int32_bias_{name}": partial(LAYERS[name], bias="int32")
            for name in LAYERS
            if name != "depthwise"
        },
        "unbiased_depthwise": partial(layers.depthwise, bias=None),
        "untyped_unbiased_conv": untyped(without_bias(layers.convolution, "int64")),
        **{f"untyped_{name}": untyped(LAYERS[name]) for name in ("transposed", "fully_connected")},
        "unbiased_conv": without_bias(layers.convolution, "int64"),
        **{
            f"unbiased_int32_{name}": without_bias(LAYERS[name], "int32")
            for name in LAYERS
            if name != "depthwise"
        },
    },
    "float32": {
        **IN_EVERY_TYPE,
        **NOT_IN_INT16,
        **{
            code: function_of(code)
            for code in ("NEG", "SQUARE", "SIN", "COS", "FLOOR", "CEIL", "ROUND", "ELU")
        },
        **{code: layers.broadcasting(code) for code in ("DIV", "POW")},
    },
}
# What a judge lacks or gets wrong, as kinds or as a type with a kind.
NOT_IN_LITERT = {"SUM", "untyped_unbiased_conv", "unbiased_conv", "unbiased_int32_conv"}
NOT_IN_MICRO = {
    *(
        "RELU6",
        "RELU_N1_TO_1",
        "RELU_0_TO_1",
        "EXP",
        "LOG",
        "SQRT",
        "GELU",
        "approximate_gelu",
        "REDUCE_PROD",
    ),
    *("float_to_uint8", "int32_bias_transposed"),
    *(("int16", kind) for kind in ("REDUCE_MAX", "REDUCE_MIN", "bilinear")),
}


def cases(left_out):
    pairs = ((dtype, kind) for dtype in ("int8", "int16") for kind in KINDS[dtype])
    return [pair for pair in pairs if pair not in left_out and pair[1] not in left_out]


@pytest.mark.parametrize(("dtype", "kind"), cases(NOT_IN_LITERT))
def test_numpy_kernels_are_bit_exact(dtype, kind):
    for seed in SEEDS:
        net = Net(seed)
        layers.assert_exact(net, KINDS[dtype][kind](net, dtype), "reference", "numpy")


@pytest.mark.parametrize(("dtype", "kind"), cases(NOT_IN_MICRO))
def test_micro_rounding_is_bit_exact(dtype, kind):
    for seed in SEEDS:
        net = Net(seed)
        layers.assert_exact(net, KINDS[dtype][kind](net, dtype), "reference", "numpy", rounding="micro")


@pytest.mark.parametrize("kind", KINDS["float32"])
def test_float_kernels_are_close(kind):
    resolver = (
        BUILTIN if kind in ("CEIL", "ROUND", "ELU") else REFERENCE
    )  # LiteRT 2.3 has no reference for these.
    for seed in SEEDS[:4]:
        net = Net(seed)
        layers.assert_close(
            net, KINDS["float32"][kind](net, "float32"), "reference", "numpy", resolver=resolver
        )


CURVES = {
    "LOGISTIC": UNIT_INTERVAL,
    "TANH": SIGNED_UNIT_INTERVAL,
    "EXP": None,
    "LOG": None,
    "SQRT": None,
    "RSQRT": None,
}


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize(
    ("code", "rounding"),
    [*((code, "reference") for code in CURVES), *((code, "micro") for code in ("LOGISTIC", "TANH", "RSQRT"))],
)
def test_curves_are_exact_for_every_code(code, rounding, dtype):
    limits = np.iinfo(dtype)
    codes = np.arange(0 if "SQRT" in code else limits.min, limits.max + 1).astype(dtype)
    # In int16, the scales near 1/16 and 1/8 take a path of their own.
    for scale in (1e-4, 0.003, 0.021, 1 / 16, 1.0005 / 16, 1 / 8, 0.9995 / 8, 0.37):
        reach = 127 * scale
        largest = {"EXP": np.exp(min(reach, 5)), "SQRT": reach**0.5, "RSQRT": scale**-0.5}.get(code, 8)
        net = Net()
        x = net.input(codes.size, dtype=dtype, q=encoding(dtype, scale))
        x.feed = codes
        q = CURVES[code][dtype] if CURVES[code] else encoding(dtype, largest / 127)
        layers.assert_exact(net, net.op(code, x, q=q), "reference", rounding=rounding)


@pytest.mark.parametrize("width", [600, 5000, 70000])
@pytest.mark.parametrize("code", ["SOFTMAX", "LOG_SOFTMAX"])
def test_wide_flat_rows_are_within_a_step_of_the_builtin_kernel(code, width):
    net = Net()
    x = net.input(2, width, dtype="int8", q=(0.03, 0))
    q, options = (UNIT_INTERVAL["int8"], {"beta": 1.0}) if code == "SOFTMAX" else ((1 / 16, 127), {})
    content = net.build(net.op(code, x, q=q, **options))
    logits = net.rng.integers(3, size=x.shape).astype(np.int8)
    logits[1, 0] = 127
    (actual,) = quantizer.Runtime(content, "reference", strict=True).run([logits]).values()
    assert np.abs(actual.astype(int) - LiteRT(content, BUILTIN).raw([logits])[0]).max() <= 1
