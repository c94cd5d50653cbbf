import numpy as np
import pytest

from quantizer._algorithms.bias_correction import BIAS_CORRECTION
from quantizer._algorithms.cross_layer_equalization import equalize
from tests.ops.test_operators import ROWS
from tests.support.judges import worst_sqnr
from tests.support.net import RELU, Net
from tests.support.tuning import candidate_of, in_float, unevenness


class BehindLayers(Net):
    """Each float input goes through a layer with uneven channels."""

    def input(self, *shape, dtype="float32", **fields):
        x = super().input(*shape, dtype=dtype, **fields)
        if dtype != "float32" or not shape:
            return x
        weights = self.rng.normal(size=(shape[-1], shape[-1])) * unevenness(shape[-1])[:, None] / 8
        return self.op("FULLY_CONNECTED", x, weights, np.zeros(shape[-1]), keepNumDims=True)


def check(net, model, samples=None):
    samples = samples or net.samples(6)
    candidate, context = candidate_of(model, samples)
    equalized = equalize(candidate, context).candidate
    assert worst_sqnr(model, in_float(equalized or candidate), samples[:3]) > 90
    return equalized, context


@pytest.mark.parametrize("name", ROWS)
def test_no_operator_between_two_layers_is_changed_by_the_factors(name):
    net = BehindLayers()
    results = ROWS[name][1](net)
    results = results if isinstance(results, list) else [results]
    check(net, net.build(*(net.dense(x, 3) if x.dtype == "float32" and x.shape else x for x in results)))


def test_padding_that_has_had_a_constant_added_is_not_scaled():
    net = BehindLayers()
    padded = net.op("ADD", net.op("PAD", net.input(4, 3), [[0, 0], [3, 0]]), 0.5)
    equalized, _ = check(net, net.build(net.dense(net.op("ADD", padded, net.input(4, 6)), 2)))
    assert equalized


def test_the_factors_pass_a_reshape_to_a_computed_shape():
    net = BehindLayers()
    x = net.op("RELU", net.input(2, 3, 6))
    shape = net.op("GATHER", net.op("SHAPE", x, dtype="int32", outType=2), [1, 0, 2], axis=0)
    equalized, _ = check(net, net.build(net.dense(net.op("RESHAPE", x, shape, shape=(3, 2, 6)), 2)))
    assert equalized


def test_an_empty_constant_is_no_obstacle():
    net = BehindLayers()
    total = net.dense(net.dense(net.input(1, 6), 6, fusedActivationFunction=RELU), 1)
    scalar = net.op("RESHAPE", total, net.tensor((0,), "int32"), shape=())
    equalized, context = check(net, net.build(scalar))
    fitted, skipped = BIAS_CORRECTION.apply(equalized, context)
    assert fitted and not skipped
