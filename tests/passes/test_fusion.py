import numpy as np
import pytest

from tests.support.net import RELU, SAME, Net
from tests.support.rewriting import optimized

WINDOW = {"padding": SAME, "strideW": 1, "strideH": 1}
LAYERS = {
    "CONV_2D": lambda net, x: net.conv(x, 4, scale=5),
    "DEPTHWISE_CONV_2D": lambda net, x: net.op(
        "DEPTHWISE_CONV_2D", x, net.random(1, 3, 3, 4), net.random(4), **WINDOW
    ),
    "TRANSPOSE_CONV": lambda net, x: net.op(
        "TRANSPOSE_CONV", [1, 4, 4, 4], net.random(4, 3, 3, 4), x, **WINDOW
    ),
    "FULLY_CONNECTED": lambda net, x: net.op("FULLY_CONNECTED", x, net.random(4, 4), None, keepNumDims=True),
}


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def x(net):
    return net.input(1, 4, 4, 4)


@pytest.mark.parametrize("activation", ["RELU", "RELU6"])
@pytest.mark.parametrize("code", LAYERS)
def test_scale_shift_and_activation_go_into_the_layer(net, x, code, activation):
    scaled = net.op("MUL", net.random(1, 1, 4), LAYERS[code](net, x))
    shifted = net.op("SUB", net.op("ADD", scaled, net.random(4)), 0.5)
    # The GPU delegate takes no TRANSPOSE_CONV of version 4, which an activation calls for.
    assert optimized(net, net.op(activation, shifted)).names == [
        code,
        *[activation] * (code == "TRANSPOSE_CONV"),
    ]


def test_an_activation_goes_into_an_add(net, x):
    assert optimized(net, net.op("RELU", net.op("ADD", x, x))).names == ["ADD"]


def test_a_constant_of_higher_rank_leaves_a_reshape(net):
    scaled = net.op("MUL", net.dense(net.input(3, 4), 5), net.random(1, 1, 5))
    assert optimized(net, scaled).names == ["FULLY_CONNECTED", "RESHAPE"]


@pytest.mark.parametrize(
    "obstacle", ["activation", "second consumer", "spatial constant", "reversed", "mask"]
)
def test_what_would_change_the_result_or_hide_a_mask_is_not_fused(net, x, obstacle):
    layer = net.conv(x, 4, fusedActivationFunction=RELU if obstacle == "activation" else 0)
    constant = {"spatial constant": net.random(4, 1), "mask": [0, 0, -1e9, 0]}.get(obstacle, net.random(4))
    result = net.op("SUB", constant, layer) if obstacle == "reversed" else net.op("ADD", layer, constant)
    assert len(optimized(net, result, *[layer] * (obstacle == "second consumer")).names) == 2


def test_shared_weights_are_not_copied(net, x):
    weights = net.random(4, 4)
    first, second = (net.op("FULLY_CONNECTED", x, weights, None) for _ in range(2))
    assert "MUL" in optimized(net, net.op("MUL", first, 2.0), second).names


@pytest.mark.parametrize("form", ["float16", "hybrid"])
def test_no_value_is_folded_into_a_compressed_weight(net, x, form):
    values = net.rng.integers(-127, 128, (4, 4))
    if form == "hybrid":
        weights = net.const(values, "int8", q=(0.01,))
    else:
        weights = net.op("DEQUANTIZE", net.const(values, "float16"), dtype="float32")
    parsed = optimized(net, net.op("MUL", net.op("FULLY_CONNECTED", x, weights, None), 2.0))
    (stored,) = [tensor for tensor in parsed.tensors if tensor.shape == (4, 4) and tensor.data]
    assert "MUL" in parsed.names
    np.testing.assert_array_equal(stored.value, values)


def test_the_fused_layer_takes_the_name_of_the_value_that_it_now_computes(net, x):
    result = net.op("TANH", net.op("RELU", net.op("MUL", net.conv(x, 4, name="raw"), 2.0), name="active"))
    assert optimized(net, result).one("CONV_2D").output.name == "active"


@pytest.mark.parametrize(
    ("op", "shape", "is_fused"),
    [("ADD", (2, 3), True), ("MUL", (2, 1), True), ("SUB", (3,), True), ("ADD", (5, 1, 3), False)],
)
def test_arithmetic_is_fused_through_a_reshape_if_it_follows_the_channels(op, shape, is_fused):
    net = Net()
    heads = net.op("RESHAPE", net.dense(net.input(1, 5, 4), 6), [1, 5, 2, 3])
    result = optimized(net, net.op("RELU", net.op(op, heads, net.random(*shape))))
    assert result.names == ["FULLY_CONNECTED", "RESHAPE", *[op] * (not is_fused)]
