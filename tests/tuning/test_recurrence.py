"""Recurrent cells get the precision that they need, and no more."""

import numpy as np
import pytest

from tests.support.judges import LiteRT, Parsed, outputs_of, sqnr
from tests.support.layers import Micro
from tests.support.net import Net
from tests.support.planning import quantize_fast
from tests.support.streaming import (
    COUNTING,
    SIZE,
    looped_lstm,
    lstm,
    lstm_step,
    slow_mean,
    stacked_lstm,
    streaming,
)
from tests.support.vela import compile_with_vela


def streamed_db(model, content, judge=None, steps=300):
    unseen = model.sequences(1, steps, seed=5)
    return sqnr(model.rollout(model.content, unseen), model.rollout(content, unseen, judge))


def test_a_cell_that_8_bits_serve_stays_in_them():
    model = streaming([lstm], x_shape=(1, 5))
    assert quantize_fast(model.content, model.sequences(3), target="micro").report.int16_operators == 0


def test_what_accumulates_gets_16_bits_and_the_weights_keep_8():
    model = streaming([slow_mean])
    data = {"x": model.sequences(1, 300)}
    result = quantize_fast(model.content, data, target="micro")
    narrow = quantize_fast(model.content, data, target="micro", fallback="none")
    assert streamed_db(model, result.to_bytes(), Micro(result.to_bytes(), 2)) > 35
    assert streamed_db(model, narrow.to_bytes()) < 20
    assert result.report.float_operators == 0 and result.report.states[0].type == "int16"
    assert {layer.inputs[1].type for layer in Parsed(result.to_bytes()).all("FULLY_CONNECTED")} == {"int8"}


def test_a_memory_that_counts_without_end_is_clipped_and_all_runs_on_the_npu():
    model = streaming([stacked_lstm])
    result = quantize_fast(model.content, model.sequences(1, 200), target="ethos-u55")
    assert any("clipped the memory" in line for line in result.report.repairs)
    assert streamed_db(model, result.to_bytes(), steps=400) > 24
    assert not compile_with_vela(result.to_bytes()).on_cpu


def unrolled(net, x):
    h, c = net.dense(x, SIZE), net.dense(x, SIZE)
    h, c = lstm_step(net, x, h, net.op("ADD", c, 300.0 * (COUNTING[0] > 0)), COUNTING)
    return lstm_step(net, x, h, c, COUNTING)[0]


@pytest.mark.parametrize("form", ["unrolled", "loop"])
def test_a_cell_is_recognized_inside_a_model_without_state(form):
    net = Net()
    x = net.input(1, SIZE)
    h = unrolled(net, x) if form == "unrolled" else looped_lstm(net, x, 60, COUNTING)[0]
    content, samples = net.build(net.dense(h, 4)), net.samples(8)
    result = quantize_fast(content, samples, target="micro", io_type="float32")
    plain = quantize_fast(
        content, samples, target="micro", io_type="float32", fallback="none", ranges="minmax"
    )
    wanted, got, poor = (
        np.concatenate(outputs_of(each, samples)) for each in (content, result.to_bytes(), plain.to_bytes())
    )
    assert sqnr(wanted, got) > max(sqnr(wanted, poor) + 8, 20)


@pytest.mark.parametrize("place", ["data", "state", "inner"])
def test_a_pin_holds_where_the_cell_would_get_16_bits(place):
    model = streaming([slow_mean])
    graph = model.net.graph
    inner = graph.tensors[graph.operators[0].outputs[0]].name
    name = {"data": "x", "state": next(iter(model.pairs.values())), "inner": inner}[place]
    recipe = {"rule": [{"name": name, "scale": 0.03125, "zero_point": 3}]}
    result = quantize_fast(model.content, {"x": model.sequences(1, 300)}, target="micro", recipe=recipe)
    details = LiteRT(result.to_bytes()).interpreter.get_tensor_details()
    assert (np.int8, (0.03125, 3)) in [(each["dtype"], each["quantization"]) for each in details]
    assert result.report.int16_operators or place == "state"  # So coarse a state hides every other error.
