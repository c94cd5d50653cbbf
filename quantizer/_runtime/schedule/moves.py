"""Where data-movement operators take each element from.

Their NumPy kernels are run on element numbers in place of values. So one copy kernel serves them all,
and it can only touch elements that exist.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, Shape
from quantizer._ops import definition_of
from quantizer._runtime.constants import static_value
from quantizer._runtime.schedule.support import data_positions


def move(node: Node, data: Sequence[Array]) -> list[Array]:
    """The outputs, for these arrays in place of the data inputs. Padding comes out as 0."""
    if node.op in ("MOVE", "ALIAS"):
        return [node.options["function"](*data)]
    plain = node.clone(
        inputs=tuple(tensor and tensor.clone(qparams=None) for tensor in node.inputs),
        outputs=tuple(tensor.clone(qparams=None) for tensor in node.outputs),
    )
    build, given = definition_of(node).kernel, dict(zip(data_positions(node), data, strict=True))
    assert build is not None
    result = build(plain)(
        *(given[at] if at in given else t and static_value(t) for at, t in enumerate(node.inputs))
    )
    return [np.asarray(each) for each in (result if isinstance(result, list) else [result])]


@dataclass(frozen=True)
class Loop:
    """Offsets into the target and the source: a step for each, or a table of them."""

    count: int
    target: int | Array
    source: int | Array


@dataclass(frozen=True)
class Copy:
    source: Tensor | None  # None fills with the code of zero.
    target: Tensor
    target_start: int
    source_start: int
    run: int  # Consecutive elements.
    loops: list[Loop]  # Around the run, outermost first.


def plan_copies(node: Node, shapes: Mapping[Tensor, Shape]) -> list[Copy]:
    sources = [node.input(position) for position in data_positions(node)]
    ends = np.cumsum([1, *(math.prod(shapes[source]) for source in sources)]).tolist()
    numbers = np.arange(ends[-1], dtype=np.int32 if ends[-1] < 2**31 else np.int64)
    data = [
        numbers[start:end].reshape(shapes[source])
        for source, start, end in zip(sources, ends, ends[1:], strict=False)
    ]
    copies = []
    for target, origins in zip(node.outputs, move(node, data), strict=True):
        flat = origins.reshape(-1)
        for source, start, end in zip([None, *sources], [0, *ends], ends, strict=False):
            places = np.flatnonzero((flat >= start) & (flat < end))
            if places.size:
                copies.append(_as_loops(source, target, places, flat[places] - start if source else places))
    return copies


def _as_loops(source: Tensor | None, target: Tensor, places: Array, origins: Array) -> Copy:
    target_start, source_start = int(places[0]), int(origins[0])
    loops: list[Loop] = []
    while places.size > 1:
        # The innermost loop is as long as the stretches in which both offsets keep their first step.
        target_steps, source_steps = np.diff(places), np.diff(origins)
        breaks = np.flatnonzero((target_steps != target_steps[0]) | (source_steps != source_steps[0])) + 1
        count = math.gcd(int(np.gcd.reduce(breaks)), places.size)
        if count == 1:
            loops.append(Loop(places.size, places - target_start, origins - source_start))
            break
        loops.append(Loop(count, int(target_steps[0]), int(source_steps[0])))
        places, origins = places[::count], origins[::count]
    is_run = bool(loops) and isinstance(loops[0].target, int) and (loops[0].target, loops[0].source) == (1, 1)
    run = loops.pop(0).count if is_run else 1
    return Copy(source, target, target_start, source_start, run, loops[::-1])


@dataclass(frozen=True)
class Matrices:
    """A batch of matrices inside a tensor that may be laid out differently."""

    tensor: Tensor
    starts: Array  # One for each matrix.
    row_step: int
    column_step: int

    @classmethod
    def within(cls, tensor: Tensor, offsets: Array) -> "Matrices | None":
        """`offsets` has the shape of the batch of matrices. None if they have no constant steps."""
        stack = offsets.reshape(-1, *offsets.shape[-2:])
        rows, columns = stack.shape[1:]
        row_step = int(stack[0, 1, 0] - stack[0, 0, 0]) if rows > 1 else 1
        column_step = int(stack[0, 0, 1] - stack[0, 0, 0]) if columns > 1 else 1
        regular = stack[:, :1, :1] + np.arange(rows)[:, None] * row_step + np.arange(columns) * column_step
        return (
            cls(tensor, stack[:, 0, 0].astype(np.int64), row_step, column_step)
            if np.array_equal(stack, regular)
            else None
        )


def element_numbers(shape: Shape, through: Sequence[Node] = ()) -> Array:
    """The offset of each element, after a chain of changes of layout."""
    numbers = np.arange(math.prod(shape)).reshape(shape)
    for node in through:
        (numbers,) = move(node, [numbers])
    return numbers
