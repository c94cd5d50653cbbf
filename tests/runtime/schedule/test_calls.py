"""Loops and branches that run in one native call, against LiteRT."""

import numpy as np
import pytest

import quantizer
from quantizer._runtime.control import ControlBackend
from tests.support import layers
from tests.support.judges import BUILTIN, LiteRT
from tests.support.net import Net
from tests.support.programs import branch, loop, norm_in_loop_in_branch


@pytest.fixture
def steps_in_python(monkeypatch):
    stepped, run = [], ControlBackend._run
    monkeypatch.setattr(
        ControlBackend, "_run", lambda self, node, values: stepped.append(node.op) or run(self, node, values)
    )
    return stepped


def assert_like_litert(content, samples, **options):
    ours = quantizer.Runtime(content, strict=True, **options)
    for sample in samples:
        for actual, expected in zip(
            ours.run(sample).values(), LiteRT(content, BUILTIN).raw(sample), strict=True
        ):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def counted(net, states, step, turns):
    """`step` takes the body, the number of the iteration and the states, and gives the next states."""
    condition, body = net.body(), net.body()
    (number, *_), (index, *carried) = (
        [each.input(dtype="int32"), *(each.input(*s.shape, dtype=s.dtype) for s in states)]
        for each in (condition, body)
    )
    is_early = condition.op("LESS", number, turns, dtype="bool")
    is_negative = condition.op("LESS", number, 0, dtype="bool")
    condition.returns(condition.op("LOGICAL_AND", is_early, condition.op("LOGICAL_NOT", is_negative)))
    body.returns(body.op("ADD", index, 1), *step(body, index, *carried))
    options = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
    return net.call("WHILE", [0, *states], [index, *states], **options)[1:]


def test_a_loop_in_a_branch(steps_in_python):
    net = Net()
    assert_like_litert(net.build(norm_in_loop_in_branch(net)), net.samples(6))
    assert not steps_in_python


@pytest.mark.parametrize("turns", [0, 1, 5])
def test_a_recurrence_that_reads_and_writes_sequences(turns, steps_in_python):
    def step(body, index, inputs, outputs, state):
        row = body.op("GATHER", inputs, index, axis=1)
        state = body.op("TANH", body.op("ADD", body.dense(row, 6), body.dense(state, 6)))
        start = body.op("PACK", 0, index, 0, valuesCount=3, axis=0)
        return (
            inputs,
            body.op("DYNAMIC_UPDATE_SLICE", outputs, body.op("RESHAPE", state, [2, 1, 6]), start),
            state,
        )

    net = Net()
    results = counted(
        net, [net.op("ABS", net.input(2, 5, 4)), net.random(2, 5, 6), net.input(2, 6)], step, turns
    )
    assert_like_litert(net.build(*results[1:]), net.samples(2))
    assert not steps_in_python


def test_states_that_are_views_of_each_other_change_at_once(steps_in_python):
    def step(body, index, one, other, window):
        longer = body.concat(window, body.op("NEG", one), axis=0)
        return (
            body.op("RESHAPE", other, [4]),
            body.op("RESHAPE", one, [2, 2]),
            body.op("SLICE", longer, [4], [8]),
        )

    net = Net()
    assert_like_litert(
        net.build(*counted(net, [net.input(4), net.input(2, 2), net.input(8)], step, 3)), net.samples(2)
    )
    assert not steps_in_python


def test_a_branch_and_a_loop_within_a_loop_on_two_threads(steps_in_python):
    def step(body, index, x):
        is_second = body.op("EQUAL", index, 1, dtype="bool")
        repeated = lambda b, h: loop(b, h, lambda inner, y: inner.dense(y, 96), turns=2)  # noqa: E731
        return [body.op("ADD", branch(body, is_second, x, repeated, lambda b, h: b.op("TANH", h)), x)]

    net = Net()
    assert_like_litert(net.build(*counted(net, [net.input(64, 96)], step, 3)), net.samples(2), threads=2)
    assert not steps_in_python


def test_a_state_that_grows_is_stepped_through(steps_in_python):
    net = Net()
    result = loop(net, net.input(1, 3), lambda body, h: body.concat(h, h, axis=0), turns=3)
    assert_like_litert(net.build(result), net.samples(1))
    assert steps_in_python == ["WHILE"]


def part_at(net, code, start):
    x, starts = net.input(3, 5, 4), net.input(3, dtype="int32")
    starts.feed = np.int32(start)
    if code == "SLICE":
        return net.op(code, x, starts, [2, 2, 4], shape=(2, 2, 4))
    if code == "DYNAMIC_UPDATE_SLICE":
        return net.op(code, x, net.input(2, 2, 3), starts)
    masks = {"beginMask": 5, "endMask": 5, "shrinkAxisMask": 2}
    return net.op(code, x, starts, net.op("ADD", starts, 1), [1, 1, 1], shape=(3, 4), **masks)


@pytest.mark.parametrize(
    ("code", "start"),
    [
        ("SLICE", (1, 3, 0)),
        ("STRIDED_SLICE", (9, 4, 9)),
        ("STRIDED_SLICE", (0, -2, 0)),
        ("DYNAMIC_UPDATE_SLICE", (0, 2, 1)),
        ("DYNAMIC_UPDATE_SLICE", (7, -1, 2)),
    ],
)
def test_a_part_whose_place_comes_at_run_time(code, start):
    net = Net()
    layers.assert_exact(net, part_at(net, code, start), "cpu", "generated")


@pytest.mark.parametrize(
    ("code", "start"), [("SLICE", (0, 4, 0)), ("SLICE", (-1, 0, 0)), ("STRIDED_SLICE", (0, 5, 0))]
)
def test_a_part_outside_its_tensor_is_an_error(code, start):
    net = Net()
    runtime = quantizer.Runtime(net.build(part_at(net, code, start)))
    with pytest.raises(quantizer.ModelError, match="out of range"):
        runtime.run(layers.random_inputs(net))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_arithmetic_of_counters(dtype):
    net = Net()
    x, y = net.input(19, dtype=dtype), net.input(19, dtype=dtype)
    x.feed, y.feed = net.rng.integers(-9, 9, (2, 19)).astype(dtype)
    results = [net.op(code, x, y) for code in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM")]
    less, same = (net.op(code, x, y, dtype="bool") for code in ("LESS", "EQUAL"))
    casts = (
        net.op("CAST", less, dtype=dtype),
        net.op("CAST", x, dtype="int64" if dtype == "int32" else "int32"),
    )
    layers.assert_exact(net, [*results, net.op("LOGICAL_OR", less, same), *casts], "cpu", "generated")
