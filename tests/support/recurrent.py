"""Fused recurrent operators with random weights, and streams of calls through LiteRT and tflite-micro."""

import numpy as np

from quantizer._formats import read_model
from quantizer._graph import entry_points
from quantizer._runtime import open_engine
from tests.support.judges import BUILTIN, LiteRT, decode, encode
from tests.support.net import FUSED_TANH, RELU

SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def state(net, *shape):
    return net.tensor(shape, isVariable=True)


def _batch_and_shape(x, size, time_major):
    return x.shape[1 if time_major and len(x.shape) == 3 else 0], (*x.shape[:-1], size)


def lstm_constants(net, depth, cells, variants=()):
    """Operands 1 to 17, and the size of the output. `variants` may name cifg, peephole and projection."""
    size = cells // 2 if "projection" in variants else cells
    skipped = [None] * ("cifg" in variants)

    def gates(*shape, scale, count=4):
        return skipped + [net.random(*shape, scale=scale) for _ in range(count - len(skipped))]

    recurrent = (cells,) if "diagonal" in variants else (cells, size)
    projection = [None, None]
    if "projection" in variants:
        projection = [net.random(size, cells, scale=2 / cells**0.5), net.random(size, scale=0.1)]
    return [
        *gates(cells, depth, scale=1.5 / depth**0.5),
        *gates(*recurrent, scale=1 / size**0.5),
        *(gates(cells, scale=0.5, count=3) if "peephole" in variants else [None] * 3),
        *gates(cells, scale=0.5),
        *projection,
    ], size


def lstm(net, x, cells=16, variants=(), **options):
    """A sequence for an input of rank 3, and else one step. `variants` may also name norm."""
    constants, size = lstm_constants(net, x.shape[-1], cells, variants)
    norms = [None] * 4
    if "norm" in variants:
        norms = [net.const(net.rng.uniform(0.5, 1.5, cells)) for _ in range(4)]
        norms[0] = None if "cifg" in variants else norms[0]
    batch, shape = _batch_and_shape(x, size, options.get("timeMajor"))
    operands = x, *constants, state(net, batch, size), state(net, batch, cells), *norms
    options = {"fusedActivationFunction": FUSED_TANH} | options
    return net.op(SEQUENCE_LSTM if len(shape) == 3 else "LSTM", *operands, shape=shape, **options)


def _rnn_operands(net, depth, batch, units):
    weights = net.random(units, depth, scale=1 / depth**0.5), net.random(units, units, scale=0.5 / units**0.5)
    return [*weights, net.random(units, scale=0.3), state(net, batch, units)]


def rnn(net, x, units=12, **options):
    batch, shape = _batch_and_shape(x, units, options.get("timeMajor"))
    code = "UNIDIRECTIONAL_SEQUENCE_RNN" if len(shape) == 3 else "RNN"
    options = {"fusedActivationFunction": FUSED_TANH} | options
    return net.op(code, x, *_rnn_operands(net, x.shape[-1], batch, units), shape=shape, **options)


def bidirectional(net, kind, x, units=8, aux=None, weighs_aux=False, **options):
    """Gives a list of one output or two."""
    options = {"fusedActivationFunction": FUSED_TANH, "timeMajor": False} | options
    merges, depth = options.get("mergeOutputs", False), x.shape[-1]
    batch, shape = _batch_and_shape(x, units * (1 + merges), options["timeMajor"])
    count = 8 if kind == "LSTM" else 2
    extra = [net.random(units, aux.shape[-1], scale=0.3) if weighs_aux else None for _ in range(count)]
    if kind == "LSTM":
        own = [each for _ in range(2) for each in lstm_constants(net, depth, units)[0]]
        own += [state(net, batch, units) for _ in range(4)]
    else:
        own = [each for _ in range(2) for each in _rnn_operands(net, depth, batch, units)]
    code = f"BIDIRECTIONAL_SEQUENCE_{kind}"
    results = net.op(code, x, *own, aux, *extra, shape=shape, count=2 - merges, **options)
    return [results] if merges else results


def svdf(net, x, units=8, rank=2, memory=6, bias=True, activation=RELU):
    (batch, depth), filters = x.shape, units * rank
    operands = (
        net.random(filters, depth, scale=1 / depth**0.5),
        net.random(filters, memory, scale=1 / memory**0.5),
        net.random(units, scale=0.3) if bias else None,
        state(net, batch, filters * memory),
    )
    return net.op("SVDF", x, *operands, shape=(batch, units), rank=rank, fusedActivationFunction=activation)


def in_litert(content, samples, resets, resolver=BUILTIN):
    """The real values of all outputs, flat. With `resets`, each sample starts from zero."""
    judge, results = LiteRT(content, resolver), []
    for sample in samples:
        if resets:
            judge.interpreter.reset_all_variables()
        results += [values.ravel() for values in judge.real(sample)]
    return np.concatenate(results)


def micro_details(content):
    """The inputs and the outputs. LiteRT can describe a file that it cannot run."""
    from ai_edge_litert.interpreter import Interpreter

    described = Interpreter(model_content=content)
    return described.get_input_details(), described.get_output_details()


def in_micro(content, samples, resets):
    from tflite_micro import runtime

    device, results = runtime.Interpreter.from_bytes(content, arena_size=1 << 21), []
    sources, targets = micro_details(content)
    for sample in samples:
        if resets:
            device.reset()
        for at, (values, detail) in enumerate(zip(sample, sources, strict=True)):
            device.set_input(encode(values, detail), at)
        device.invoke()
        results += [decode(device.get_output(at), detail).ravel() for at, detail in enumerate(targets)]
    return np.concatenate(results)


def in_our_runtime(content, samples, device, resets):
    model = read_model(content)
    (entry,) = entry_points(model)
    run = open_engine(model, content, device, threads=1, strict=True, forgetful=resets).runner(entry)
    (sources, targets), results = micro_details(content), []
    for sample in samples:
        outputs = run([encode(values, detail) for values, detail in zip(sample, sources, strict=True)])
        results += [decode(*pair).ravel() for pair in zip(outputs, targets, strict=True)]
    return np.concatenate(results)
