"""BATCH_MATMUL of two computed tensors. One with constant weights has become a convolution."""

import math

import numpy as np

from quantizer._firmware.geometry import StoredShapes
from quantizer._firmware.kernels.rescale import Rescale, to_codes
from quantizer._firmware.routine import RoutineBuilder
from quantizer._graph import Node, Tensor
from quantizer._numerics import DType
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops import UnsupportedError
from quantizer._ops.weighted import matmul_factor
from quantizer._runtime.codegen.ir import F32, I32, I64, Index, Pointer, Value
from quantizer._runtime.codegen.kernels.rescale import centred
from quantizer._runtime.schedule.shapes import matmul_operand_shapes

_SUMS = {DType.INT8: I32, DType.INT16: I64, DType.FLOAT32: F32}
_COLUMNS_TOGETHER = 4


def batch_matmul(emit: RoutineBuilder, node: Node) -> None:
    left, right, target = node.input(0), node.input(1), node.output
    if left.dtype not in _SUMS or right.dtype is not left.dtype:
        raise UnsupportedError(f"no kernel for {left.dtype} with {right.dtype}")
    (*_, rows, depth), (*_, columns) = matmul_operand_shapes(node, StoredShapes())
    row_step, left_step = (1, rows) if node.options.get("adj_x") else (depth, 1)
    right_step, column_step = (1, depth) if node.options.get("adj_y") else (columns, 1)
    kind, outputs = _SUMS[left.dtype], emit.cursor(emit.tensor(target))

    for batch in emit.loop(math.prod(target.shape[:-2])):
        first, second = (_matrix(emit, tensor, target, batch) for tensor in (left, right))
        for row in emit.loop(rows):
            for column, count in emit.chunks(columns, _COLUMNS_TOGETHER):
                totals = [emit.variable(emit.constant(kind, 0)) for _ in range(count)]
                across, down = emit.cursor(first + row * row_step), emit.cursor(second + column * column_step)
                for _ in emit.repeat(depth):
                    x = _factor(across.pointer, left)
                    for at, total in enumerate(totals):
                        total.value += x.to(kind) * _factor(down.pointer + at * column_step, right).to(kind)
                    across.pointer += left_step
                    down.pointer += right_step
                for total in totals:
                    outputs.put(_finished(emit, node, total.value))


def _matrix(emit: RoutineBuilder, tensor: Tensor, target: Tensor, batch: Index) -> Pointer:
    numbers = np.arange(math.prod(tensor.shape[:-2])).reshape(tensor.shape[:-2])
    spread = np.broadcast_to(numbers, target.shape[:-2]).reshape(-1)
    number = batch if spread.size == numbers.size else (emit.table(spread, np.int32) + batch).load()
    return emit.tensor(tensor) + number * math.prod(tensor.shape[-2:])


def _factor(place: Pointer, tensor: Tensor) -> Value:
    return centred(place.load(), tensor) if tensor.is_quantized else place.load()


def _finished(emit: RoutineBuilder, node: Node, total: Value) -> Value:
    if total.is_float:
        return total
    multiplier = Multiplier.of(matmul_factor(node)[0])
    if total.element == I32:
        return to_codes(Rescale(emit, multiplier)(total), node.output)
    halves = total * int(multiplier.short_mantissa) >> max(14 - int(multiplier.exponent), 0)
    return to_codes((halves + 1) >> 1, node.output)
