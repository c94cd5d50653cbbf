"""Each rewrite keeps what the float model computes, and makes the quantized one better."""

import numpy as np
import pytest

from quantizer._algorithms.candidate import build
from quantizer._algorithms.cross_layer_equalization import equalize
from quantizer._algorithms.gated_activations import open_gates
from quantizer._algorithms.pool_scales import free_pools
from quantizer._algorithms.residual_streams import raise_residuals
from quantizer._algorithms.smoothquant import open_borders
from tests.support.judges import Parsed, worst_sqnr
from tests.support.net import RELU, RELU6, SAME, Net
from tests.support.random_graphs import random_graph
from tests.support.tuning import (
    candidate_of,
    conv,
    depthwise,
    in_float,
    transformer,
    uneven_block,
    unevenness,
)

EXACT_DB = 100


def quantized(candidate):
    return bytes(build(candidate).content)


def gain_of(methods, net, model):
    """In dB, on new samples. Also checks the float model."""
    before, context = candidate_of(model, net.samples(200))
    after, new = before, net.samples(40, seed=9)
    for method in methods:
        after = method(after, context).candidate
    assert worst_sqnr(model, in_float(after), net.samples(8)) > EXACT_DB
    files = quantized(before), quantized(after)
    return worst_sqnr(model, files[1], new) - worst_sqnr(model, files[0], new), Parsed(files[1])


def swish(net, x):
    return net.op("MUL", x, net.op("LOGISTIC", x))


def test_equalization_gives_narrow_channels_their_codes():
    net, model = uneven_block()
    gain, parsed = gain_of([equalize], net, model)
    assert gain > 8
    assert len(parsed.operators) == 5  # Three layers and two conversions, as before.


GAINS = unevenness(8)
BETWEEN_LAYERS = {
    "a residual": lambda net, x: net.op("ADD", x, depthwise(net, x), fusedActivationFunction=RELU),
    "a constant": lambda net, x: net.op("ADD", net.op("RELU", x), GAINS * 0.3),
    "pools": lambda net, x: net.pool("AVERAGE_POOL_2D", net.pool("MAX_POOL_2D", x), stride=1),
    "a mean": lambda net, x: net.op("MEAN", net.op("LEAKY_RELU", x, alpha=0.1), [1, 2], keepDims=True),
    "a resize": lambda net, x: net.op("RESIZE_BILINEAR", x, [9, 9]),
    "transposes": lambda net, x: net.op(
        "TRANSPOSE", net.op("RELU", net.op("TRANSPOSE", x, [0, 3, 1, 2])), [0, 3, 2, 1]
    ),
    "a gate": lambda net, x: net.op(
        "MUL", x, net.op("LOGISTIC", conv(net, net.op("MEAN", x, [1, 2], keepDims=True), np.ones(8), GAINS))
    ),
    "padding and a slice": lambda net, x: net.op(
        "SLICE", net.op("PAD", x, [[0, 0], [1, 1], [0, 0], [2, 0]]), [0, 0, 0, 2], [1, 8, 6, 8]
    ),
}


@pytest.mark.parametrize("between", BETWEEN_LAYERS.values(), ids=BETWEEN_LAYERS)
def test_the_factors_pass_through(between):
    net = Net()
    x = between(net, conv(net, net.input(1, 6, 6, 4), GAINS))
    gain, _ = gain_of([equalize], net, net.build(conv(net, x, np.ones(5), undo=GAINS)))
    assert gain > 4


def test_the_factors_follow_a_concatenation_a_multiplier_groups_and_a_flattening():
    net = Net()
    x = net.input(1, 4, 4, 4)
    joined = net.concat(conv(net, x, GAINS[:4]), conv(net, x, GAINS[4:]))
    widened = depthwise(net, joined, multiplier=2)
    weights = net.rng.normal(size=(4, 3, 3, 8)) / GAINS.repeat(2).reshape(2, 1, 1, 8).repeat(2, 0)
    grouped = net.op("CONV_2D", widened, weights, np.zeros(4), padding=SAME, strideW=1, strideH=1)
    gain, _ = gain_of([equalize], net, net.build(net.dense(net.op("RESHAPE", grouped, [1, 64]), 3)))
    assert gain > 4


@pytest.mark.parametrize("blocker", ["TANH", "HARD_SWISH", "an output"])
def test_channels_that_reach_a_curve_or_an_output_are_left_alone(blocker):
    net = Net()
    x = conv(net, net.input(1, 6, 6, 4), GAINS)
    other = x if blocker == "an output" else net.op(blocker, x)
    candidate, context = candidate_of(net.build(conv(net, x, np.ones(5), undo=GAINS), other), net.samples())
    assert equalize(candidate, context).candidate is None


def test_a_channel_that_relu6_clips_keeps_its_scale():
    net = Net()
    x = conv(net, net.input(1, 6, 6, 4), GAINS * 2, fusedActivationFunction=RELU6)
    gain, _ = gain_of([equalize], net, net.build(conv(net, x, np.ones(5), undo=GAINS)))
    assert gain > 0.5


def test_shared_weights_are_not_copied():
    net = Net()
    weights, x = net.const(net.rng.normal(size=(8, 8)) * GAINS[:, None]), net.input(1, 8)
    for _ in range(2):
        x = net.op("FULLY_CONNECTED", x, weights, None, fusedActivationFunction=RELU)
    candidate, context = candidate_of(net.build(net.dense(x, 3)), net.samples())
    assert equalize(candidate, context).candidate is None


@pytest.mark.parametrize("seed", range(25))
def test_no_rewrite_changes_a_random_graph(seed):
    model, samples = random_graph(seed)
    candidate, context = candidate_of(model, samples)
    for method in (free_pools, raise_residuals, open_borders, open_gates, equalize):
        candidate = method(candidate, context).candidate or candidate
    assert worst_sqnr(model, in_float(candidate), samples[:5]) > 80


@pytest.mark.parametrize("activation", [lambda net, x: net.op("HARD_SWISH", x), swish], ids=["hard", "swish"])
def test_a_gated_activation_is_opened_to_equalization(activation):
    gain, parsed = gain_of([open_gates, equalize], *uneven_block(activation))
    assert gain > 6
    assert not parsed.reading("float32") and len(parsed.all("DEPTHWISE_CONV_2D")) == 2


@pytest.mark.parametrize(("size", "replacement"), [(12, "MEAN"), (6, "DEPTHWISE_CONV_2D")])
def test_a_wide_pool_gets_its_own_scale(size, replacement):
    net = Net()
    pooled = net.pool("AVERAGE_POOL_2D", net.conv(net.input(1, 12, 12, 4), 8, size=1), size, size)
    gain, parsed = gain_of([free_pools], net, net.build(pooled))
    assert gain > 6
    assert parsed.one(replacement).output.type == "int8"


def test_a_pool_with_padding_stays():
    net = Net()
    pooled = net.pool("AVERAGE_POOL_2D", net.input(1, 8, 8, 4), 5, 1, padding=SAME)
    assert free_pools(*candidate_of(net.build(pooled), net.samples())).candidate is None


def test_outliers_move_into_the_weights_of_a_transformer():
    gain, parsed = gain_of([raise_residuals, open_borders, equalize], *transformer())
    assert gain > 10
    assert {each.inputs[0].type for each in parsed.all("FULLY_CONNECTED")} == {"int8"}
    assert {each.output.type for each in parsed.all("ADD")} == {"float32"}


def test_the_residuals_of_a_model_without_normalizations_stay_int8():
    net = Net()
    x = net.conv(net.input(1, 4, 4, 4), 4)
    candidate, context = candidate_of(net.build(net.op("ADD", x, net.conv(x, 4))), net.samples())
    assert (
        raise_residuals(candidate, context).candidate is None
        and open_borders(candidate, context).candidate is None
    )
