"""Copies that follow a plan, and parts of a tensor by indices that come at run time."""

import math
from collections.abc import Iterator

import numpy as np

from quantizer._graph import Tensor
from quantizer._numerics import DType
from quantizer._numerics.dtypes import pack_bits
from quantizer._ops.integer import padding_value
from quantizer._runtime.codegen.ir import F32, I8, I32, I64, Emitter, Index, Pointer, Value
from quantizer._runtime.codegen.ir.values import BITS
from quantizer._runtime.codegen.kernels.layers import load_floats
from quantizer._runtime.codegen.kernels.tasks import band_of_task, band_size
from quantizer._runtime.schedule import Group
from quantizer._runtime.schedule.hybrid import weight_scales
from quantizer._runtime.schedule.moves import Copy, Loop
from quantizer._runtime.schedule.shapes import lookup_operands
from quantizer._runtime.schedule.windows import START_POSITIONS, is_set, window_size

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


def window(emit: Emitter, group: Group) -> None:
    node = group.nodes[0]
    shape, size = emit.shape(node.input(0)), window_size(node, emit.shapes)
    starts, steps = (
        node.input(START_POSITIONS[node.op]),
        [math.prod(shape[at + 1 :]) for at in range(len(shape))],
    )
    is_update, offset = node.op == "DYNAMIC_UPDATE_SLICE", emit.index(0)
    fault = None if is_update else emit.fault()  # An update that would stick out is moved inside.
    for axis in range(emit.shape(starts)[0]):
        start = (emit.tensor(starts) + axis).load().to(I64)
        if node.op == "STRIDED_SLICE":
            if not is_set(node, "shrink_axis", axis):
                continue
            start = start.compare("lt", 0).select(start + shape[axis], start)
        inside = start.clamp(0, shape[axis] - size[axis])
        offset += inside * steps[axis]
        if fault:
            with emit.when(inside.compare("ne", start)):
                fault.store(emit.constant(I8, 1))

    source, target = emit.tensor(node.input(0)), emit.tensor(node.output)
    if is_update:
        _copy_run(emit, source, target, math.prod(shape))
    last = max((axis for axis in range(len(shape)) if size[axis] < shape[axis]), default=0)
    loops = [Loop(size[axis], math.prod(size[axis + 1 :]), steps[axis]) for axis in range(last)]
    for in_part, in_whole in _nest(emit, loops, 0, size[0] if loops else 1):
        if is_update:
            _copy_run(
                emit,
                emit.tensor(node.input(1)) + in_part,
                target + (offset + in_whole),
                math.prod(size[last:]),
            )
        else:
            _copy_run(emit, source + (offset + in_whole), target + in_part, math.prod(size[last:]))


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
            target = emit.tensor(node.output) + (outer * count + position) * inner
            if table.dtype is node.output.dtype:
                _copy_run(emit, emit.tensor(table) + (outer * rows + row) * inner, target, inner)
            else:
                _dequantize_row(emit, table, row, target)


def _dequantize_row(emit: Emitter, table: Tensor, row: Value, target: Pointer) -> None:
    scales, codes = weight_scales(table, 0), table.value.reshape(table.shape[0], -1)
    blocks, length = scales.shape[1], codes.shape[1] // scales.shape[1]
    per_byte = 2 if table.dtype is DType.INT4 and length % 2 == 0 else 1
    stored, factors = emit.table(pack_bits(codes, DType.INT4) if per_byte == 2 else codes), emit.table(scales)
    for block in emit.loop(blocks):
        number = row * blocks + block
        factor = load_floats(emit, factors + number, 1).lane(0)
        for start, lanes in emit.chunks(length, 32):
            values = (stored + (number * length + start) // per_byte).load(lanes // per_byte).to(I32)
            if per_byte == 2:
                order = (lane // 2 + lane % 2 * values.lanes for lane in range(lanes))
                values = (values << 28).shuffle(order, values << 24) >> 28
            (target + (block * length + start)).store(values.to(F32) * factor.splat(lanes))
