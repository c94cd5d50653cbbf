"""Outputs that overlap inputs, and layers in strips. The arena shrinks, and no byte changes."""

from dataclasses import replace

import pytest

import quantizer
from tests.support.boards import assert_cases_hold, quantized_case
from tests.support.net import RELU, SAME, VALID, Net


def depthwise(net, x, stride=1, padding=SAME):
    operands = net.random(1, 3, 3, x.shape[3], scale=0.3), net.random(x.shape[3])
    options = {"padding": padding, "strideH": stride, "strideW": stride, "depthMultiplier": 1}
    return net.op("DEPTHWISE_CONV_2D", x, *operands, **options)


def inverted_residuals(net):
    """The expanded image, of 41 x 21 x 27 bytes, is by far the largest."""
    x = net.conv(net.input(1, 41, 21, 3), 5, fusedActivationFunction=RELU)
    x = net.op("ADD", x, net.conv(depthwise(net, net.conv(x, 27, 1)), 5, 1))
    x = depthwise(net, net.op("PAD", x, [[0, 0], [1, 2], [2, 0], [0, 0]]), stride=2, padding=VALID)
    return net.conv(x, 6)


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m55"])
def test_layers_overlap_and_strips_save_more(cpu, tmp_path):
    net, expanded, residual = Net(), 41 * 21 * 27, 41 * 21 * 5
    case = quantized_case("whole", net, [inverted_residuals(net)])
    limit = expanded // 2
    whole, strips = assert_cases_hold(
        tmp_path, cpu, [case, replace(case, label="strips", options={"max_ram": limit})]
    )
    assert expanded + residual < whole.arena_bytes < 1.1 * (expanded + residual)
    assert strips.ram_bytes <= limit
    assert not any("PAD" in layer.operators for layer in whole.layers)


def test_a_pool_takes_each_row_as_it_is_made(tmp_path):
    net = Net()
    x = net.conv(net.input(1, 30, 22, 1), 16)
    x = net.pool("MAX_POOL_2D", net.op("MUL", x, net.op("LOGISTIC", x)), 3, padding=SAME)
    (firmware,) = assert_cases_hold(tmp_path, "cortex-m0plus", [quantized_case("pool", net, [x])])
    assert firmware.layers[0].operators == ["CONV_2D", "MUL", "MAX_POOL_2D"]  # The swish is one table.
    assert firmware.arena_bytes < 0.55 * 30 * 22 * 16


def test_joins_and_enlargements_grow_over_their_input(tmp_path):
    net = Net()
    x = net.op("RESIZE_NEAREST_NEIGHBOR", net.input(1, 9, 11, 21), [18, 22], alignCorners=False)
    x = net.op("PAD", net.concat(net.conv(x, 2), x), [[0, 0], [1, 0], [0, 1], [1, 0]])
    (firmware,) = assert_cases_hold(tmp_path, "cortex-m4", [quantized_case("joins", net, [x])])
    assert firmware.arena_bytes < 1.25 * 19 * 23 * 24


def test_a_limit_that_cannot_be_met_is_an_error_with_what_is_needed():
    net = Net()
    content = net.build(net.op("RELU", net.input(1, 1000, dtype="int8", q=(0.1, 0)), q=(0.2, 3)))
    needed = quantizer.compile(content, "cortex-m4")
    limits = {"max_ram": needed.ram_bytes, "max_flash": needed.flash_bytes}
    assert quantizer.compile(content, "cortex-m4", **limits).files == needed.files
    smallest = quantizer.compile(content, "cortex-m4", max_flash=needed.flash_bytes - 1)
    for option, limit in (("max_ram", needed.ram_bytes), ("max_flash", smallest.flash_bytes)):
        with pytest.raises(
            quantizer.ModelError, match=f"needs {limit:,} bytes of .* the limit of {limit - 1:,}"
        ):
            quantizer.compile(content, "cortex-m4", **{option: limit - 1})
