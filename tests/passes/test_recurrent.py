"""Fused recurrent operators that a target lacks become operators that it has."""

import numpy as np
import pytest

from quantizer._formats import write_model
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.preparation import prepare
from quantizer._planning import SCHEMES, Settings
from quantizer._targets import load_target
from tests.support.judges import Parsed, sqnr
from tests.support.net import FUSED_TANH, RELU6, Net
from tests.support.planning import quantize_fast
from tests.support.recurrent import SEQUENCE_LSTM, bidirectional, in_litert, in_micro, lstm, rnn, svdf

EVERY_VARIANT = ["cifg", "peephole", "projection", "norm"]


def both_ways(kind, shape=(2, 3, 6), second=None, **options):
    return lambda net: bidirectional(
        net, kind, net.input(*shape), aux=second and net.input(*second), **options
    )


def given_state(net):
    """As Keras writes an initial state: an input, or a layer's result, that is marked as a variable."""
    x, hidden = net.input(1, 3, 6), net.input(1, 16)
    cell = net.dense(net.input(1, 4), 16)
    result = lstm(net, x)
    for position, ref in ((18, hidden), (19, cell)):
        net.graph.operators[-1].inputs[position] = ref.index
        net.graph.tensors[ref.index].isVariable = True
    return [result]


def nameless(net):
    """Firmware builds strip the names."""
    result = rnn(net, rnn(net, net.input(1, 6)))
    for tensor in net.graph.tensors:
        tensor.name = ""
    return [result]


# The layer, the target, whether a call is a whole sequence, and how many fused LSTMs are left.
CASES = {
    "coupled gates": (lambda net: [lstm(net, net.input(1, 3, 6), variants=["cifg"])], "micro", True, 1),
    "diagonal": (
        lambda net: [lstm(net, net.input(1, 3, 6), variants=["diagonal"], diagonalRecurrentTensors=True)],
        "litert",
        True,
        1,
    ),
    "every variant": (
        lambda net: [lstm(net, net.input(2, 3, 6), variants=EVERY_VARIANT, cellClip=0.8, projClip=0.6)],
        "ethos-u55",
        True,
        0,
    ),
    "peepholes that LiteRT misreads": (
        lambda net: [lstm(net, net.input(3, 2, 6), variants=["peephole", "projection"], timeMajor=True)],
        "litert",
        True,
        0,
    ),
    "relu6": (lambda net: [lstm(net, net.input(1, 3, 6), fusedActivationFunction=RELU6)], "litert", True, 0),
    "given state": (given_state, "micro", True, 0),
    "one step on the NPU": (lambda net: [lstm(net, net.input(2, 6))], "ethos-u55", False, 1),
    "one step for CMSIS-NN": (lambda net: [lstm(net, net.input(1, 1, 6))], "micro", False, 0),
    "rnn": (lambda net: [rnn(net, net.input(2, 6))], "micro", False, 0),
    "two states without names": (nameless, "litert", False, 0),
    "sequence rnn": (lambda net: [rnn(net, net.input(4, 2, 6), timeMajor=True)], "litert", True, 0),
    "both ways": (both_ways("LSTM", (1, 3, 6), mergeOutputs=True), "micro", True, 2),
    "both ways, two inputs": (both_ways("LSTM", second=(2, 3, 6)), "litert", True, 2),
    "both ways, stacked": (
        both_ways("LSTM", second=(2, 3, 4), weighs_aux=True, timeMajor=True),
        "litert",
        True,
        2,
    ),
    "rnn both ways": (
        both_ways("RNN", second=(2, 3, 4), weighs_aux=True, mergeOutputs=True),
        "micro",
        True,
        0,
    ),
    "rnn both ways, two inputs": (both_ways("RNN", second=(2, 3, 6), timeMajor=True), "litert", True, 0),
    "svdf without relu": (lambda net: [svdf(net, net.input(2, 10), activation=0)], "litert", False, 0),
    "svdf with tanh": (lambda net: [svdf(net, net.input(1, 10), activation=FUSED_TANH)], "micro", False, 0),
    "svdf on the NPU": (lambda net: [svdf(net, net.input(1, 10), rank=3, bias=False)], "ethos-u55", False, 0),
}


def built(name):
    net = Net()
    return net.build(*CASES[name][0](net)), net.samples(10)


def fused(content):
    return [name for name in Parsed(content).names if name.endswith(("LSTM", "RNN", "SVDF"))]


@pytest.mark.parametrize("name", CASES)
def test_the_rewritten_float_model_computes_the_same(name):
    (model, samples), (_, target, resets, count) = built(name), CASES[name]
    settings = Settings(scheme=SCHEMES["int8"], target=load_target(target))
    rewritten = bytes(write_model(prepare(ModelFile(model), settings)))
    assert fused(rewritten) == [SEQUENCE_LSTM] * count
    expected = in_litert(model, samples[:8], resets)
    np.testing.assert_allclose(in_litert(rewritten, samples[:8], resets), expected, atol=2e-5)


@pytest.mark.parametrize("name", [name for name, (_, target, _, _) in CASES.items() if target != "litert"])
def test_it_runs_in_integers_in_tflite_micro(name):
    (model, samples), (_, target, resets, _) = built(name), CASES[name]
    content = quantize_fast(model, samples, target=target).to_bytes()
    assert Parsed(content).reading("float32") == []
    assert sqnr(in_litert(model, samples, resets), in_micro(content, samples, resets)) > 24


def test_litert_gets_int16_unrolled_and_the_user_is_told():
    net = Net()
    model, samples = net.build(lstm(net, net.input(1, 3, 6))), net.samples(12)
    result = quantize_fast(model, samples, scheme="int16x8")
    assert fused(result.to_bytes()) == Parsed(result.to_bytes()).reading("float32") == []
    assert sqnr(in_litert(model, samples, True), in_litert(result.to_bytes(), samples, False)) > 40
    assert "recurrence-unrolled" in result.report.warning_codes


def test_a_sequence_too_long_to_unroll_stays_float_and_is_reported():
    net = Net()
    model = net.build(net.dense(rnn(net, net.dense(net.input(1, 300, 4), 4), 6), 3))
    samples = net.samples(6)
    result = quantize_fast(model, samples)
    assert [fallback.operator for fallback in result.report.fallbacks] == ["UNIDIRECTIONAL_SEQUENCE_RNN"]
    assert sqnr(in_litert(model, samples, True), in_litert(result.to_bytes(), samples, True)) > 25
    assert quantize_fast(model, samples[::-1]).to_bytes() == result.to_bytes()
