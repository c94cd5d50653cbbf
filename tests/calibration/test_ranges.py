"""Each method against its definition, by the parameters that a pass-through model ends up with."""

import numpy as np
import pytest

from tests.support.judges import Parsed
from tests.support.net import Net
from tests.support.planning import best_result

RNG = np.random.default_rng(0)
SAMPLES = (RNG.standard_t(3, (100, 2000)) * RNG.uniform(0.5, 2, (100, 1))).astype(np.float32)


def quantized(samples, method):
    net = Net()
    return best_result(
        net.build(net.op("TANH", net.input(1, 2000))), samples, ranges=method, effort="fast"
    ).to_bytes()


def span(samples, method):
    scale, zero_point = Parsed(quantized(samples, method)).one("TANH").inputs[0].params
    return np.array([-128 - zero_point, 127 - zero_point]) * scale


def moving_average(values):
    average = values[0]
    for value in values[1:]:
        average = 0.9 * average + 0.1 * value
    return average


BATCHES = [SAMPLES[start : start + 16] for start in range(0, 100, 16)]
DEFINITIONS = {
    "minmax": [SAMPLES.min(), SAMPLES.max()],
    "percentile": np.percentile(SAMPLES, [0.01, 99.99]),
    "sample-percentile": [np.percentile(SAMPLES.min(1), 1), np.percentile(SAMPLES.max(1), 99)],
    "moving-average": [
        moving_average([b.min() for b in BATCHES]),
        moving_average([b.max() for b in BATCHES]),
    ],
}


@pytest.mark.parametrize("method", DEFINITIONS)
def test_the_range_follows_the_definition(method):
    expected, actual = DEFINITIONS[method], span(SAMPLES, method)
    assert np.ptp(actual) == pytest.approx(np.ptp(expected), rel=0.02 if method == "percentile" else 1e-5)
    np.testing.assert_allclose(actual, expected, atol=np.ptp(expected) / 80)


@pytest.mark.parametrize("method", DEFINITIONS)
def test_only_the_moving_average_depends_on_the_order(method):
    is_same = quantized(SAMPLES, method) == quantized(SAMPLES[::-1], method)
    assert is_same == (method != "moving-average")


def test_a_percentile_keeps_the_values_of_a_tensor_that_is_nearly_all_zero():
    samples = np.zeros((20, 2000), np.float32)
    samples[3, 5] = 4
    assert span(samples, "percentile")[1] == pytest.approx(4)
