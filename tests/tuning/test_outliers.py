"""Loud neurons get a branch, and outliers move into the weights without a float operator."""

import numpy as np
import pytest

import quantizer
from quantizer._algorithms.candidate import build
from quantizer._algorithms.cross_layer_equalization import CROSS_LAYER_EQUALIZATION
from quantizer._algorithms.outlier_neurons import split_outliers
from quantizer._algorithms.smoothquant import SMOOTHQUANT
from quantizer._pipeline import tuning
from quantizer._pipeline.settings import choose_settings
from tests.support.judges import BUILTIN, REFERENCE, Parsed, worst_sqnr
from tests.support.net import Net
from tests.support.tuning import candidate_of, in_float, loud_neurons, transformer


@pytest.mark.parametrize("is_gated", [False, True])
def test_the_branches_add_up_to_the_block(is_gated):
    net = Net()
    model, samples = net.build(loud_neurons(net, net.input(1, 8, 16), is_gated)), net.samples(30)
    before, context = candidate_of(model, samples, choose_settings(fallback="int16"))
    after = split_outliers(before, context).candidate
    assert worst_sqnr(model, in_float(after), samples) > 90
    old, new = (bytes(build(each).content) for each in (before, after))
    assert Parsed(new).reading("float32") == []
    assert worst_sqnr(model, new, samples, (BUILTIN, REFERENCE)) > worst_sqnr(model, old, samples) + 6


def test_even_neurons_get_no_branch():
    net = Net()
    model = net.build(net.dense(net.op("GELU", net.dense(net.input(1, 8, 16), 256)), 16))
    assert split_outliers(*candidate_of(model, net.samples())).candidate is None


@pytest.fixture
def smoothing_alone(monkeypatch):
    monkeypatch.setattr(tuning, "ALGORITHMS", [CROSS_LAYER_EQUALIZATION, SMOOTHQUANT])


def test_smoothquant_needs_no_float(smoothing_alone):
    net, model = transformer()
    result = quantizer.quantize(model, net.samples(40), fallback="int16")
    (gain,) = (each.gain_db for each in result.report.methods if each.name == "SmoothQuant" and each.is_kept)
    assert gain > 3 and Parsed(result.to_bytes()).reading("float32") == []
    assert worst_sqnr(model, result.to_bytes(), net.samples(seed=7), (BUILTIN, REFERENCE)) > 20


@pytest.mark.parametrize("options", [{"fallback": "int16"}, {"fallback": "float"}, {"scheme": "dynamic"}])
def test_factors_go_into_the_scale_of_a_normalization(options, smoothing_alone):
    net, gains = Net(), np.where(np.arange(16) == 3, 100, 1.0)
    x = net.op("ADD", net.op("MUL", net.layer_norm(net.input(1, 8, 16)), gains), 0.1 * gains)
    model = net.build(net.op("FULLY_CONNECTED", x, net.rng.normal(size=(16, 16)) / gains, np.zeros(16)))
    content = quantizer.quantize(model, net.samples(40), **options).to_bytes()
    assert Parsed(content).names.count("MUL") <= 3  # The square, and by the root and the scale.
    assert worst_sqnr(model, content, net.samples(seed=7)) > 28
