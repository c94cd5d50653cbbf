"""Models whose caller hands the state on. As after most exports, no name tells which output goes where."""

from dataclasses import dataclass

import numpy as np

from tests.support.judges import LiteRT, decode
from tests.support.net import Net

SIZE = 16  # Of the data, the result and most states, so that no shape tells either.


@dataclass(frozen=True)
class Streaming:
    """The data is the input "x", and the result is the output "y"."""

    net: Net
    content: bytes
    outputs: list
    pairs: dict  # From the name of an output to that of an input.

    def sequences(self, count=6, steps=40, seed=1):
        shape = next(ref.shape for ref in self.net.inputs if ref.name == "x")
        return np.random.default_rng(seed).normal(size=(count, steps, *shape)).astype(np.float32)

    def rollout(self, content, sequences, judge=None):
        """The results, with the state's bytes copied as firmware does."""
        described = LiteRT(content)
        sources, targets = [ref.name for ref in self.net.inputs], [ref.name for ref in self.outputs]
        detail, results = described.interpreter.get_output_details()[targets.index("y")], []
        for sequence in sequences:
            zeros = (np.zeros(ref.shape, np.float32) for ref in self.net.inputs)
            inputs = [described.encoded(at, values) for at, values in enumerate(zeros)]
            for step in sequence:
                inputs[sources.index("x")] = described.encoded(sources.index("x"), step)
                outputs = (judge or described).raw(inputs)
                for output, input in self.pairs.items():
                    inputs[sources.index(input)] = outputs[targets.index(output)]
                results.append(decode(outputs[targets.index("y")], detail))
        return np.stack(results)

    def with_state(self, sequences):
        """Every input of every step, as the float model sees them."""
        judge, seen = LiteRT(self.content), []

        class Recorder:
            def raw(self, inputs):
                seen.append(list(inputs))
                return judge.raw(inputs)

        self.rollout(self.content, sequences, Recorder())
        return seen


def streaming(layers, x_shape=(1, SIZE), seed=0):
    """Each layer takes the net and a value, and gives its own value and each state's old and new tensor."""
    net, states = Net(seed), []
    value = net.input(*x_shape, name="x")
    for layer in layers:
        value, own = layer(net, value)
        states += own
    outputs = [net.dense(value, SIZE, name="y"), *(new for _, new in states)]
    outputs = [outputs[at] for at in net.rng.permutation(len(outputs))]
    return Streaming(net, net.build(*outputs), outputs, {new.name: old.name for old, new in states})


def _gates(net, x, h, count, bias=0.0):
    total = net.op("ADD", net.dense(x, count * SIZE), net.dense(h, count * SIZE))
    total = net.op("ADD", total, np.broadcast_to(bias, (count, SIZE)).ravel()) if np.any(bias) else total
    return net.op("SPLIT", 1, total, count=count, numSplits=count)


def lstm_step(net, x, h, c, bias=0.0):
    i, f, g, o = _gates(net, x, h, 4, bias)
    kept = net.op("MUL", net.op("LOGISTIC", f), c)
    c = net.op("ADD", kept, net.op("MUL", net.op("LOGISTIC", i), net.op("TANH", g)))
    return net.op("MUL", net.op("LOGISTIC", o), net.op("TANH", c)), c


def lstm(net, x):
    h, c = net.input(1, SIZE), net.input(1, SIZE)
    new_h, new_c = lstm_step(net, x, h, c)
    return new_h, [(h, new_h), (c, new_c)]


# Two cells never forget and always add, so they count the steps, as some do in trained denoisers.
COUNTING = np.pad(np.full((3, 2), 9.0), [(0, 1), (0, SIZE - 2)])


def stacked_lstm(net, x):
    both = net.input(2, 1, SIZE)
    h, c = lstm_step(net, x, *net.op("UNPACK", both, count=2, num=2, axis=0), bias=COUNTING)
    return h, [(both, net.op("PACK", h, c, valuesCount=2, axis=0))]


def _gru(net, x, blend):
    h = net.input(1, SIZE)
    z, r = (net.op("LOGISTIC", each) for each in _gates(net, x, h, 2))
    n = net.op("TANH", net.op("ADD", net.dense(x, SIZE), net.op("MUL", r, net.dense(h, SIZE))))
    return (new := net.op("ADD", *blend(h, z, n))), [(h, new)]


def keras_gru(net, x):
    return _gru(net, x, lambda h, z, n: (net.op("MUL", z, h), net.op("MUL", net.op("SUB", 1.0, z), n)))


def torch_gru(net, x):
    return _gru(net, x, lambda h, z, n: (net.op("MUL", net.op("SUB", h, n), z), n))


def rnn(net, x, gain=0.7):
    h = net.input(1, SIZE)
    new = net.op("TANH", net.op("ADD", net.dense(x, SIZE), net.dense(h, SIZE, gain)))
    return new, [(h, new)]


def slow_mean(net, x):
    """Long before it has settled, each step changes it by less than 8 bits can hold."""
    mean = net.input(1, SIZE)
    added = net.op("MUL", net.op("LOGISTIC", net.dense(x, SIZE, 0.1)), np.geomspace(0.001, 0.01, SIZE))
    new = net.op("ADD", net.op("MUL", mean, 0.99), added)
    return new, [(mean, new)]


def buffered(frames):
    """A causal convolution over the new frame and as many earlier ones."""

    def layer(net, x):
        old, new = net.input(1, frames, SIZE), net.op("RESHAPE", x, [1, 1, SIZE])
        window = net.concat(old, new, axis=1)
        kept = net.op("SLICE", window, [0, 1, 0], [1, frames, SIZE]) if frames > 1 else new
        flat = net.op("RESHAPE", window, [1, (frames + 1) * SIZE])
        return net.dense(flat, SIZE, 2.0, fusedActivationFunction=1), [(old, kept)]

    return layer


def looped_lstm(net, x, turns=3, bias=0.0):
    """Several steps on one input, in a WHILE."""
    h, c = net.input(1, SIZE), net.input(1, SIZE)
    condition, body = net.body(), net.body()
    counter, *_ = condition.input(dtype="int32"), *(condition.input(1, SIZE) for _ in range(3))
    condition.returns(condition.op("LESS", counter, turns, dtype="bool"))
    counter, *values = body.input(dtype="int32"), *(body.input(1, SIZE) for _ in range(3))
    body.returns(body.op("ADD", counter, 1), values[0], *lstm_step(body, *values, bias))
    indices = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
    *_, new_h, new_c = net.call("WHILE", [0, x, h, c], [counter, x, h, c], **indices)
    return new_h, [(h, new_h), (c, new_c)]


MODELS = {
    "two LSTMs": [lstm, lstm],
    "stacked LSTM": [stacked_lstm],
    "two GRUs": [keras_gru, torch_gru],
    "two RNNs": [rnn, rnn],
    "three buffers": [buffered(3)] * 3,
    "buffers of one frame": [buffered(1)] * 2,
    "buffer and GRU": [buffered(2), keras_gru],
    "slow mean": [slow_mean],
    "LSTM in a loop": [looped_lstm],
}


def cached_attention():
    """A prefill of four rows and a decode of one, whose values differ in range. Both write to one cache."""
    first = Net()
    for net, key, rows in ((first, "prefill", 4), (first.body(), "decode", 1)):
        x, cache = net.input(rows, SIZE, name="x"), net.input(12, SIZE, name="cache")
        place = net.input(2, dtype="int32", name="place")
        new = net.op("DYNAMIC_UPDATE_SLICE", cache, net.dense(x, SIZE, rows), place, name="cache_out")
        result = [net.op("FULLY_CONNECTED", x, new, None, name="y")] * (rows == 1)
        net.returns(*result, new, signature=key)
    return first.build()
