"""Each core's inner loops, on layers of odd sizes. Every byte equals tflite-micro's."""

from functools import partial

import numpy as np
import pytest

import quantizer
from tests.support import layers
from tests.support.boards import assert_cases_hold, micro_case, quantized_case
from tests.support.net import RELU, SAME, Net


def with_int4_weights(net, dtype, rows=4, depth=37, channels=9):
    x = net.input(rows, depth, dtype=dtype, q=(0.1, 3))
    weights = net.const(net.rng.integers(-8, 8, (channels, depth)), "int4", q=(0.1, 0))
    bias = net.const(net.rng.integers(-999, 999, channels), q=(0.01, 0))
    return net.op("FULLY_CONNECTED", x, weights, bias, shape=(rows, channels), q=(0.4, -5), keepNumDims=False)


BUILDERS = [
    (with_int4_weights, "int8"),
    (partial(with_int4_weights, rows=1), "int8"),
    *[(layers.convolution, "int8")] * 2,
    *[(layers.depthwise, "int8")] * 2,
    *((build, "int16") for build in (layers.convolution, layers.depthwise, layers.fully_connected)),
    *((build, "int8") for build in (layers.fully_connected, layers.transposed, layers.broadcasting("ADD"))),
    *((layers.pool(code), "int8") for code in ("MAX_POOL_2D", "AVERAGE_POOL_2D")),
]


def random_case(seed, builders):
    net = Net(seed)
    outputs = [build(net, dtype) for build, dtype in builders]
    return micro_case(f"seed {seed}", net.build(*outputs), [layers.random_inputs(net)])


@pytest.mark.parametrize(
    ("seed", "cpu"), list(enumerate(["cortex-m0plus", "cortex-m4", "cortex-m55", "aarch64", "x86-64"]))
)
def test_random_layers(seed, cpu, tmp_path):
    assert_cases_hold(tmp_path, cpu, [random_case(seed, BUILDERS)])


@pytest.mark.parametrize(
    ("cpu", "float_abi"),
    [
        ("cortex-m7", None),
        ("cortex-m33", None),
        ("cortex-m85", None),
        ("cortex-m4", "soft"),
        ("cortex-m55", "soft"),
    ],
)
def test_the_other_cores_and_the_soft_float_abi(cpu, float_abi, tmp_path):
    to_int8 = layers.conversion("QUANTIZE", "float32", "int8")
    builders = [(layers.fully_connected, "int8"), (lambda net, _: to_int8(net), "int8")]
    assert_cases_hold(tmp_path, cpu, [random_case(7, builders)], float_abi)


def test_int4_weights_stay_two_to_a_byte():
    net = Net()
    content = net.build(with_int4_weights(net, "int8", depth=256, channels=64))
    assert quantizer.compile(content, "cortex-m4").flash_bytes < 0.6 * 256 * 64


def extreme_layer(net, code, weights, scales, bias, dtype="int8", activation=0):
    """Its input is at an end of its range everywhere, so the sums are as large as they get."""
    is_depthwise, zero_point = code == "DEPTHWISE_CONV_2D", 5 * (dtype == "int8")
    x = net.input(1, 2, 3, weights.shape[3], dtype=dtype, q=(1.0, zero_point))
    x.feed = np.resize(
        np.repeat(np.array([np.iinfo(dtype).min] * 5 + [np.iinfo(dtype).max], dtype), x.shape[3]), x.shape
    )
    operands = (
        net.const(weights, "int8", q=(scales, 0, 3 * is_depthwise)),
        net.const(bias, "int32" if dtype == "int8" else "int64", q=(scales,)),
    )
    options = {"padding": SAME, "strideH": 1, "strideW": 1, "fusedActivationFunction": activation}
    options |= {"depthMultiplier": 1} if is_depthwise else {}
    return net.op(code, x, *operands, dtype=dtype, q=(1.0, -zero_point), **options)


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
def test_layers_that_the_quick_arithmetic_cannot_hold(cpu, tmp_path):
    net = Net()
    signs = np.array([1, -1, 1, -1]).reshape(4, 1, 1, 1)
    dead = net.rng.integers(-127, 128, (4, 1, 1, 8))
    outputs = [
        extreme_layer(net, "CONV_2D", signs * np.full((4, 1, 1, 700), 127), [2.0**-17] * 4, [0, 1, 2, 3]),
        extreme_layer(net, "CONV_2D", np.tile([-128, -3], (4, 1, 1, 4)), [1e-3] * 4, [0, 9, -9, 99]),
        extreme_layer(net, "DEPTHWISE_CONV_2D", np.full((1, 2, 2, 3), -128), [1e-3] * 3, [0, 9, -9]),
        extreme_layer(
            net, "CONV_2D", dead, [1e-9, 3e-8, 0.002, 1e-12], [2**30, -(2**29), 5, 7], activation=RELU
        ),
        extreme_layer(
            net, "CONV_2D", signs * np.full((4, 1, 1, 700), 127), [1e-5] * 4, [0, 1, 2, 3], "int16"
        ),
    ]
    assert_cases_hold(
        tmp_path, cpu, [micro_case("extremes", net.build(*outputs), [layers.random_inputs(net)])]
    )


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
def test_narrow_windows_shared_weights_and_products_of_two_inputs(cpu, tmp_path):
    net = Net()
    x, weights, bias = net.input(1, 9, 7, 1), net.random(3, 5, 4, 1), net.random(3)
    heard = net.op("CONV_2D", x, weights, bias, padding=SAME, strideH=2, strideW=1)
    matrix, state = net.random(61, 61, scale=0.15), net.input(1, 61)
    for _ in range(6):
        state = net.op("FULLY_CONNECTED", state, matrix, net.random(61))
    scores = net.op("BATCH_MATMUL", net.input(2, 11, 3), net.input(1, 11, 6), adjX=True)
    (firmware,) = assert_cases_hold(tmp_path, cpu, [quantized_case("", net, [heard, state, scores])])
    assert firmware.flash_bytes < 5 * 61 * 61
