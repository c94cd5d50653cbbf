import numpy as np
import pytest

import quantizer
from quantizer._algorithms.candidate import build
from quantizer._algorithms.mse_clipping import clip_ranges
from quantizer._planning import Settings
from tests.support.judges import Parsed, worst_sqnr
from tests.support.net import Net
from tests.support.planning import NO_DELEGATE
from tests.support.tuning import candidate_of


def narrowed(model, samples, operator):
    """The file, and the range of the operator's input."""
    candidate = clip_ranges(*candidate_of(model, samples, Settings(target=NO_DELEGATE))).candidate
    content = bytes(build(candidate).content)
    scale, zero_point = Parsed(content).one(operator).inputs[0].params
    return content, (scale * (-128 - zero_point), scale * (127 - zero_point))


@pytest.mark.parametrize(
    ("operator", "low", "high"), [("HARD_SWISH", -3, None), ("LOGISTIC", -6.2, 6.2), ("TANH", -3.1, 3.1)]
)
def test_no_codes_go_where_the_reader_is_flat(operator, low, high):
    net = Net()
    model = net.build(net.op(operator, net.dense(net.input(1, 16), 64, scale=12)))
    content, span = narrowed(model, net.samples(60), operator)
    assert span[0] == pytest.approx(low, abs=0.25)
    assert span[1] > 30 if high is None else span[1] == pytest.approx(high, abs=0.25)
    assert worst_sqnr(model, content, net.samples(seed=5)) > 28


def test_a_second_reader_keeps_the_whole_range():
    net = Net()
    x = net.dense(net.input(1, 16), 64, scale=12)
    _, span = narrowed(net.build(net.op("LOGISTIC", x), net.dense(x, 3)), net.samples(60), "LOGISTIC")
    assert span[0] < -30 and span[1] > 30


def test_scores_that_a_softmax_turns_to_zero_are_cut():
    net = Net()
    scores = net.op("FULLY_CONNECTED", net.input(1, 6), 2 * np.eye(6), [0.0, 0, 0, 0, 0, -200])
    model = net.build(net.softmax(scores))
    content, span = narrowed(model, net.samples(60), "SOFTMAX")
    assert -15 < span[0] < -8
    assert worst_sqnr(model, content, net.samples(seed=5)) > 30


def test_a_rare_outlier_is_clipped_only_where_that_costs_less_than_it_saves():
    net = Net()
    model, samples = net.build(net.op("ABS", net.input(1, 2**17))), net.samples(40)
    samples[0][0][0, 0] = 100
    _, span = narrowed(model, samples, "ABS")
    assert 50 < span[1] < 95


def test_an_integer_input_keeps_the_range_of_its_data():
    net = Net()
    model = net.build(net.op("LOGISTIC", net.op("RESHAPE", net.input(1, 64), [8, 8])))
    samples = [[np.float32(net.rng.integers(0, 256, (1, 64)))] for _ in range(40)]
    content = quantizer.quantize(model, samples, io_type="int8").to_bytes()
    assert Parsed(content).inputs[0].params == (1, -128)


def test_a_small_tensor_keeps_the_range_of_samples_that_were_held_out():
    net = Net()
    model, samples = net.build(net.op("ABS", net.input(1, 3))), net.samples(50)
    samples[-1][0][0, 0] = 9
    assert narrowed(model, samples, "ABS")[1][1] == pytest.approx(9, abs=0.1)
