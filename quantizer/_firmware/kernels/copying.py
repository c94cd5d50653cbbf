"""Copies and fills in the widest pieces that the core takes. A small C library would move single bytes."""

import math
from collections.abc import Iterator

from quantizer._firmware.isa import Isa, Unit
from quantizer._firmware.routine import Cursor, Routine, RoutineBuilder
from quantizer._graph import Tensor
from quantizer._numerics import DType
from quantizer._runtime.codegen.ir import I1, I8, Index, Pointer, Value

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


def store_first_bytes(emit: RoutineBuilder, target: Pointer, vector: Value, count: Index) -> None:
    """By Helium's tail predication. All sixteen if the count is more."""
    emit.barrier()  # Or LLVM takes the count for that of the loop around, and miscompiles the loop.
    mask = emit.call(emit.constant(I1, 0, 16), "llvm.arm.mve.vctp8", count)
    emit.call(None, "llvm.masked.store.v16i8.p0", vector, target, 1, mask)


def shift_routine(isa: Isa, count: int, pitch: int) -> Routine:
    """Moves whole rows from its second operand to its first, which may overlap it from below."""
    emit = RoutineBuilder(isa)
    target, source = (emit.tensor(Tensor("", DType.INT8, (count,))) for _ in range(2))
    copy_bytes(emit, target, source, count, alignment(pitch))
    return emit.finish()
