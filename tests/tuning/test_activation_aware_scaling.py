import numpy as np
import pytest

from quantizer._algorithms.activation_aware_scaling import scale_inputs
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._data import Sample
from quantizer._formats import read_model, write_model
from quantizer._graph import entry_points
from quantizer._passes.driver import finish_edit
from quantizer._pipeline.settings import choose_settings
from quantizer._planning import Plan
from tests.support.decoders import decoder, windows
from tests.support.judges import Parsed, worst_sqnr
from tests.support.net import Net

LOUDNESS = np.where(np.arange(32) == 3, 100.0, 1.0)


def scaled(content, samples):
    model = read_model(content)
    context = Context([Sample("", entry_points(model)[0], arrays) for arrays in samples], {}, 0)
    result = scale_inputs(Candidate(model, Plan(choose_settings(scheme="dynamic"), {})), context).candidate
    if result:
        finish_edit(result.model)
    return result and write_model(result.model)


@pytest.mark.parametrize("norm", ["rms", "layer", "composite"])
def test_a_tied_table_takes_the_factors_of_the_head_and_is_stored_once(norm):
    content, samples = decoder(norm, is_tied=True, loudness=100), [[row[None]] for row in windows(3)]
    changed = scaled(content, samples)
    assert worst_sqnr(content, changed, samples) > 90
    assert len(changed) < len(content) + 2000


def test_a_gate_hands_the_factors_to_its_linear_side():
    net = Net()
    x = net.input(4, 16)
    loud = net.op("FULLY_CONNECTED", x, net.rng.normal(size=(32, 16)) * LOUDNESS[:, None], LOUDNESS)
    content = net.build(net.dense(net.op("MUL", net.op("TANH", net.dense(x, 32)), loud), 64))
    changed = scaled(content, net.samples())
    columns = np.linalg.norm(Parsed(changed).all("FULLY_CONNECTED")[-1].inputs[1].value, axis=0)
    assert 6 < columns[3] / np.median(columns) < 16  # The root of its loudness.
    assert worst_sqnr(content, changed, net.samples()) > 90
    assert Parsed(changed).names == Parsed(content).names


def test_a_tensor_with_a_second_reader_is_left_alone():
    net = Net()
    loud = net.op("MUL", net.input(4, 32), LOUDNESS)
    assert scaled(net.build(net.dense(loud, 8), net.op("TANH", loud)), net.samples()) is None
