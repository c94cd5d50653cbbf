"""Operators whose indices come at run time. One that is out of range makes `model_run` fail."""

import math
from collections.abc import Iterator

from quantizer._firmware.geometry import StoredShapes, size_of
from quantizer._firmware.kernels import movement
from quantizer._firmware.kernels.copying import alignment, copy_bytes
from quantizer._firmware.routine import Overlap, RoutineBuilder
from quantizer._graph import Node, Tensor
from quantizer._numerics import DType, Shape
from quantizer._ops import UnsupportedError
from quantizer._runtime.codegen.ir import I32, Index, Pointer, Value
from quantizer._runtime.schedule.shapes import lookup_operands


def _indices(emit: RoutineBuilder, tensor: Tensor) -> Pointer:
    if tensor.dtype not in (DType.INT16, DType.INT32, DType.INT64):
        raise UnsupportedError(f"its indices are {tensor.dtype}")
    return emit.tensor(tensor)


def _checked(emit: RoutineBuilder, index: Value, limit: int) -> Value:
    wide = index if index.element == "i64" else index.to(I32)
    emit.fail_if(wide.is_below(limit) ^ 1)
    return wide.to(I32)


def _copy(emit: RoutineBuilder, node: Node, target: Pointer, source: Pointer, count: int, align: int) -> None:
    size = node.output.dtype.numpy.itemsize
    if source.element != target.element or any(tensor.dtype.bits < 8 for tensor in node.present_inputs):
        raise UnsupportedError("it would have to convert its table")
    copy_bytes(emit, target, source, count * size, alignment(align * size))


def look_up(emit: RoutineBuilder, node: Node) -> None:
    """GATHER and EMBEDDING_LOOKUP."""
    table, axis, indices = lookup_operands(node, StoredShapes())
    if indices.is_constant and node.op == "GATHER":
        movement.move(emit, node)
        return
    batch_rank = node.options.get("batch_dims", 0)
    batch_rank += len(indices.shape) * (batch_rank < 0)
    rows, inner = table.shape[axis], math.prod(table.shape[axis + 1 :])
    count, middle = math.prod(indices.shape[batch_rank:]), math.prod(table.shape[batch_rank:axis])
    for outer in emit.loop(math.prod(table.shape[:axis])):
        for at in emit.loop(count):
            row = _checked(emit, (_indices(emit, indices) + (outer // middle * count + at)).load(), rows)
            source = emit.tensor(table) + (outer * rows + row) * inner
            _copy(emit, node, emit.tensor(node.output) + (outer * count + at) * inner, source, inner, inner)


def gather_nd(emit: RoutineBuilder, node: Node) -> None:
    table, indices = node.input(0), node.input(1)
    rank = indices.shape[-1]
    inner = math.prod(table.shape[rank:])
    for at in emit.loop(math.prod(indices.shape[:-1])):
        row: Index = 0
        for axis, size in enumerate(table.shape[:rank]):
            row = row * size + _checked(emit, (_indices(emit, indices) + (at * rank + axis)).load(), size)
        _copy(
            emit, node, emit.tensor(node.output) + at * inner, emit.tensor(table) + row * inner, inner, inner
        )


def _runs(
    emit: RoutineBuilder, whole: Shape, part: Shape, begin: list[Value]
) -> Iterator[tuple[Index, Index, int, int]]:
    """Of a box within a tensor: where each run starts in either, its length, and a divisor of both starts."""
    last = max((axis for axis in range(len(whole)) if whole[axis] != part[axis]), default=0)
    steps = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    start, run = sum(index * step for index, step in zip(begin, steps, strict=True)), math.prod(part[last:])
    for number in emit.loop(math.prod(part[:last])):
        offset = sum(
            number // math.prod(part[axis + 1 : last]) % part[axis] * steps[axis] for axis in range(last)
        )
        yield start + offset, number * run, run, steps[last] if steps else 1


def slice_(emit: RoutineBuilder, node: Node) -> None:
    source, begin = node.input(0), node.input(1)
    if begin.is_constant:
        movement.move(emit, node)
        return
    whole, part = source.shape, node.output.shape
    starts = [
        _checked(emit, (_indices(emit, begin) + axis).load(), whole[axis] - part[axis] + 1)
        for axis in range(len(whole))
    ]
    for origin, place, count, align in _runs(emit, whole, part, starts):
        _copy(emit, node, emit.tensor(node.output) + place, emit.tensor(source) + origin, count, align)


def update_slice(emit: RoutineBuilder, node: Node) -> None:
    """An update that would stick out is moved inside."""
    source, update, target = node.input(0), node.input(1), emit.tensor(node.output)
    whole, part = source.shape, update.shape
    copy_bytes(emit, target, emit.tensor(source), size_of(source), 4)
    starts = [
        (_indices(emit, node.input(2)) + axis).load().clamp(0, whole[axis] - part[axis]).to(I32)
        for axis in range(len(whole))
    ]
    for place, origin, count, align in _runs(emit, whole, part, starts):
        _copy(emit, node, target + place, emit.tensor(update) + origin, count, align)
    if update is not source:
        emit.overlaps[source] = Overlap()
