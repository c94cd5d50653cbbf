"""A group's loop: its elementwise steps, row by row, with reductions and softmax between passes."""

import math
from collections.abc import Mapping
from itertools import groupby

from quantizer._graph import Tensor
from quantizer._numerics import Shape
from quantizer._runtime.codegen.ir import Emitter, Index, Pointer, Value, element_of
from quantizer._runtime.codegen.kernels.elementwise import Step, is_scalar_constant, steps_for
from quantizer._runtime.codegen.kernels.reductions import Reducer
from quantizer._runtime.codegen.kernels.softmax import softmax_row
from quantizer._runtime.codegen.kernels.tasks import ELEMENT_WORK, band_of_task, band_size
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.schedule import Group
from quantizer._runtime.schedule.arena import round_up
from quantizer._runtime.schedule.support import Kind, kind_of

_BAND_ELEMENTS = 16_384
_FEWEST_LANES = 8


def standalone(emit: Emitter, group: Group) -> None:
    loop, total = _Loop(emit, group, group.outputs, keeps_last_axis=False), math.prod(group.shape)
    unit, work = loop.length or 1, total * ELEMENT_WORK * len(loop.steps)
    count = band_size(emit, total // unit, _BAND_ELEMENTS // unit, work, 1 if loop.length else 64)
    _, first = band_of_task(emit, total // unit, count)
    loop.emit(first * unit, count * unit, {})


class Epilogue:
    """Gives the head a place for a band of pixels, then runs the loop while they are in the cache."""

    def __init__(self, emit: Emitter, group: Group, first_pixel: Index, pixels: int) -> None:
        assert group.result is not None
        self._emit, self._group = emit, group
        self._start, self._count = first_pixel * group.shape[-1], pixels * group.shape[-1]
        self._bands: dict[Tensor, Pointer] = {}
        self._target = self._band(group.result)
        self.kept = self._band(group.tail_source) if group.tail_source else self._target

    def _band(self, tensor: Tensor) -> Pointer:
        if tensor in self._group.outputs:
            return self._emit.tensor(tensor) + self._start
        self._bands[tensor] = self._emit.scratch(element_of(tensor.dtype.numpy), self._count)
        return self._bands[tensor]

    def __enter__(self) -> Pointer:
        return self._target

    def __exit__(self, *error: object) -> None:
        group = self._group
        if group.loop and error[0] is None:
            needed = [group.tail_source] if group.tail_source else group.outputs
            _Loop(self._emit, group, needed, keeps_last_axis=True).emit(self._start, self._count, self._bands)


class _Loop:
    def __init__(self, emit: Emitter, group: Group, outputs: list[Tensor], *, keeps_last_axis: bool) -> None:
        self._emit, self._full, self._outputs = emit, group.shape, outputs
        self.steps = steps_for(emit, group.loop, outputs)
        self._tensors = list(
            dict.fromkeys(t for step in self.steps for t in (*step.inputs, step.node.output))
        )
        shapes = [self._full, *map(self._aligned, self._tensors)]

        # A row is as many last axes as every tensor either spans or ignores. 0 means that it is all of them.
        has_rows = any(kind_of(step.node) is not Kind.ELEMENTWISE for step in self.steps)
        patterns = [[shape[axis] > 1 for shape in shapes] for axis, size in enumerate(self._full) if size > 1]
        if not has_rows and all(pattern == patterns[0] for pattern in patterns):
            self._row_axes, self.length = len(self._full), 0
            return
        self._row_axes = 1
        while not (has_rows or keeps_last_axis) and all(
            math.prod(shape[-self._row_axes - 1 :]) in (1, math.prod(self._full[-self._row_axes - 1 :]))
            for shape in shapes
        ):
            self._row_axes += 1
        self.length = math.prod(self._full[-self._row_axes :])

    def _aligned(self, tensor: Tensor) -> Shape:
        shape = self._emit.shape(tensor)
        return (1,) * (len(self._full) - len(shape)) + shape

    def _spans_row(self, tensor: Tensor) -> bool:
        own, full = (shape[len(shape) - self._row_axes :] for shape in (self._aligned(tensor), self._full))
        return own == full

    def _offset(self, tensor: Tensor, start: Index) -> Index:
        """Of the part of a tensor that goes with the row at `start`."""
        shape = self._aligned(tensor)
        if shape == self._full:
            return start
        outer = list(zip(shape, self._full, strict=True))[: len(shape) - self._row_axes]
        offset: Index = 0
        divisor, step = self.length, self.length if self._spans_row(tensor) else 1
        for varies, axes in groupby(
            (pair for pair in reversed(outer) if pair[1] > 1), lambda pair: pair[0] > 1
        ):
            size = math.prod(full for _, full in axes)
            if varies:
                offset, step = offset + (start // divisor) % size * step, step * size
            divisor *= size
        return offset

    def emit(self, first: Index, count: int, bands: Mapping[Tensor, Pointer]) -> None:
        """`bands` holds the tensors that exist for these elements only."""
        emit, length = self._emit, self.length or count
        made = {step.node.output for step in self.steps}
        for within in emit.loop(count, step=length):
            places = {
                t: bands[t] + within if t in bands else emit.tensor(t) + self._offset(t, first + within)
                for t in self._tensors
                if (t in self._outputs if t in made else not is_scalar_constant(emit, t))
            }
            row = _Row(emit, length, places, {tensor for tensor in self._tensors if self._spans_row(tensor)})
            row.run(self.steps)


class _Row:
    """One row. Tensors that span it are in memory between passes, and the others are one value each."""

    def __init__(
        self, emit: Emitter, length: int, places: dict[Tensor, Pointer], spanning: set[Tensor]
    ) -> None:
        self._emit, self._length, self._places, self._spanning = emit, length, places, spanning
        self._scalars: dict[Tensor, Value] = {}

    def run(self, steps: list[Step]) -> None:
        pending: list[Step] = []
        for position, step in enumerate(steps):
            kind, output = kind_of(step.node), step.node.output
            if kind is Kind.ELEMENTWISE and output in self._spanning:
                pending.append(step)
                continue
            if kind is Kind.ELEMENTWISE:
                operands = [self._scalar(tensor).splat(_FEWEST_LANES) for tensor in step.inputs]
                self._set_scalar(output, step.function(self._emit)(*operands).lane(0))
                continue
            self._pass(pending, steps[position:])
            pending, source = [], self._place(step.inputs[0])
            if kind is Kind.SOFTMAX:
                softmax_row(self._emit, step.node, source, self._place(output), self._length)
            else:
                self._set_scalar(output, Reducer(self._emit, step.node, self._length).of_row(source))
        self._pass(pending, [])

    def _place(self, tensor: Tensor) -> Pointer:
        if tensor not in self._places:
            is_given = is_static(tensor)
            element = element_of(tensor.dtype.numpy)
            self._places[tensor] = (
                self._emit.tensor(tensor) if is_given else self._emit.scratch(element, self._length)
            )
        return self._places[tensor]

    def _scalar(self, tensor: Tensor) -> Value:
        if tensor not in self._scalars:
            if is_scalar_constant(self._emit, tensor):
                return self._emit.constant(element_of(tensor.dtype.numpy), static_value(tensor).item())
            self._scalars[tensor] = self._places[tensor].load()
        return self._scalars[tensor]

    def _set_scalar(self, tensor: Tensor, value: Value) -> None:
        self._scalars[tensor] = value
        if tensor in self._places or tensor in self._spanning:  # In a row of one, everything spans it.
            self._place(tensor).store(value)

    def _pass(self, steps: list[Step], later: list[Step]) -> None:
        if not steps:
            return
        emit, made = self._emit, [step.node.output for step in steps]
        wanted = {tensor for step in later for tensor in step.inputs}
        stored = {
            tensor: self._place(tensor) for tensor in made if tensor in self._places or tensor in wanted
        }
        read = dict.fromkeys(tensor for step in steps for tensor in step.inputs if tensor not in made)
        scalars = {t: self._scalar(t) for t in read if t not in self._spanning or is_scalar_constant(emit, t)}
        functions = [step.function(emit) for step in steps]
        has_table = any(step.table is not None and step.table.itemsize == 1 for step in steps)
        for start, count in emit.chunks(self._length, emit.isa.lanes * (4 if has_table else 2)):
            lanes = round_up(count, _FEWEST_LANES)
            values = {
                t: scalars[t].splat(lanes)
                if t in scalars
                else (self._places[t] + start).load(count).resized(lanes)
                for t in read
            }
            for step, function in zip(steps, functions, strict=True):
                values[step.node.output] = function(*(values[tensor] for tensor in step.inputs))
            for tensor, place in stored.items():
                (place + start).store(values[tensor].resized(count))
