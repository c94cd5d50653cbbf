"""BATCH_MATMUL, and attention: a product, a loop over its rows, and a second product, band by band."""

import math

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import DType
from quantizer._ops.weighted import matmul_factor
from quantizer._runtime.codegen.ir import Emitter, Index, Pointer
from quantizer._runtime.codegen.ir.values import join
from quantizer._runtime.codegen.kernels.finishes import Finish, float_finish, integer_finish
from quantizer._runtime.codegen.kernels.layers import Packed
from quantizer._runtime.codegen.kernels.products import Product, product_for
from quantizer._runtime.codegen.kernels.rows import Epilogue
from quantizer._runtime.codegen.kernels.staging import convert
from quantizer._runtime.codegen.kernels.tasks import band_of_task, band_size
from quantizer._runtime.codegen.kernels.tiles import Multiplication, Reads, Tiling
from quantizer._runtime.schedule import Group
from quantizer._runtime.schedule.moves import Matrices
from quantizer._runtime.schedule.shapes import matmul_operand_shapes

_BAND_ELEMENTS = 32_768  # Of the result. Each band packs the right operand anew, so they are large.


def batch_matmul(emit: Emitter, group: Group) -> None:
    node, tail = group.head, group.tail
    assert node is not None
    *batch, rows, columns = emit.shape(node.output)
    depth = matmul_operand_shapes(node, emit.shapes)[0][-1]
    matrices, work = math.prod(batch), math.prod(batch) * rows * columns * depth
    count = band_size(emit, rows, max(_BAND_ELEMENTS // columns, 64), work, repeats=matrices)
    number, first = band_of_task(emit, rows, count, matrices)

    def corner(view: Matrices, row: Index = 0) -> Pointer:
        return emit.tensor(view.tensor) + ((emit.table(view.starts) + number).load() + row * view.row_step)

    left, right = group.matrices[node, 0], group.matrices[node, 1]
    epilogue = Epilogue(emit, group, number * rows + first, count)
    with epilogue as target:
        product = _MatrixProduct(emit, node, count, depth, columns)
        product.emit(
            corner(left, first), (left.row_step, left.column_step), corner(right), right, target, columns
        )
    if tail and group.tail_target:
        values, result = group.matrices[tail, 1], group.tail_target
        product = _MatrixProduct(emit, tail, count, columns, emit.shape(tail.output)[-1])
        product.emit(
            epilogue.kept, (columns, 1), corner(values), values, corner(result, first), result.row_step
        )


class _MatrixProduct:
    def __init__(self, emit: Emitter, node: Node, rows: int, depth: int, columns: int) -> None:
        self._emit, self._node, self._rows, self._depth, self._columns = emit, node, rows, depth, columns
        self._left, self._right = (
            product_for(t, emit.isa).for_channels(columns) for t in node.present_inputs
        )
        self._tiling = Tiling.choose(self._left, rows, columns)

    def emit(
        self,
        left: Pointer,
        steps: tuple[int, int],
        right: Pointer,
        view: Matrices,
        target: Pointer,
        pitch: int,
    ) -> None:
        emit, product, (row_step, column_step) = self._emit, self._left, steps
        if product.needs_staging or column_step != 1:
            raw, left = left, emit.scratch(product.staged, self._rows * self._depth)
            for row in emit.loop(self._rows):
                _gather(
                    emit, product, raw + row * row_step, column_step, left + row * self._depth, self._depth
                )
            row_step = self._depth
        reads = Reads(np.arange(self._rows) * row_step, self._depth)
        step = product.lanes * product.group
        weights = Packed(self._pack(right, view, reads.words(product)), step, lambda at, slot: at.load(step))
        Multiplication(emit, product, self._tiling, reads, weights, self._finish()).emit(
            left, target, self._columns, pitch
        )

    def _pack(self, source: Pointer, view: Matrices, words: int) -> Pointer:
        """Order: block, word, column in the block, input in the word."""
        emit, product, width, group = self._emit, self._right, self._tiling.width, self._right.group
        packed = emit.scratch(product.staged, -(-self._columns // width) * words * width * group)
        present = min(width, self._columns)
        for block, column in emit.tiles(self._columns, width):
            for row, count in emit.chunks(self._depth, group):
                first = source + (row * view.row_step + column * view.column_step)
                lines = []
                for start in (first + at * view.row_step for at in range(count)):
                    if view.column_step == 1:
                        line = start.load(present)
                    else:
                        line = emit.constant(start.element, 0, present)
                        for lane in range(present):
                            line = line.with_lane(lane, (start + lane * view.column_step).load())
                    lines.append(product.stage(line.resized(width)))
                lines += [lines[0].like(0)] * (group - count)
                interleaved = join(lines).shuffle(
                    at * width + lane for lane in range(width) for at in range(group)
                )
                (packed + (block * (words * group) + row) * width).store(interleaved)
        return packed

    def _finish(self) -> Finish:
        node, zero = self._node, np.zeros(1)
        if node.output.dtype is DType.FLOAT32:
            return float_finish(self._emit, node, self._left.lanes, zero)
        factor, how = matmul_factor(node)
        return integer_finish(
            self._emit,
            self._left,
            zero,
            np.array([factor]),
            how,
            node.output.params,
            node.output.dtype.limits,
        )


def _gather(emit: Emitter, product: Product, source: Pointer, step: int, target: Pointer, count: int) -> None:
    if step == 1:
        convert(emit, product, source, target, count)
        return
    for index in emit.loop(count):
        (target + index).store(product.stage((source + index * step).load()))
