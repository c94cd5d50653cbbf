"""Models on which plain int8 does badly, and what the accuracy methods need to work on them."""

import numpy as np

from quantizer._algorithms.candidate import Candidate
from quantizer._data import Sample
from quantizer._formats import write_model
from quantizer._graph import entry_points
from quantizer._tuning.holdout import split
from quantizer._tuning.scorer import HoldoutScorer
from tests.support.net import RELU, SAME, Net
from tests.support.planning import calibrated


def candidate_of(model, samples, settings=None):
    graphs, plan = calibrated(model, samples, settings)
    (entry,) = entry_points(graphs)
    parts = split([Sample("", entry, arrays) for arrays in samples])
    return Candidate(graphs, plan), HoldoutScorer(graphs, parts).context()


def in_float(candidate):
    return bytes(write_model(candidate.model))


def unevenness(count):
    """Channel gains over a range of 30 to 1, as folded batch normalizations leave them."""
    return np.geomspace(1 / 6, 5, count)


def conv(net, x, gains, undo=1.0, size=1, **options):
    """`gains` scale the output channels, and `undo` is what scaled those of the input."""
    weights = net.rng.normal(0, (size * size * x.shape[3]) ** -0.5, (len(gains), size, size, x.shape[3]))
    operands = weights * gains[:, None, None, None] / undo, net.rng.normal(0, 0.1, len(gains)) * gains
    return net.op("CONV_2D", x, *operands, **{"padding": SAME, "strideW": 1, "strideH": 1} | options)


def depthwise(net, x, size=3, multiplier=1, **options):
    channels = x.shape[3] * multiplier
    operands = net.random(1, size, size, channels, scale=1 / size), np.zeros(channels)
    defaults = {"padding": SAME, "strideW": 1, "strideH": 1, "depthMultiplier": multiplier}
    return net.op("DEPTHWISE_CONV_2D", x, *operands, **defaults | options)


def uneven_block(activation=None, seed=0):
    """CONV -> activation -> DEPTHWISE -> CONV, with uneven channels in between."""
    net, gains = Net(seed), unevenness(12)
    x = conv(net, net.input(1, 6, 6, 4), gains, fusedActivationFunction=0 if activation else RELU)
    x = depthwise(net, activation(net, x) if activation else x)
    return net, net.build(conv(net, x, np.ones(5), undo=gains))


def transformer(seed=0):
    """Two blocks, whose residual stream has one channel that is far larger than the rest."""
    net, is_outlier = Net(seed), np.arange(16) == 3

    def dense(x, channels, gains=1.0, bias=0.0):
        weights = net.rng.normal(0, x.shape[-1] ** -0.5, (channels, x.shape[-1])) * gains
        return net.op("FULLY_CONNECTED", x, weights, bias * np.ones(channels), keepNumDims=True)

    def normalized(x, channels):
        return dense(net.layer_norm(x), channels, gains=np.where(is_outlier, 0.1, 10))

    x = dense(net.input(1, 6, 8), 16, bias=60 * is_outlier)
    for _ in range(2):
        x = net.op("ADD", x, dense(net.op("TANH", normalized(x, 24)), 16, bias=20 * is_outlier))
    return net, net.build(normalized(x, 4))


def loud_neurons(net, x, is_gated=False):
    """A feed-forward block. Two of its neurons are 50 times as loud as the rest, and matter no more."""
    gains = np.where(np.arange(256) % 128 == 7, 50, 1.0)
    first = net.op(
        "FULLY_CONNECTED", x, net.rng.normal(0, 0.25, (256, 16)) * gains[:, None], None, keepNumDims=True
    )
    hidden = net.op("MUL", net.op("GELU", first), net.dense(x, 256)) if is_gated else net.op("GELU", first)
    return net.op("FULLY_CONNECTED", hidden, net.rng.normal(0, 0.1, (16, 256)) / gains, np.ones(16) / 10)


def single(layer, *shape):
    net = Net()
    return net, net.build(layer(net, net.input(*shape)))


def correlated(net, x):
    """Its features repeat each other, so GPTQ can cancel their errors."""
    return net.dense(net.op("TILE", x, [1, 16]), 32)
