"""MEAN, SUM, REDUCE_MAX and REDUCE_MIN, over any axes."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby

from quantizer._graph import Node
from quantizer._numerics import DType
from quantizer._ops.reductions import reduced_axes, sum_multiplier
from quantizer._runtime.codegen.ir import F32, I32, Emitter, Index, Pointer, Value, Variable, element_of
from quantizer._runtime.codegen.kernels.rescale import Rescale, ordered, to_codes
from quantizer._runtime.constants import static_value
from quantizer._runtime.schedule import Group
from quantizer._runtime.schedule.arena import round_up

WIDTH = 32
Combine = Callable[[Value, Value], Value]


def across_lanes(values: Value, combine: Combine) -> Value:
    """For a number of lanes that is a power of two."""
    while values.lanes > 1:
        half = values.lanes // 2
        values = combine(values.resized(half), values.shuffle(range(half, 2 * half)))
    return values.lane(0)


def padded(values: Value, filler: Value) -> Value:
    """Widened with lanes of `filler`."""
    if values.lanes == filler.lanes:
        return values
    order = (lane if lane < values.lanes else filler.lanes for lane in range(filler.lanes))
    return values.resized(filler.lanes).shuffle(order, filler)


def row_width(length: int, most: int = WIDTH) -> int:
    return min(1 << (length - 1).bit_length(), most)


class Reducer:
    """For `count` values in each result."""

    def __init__(self, emit: Emitter, node: Node, count: int) -> None:
        self._emit, self._node, self._count = emit, node, count
        dtype = node.output.dtype
        self._is_sum = node.op in ("MEAN", "SUM")
        self._element = I32 if self._is_sum and dtype.is_integer else element_of(dtype.numpy)
        low, high = (
            (-math.inf, math.inf)
            if dtype is DType.FLOAT32
            else (DType.INT8 if dtype.bits == 8 else dtype).limits
        )
        self._neutral = {"REDUCE_MAX": low, "REDUCE_MIN": high}.get(node.op, 0)
        self.combine: Combine = {"REDUCE_MAX": Value.maximum, "REDUCE_MIN": Value.minimum}.get(
            node.op, Value.__add__
        )

    def start(self, lanes: int) -> Variable:
        return self._emit.variable(self._emit.constant(self._element, self._neutral, lanes))

    def add(self, total: Variable, values: Value) -> None:
        current = total.value
        source = self._node.input(0)
        values = (
            values.to(self._element, unsigned=source.dtype is DType.UINT8)
            if self._is_sum
            else ordered(values, source)
        )
        total.value = self.combine(current, padded(values, current.like(self._neutral)))

    def add_row(self, total: Variable, source: Pointer, length: int) -> None:
        for start, lanes in self._emit.chunks(length, row_width(length)):
            self.add(total, (source + start).load(lanes))

    def finish(self, totals: Value) -> Value:
        node = self._node
        if not self._is_sum:
            return ordered(totals, node.output)
        if totals.element == F32:
            return totals / self._count if node.op == "MEAN" else totals
        offset = (self._count * node.input(0).params.zero_point + 2**31) % 2**32 - 2**31
        rescale = Rescale(self._emit, sum_multiplier(node, self._count))
        steps = rescale(totals.resized(round_up(totals.lanes, 8)) - offset)
        return to_codes(self._emit, steps, node.output.params).resized(totals.lanes)

    def finish_one(self, total: Variable) -> Value:
        return self.finish(across_lanes(total.value, self.combine).splat(1)).lane(0)

    def of_row(self, source: Pointer) -> Value:
        total = self.start(row_width(self._count))
        self.add_row(total, source, self._count)
        return self.finish_one(total)


def _nest(
    emit: Emitter, loops: list[tuple[int, int]], offset: Index = 0, number: Index = 0
) -> Iterator[tuple[Index, Index]]:
    """Loops of (size, step). Gives the offset, and how many turns came before."""
    if not loops:
        yield offset, number
        return
    size, step = loops[0]
    for index in emit.loop(size):
        yield from _nest(emit, loops[1:], offset + index * step, number * size + index)


def reduce(emit: Emitter, group: Group) -> None:
    node = group.nodes[0]
    shape, source, target = emit.shape(node.input(0)), emit.tensor(node.input(0)), emit.tensor(node.output)
    axes = reduced_axes(static_value(node.input(1)), len(shape))
    # Neighbouring axes that are both kept, or both reduced, make one loop.
    runs = [
        list(run) for _, run in groupby((a for a in range(len(shape)) if shape[a] > 1), axes.__contains__)
    ]
    loops = [
        (run[0] in axes, math.prod(shape[a] for a in run), math.prod(shape[run[-1] + 1 :])) for run in runs
    ]
    *outer, (reduces_last, length, _) = loops or [(False, 1, 1)]
    kept, reduced = (
        [(size, step) for is_reduced, size, step in outer if is_reduced == side] for side in (False, True)
    )
    reducer = Reducer(emit, node, math.prod(shape[axis] for axis in axes))

    for first, number in _nest(emit, kept):
        if reduces_last:
            total = reducer.start(row_width(length))
            for offset, _ in _nest(emit, reduced, first):
                reducer.add_row(total, source + offset, length)
            (target + number).store(reducer.finish_one(total))
            continue
        for start, lanes in emit.chunks(length, WIDTH):
            total = reducer.start(lanes)
            for offset, _ in _nest(emit, reduced, first + start):
                reducer.add(total, (source + offset).load(lanes))
            (target + (number * length + start)).store(reducer.finish(total.value))
