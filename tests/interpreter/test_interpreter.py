"""With a plan, the interpreter gives what LiteRT gives for the finished file."""

import numpy as np
import pytest

from quantizer._algorithms.candidate import build, set_constant
from quantizer._interpreter.integer_nodes import in_int8
from quantizer._interpreter.interpreter import Interpreter
from quantizer._interpreter.rounding import values_of
from tests.support.judges import XNNPACK, LiteRT
from tests.support.net import RELU, Net
from tests.support.tuning import candidate_of, depthwise


@pytest.fixture(scope="module")
def layers():
    net = Net()
    x = depthwise(net, net.conv(net.input(1, 6, 6, 4), 8, fusedActivationFunction=RELU), multiplier=2)
    x = net.op("MUL", net.op("MUL", x, x), net.op("LOGISTIC", net.op("ADD", x, net.random(16))))
    model = net.build(net.op("FULLY_CONNECTED", x, net.random(5, 16), None, keepNumDims=True))
    return candidate_of(model, samples := net.samples(8))[0], samples


def test_int8_operators_run_on_their_codes_as_in_litert(layers):
    candidate, samples = layers
    plan, (graph,) = candidate.solved(), candidate.model.graphs
    assert all(in_int8(node, plan) for node in graph.nodes)
    interpreter, judge = Interpreter(plan), LiteRT(bytes(build(candidate).content), XNNPACK)
    (source,), (result,), frames = graph.inputs, graph.outputs, [{} for _ in samples]
    for frame, inputs in zip(frames, samples, strict=True):
        interpreter.write(source, inputs[0], frame)
        interpreter.run(graph.nodes, frame)
        np.testing.assert_array_equal(
            values_of(frame[result], plan.stored[result].params), *judge.real(inputs)
        )

    last = graph.nodes[-1]
    one_by_one = sum(interpreter.read(last, last.input(0), frame) for frame in frames)
    np.testing.assert_allclose(interpreter.read_sum(last, last.input(0), frames), one_by_one, atol=1e-4)


def test_a_bias_that_has_outgrown_its_integers_is_added_in_float(layers):
    candidate = layers[0].copy()
    plan, (graph,) = candidate.solved(), candidate.model.graphs
    first, interpreter, frame = graph.nodes[0], Interpreter(plan), {}
    set_constant(graph, first, 2, np.full(8, 1e9))
    interpreter.write(graph.inputs[0], layers[1][0][0], frame)
    interpreter.run([first], frame)
    assert (frame[first.output] == 127).all()
