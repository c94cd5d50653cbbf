"""Copies and fills in the widest pieces that the core takes. A small C library would move single bytes."""

import math
from collections.abc import Iterator

import numpy as np

from quantizer._firmware.geometry import StoredShapes, size_of
from quantizer._firmware.isa import Isa, Unit
from quantizer._firmware.routine import Cursor, Overlap, Routine, RoutineBuilder
from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._ops import UnsupportedError
from quantizer._ops.integer import padding_value
from quantizer._runtime.codegen.ir import I8, I32, Index, Pointer
from quantizer._runtime.schedule.moves import Loop, plan_copies
from quantizer._runtime.schedule.support import data_positions

_UNROLL = 8


def alignment(*distances: int) -> int:
    """Of every place that is reached from a tensor's start by multiples of these bytes. At most a word."""
    return math.gcd(4, *distances)


def _pieces(
    emit: RoutineBuilder, count: int, align: int, may_overrun: bool, *cursors: Cursor
) -> Iterator[list[tuple[str, int]]]:
    """The type and lanes of each piece. All in one list are loaded before any is stored."""
    unit = emit.isa.unit
    width = 16 if emit.isa.lanes else align if unit is Unit.THUMB else 4
    if may_overrun:
        count += -count % (min(width, 4) if count <= 4 else width)
    piece = (I8, 16) if width == 16 else (f"i{8 * width}", 0)
    together = 2 if unit is Unit.DSP and align == 4 else 1  # For LDRD and STRD.
    for _ in emit.unrolled(count // (width * together), _UNROLL, *cursors):
        yield [piece] * together
    left = count % (width * together)
    for size in (4, 4, 4, 2, 1):
        if size <= left:
            left -= size
            yield [(f"i{8 * size}", 0)]


def copy_bytes(
    emit: RoutineBuilder,
    target: Pointer,
    source: Pointer,
    count: int,
    align: int,
    *,
    may_overrun: bool = False,
) -> None:
    """Forwards. With `may_overrun`, up to 15 more bytes may be read and written."""
    reading, writing = emit.cursor(source), emit.cursor(target)
    emit.reads_past_end |= may_overrun
    for pieces in _pieces(emit, count, align, may_overrun, reading, writing):
        for value in [reading.take(element, lanes, align) for element, lanes in pieces]:
            writing.put(value, align)


def fill_bytes(emit: RoutineBuilder, target: Pointer, byte: int, count: int, align: int) -> None:
    writing = emit.cursor(target)
    for pieces in _pieces(emit, count, align, False, writing):
        for element, lanes in pieces:
            pattern = int.from_bytes(bytes([byte & 255]) * (int(element[1:]) // 8), signed=True)
            writing.put(emit.constant(element, pattern, lanes), align)


def shift_routine(isa: Isa, count: int, pitch: int) -> Routine:
    """Moves whole rows from its second operand to its first, which may overlap it from below."""
    emit = RoutineBuilder(isa)
    target, source = (emit.tensor(Tensor("", DType.INT8, (count,))) for _ in range(2))
    copy_bytes(emit, target, source, count, alignment(pitch))
    return emit.finish()


def copy(emit: RoutineBuilder, node: Node) -> None:
    source, target, count = node.input(0), emit.tensor(node.output), size_of(node.output)
    if source.is_constant and len(distinct := set(source.value.tobytes())) == 1:
        fill_bytes(emit, target, distinct.pop(), count, 4)
    else:
        copy_bytes(emit, target, emit.tensor(source), count, 4)
        emit.overlaps[source] = Overlap()


def move(emit: RoutineBuilder, node: Node) -> None:
    """Any operator that only moves data, by the runtime's plan of its copies."""
    data = [0] if node.op == "MOVE" else data_positions(node)
    if len({tensor.dtype for tensor in (*map(node.input, data), *node.outputs)}) > 1:
        raise UnsupportedError("its operands differ in type")
    for plan in plan_copies(node, StoredShapes()):
        size = plan.target.dtype.numpy.itemsize
        steps = [
            int(np.gcd.reduce(step, axis=None)) for loop in plan.loops for step in (loop.target, loop.source)
        ]
        align = alignment(*(size * each for each in (plan.target_start, plan.source_start, *steps)))
        for place, origin in _nest(emit, plan.loops, plan.target_start, plan.source_start):
            target = emit.tensor(plan.target) + place
            if plan.source:
                copy_bytes(emit, target, emit.tensor(plan.source) + origin, plan.run * size, align)
            else:
                fill_bytes(emit, target, padding_value(plan.target), plan.run * size, align)


def _nest(
    emit: RoutineBuilder, loops: list[Loop], place: Index, origin: Index
) -> Iterator[tuple[Index, Index]]:
    if not loops:
        yield place, origin
        return
    for turn in emit.loop(loops[0].count):
        target, source = (
            turn * step if isinstance(step, int) else _offset(emit, step, turn)
            for step in (loops[0].target, loops[0].source)
        )
        yield from _nest(emit, loops[1:], place + target, origin + source)


def _offset(emit: RoutineBuilder, offsets: Array, turn: Index) -> Index:
    if np.ptp(np.diff(offsets)) == 0:
        return turn * int(offsets[1] - offsets[0])
    table = emit.table(offsets, np.int16 if np.abs(offsets).max() < 2**15 else np.int32)
    return (table + turn).load().to(I32)
