"""The buffers of streaming convolutions become integer variables, with no conversion around them."""

import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model, write_model
from quantizer._graph import Node
from quantizer._numerics import DType
from tests.support.judges import XNNPACK, Parsed, sqnr
from tests.support.net import RELU, VALID, Net
from tests.support.planning import quantize_fast
from tests.support.recurrent import SEQUENCE_LSTM, in_litert, in_micro, lstm


class Streaming(Net):
    def __init__(self):
        super().__init__()
        self._setup = self.body()
        self.call("CALL_ONCE", [], [], initSubgraphIndex=self._setup.index)

    def variable(self, *shape):
        """Gives its handle and its value."""
        name = f"state{len(self._setup.graph.operators)}"
        first, handle = (
            net.op("VAR_HANDLE", shape=[], dtype="resource", sharedName=name) for net in (self._setup, self)
        )
        self._setup.call("ASSIGN_VARIABLE", [first, np.zeros(shape)], [])
        return handle, self.op("READ_VARIABLE", handle, shape=shape, dtype="float32")

    def window(self, x, past):
        handle, held = self.variable(1, past, *x.shape[2:])
        joined = self.concat(held, x, axis=1)
        self.call(
            "ASSIGN_VARIABLE", [handle, self.op("SLICE", joined, [0, x.shape[1], 0, 0], held.shape)], []
        )
        return joined

    def streaming_conv(self, x, channels, taps, **options):
        weights = self.random(channels, taps, 1, x.shape[3], scale=(taps * x.shape[3]) ** -0.5)
        options |= {"padding": VALID, "strideH": 1, "strideW": 1}
        return self.op(
            "CONV_2D", self.window(x, taps - 1), weights, self.random(channels, scale=0.2), **options
        )


def wake_word(net, x):
    x = net.streaming_conv(net.streaming_conv(x, 12, 4, fusedActivationFunction=RELU), 8, 6)
    return net.dense(net.op("RESHAPE", net.window(x, 5), [1, 48]), 3)


def residual(net, x):
    """Each buffer is fed by a tensor that another operator reads too."""
    for taps in (3, 5):
        x = net.op("ADD", x, net.streaming_conv(x, 8, taps, fusedActivationFunction=RELU))
    return x


def gated(net, x):
    """The kernel of a TANH dictates its parameters."""
    return net.streaming_conv(net.op("TANH", net.streaming_conv(x, 8, 3)), 4, 4)


def two_windows(net, x):
    x = net.conv(x, 8, size=1)
    return net.op("ADD", net.streaming_conv(x, 8, 3), net.streaming_conv(x, 8, 7))


def built(layers, count=30):
    net = Streaming()
    return net.build(layers(net, net.input(1, 1, 1, 8))), net.samples(count)


def conversions(content):
    return [name for name in Parsed(content).names if "QUANTIZE" in name]


@pytest.mark.parametrize(
    ("layers", "scheme"), [(wake_word, "int8"), (residual, "int8"), (two_windows, "int8"), (gated, "int16x8")]
)
def test_no_conversion_stands_around_a_variable(layers, scheme):
    model, samples = built(layers)
    content = quantize_fast(model, samples, target="micro", scheme=scheme, ranges="percentile").to_bytes()
    assert conversions(content) == Parsed(content).reading("float32") == []
    assert sqnr(in_litert(model, samples, False), in_micro(content, samples, False)) > 30


def test_none_comes_back_with_the_accuracy_methods():
    model, samples = built(residual, 16)
    content = quantizer.quantize(model, samples, io_type="int8").to_bytes()
    assert conversions(content) == []
    assert sqnr(in_litert(model, samples, False), in_litert(content, samples, False, XNNPACK)) > 30


def test_the_variable_of_a_stateful_layer_follows_its_loop():
    net = Streaming()
    x, (handle, held) = net.input(1, 8), net.variable(1, 8)
    condition, body = net.body(), net.body()
    count, _, _ = condition.input(1, dtype="int32"), condition.input(1, 8), condition.input(1, 8)
    condition.returns(condition.op("LESS", count, [2], dtype="bool"))
    count, state, given = body.input(1, dtype="int32"), body.input(1, 8), body.input(1, 8)
    body.returns(body.op("ADD", count, [1]), body.op("ADD", body.dense(state, 8, scale=0.5), given), given)
    bodies = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
    _, state, _ = net.call("WHILE", [[0], held, x], [count, held, x], **bodies)
    net.call("ASSIGN_VARIABLE", [handle, state], [])
    model, samples = net.build(net.dense(state, 3)), net.samples(40)

    content = quantize_fast(model, samples, io_type="int8").to_bytes()
    assert conversions(content) == Parsed(content).reading("float32") == []
    assert sqnr(in_litert(model, samples, False), in_litert(content, samples, False)) > 28


def with_float_around(content, operators):
    """As TensorFlow's converter leaves the operators that it does not quantize."""
    model = read_model(content)

    def in_float(tensor):
        return tensor.clone(name=f"{tensor.name}/float", dtype=DType.FLOAT32, qparams=None, buffer=None)

    for graph in model.graphs:
        for node in (node for node in graph.nodes if node.op in operators):
            for position, tensor in enumerate(node.inputs):
                if tensor.is_quantized:
                    converted = graph.add(Node("DEQUANTIZE", (tensor,), (in_float(tensor),)), before=node)
                    graph.set_input(node, position, converted.output)
            for tensor in node.outputs:
                graph.rewire(node, outputs=[in_float(tensor)])
                graph.add_after(Node("QUANTIZE", node.outputs, (tensor,)), node)
    return bytes(write_model(model))


def kept_layers(content, name):
    return [[t and (t.data, t.params) for t in (*op.inputs, op.output)] for op in Parsed(content).all(name)]


@pytest.mark.parametrize("also_float", [(), ("CONCATENATION",)])
def test_int8_layers_are_kept_and_the_float_variables_between_them_follow(also_float):
    model, samples = built(wake_word)
    whole = quantize_fast(model, samples, target="micro").to_bytes()
    mixed = with_float_around(whole, ("READ_VARIABLE", "ASSIGN_VARIABLE", *also_float))
    # Other samples would give other ranges.
    content = quantize_fast(mixed, [[values / 2] for (values,) in samples[:20]], target="micro").to_bytes()
    assert conversions(content) == Parsed(content).reading("float32") == []
    assert kept_layers(content, "CONV_2D") == kept_layers(whole, "CONV_2D")
    np.testing.assert_array_equal(in_micro(content, samples, False), in_micro(whole, samples, False))


def test_an_int8_lstm_is_kept_while_the_rest_is_quantized():
    net = Net()
    model, samples = net.build(net.op("TANH", lstm(net, net.input(1, 4, 6)))), net.samples(10)
    whole = quantize_fast(model, samples, target="micro").to_bytes()
    content = quantize_fast(with_float_around(whole, ("TANH",)), samples[:5], target="micro").to_bytes()
    assert Parsed(content).names == [SEQUENCE_LSTM, "TANH"]
    assert kept_layers(content, SEQUENCE_LSTM) == kept_layers(whole, SEQUENCE_LSTM)


def test_an_lstm_in_a_streaming_model_carries_its_state_beside_the_buffers():
    def layers(net, x):
        frames = net.op("RESHAPE", net.streaming_conv(x, 8, 3), [1, 2, 4])
        return lstm(net, frames, 8)

    model, samples = built(layers, 20)
    content = quantize_fast(model, samples, target="micro").to_bytes()
    assert sqnr(in_litert(model, samples, False), in_micro(content, samples, False)) > 26
