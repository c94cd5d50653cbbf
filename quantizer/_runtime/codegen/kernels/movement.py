"""Copies that follow a plan, and rows of a table by indices that come at run time."""

import math
from collections.abc import Iterator

import numpy as np

from quantizer._ops.integer import padding_value
from quantizer._runtime.codegen.ir import I8, I64, Emitter, Index, Pointer
from quantizer._runtime.codegen.ir.values import BITS
from quantizer._runtime.codegen.kernels.tasks import band_of_task, band_size
from quantizer._runtime.schedule import Group
from quantizer._runtime.schedule.moves import Copy, Loop
from quantizer._runtime.schedule.shapes import lookup_operands

_CHUNK_BITS = 512
_COPY_WORK = 4  # For each element, in multiply-adds.


def _copy_run(emit: Emitter, source: Pointer, target: Pointer, count: int) -> None:
    for start, lanes in emit.chunks(count, _CHUNK_BITS // BITS[target.element]):
        (target + start).store((source + start).load(lanes if lanes > 1 else 0))


def _nest(emit: Emitter, loops: list[Loop], first: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """Offsets into the target and the source, for `count` turns of the outermost loop from `first`."""
    if not loops:
        yield 0, 0
        return
    for turn in emit.loop(count):
        target, source = (
            (first + turn) * step
            if isinstance(step, int)
            else (emit.table(step, np.int64) + (first + turn)).load()
            for step in (loops[0].target, loops[0].source)
        )
        for inner_target, inner_source in _nest(emit, loops[1:], 0, loops[1].count if loops[1:] else 1):
            yield target + inner_target, source + inner_source


def copy(emit: Emitter, plan: Copy) -> None:
    target = emit.tensor(plan.target) + plan.target_start
    turns = plan.loops[0].count if plan.loops else 1
    count = band_size(
        emit, turns, turns, math.prod(loop.count for loop in plan.loops) * plan.run * _COPY_WORK
    )
    _, first = band_of_task(emit, turns, count)
    for place, origin in _nest(emit, plan.loops, first, count):
        if plan.source:
            _copy_run(emit, emit.tensor(plan.source) + (plan.source_start + origin), target + place, plan.run)
            continue
        zero = padding_value(plan.target)
        for start, lanes in emit.chunks(plan.run, _CHUNK_BITS // BITS[target.element]):
            (target + (place + start)).store(emit.constant(target.element, zero, lanes))


def look_up(emit: Emitter, group: Group) -> None:
    node = group.nodes[0]
    table, axis, indices = lookup_operands(node, emit.shapes)
    shape, count, fault = emit.shape(table), math.prod(emit.shape(indices)), emit.fault()
    rows, inner = shape[axis], math.prod(shape[axis + 1 :])
    for outer in emit.loop(math.prod(shape[:axis])):
        for position in emit.loop(count):
            index = (emit.tensor(indices) + position).load().to(I64)
            row = index.clamp(0, rows - 1)
            with emit.when(row.compare("ne", index)):
                fault.store(emit.constant(I8, 1))
            source = emit.tensor(table) + (outer * rows + row) * inner
            _copy_run(emit, source, emit.tensor(node.output) + (outer * count + position) * inner, inner)
