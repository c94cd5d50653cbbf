"""ONE's two range modes, against values worked out by hand from its definitions."""

import numpy as np
import pytest

import quantizer
from quantizer._data import Sample
from quantizer._graph import entry_points
from tests.support.net import Net
from tests.support.planning import calibrate

LOWEST = np.finfo(np.float32).min


def chosen(rows, method):
    """The range of a tensor inside the model, which is twice the input."""
    net = Net()
    x = net.input(1, len(rows[0]))
    model = quantizer.load(net.build(net.op("TANH", net.op("ADD", x, x, name="twice"))))._file.module
    samples = [Sample("", entry_points(model)[0], [np.float32([row]) / 2]) for row in rows]
    return {tensor.name: each.chosen for tensor, each in calibrate(model, samples, method).items()}["twice"]


def test_sample_percentile_interpolates_between_the_extremes_of_samples():
    # Of 51 sorted values, the 1st percentile lies midway between the first two.
    rows = [[-1, 0, 1]] * 49 + [[-3, 0, 21], [-9, 0, 5]]
    assert chosen(rows, "sample-percentile") == pytest.approx((-6, 13))


def test_moving_average_starts_at_the_first_batch_and_counts_a_short_last_one():
    first, second, third = [[-1, 1]] * 15 + [[-2, 10]], [[-12, 20]] + [[0, 0]] * 15, [[-1, 31], [-23, 0]]
    assert chosen(first, "moving-average") == pytest.approx((-2, 10))
    assert chosen(first + second, "moving-average") == pytest.approx((-3, 11))
    assert chosen(first + second + third, "moving-average") == pytest.approx((-5, 13))


@pytest.mark.parametrize("method", ["sample-percentile", "moving-average"])
def test_nan_and_the_lowest_float_are_skipped(method):
    assert chosen([[np.nan, -2, LOWEST, 3]], method) == (-2, 3)
    assert chosen([[np.nan, np.nan], [-2, 3], [LOWEST, LOWEST]], method) == (-2, 3)
