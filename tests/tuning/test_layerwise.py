from dataclasses import replace

import numpy as np
import pytest

from quantizer._algorithms.bias_correction import NEW_BIASES
from quantizer._algorithms.candidate import Candidate, build
from quantizer._algorithms.context import Context
from quantizer._algorithms.gptq import GPTQ
from quantizer._algorithms.layerwise import Fit
from quantizer._algorithms.least_squares import LEAST_SQUARES
from quantizer._data import Sample
from quantizer._formats import read_model
from quantizer._graph import entry_points
from quantizer._planning import Plan, Settings
from quantizer._planning.schemes import SCHEMES
from tests.support.judges import Parsed, outputs_of, sqnr
from tests.support.net import RELU, SAME, VALID, Net
from tests.support.tuning import candidate_of, depthwise


def transposed(net, x):
    weights = net.random(3, 3, 3, 8)
    return net.op(
        "TRANSPOSE_CONV", [1, 12, 12, 3], weights, x, shape=(1, 12, 12, 3), padding=SAME, strideW=2, strideH=2
    )


def transposed_to_a_computed_shape(net, x):
    net.graph.tensors[x.index].shapeSignature = [-1, *x.shape[1:]]
    shape = net.op("MUL", net.op("SHAPE", x, dtype="int32", outType=2), [1, 2, 2, 1])
    options = {"padding": SAME, "strideW": 2, "strideH": 2}
    return net.op("TRANSPOSE_CONV", shape, net.random(8, 3, 3, 8), x, shape=(1, 12, 12, 8), **options)


LAYERS = {
    "convolution": lambda net, x: net.conv(x, 6, strideH=2),
    "dilated": lambda net, x: net.conv(x, 6, padding=VALID, dilationWFactor=2),
    "grouped": lambda net, x: net.op(
        "CONV_2D", x, net.random(6, 3, 3, 4), np.zeros(6), padding=SAME, strideW=1, strideH=1
    ),
    "depthwise": lambda net, x: depthwise(net, x, multiplier=2),
    "dense": lambda net, x: net.op("FULLY_CONNECTED", x, net.random(6, 8), None, keepNumDims=True),
}
BIASES = NEW_BIASES.apply
W4 = Settings(scheme=SCHEMES["w4"])


def smooth(net, count, seed, offset=0.0):
    """Neighbours and channels go together, as in real activations."""
    rng, shape = np.random.default_rng(seed), net.inputs[0].shape
    return [[np.float32(offset + rng.normal() + rng.normal(0, 0.15, shape))] for _ in range(count)]


def errors(model, samples, new, fit, settings=None):
    candidate, context = candidate_of(model, samples, settings)
    fitted = fit(candidate, context).candidate or candidate
    content = bytes(build(fitted).content)
    return outputs_of(model, new)[0], outputs_of(content, new)[0], Parsed(content)


@pytest.mark.parametrize(
    "layer",
    [*LAYERS.values(), transposed, transposed_to_a_computed_shape],
    ids=[*LAYERS, "transposed", "computed shape"],
)
def test_a_corrected_bias_removes_each_channels_mean_error(layer):
    net = Net()
    output = layer(net, net.input(1, 6, 6, 8))
    model, data = net.build(output), (smooth(net, 200, 1, offset=20), smooth(net, 200, 2, offset=20))

    def mean_error(fit):
        wanted, got, _ = errors(model, *data, fit)
        return np.linalg.norm((got - wanted).reshape(-1, output.shape[-1]).mean(0))

    assert mean_error(BIASES) < mean_error(Fit()) / 3


@pytest.mark.parametrize("name", ["convolution", "dilated", "grouped", "dense"])
def test_gptq_beats_rounding_each_weight_alone(name):
    net = Net()
    model = net.build(LAYERS[name](net, net.input(1, 6, 6, 8)))
    data = smooth(net, 100, 1), smooth(net, 50, 2)
    wanted, got, parsed = errors(model, *data, BIASES + GPTQ.apply, W4)

    (weights,) = (t for t in parsed.tensors if t.type == "int4")
    (original,) = (t for t in Parsed(model).tensors if t.shape == weights.shape)
    steps = np.reshape(weights.scales, (-1,) + (1,) * (len(weights.shape) - 1))
    nearest = np.float32(np.clip(np.round(original.value / steps), -8, 7) * steps)
    plain = outputs_of(model.replace(original.data, nearest.tobytes()), data[1])[0]
    assert sqnr(wanted, got) > sqnr(wanted, plain) + 3


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_reconstruction_leans_on_the_inputs_that_rounding_spares(layer):
    """One outlier makes the steps coarse, and an average of neighbours is then better than any one."""
    net = Net()
    model = net.build(layer(net, net.input(1, 6, 6, 8)))
    samples, new = smooth(net, 200, 1), smooth(net, 50, 2)
    samples[-1][0][0, 0, 0] *= 0  # The last sample is held out, so only calibration sees this.
    samples[-1][0][0, 0, 0, :] = 150 * np.eye(8)[0]
    before, after = (
        sqnr(*errors(model, samples, new, fit)[:2]) for fit in (BIASES, BIASES + LEAST_SQUARES.apply)
    )
    assert after > before


def test_a_layer_makes_up_for_the_one_before_it():
    net = Net()
    hidden = net.dense(net.input(1, 32), 64, fusedActivationFunction=RELU)
    model = net.build(net.dense(hidden, 4))
    data = smooth(net, 400, 1), smooth(net, 100, 2)
    fits = BIASES, BIASES + LEAST_SQUARES.apply + GPTQ.apply
    before, after = (sqnr(*errors(model, *data, fit, W4)[:2]) for fit in fits)
    assert after > before + 2


def test_weights_that_the_first_signature_decides_are_stored_once_and_serve_the_others():
    first, weights = Net(), np.random.default_rng(0).normal(size=(64, 64))
    shared = first.buffer(np.float32(weights).tobytes())
    for net, key in ((first, "prefill"), (first.body(), "decode")):
        x, matrix = net.input(8, 64), net.tensor((64, 64), buffer=shared)
        net.returns(net.op("FULLY_CONNECTED", x, matrix, None, shape=(8, 64)), signature=key)
    model, samples = read_model(first.build()), smooth(first, 16, 0)
    context = Context([Sample("", entry_points(model)[0], arrays) for arrays in samples], {}, 0)
    fit = replace(GPTQ.apply, trusts_first_signature=True)
    fitted, skipped = fit(Candidate(model, Plan(W4, {})), context)
    content = build(fitted).content
    ours, theirs = (Parsed(content, at).one("FULLY_CONNECTED").inputs[1] for at in (0, 1))
    plain = Parsed(build(Candidate(model, Plan(W4, {}))).content).one("FULLY_CONNECTED").inputs[1]
    assert not skipped and ours.buffer == theirs.buffer and ours.data != plain.data
