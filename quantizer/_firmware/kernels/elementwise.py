"""Elementwise operators with broadcasting. The output can take the place of an input of its size."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from quantizer._firmware.geometry import Axis
from quantizer._firmware.kernels.functions import Function, function_for
from quantizer._firmware.routine import Overlap, RoutineBuilder
from quantizer._graph import Node, Tensor
from quantizer._numerics import Shape
from quantizer._runtime.codegen.ir import Index, Pointer, Value, element_of

Loop = tuple[int, list[int]]  # Its turns, and the step of each operand.


def elementwise(emit: RoutineBuilder, node: Node) -> None:
    function, target = function_for(emit, node), node.output
    shape, operands = target.shape, [*function.inputs, target]
    shapes = [_shape_of(node, tensor) for tensor in operands]
    _declare_memory(emit, node, function.inputs)

    # In strips, the rows get a loop of their own.
    first, stop = emit.rows(1)
    steps = [_steps(own, shape) for own in shapes]
    outer = 2 if emit.in_strips else 0
    loops = _merged([(size, [each[axis] for each in steps]) for axis, size in enumerate(shape)][outer:])
    starts = [None if _is_number(tensor) else emit.tensor(tensor) for tensor in operands]
    for row in emit.loop(stop, first):
        offsets = [row * each[1] if emit.in_strips else 0 for each in steps]
        for places in _nest(emit, loops[:-1], offsets):
            pointers = [start and start + place for start, place in zip(starts, places, strict=True)]
            _run(emit, function, pointers, *loops[-1])


def _is_number(tensor: Tensor) -> bool:
    return tensor.is_constant and math.prod(tensor.shape) == 1


def _shape_of(node: Node, tensor: Tensor) -> Shape:
    """At the output's rank. With a vector for a condition, SELECT picks whole rows."""
    ones = (1,) * (len(node.output.shape) - len(tensor.shape))
    picks_rows = node.op == "SELECT" and tensor is node.input(0) and len(tensor.shape) == 1
    return (*tensor.shape, *ones) if picks_rows else (*ones, *tensor.shape)


def _declare_memory(emit: RoutineBuilder, node: Node, inputs: list[Tensor]) -> None:
    target = node.output
    for tensor in (tensor for tensor in inputs if not tensor.is_constant):
        count = math.prod(target.shape)
        if math.prod(tensor.shape) == count:
            growth = target.dtype.numpy.itemsize - tensor.dtype.numpy.itemsize
            emit.overlaps[tensor] = Overlap(max(growth, 0) * count)
        if len(tensor.shape) == len(target.shape) == 4 and target.shape[0] == 1:
            height = target.shape[1]
            emit.row_axes[tensor] = Axis(tensor.shape[1], height, stride=int(tensor.shape[1] == height))


def _steps(own: Shape, shape: Shape) -> list[int]:
    return [math.prod(own[axis + 1 :]) if own[axis] > 1 else 0 for axis in range(len(shape))]


def _merged(loops: list[Loop]) -> list[Loop]:
    """As few loops as will do, and at least one."""
    merged: list[Loop] = []
    for count, steps in loops:
        if merged and merged[-1][1] == [step * count for step in steps]:
            merged[-1] = merged[-1][0] * count, steps
        elif count > 1:
            merged.append((count, steps))
    return merged or [(1, [])]


def _nest(emit: RoutineBuilder, loops: list[Loop], offsets: list[Index]) -> Iterator[list[Index]]:
    if not loops:
        yield offsets
        return
    for turn in emit.loop(loops[0][0]):
        yield from _nest(
            emit, loops[1:], [at + turn * step for at, step in zip(offsets, loops[0][1], strict=True)]
        )


def _run(
    emit: RoutineBuilder, function: Function, pointers: list[Pointer | None], count: int, steps: list[int]
) -> None:
    """The innermost loop, in which each input either moves along or stays."""
    *sources, target = pointers
    assert target is not None
    readers = [
        _reader(emit, tensor, pointer, moves=bool(steps and steps[at]))
        for at, (tensor, pointer) in enumerate(zip(function.inputs, sources, strict=True))
    ]
    writing, lanes = emit.cursor(target), function.lanes
    vectors, scalars = divmod(count, lanes) if lanes else (0, count)
    for _ in emit.unrolled(vectors, function.unroll):
        writing.put(function.compute(*(read(lanes) for read in readers)))
    for _ in emit.unrolled(scalars, 1 if lanes else function.unroll):
        writing.put(function.compute(*(read(0) for read in readers)))


def _reader(
    emit: RoutineBuilder, tensor: Tensor, pointer: Pointer | None, *, moves: bool
) -> Callable[[int], Value]:
    element = element_of(tensor.dtype.numpy)
    if pointer is None:
        number = np.asarray(tensor.value).item()
        return lambda lanes: emit.constant(element, number, lanes)
    if moves:
        cursor = emit.cursor(pointer)
        return lambda lanes: cursor.take(element, lanes)
    value = pointer.load()
    return lambda lanes: value.splat(lanes) if lanes else value
