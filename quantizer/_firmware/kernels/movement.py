"""Operators that only move data."""

import math
from collections.abc import Iterator

import numpy as np

from quantizer._firmware.geometry import Axis, StoredShapes, size_of
from quantizer._firmware.kernels.copying import alignment, copy_bytes, fill_bytes
from quantizer._firmware.routine import Overlap, RoutineBuilder
from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._ops import UnsupportedError
from quantizer._ops.integer import padding_value
from quantizer._runtime.codegen.ir import I8, I32, Index
from quantizer._runtime.schedule.moves import Copy, Loop, plan_copies
from quantizer._runtime.schedule.support import data_positions


def copy(emit: RoutineBuilder, node: Node) -> None:
    source, target, count = node.input(0), emit.tensor(node.output), size_of(node.output)
    if source.is_constant and len(distinct := set(source.value.tobytes())) == 1:
        fill_bytes(emit, target, distinct.pop(), count, 4)
    else:
        copy_bytes(emit, target, emit.tensor(source), count, 4)
        emit.overlaps[source] = Overlap()


def _check_types(node: Node) -> None:
    data = [0] if node.op == "MOVE" else data_positions(node)
    types = {tensor.dtype for tensor in (*map(node.input, data), *node.outputs)}
    if len(types) > 1 or node.output.dtype.bits < 8:
        raise UnsupportedError(f"no kernel for {' with '.join(sorted(map(str, types)))}")


def concatenation(emit: RoutineBuilder, node: Node) -> None:
    """The output can grow over any one of its inputs."""
    _check_types(node)
    target, axis = node.output, range(len(node.output.shape))[node.options.get("axis", 0)]
    sources, outer = (
        [tensor for tensor in node.present_inputs if size_of(tensor)],
        math.prod(target.shape[:axis]),
    )
    runs = [size_of(tensor) // outer for tensor in sources]
    has_rows = len(target.shape) == 4 and target.shape[0] == 1 and axis > 1
    rows = target.shape[1] if has_rows else 1
    first, stop = (row * (outer // rows) for row in emit.rows(rows))
    for turn in emit.loop(stop, first):
        place = emit.tensor(target).view(I8) + turn * sum(runs)
        for tensor, run in zip(sources, runs, strict=True):
            copy_bytes(emit, place, emit.tensor(tensor).view(I8) + turn * run, run, alignment(*runs))
            place += run
    for tensor in (tensor for tensor in sources if not tensor.is_constant):
        if sources.count(tensor) == 1:
            emit.overlaps[tensor] = Overlap(size_of(target) - size_of(tensor))
        if has_rows:
            emit.row_axes[tensor] = Axis(rows, rows)


def move(emit: RoutineBuilder, node: Node) -> None:
    """Any operator that only moves data, by the runtime's plan of its copies."""
    _check_types(node)
    # What fills or comes from a constant is written last, when the input is no longer needed.
    plans = sorted(
        plan_copies(node, StoredShapes()), key=lambda plan: not plan.source or plan.source.is_constant
    )
    if len(node.outputs) == 1 and (source := plans[0].source) and node.inputs.count(source) == 1:
        emit.overlaps[source] = Overlap(_lead(plans[0]) * source.dtype.numpy.itemsize)
    for plan in plans:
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


def _lead(plan: Copy) -> int:
    """In elements, how far a run is ever written ahead of its source, or ends beyond that of a later one."""
    places, origins = np.array([plan.target_start]), np.array([plan.source_start])
    for loop in plan.loops:
        places, origins = (
            np.add.outer(starts, np.arange(loop.count) * step if isinstance(step, int) else step).reshape(-1)
            for starts, step in ((places, loop.target), (origins, loop.source))
        )
    later = np.minimum.accumulate(origins[::-1])[::-1][1:]
    return int(np.append(places - origins, places[:-1] + plan.run - later).max(initial=0))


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
