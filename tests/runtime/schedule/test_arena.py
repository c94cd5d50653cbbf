import numpy as np
import pytest

import quantizer
from tests.support.generated import schedules
from tests.support.judges import LiteRT
from tests.support.net import Net


def copies(net, *outputs):
    content = net.build(*outputs)
    (sample,) = net.samples(1)
    for actual, expected in zip(
        quantizer.Runtime(content).run(sample).values(),
        LiteRT(content, in_place=False).raw(sample),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    return sum(len(group.copies) for plan in schedules(content) for group in plan.groups)


def test_reshapes_contiguous_slices_and_outer_concatenations_copy_nothing():
    net = Net()
    x = net.input(4, 6)
    parts = net.op("RESHAPE", net.op("TANH", x), [2, 12]), net.dense(net.op("SLICE", x, [1, 0], [2, 6]), 12)
    assert copies(net, net.op("ABS", net.concat(*parts, axis=0)), parts[0]) == 0


@pytest.mark.parametrize(("axis", "expected"), [(0, 1), (1, 2)])
def test_a_tensor_can_lie_in_one_place_only_and_interleaved_parts_in_none(axis, expected):
    net = Net()
    part = net.op("TANH", net.input(4, 6))
    assert copies(net, net.concat(part, part, axis=axis)) == expected


def test_a_long_chain_needs_the_memory_of_two_tensors():
    net = Net()
    x = net.input(16, 16)
    for _ in range(10):
        x = net.dense(x, 16)
    (plan,) = schedules(net.build(x))
    assert plan.arena.size == plan.arena.live_peak == 2 * 16 * 16 * 4


def test_small_slices_do_not_keep_their_sources_alive():
    net = Net()
    x, firsts = net.input(64, 16), []
    for _ in range(8):
        x = net.dense(x, 16)
        firsts.append(net.op("SLICE", x, [0, 0], [1, 16]))
    (plan,) = schedules(net.build(net.concat(*firsts)))
    assert plan.arena.size <= 1.1 * 2 * 64 * 16 * 4
