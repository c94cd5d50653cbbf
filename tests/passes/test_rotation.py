import numpy as np
import pytest

from quantizer._formats import read_model, write_model
from quantizer._passes.driver import finish_edit
from quantizer._passes.norm_gains import fold_gains, put_gains_last
from quantizer._passes.pipelines import simplify
from quantizer._passes.rotation import ROTATED, rotate
from tests.support.decoders import decoder, keras_decoder, windows
from tests.support.judges import Parsed, worst_sqnr
from tests.support.net import RELU, Net


def rotated(content, block=16):
    model = read_model(content)
    fold_gains(model, {model.graphs[0].nodes[-1].input(1).buffer})
    added = rotate(model, block)
    finish_edit(model)
    return write_model(model), {node.name for node in model.nodes()}, added


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("norm", ["rms", "layer", "composite"])
def test_the_stream_of_a_decoder_is_turned_and_its_logits_stay(norm, is_tied):
    content = decoder(norm, words=2048, is_tied=is_tied)
    changed, names, added = rotated(content)
    assert {"stream" + ROTATED, "down" + ROTATED, "attended" + ROTATED} <= names
    assert len(added) <= 2  # Around the last gain.
    assert len(changed) < len(content) + 8000
    assert worst_sqnr(content, changed, [[row[None]] for row in windows(2, 2048)]) > 90


def test_a_keras_decoder_with_open_sizes_is_turned():
    model = read_model(content := keras_decoder())
    simplify(model)
    put_gains_last(model)
    fold_gains(model, {model.graphs[0].nodes[0].input(0).buffer})
    added = rotate(model, 16)
    finish_edit(model)
    assert "stream" + ROTATED in {node.name for node in model.nodes()} and len(added) == 2
    assert len(changed := write_model(model)) < len(content) + 8000
    assert worst_sqnr(content, changed, [[windows(3, 2048)[:, :5]]]) > 90


def test_weights_that_signatures_share_stay_shared():
    first = Net()
    weights, gain = first.random(256, 64), first.rng.uniform(0.5, 1.5, 64)
    for net, length in ((first, 8), (first.body(), 1)):
        x = net.input(1, length, 64)
        energy = net.op("MEAN", net.op("SQUARE", x), [-1], keepDims=True)
        normed = net.op("MUL", x, net.op("MUL", net.op("RSQRT", energy), gain))
        shared = net.tensor(weights.shape, buffer=first.graph.tensors[weights.index].buffer)
        shared.value = weights.value
        net.returns(net.op("FULLY_CONNECTED", normed, shared, None), signature=f"of {length}")
    model = read_model(first.build())
    put_gains_last(model)
    fold_gains(model, ())
    (folded,) = {node.input(1).buffer for node in model.nodes() if node.op == "FULLY_CONNECTED"}
    np.testing.assert_allclose(folded.bytes.view(np.float32), (weights.value * gain).ravel(), rtol=1e-6)


def test_a_result_that_no_weights_read_is_left():
    net = Net()
    content = net.build(net.op("MUL", net.dense(net.input(1, 4104), 16), net.random(16)))
    assert not rotated(content)[2]


def test_an_outlier_is_spread_over_its_block():
    net = Net()
    loud = net.rng.normal(size=(64, 8)) * np.where(np.arange(64) == 3, 100, 1)[:, None]
    hidden = net.op("FULLY_CONNECTED", net.input(1, 8), loud, None)
    changed, _, added = rotated(net.build(net.dense(hidden, 4)), 64)
    rows = np.linalg.norm(Parsed(changed).all("FULLY_CONNECTED")[0].inputs[1].value, axis=1)
    assert not added and rows.max() < 1.5 * rows.min()


NOTICING = {
    "activation": lambda net, x: net.op("ADD", x, x, fusedActivationFunction=RELU),
    "curve": lambda net, x: net.op("TANH", x),
    "product": lambda net, x: net.op("MUL", x, x),
    "largest": lambda net, x: net.op("SUB", x, net.op("REDUCE_MAX", x, [-1], keepDims=True)),
    "mean of tokens": lambda net, x: net.op("SUB", x, net.op("MEAN", x, [1], keepDims=True)),
    "squares of tokens": lambda net, x: net.op(
        "MUL", x, net.op("MEAN", net.op("SQUARE", x), [1], keepDims=True)
    ),
    "reciprocal": lambda net, x: net.op("DIV", 1.0, net.op("ADD", x, 20.0)),
    "transpose": lambda net, x: net.op("TRANSPOSE", x, [0, 2, 1]),
    "half": lambda net, x: net.op("SLICE", x, [0, 0, 8], [1, 32, 16]),
    "short rows": lambda net, x: net.op("RESHAPE", x, [1, 128, 8]),
}


@pytest.mark.parametrize("between", NOTICING)
def test_an_operator_that_would_notice_gets_the_tensor_as_it_was(between):
    net = Net()
    hidden = net.dense(net.input(1, 32, 4), 32, name="hidden")
    content = net.build(net.dense(hidden, 4096), net.dense(NOTICING[between](net, hidden), 4))
    changed, names, added = rotated(content)
    assert "hidden" + ROTATED in names and added
    assert worst_sqnr(content, changed, net.samples(2)) > 80


def test_no_layer_is_added_for_the_sake_of_small_weights():
    net = Net()
    content = net.build(net.dense(net.op("TANH", net.dense(net.input(1, 32), 32)), 32))
    assert not any(name.endswith(ROTATED) for name in rotated(content)[1])
