"""The integer LSTM and SVDF of tflite-micro. Their products with weights are dense layers of one pixel."""

import numpy as np

from quantizer._firmware.geometry import Axis
from quantizer._firmware.kernels.copying import copy_bytes
from quantizer._firmware.kernels.curves import Sigmoid
from quantizer._firmware.kernels.dense import Convolution
from quantizer._firmware.kernels.layers import Layer, folded
from quantizer._firmware.kernels.rescale import Rescale, to_codes
from quantizer._firmware.routine import RoutineBuilder
from quantizer._graph import Node, Tensor
from quantizer._numerics import DType, QParams
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops import UnsupportedError
from quantizer._ops.integer import power_of_two
from quantizer._ops.recurrent import operands as at
from quantizer._ops.recurrent.integer_lstm import GATE_EXPONENT, clip_limit
from quantizer._ops.weighted import Rescaling
from quantizer._runtime.codegen.ir import I16, I32, Pointer, Value
from quantizer._runtime.codegen.kernels.rescale import centred


def _check(node: Node) -> None:
    if not node.output.is_quantized:
        raise UnsupportedError("no kernel for float32")


def _dense(source: Tensor, weights: list[Tensor], biases: list[Tensor | None], target: Tensor) -> Layer:
    """The matrices, one below the other."""
    matrix = np.concatenate([each.value for each in weights])
    counts = [each.shape[0] for each in weights]
    bias = [np.zeros(count, int) if b is None else b.value for b, count in zip(biases, counts, strict=True)]
    factors = [source.params.scale * each.params.scale / target.params.scale for each in weights]
    geometry = 1, Axis(1, 1), Axis(1, 1), matrix.shape[1]
    scaling = (
        Multiplier.of(np.repeat(factors, counts)),
        Rescaling.REDUCED if source.dtype is DType.INT16 else Rescaling.DOUBLE,
    )
    return folded(
        Layer(source, target, *geometry, matrix, np.concatenate(bias), target.dtype.limits, *scaling)
    )


def lstm(emit: RoutineBuilder, node: Node) -> None:
    _check(node)
    if variants := at.lstm_variants(node):
        raise UnsupportedError(f"it has {' and '.join(variants)}, which tflite-micro's kernel lacks too")
    source, state, memory = node.input(0), node.input(at.OUTPUT_STATE), node.input(at.CELL_STATE)
    depth, cells, axis = source.shape[-1], node.output.shape[-1], at.time_axis(node)
    steps = 1 if axis is None else source.shape[axis]
    batch = source.shape[0 if axis is None else 1 - axis]
    gates = Tensor("", DType.INT16, (4 * cells,), qparams=QParams.of(DType.INT16, at.GATE_SCALE))
    weights, recurrent, biases = zip(
        *((gate.weights, gate.recurrent, gate.bias) for gate in at.GATES), strict=True
    )
    of_input = _dense(source, list(map(node.input, weights)), list(map(node.optional_input, biases)), gates)
    of_output = _dense(state, list(map(node.input, recurrent)), [None] * 4, gates)
    sums = [emit.scratch(I16, 4 * cells) for _ in range(2)]

    for item in emit.loop(batch):
        output, cell = (emit.tensor(tensor) + item * cells for tensor in (state, memory))
        for step in emit.loop(steps):
            place = step * batch + item if axis == 0 else item * steps + step
            Convolution(emit, of_input).run(emit.tensor(source) + place * depth, sums[0])
            Convolution(emit, of_output).run(output, sums[1])
            _advance(emit, node, sums, cell, [output, emit.tensor(node.output) + place * cells])


def _advance(
    emit: RoutineBuilder, node: Node, sums: list[Pointer], cells: Pointer, outputs: list[Pointer]
) -> None:
    state, memory, count = node.input(at.OUTPUT_STATE), node.input(at.CELL_STATE), node.output.shape[-1]
    exponent, limit = power_of_two(memory.params.scale), clip_limit(node, "cell_clip", memory.params)
    assert exponent is not None
    logistic, tanh = Sigmoid(emit, "LOGISTIC", 3, 0), Sigmoid(emit, "TANH", 3, 0)
    cell_tanh = Sigmoid(emit, "TANH", 3 << max(exponent - GATE_EXPONENT, 0), max(GATE_EXPONENT - exponent, 0))

    def times(left: Value, right: Value, factor: float) -> Value:
        return Rescale(emit, Multiplier.of(factor))(left * right)

    for unit in emit.loop(count):
        taken, kept, update, shown = (
            (
                (sums[0] + (unit + gate * count)).load().to(I32)
                + (sums[1] + (unit + gate * count)).load().to(I32)
            ).clamp(*DType.INT16.limits)
            for gate in range(4)
        )
        cell = times(logistic(kept), (cells + unit).load().to(I32), 2.0**-15)
        cell += times(logistic(taken), tanh(update), 2.0 ** -(30 + exponent))
        cell = cell.clamp(*((-limit, limit) if limit else DType.INT16.limits))
        (cells + unit).store(cell.to(I16))
        result = to_codes(times(logistic(shown), cell_tanh(cell), 2.0**-30 / state.params.scale), state)
        for output in outputs:
            (output + unit).store(result)


def svdf(emit: RoutineBuilder, node: Node) -> None:
    _check(node)
    source, state, target = node.input(0), node.input(at.SVDF_STATE), node.output
    times, bias = node.input(at.TIME_WEIGHTS), node.optional_input(at.SVDF_BIAS)
    (batch, units), (filters, length) = target.shape, times.shape
    features = _dense(source, [node.input(at.FEATURE_WEIGHTS)], [None], state)
    rescale = Rescale(emit, Multiplier.of(state.params.scale * times.params.scale / target.params.scale))
    held, size = emit.tensor(state), state.dtype.numpy.itemsize
    newest, weights, outputs = (
        emit.scratch(held.element, filters),
        emit.tensor(times),
        emit.cursor(emit.tensor(target)),
    )

    # Each filter's oldest value moves into the place of its neighbour's newest, which is written next.
    copy_bytes(emit, held, held + 1, (batch * filters * length - 1) * size, size)
    for item in emit.loop(batch):
        memory = held + item * (filters * length)
        Convolution(emit, features).run(emit.tensor(source) + item * source.shape[-1], newest)
        for number in emit.loop(filters):
            (memory + (number * length + length - 1)).store((newest + number).load())
        values, factors = emit.cursor(memory), emit.cursor(weights)
        for unit in emit.loop(units):
            total = emit.variable((emit.tensor(bias) + unit).load() if bias else emit.index(0))
            for _ in emit.unrolled(filters // units * length, 4, values, factors):
                total.value += centred(values.take(held.element), state) * factors.take(weights.element).to(
                    I32
                )
            outputs.put(to_codes(rescale(total.value), target))
