"""Fused LSTM and SVDF: close to float, and equal in our kernels to those of LiteRT and tflite-micro."""

import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model
from quantizer._numerics import DType, QParams
from quantizer._planning import verify
from tests.support.judges import REFERENCE, XNNPACK, Parsed, sqnr
from tests.support.net import Net, unpack
from tests.support.planning import quantize_fast
from tests.support.recurrent import SEQUENCE_LSTM, in_litert, in_micro, in_our_runtime, lstm, svdf

# Each gives its output, and says whether a call is a whole sequence.
LAYERS = {
    "plain": (lambda net: lstm(net, net.input(2, 12, 6)), True),
    "time first": (lambda net: lstm(net, net.input(7, 2, 6), timeMajor=True, cellClip=0.7), True),
    "svdf": (lambda net: svdf(net, net.input(2, 10)), False),
}
ONLY_IN_LITERT = {
    "peepholes": (lambda net: lstm(net, net.input(1, 7, 6), variants=["peephole"]), True),
    "projection": (lambda net: lstm(net, net.input(1, 7, 6), variants=["projection"], projClip=0.5), True),
    "coupled, norm": (lambda net: lstm(net, net.input(2, 7, 6), 20, variants=["cifg", "norm"]), True),
    "one step": (lambda net: lstm(net, net.input(2, 6), variants=["norm", "projection"]), False),
}
ONLY_IN_MICRO = {"svdf, no relu": (lambda net: svdf(net, net.input(1, 10), activation=0, bias=False), False)}


def built(layer):
    net = Net()
    return net.build(layer(net)), net.samples(16)


def too_loud(samples):
    return [[8 * values] for (values,) in samples[:3]]


@pytest.mark.parametrize("name", LAYERS | ONLY_IN_LITERT)
def test_int8_stays_fused_and_equals_litert(name):
    layer, resets = (LAYERS | ONLY_IN_LITERT)[name]
    model, samples = built(layer)
    content = quantize_fast(model, samples, io_type="int8").to_bytes()
    assert Parsed(content).names == Parsed(model).names
    assert sqnr(in_litert(model, samples, resets), in_litert(content, samples, resets, XNNPACK)) > 31

    tried = [*samples[:4], *too_loud(samples)]
    expected = in_litert(content, tried, resets, REFERENCE)
    np.testing.assert_array_equal(in_our_runtime(content, tried, "reference", resets), expected)


@pytest.mark.parametrize(
    ("name", "scheme"), [*((name, "int8") for name in LAYERS | ONLY_IN_MICRO), ("plain", "int16x8")]
)
def test_it_stays_fused_and_equals_tflite_micro(name, scheme):
    layer, resets = (LAYERS | ONLY_IN_MICRO)[name]
    model, samples = built(layer)
    content = quantize_fast(model, samples, target="micro", scheme=scheme).to_bytes()
    assert Parsed(content).names == Parsed(model).names
    reached = sqnr(in_litert(model, samples, resets), in_micro(content, samples, resets))
    assert reached > (31 if scheme == "int8" else 38)

    tried = [*samples[:4], *too_loud(samples)]
    expected = in_micro(content, tried, resets)
    np.testing.assert_array_equal(in_our_runtime(content, tried, "micro", resets), expected)


@pytest.mark.parametrize("name", LAYERS | ONLY_IN_LITERT)
def test_float_kernels_carry_their_state_as_litert_does(name):
    model, samples = built((LAYERS | ONLY_IN_LITERT)[name][0])
    runtime = quantizer.Runtime(model, "reference", strict=True)
    actual = np.concatenate([value.ravel() for each in samples[:4] for value in runtime.run(each).values()])
    np.testing.assert_allclose(actual, in_litert(model, samples[:4], resets=False), atol=2e-5)


def counter(steps):
    """A cell that forgets next to nothing, and grows by nearly 1 in each step."""
    net = Net()
    result = lstm(net, net.input(1, steps, 4), 4)
    for position in (12, 13, 14):
        bias = net.graph.tensors[net.graph.operators[0].inputs[position]]
        bias.buffer = net.buffer(np.full(4, 7, np.float32).tobytes())
    return net.build(result), [[values / 8] for (values,) in net.samples(6)]


@pytest.mark.parametrize(("steps", "reach"), [(3, 8), (12, 32), (100, 64)])
def test_the_cell_gets_room_for_what_it_held_and_a_clip_that_cmsis_nn_needs(steps, reach):
    model, samples = counter(steps)
    content = quantize_fast(model, samples, target="micro").to_bytes()
    assert Parsed(content).one(SEQUENCE_LSTM).inputs[19].scales == (reach / 2**15,)
    assert unpack(content).subgraphs[0].operators[0].builtinOptions.cellClip == pytest.approx(reach, rel=1e-3)
    expected = in_micro(content, samples[:1], resets=True)
    np.testing.assert_array_equal(in_our_runtime(content, samples[:1], "micro", resets=True), expected)
    expected = in_litert(content, samples[:1], resets=True)
    np.testing.assert_array_equal(in_our_runtime(content, samples[:1], "reference", resets=True), expected)


def test_readers_neither_narrow_an_lstm_nor_take_the_relu_from_an_svdf():
    net = Net()
    faint = net.op("MUL", net.op("RESHAPE", x := net.input(1, 6), [1, 6]), 0.5)
    model, samples = net.build(net.concat(svdf(net, x), faint)), net.samples(30)
    content = quantize_fast(model, samples).to_bytes()
    assert Parsed(content).one("SVDF").output.zero_points == (-128,)
    assert sqnr(in_litert(model, samples, False), in_litert(content, samples, False)) > 30

    net = Net()
    positive = net.op("MAXIMUM", lstm(net, net.input(1, 9, 6)), [0.0])
    model, samples = net.build(positive), net.samples()
    content = quantize_fast(model, samples).to_bytes()
    assert sqnr(in_litert(model, samples, True), in_litert(content, samples, True)) > 30


def test_the_sums_of_a_long_svdf_cannot_overflow():
    net = Net()
    model = net.build(svdf(net, net.input(1, 4), units=2, rank=4, memory=64))
    operator = Parsed(quantize_fast(model, net.samples(80)).to_bytes()).one("SVDF")
    products = np.abs(operator.inputs[2].value.astype(np.int64)).reshape(2, -1).sum(1) * 2**15
    assert np.all(products + np.abs(operator.inputs[3].value) < 2**31)


@pytest.mark.parametrize(
    ("position", "params", "problem"),
    [
        (19, QParams.of(DType.INT16, 3e-4), "power of two"),
        (18, QParams.of(DType.INT8, 0.5), "the same parameters"),
        (13, QParams.of(DType.INT32, 1.0), "that of the sums"),
        (2, QParams.of(DType.INT8, np.full(16, 0.01)), "one scale"),
    ],
)
def test_the_verifier_finds_what_the_kernels_would_misread(position, params, problem):
    model = read_model(quantize_fast(*built(LAYERS["time first"][0]), io_type="int8").to_bytes())
    assert verify(model) == []
    next(model.nodes()).input(position).qparams = params
    (violation,) = verify(model)
    assert problem in violation.message
