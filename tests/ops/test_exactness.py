"""The NumPy kernels against LiteRT's reference kernels, over random shapes and parameters."""

import numpy as np
import pytest

from tests.support import layers
from tests.support.net import Net


def function_of(code, gain=1.0, fixed=None, **options):
    def build(net):
        x, scale = layers.source(net, 2000, scale=10 ** net.rng.uniform(-2.3, -1))
        # A ratio of 1.5 in float32 is not quite 1.5 in float64, which shows how a kernel divides.
        ratio = 1.5 if net.rng.random() < 0.5 else net.rng.uniform(0.7, 2)
        q = fixed or (np.float32(scale) * gain / ratio, int(net.rng.integers(-128, 0)))
        return net.op(code, x, q=q, **options)

    return build


def prelu(net):
    x, scale = layers.source(net, 1, 20, 20, 5)
    slopes = net.const(layers.codes(net.rng, (1, 1, 5)), "int8", q=(1 / 256, 3))
    return net.op("PRELU", x, slopes, q=(np.float32(scale) / 1.5, 0))


def near_tie_product(net):
    (left, one), (right, other) = layers.source(net, 4000), layers.source(net, 4000)
    return net.op("MUL", left, right, q=(np.float32(one) * np.float32(other) * 64, 0))


def near_tie_dense(net):
    x, scale = layers.source(net, 500, 3)
    step = np.float32(net.rng.uniform(0.01, 0.1))
    weights = net.const(net.rng.integers(-3, 4, (8, 3)), "int8", q=(step,))
    return net.op("FULLY_CONNECTED", x, weights, None, q=(np.float32(scale) * step * 8, 0))


def mean(net):
    x, scale = layers.source(net, *net.rng.choice(layers.SIZES[:8], 4))
    axes = net.rng.choice(np.arange(-4, 4), net.rng.integers(1, 4))
    return net.op("MEAN", x, axes, q=layers.params(net.rng, scale / 2), keepDims=net.rng.integers(2))


def resize(net):
    q, mode = layers.params(net.rng), net.rng.integers(3)
    x = net.input(2, *net.rng.integers(1, 9, 2), 3, dtype="int8", q=q)
    size = net.rng.integers(1, 20, 2)
    return net.op("RESIZE_BILINEAR", x, size, q=q, alignCorners=mode == 1, halfPixelCenters=mode == 2)


def batch_matmul(net):
    (left, one), (right, other) = layers.source(net, 2, 1, 19, 19), layers.source(net, 3, 19, 19)
    q = (np.float32(one) * np.float32(other) * 512, 0)
    return net.op("BATCH_MATMUL", left, right, q=q, adjX=net.rng.integers(2), adjY=net.rng.integers(2))


KINDS = {
    **layers.GENERATED,
    **{code: layers.broadcasting(code) for code in ("SUB", "MUL", "SQUARED_DIFFERENCE")},
    **{
        code: function_of(code)
        for code in ("RELU", "RELU6", "RELU_N1_TO_1", "ABS", "HARD_SWISH", "EXP", "GELU")
    },
    "approximate_gelu": function_of("GELU", approximate=True),
    "leaky_relu": function_of("LEAKY_RELU", alpha=0.25),
    "steep_leaky_relu": function_of("LEAKY_RELU", alpha=1 / 3),
    "logistic": function_of("LOGISTIC", fixed=(1 / 256, -128)),
    "tanh": function_of("TANH", fixed=(1 / 128, 0)),
    "transposed": layers.transposed,
    **{
        build.__name__: build
        for build in (prelu, near_tie_product, near_tie_dense, mean, resize, batch_matmul)
    },
}


@pytest.mark.parametrize("kind", KINDS)
def test_numpy_kernels_are_bit_exact(kind):
    for seed in range(40):
        net = Net(seed)
        layers.assert_exact(net, KINDS[kind](net), "reference", "numpy")
