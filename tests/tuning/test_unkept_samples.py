"""Calibration saw one sample far louder than all that were kept, and no method can tell what it needs."""

from dataclasses import replace

import numpy as np

from quantizer._algorithms.candidate import build
from quantizer._algorithms.cross_layer_equalization import equalize
from quantizer._algorithms.mse_clipping import clip_ranges
from tests.support.judges import Parsed
from tests.support.net import Net
from tests.support.tuning import candidate_of, uneven_block


def first_layers(method, net, model):
    """As calibrated, and after the method with and without the knowledge that samples are missing."""
    loud = [8 * x for x in net.samples(1, seed=2)[0]]
    candidate, context = candidate_of(model, [loud, *net.samples(600)])
    kept = [sample for sample in context.samples if sample.arrays is not loud]
    changed = [
        method(candidate, replace(context, samples=kept, saw_more=flag)).candidate for flag in (True, False)
    ]
    return [Parsed(bytes(build(each).content)).all("CONV_2D")[0] for each in (candidate, *changed)]


def test_its_range_is_not_clipped():
    net = Net()
    layers = first_layers(clip_ranges, net, net.build(net.conv(net.input(1, 32, 32, 1), 8)))
    plain, guarded, unguarded = (layer.output.scales[0] for layer in layers)
    assert guarded == plain > unguarded


def test_no_channel_is_stretched_far():
    plain, guarded, unguarded = (
        np.array(layer.inputs[1].scales) for layer in first_layers(equalize, *uneven_block())
    )
    assert (guarded / plain).max() < 3 < 10 < (unguarded / plain).max()
