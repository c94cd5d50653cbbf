"""Files whose channels were equalized, here by hand, against the model from before."""

import numpy as np
import pytest

import quantizer
from tests.support.net import RELU, SAME, Net

GAINS = np.geomspace(1, 30, 8)


def model(gain_out=1.0, gain_in=1.0):
    """The channels are uneven by GAINS. They go through a pool, a TRANSPOSE and a RESHAPE."""
    net = Net()
    factors = gain_out / GAINS
    weights, bias = net.rng.normal(size=(8, 3, 3, 3)) * factors[:, None, None, None], net.rng.normal(size=8)
    window = {"padding": SAME, "strideW": 1, "strideH": 1, "fusedActivationFunction": RELU}
    x = net.op("CONV_2D", net.input(1, 4, 4, 3), weights, bias * factors, name="conv", **window)
    x = net.op("TRANSPOSE", net.pool("MAX_POOL_2D", x, name="pool"), [0, 3, 1, 2], name="turned")
    x = net.op("RESHAPE", x, [1, 32], name="flat")
    weights = net.rng.normal(size=(10, 32)) * np.repeat(GAINS / gain_in, 4)
    dense = net.op("FULLY_CONNECTED", x, weights, None, name="dense")
    # With a second reader, the TRANSPOSE cannot be folded into the weights.
    return net.build(dense, net.op("FULLY_CONNECTED", x, weights[:2] / 99, None)), net.samples(16)


def layers_of(float_model, source, **options):
    content = quantizer.quantize(source, SAMPLES, effort="fast", min_sqnr=-50, **options).to_bytes()
    (figures,) = quantizer.compare(float_model, content, SAMPLES, device="litert").models
    return {layer.float_name: layer for layer in figures.layers}


ORIGINAL, SAMPLES = model()


def test_the_figures_are_those_against_the_equalized_float_model():
    equalized = model(GAINS, GAINS)[0]
    found, known = layers_of(ORIGINAL, equalized), layers_of(equalized, equalized)
    assert found.keys() == known.keys()
    for name in ("conv", "pool", "turned", "flat", "dense"):
        assert found[name].accumulated_sqnr_db == pytest.approx(known[name].accumulated_sqnr_db, abs=2)
        assert found[name].clipped == pytest.approx(known[name].clipped, abs=0.2)
    for name in ("conv", "dense"):
        assert found[name].effect_db == pytest.approx(known[name].effect_db, abs=1)


@pytest.mark.parametrize("fault", [2.0, GAINS], ids=["whole", "by channel"])
def test_factors_that_nothing_takes_back_are_a_fault(fault):
    layers = layers_of(ORIGINAL, model(gain_out=fault)[0])
    assert (next(iter(layers)), layers["conv"].cause) == ("conv", "weights")
    assert layers["conv"].effect_db < 1 < 20 < layers["dense"].weights_effect_db


def test_a_layer_that_became_several_operators_is_matched():
    net = Net()
    x = net.op("HARD_SWISH", net.conv(net.input(1, 4, 4, 3), 4), name="swish")
    content = net.build(net.conv(x, 4))
    swish = layers_of(content, content, target="edgetpu")["swish"]
    assert (swish.operator, swish.own_sqnr_db > 35, swish.weights_effect_db > 35) == ("MUL", True, True)
