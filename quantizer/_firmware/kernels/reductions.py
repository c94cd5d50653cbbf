"""MEAN, SUM, the largest and the smallest value, and their positions."""

import math
from collections.abc import Iterator
from itertools import groupby

from quantizer._firmware.kernels.rescale import Rescale, to_codes
from quantizer._firmware.routine import RoutineBuilder
from quantizer._graph import Node
from quantizer._numerics import DType
from quantizer._ops import UnsupportedError
from quantizer._ops.reductions import reduced_axes, sum_multiplier
from quantizer._runtime.codegen.ir import F32, I32, Index, Value

_TYPES = (DType.INT8, DType.INT16, DType.INT32, DType.FLOAT32)
_SCALARS_TOGETHER = 4

Loop = tuple[int, int]  # Its turns, and its step through the input.


def _loops(node: Node) -> tuple[list[Loop], list[Loop]]:
    """Those over the axes that stay, and those over the reduced ones. Neighbours of a kind are one."""
    source, axes = node.input(0), node.input(1)
    if source.dtype not in _TYPES or 0 in source.shape:
        raise UnsupportedError(f"no kernel for {source.dtype}{list(source.shape)}")
    shape, reduced = source.shape, reduced_axes(axes.value, len(source.shape))
    loops: tuple[list[Loop], list[Loop]] = [], []
    for is_reduced, run in groupby((at for at, size in enumerate(shape) if size > 1), reduced.__contains__):
        members = list(run)
        loops[is_reduced].append(
            (math.prod(shape[at] for at in members), math.prod(shape[members[-1] + 1 :]))
        )
    return loops


def _offsets(emit: RoutineBuilder, loops: list[Loop], start: Index = 0) -> Iterator[Index]:
    if not loops:
        yield start
        return
    for turn in emit.loop(loops[0][0]):
        yield from _offsets(emit, loops[1:], start + turn * loops[0][1])


def reduce(emit: RoutineBuilder, node: Node) -> None:
    source, (kept, reduced) = node.input(0), _loops(node)
    inner = kept.pop()[0] if kept and kept[-1][1] == 1 else 1
    count, is_float = math.prod(turns for turns, _ in reduced), source.dtype is DType.FLOAT32
    lowest, highest = (-math.inf, math.inf) if is_float else source.dtype.limits
    start, combine = {
        "REDUCE_MAX": (lowest, Value.maximum),
        "REDUCE_MIN": (highest, Value.minimum),
    }.get(node.op, (-count * source.params.zero_point if source.is_quantized else 0, Value.__add__))
    element, lanes = (F32, 0) if is_float else (I32, emit.isa.lanes)

    inputs, outputs = emit.tensor(source), emit.cursor(emit.tensor(node.output))
    for outer in _offsets(emit, kept):
        for channel, width in emit.chunks(inner, lanes or _SCALARS_TOGETHER):
            parts = [(0, lanes)] if width == lanes else [(at, 0) for at in range(width)]
            totals = [emit.variable(emit.constant(element, start, own)) for _, own in parts]
            for offset in _offsets(emit, reduced, outer + channel):
                for (at, own), total in zip(parts, totals, strict=True):
                    total.value = combine(total.value, (inputs + offset + at).load(own).to(element))
            for total in totals:
                outputs.put(_finished(emit, node, total.value, count).to(inputs.element))


def _finished(emit: RoutineBuilder, node: Node, total: Value, count: int) -> Value:
    if node.op in ("MEAN", "SUM") and node.output.is_quantized:
        return to_codes(Rescale(emit, sum_multiplier(node, count))(total), node.output)
    return total / count if node.op == "MEAN" else total


def position(emit: RoutineBuilder, node: Node) -> None:
    """Of equal values, the first wins."""
    kept, reduced = _loops(node)
    length, step = reduced[0] if reduced else (1, 1)
    inputs, target = emit.tensor(node.input(0)), emit.tensor(node.output)
    outputs = emit.cursor(target)
    for outer in _offsets(emit, kept):
        best, place = emit.variable((inputs + outer).load()), emit.variable(emit.index(0))
        for index in emit.loop(length, 1):
            value = (inputs + (outer + index * step)).load()
            wins = value.compare("gt" if node.op == "ARG_MAX" else "lt", best.value)
            best.value, place.value = (
                wins.select(value, best.value),
                wins.select(emit.index(index), place.value),
            )
        outputs.put(place.value.to(target.element))
