"""BATCH_MATMUL of two computed tensors. One with constant weights has become a convolution."""

import math

import numpy as np

from quantizer._firmware.geometry import StoredShapes
from quantizer._firmware.isa import Unit
from quantizer._firmware.kernels.copying import fill_bytes
from quantizer._firmware.kernels.cores.dsp import add_two_products, even_bytes, odd_bytes
from quantizer._firmware.kernels.rescale import Rescale, to_codes
from quantizer._firmware.routine import RoutineBuilder
from quantizer._graph import Node, Tensor
from quantizer._numerics import DType
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops import UnsupportedError
from quantizer._ops.weighted import matmul_factor
from quantizer._runtime.codegen.ir import F32, I8, I16, I32, I64, Index, Pointer, Value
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
    is_quick = left.dtype is DType.INT8 and emit.isa.unit is not Unit.THUMB and rows > 1
    products = (_StagedProducts if is_quick else _Products)(emit, node, depth, left_step, right_step)

    for batch in emit.loop(math.prod(target.shape[:-2])):
        first, second = (_matrix(emit, tensor, target, batch) for tensor in (left, right))
        outputs, count = emit.tensor(target) + batch * (rows * columns), min(columns, _COLUMNS_TOGETHER)
        for _, column in emit.tiles(columns, count):
            products.choose([second + (column + at) * column_step for at in range(count)])
            for row in emit.loop(rows):
                for at, total in enumerate(products.sums(first + row * row_step)):
                    (outputs + (row * columns + column + at)).store(_finished(emit, node, total))


class _Products:
    """Of one row with a few columns, one at a time."""

    def __init__(self, emit: RoutineBuilder, node: Node, depth: int, left_step: int, right_step: int) -> None:
        self._emit, self._left, self._right = emit, node.input(0), node.input(1)
        self._depth, self._left_step, self._right_step = depth, left_step, right_step

    def choose(self, columns: list[Pointer]) -> None:
        self._columns = columns

    def sums(self, row: Pointer) -> list[Value]:
        emit, kind = self._emit, _SUMS[self._left.dtype]
        totals = [emit.variable(emit.constant(kind, 0)) for _ in self._columns]
        for at in emit.loop(self._depth):
            x = _factor(row + at * self._left_step, self._left).to(kind)
            for total, column in zip(totals, self._columns, strict=True):
                total.value += x * _factor(column + at * self._right_step, self._right).to(kind)
        return [total.value for total in totals]


class _StagedProducts(_Products):
    """The columns are copied once as int16, less their zero point. A row's goes into the first sums."""

    def choose(self, columns: list[Pointer]) -> None:
        emit, count = self._emit, len(columns)
        self._step = step = 8 if emit.isa.lanes else 4
        self._steps = -(-self._depth // step)
        self._staged = emit.scratch(I16, self._steps * step * count)
        self._row = emit.scratch(I8, self._depth) if self._left_step > 1 else None
        emit.reads_past_end = True
        fill_bytes(emit, self._staged + (self._steps - 1) * step * count, 0, 2 * step * count, 4)
        totals = [emit.variable(emit.index(0)) for _ in columns]
        for at in map(emit.index, emit.loop(self._depth)):
            # SXTB16 pairs every other byte of a row.
            within = at % step if emit.isa.lanes else (at & 1) * 2 + ((at >> 1) & 1)
            for number, (column, total) in enumerate(zip(columns, totals, strict=True)):
                value = _factor(column + at * self._right_step, self._right)
                (self._staged + ((at // step * count + number) * step + within)).store(value.to(I16))
                total.value += value
        self._starts = [total.value * -self._left.params.zero_point for total in totals]

    def sums(self, row: Pointer) -> list[Value]:
        emit = self._emit
        if self._row:
            for at in emit.loop(self._depth):
                (self._row + at).store((row + at * self._left_step).load())
        totals = [emit.variable(start) for start in self._starts]
        inputs, factors = emit.cursor(self._row or row), emit.cursor(self._staged)
        for _ in emit.unrolled(self._steps, 2, inputs, factors):
            if emit.isa.lanes:
                values = inputs.take(I8, 8).to(I32)
                for total in totals:
                    products = values * factors.take(I16, 8).to(I32)
                    total.value += emit.call(total.value, "llvm.vector.reduce.add.v8i32", products)
                continue
            word = inputs.take(I32, align=1)
            pairs = even_bytes(word), odd_bytes(word)
            for total in totals:
                for pair, factor in zip(pairs, [factors.take(I32), factors.take(I32)], strict=True):
                    total.value = emit.pinned(add_two_products(total.value, pair, factor))
        return [total.value for total in totals]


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
