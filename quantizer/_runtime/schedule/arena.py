"""One block of memory for all the tensors of a region, planned from their lifetimes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantizer._graph import Tensor
from quantizer._numerics import Array, Shape
from quantizer._runtime.constants import is_static
from quantizer._runtime.partition import Region
from quantizer._runtime.schedule.group import Group
from quantizer._runtime.schedule.moves import Copy
from quantizer._runtime.schedule.support import Kind, kind_of

CACHE_LINE = 64
_TOLERATED_EXCESS = 1.05


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_zeros(size: int) -> Array:
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


def aligned_copy(values: Array, dtype: type | None = None) -> Array:
    element = np.dtype(dtype or values.dtype)
    copy = aligned_zeros(values.size * element.itemsize).view(element).reshape(values.shape)
    copy[...] = values
    return copy


@dataclass(frozen=True)
class Arena:
    offsets: dict[Tensor, int]
    size: int
    live_peak: int  # The most bytes of tensors that are needed at one time.


def plan_arena(region: Region, groups: list[Group], shapes: Mapping[Tensor, Shape]) -> Arena:
    """Also drops from the groups each copy that placing one tensor inside another makes needless."""
    sizes = {tensor: math.prod(shape) * tensor.dtype.numpy.itemsize for tensor, shape in shapes.items()}
    for group in groups:
        if group.head and group.moves_data and kind_of(group.head) is not Kind.MOVEMENT:
            group.copies = [
                Copy(group.head.input(0), group.head.output, 0, 0, math.prod(shapes[group.head.output]), [])
            ]

    def planned(nests_parts: bool) -> tuple[Arena, list[list[Copy]]]:
        nesting = _Nesting(sizes, nests_parts)
        copies = [
            [copy for copy in group.copies if group.nodes[0].op == "ASSIGN" or not nesting.absorbs(copy)]
            for group in groups
        ]
        return _lay_out(region, groups, sizes, nesting), copies

    # A part keeps its whole alive. Where that costs memory, it is copied after all.
    plain, nested = planned(nests_parts=False), planned(nests_parts=True)
    arena, copies = (
        nested if nested[0].size <= max(plain[0].size, plain[0].live_peak * _TOLERATED_EXCESS) else plain
    )
    for group, kept in zip(groups, copies, strict=True):
        group.copies = kept
    return replace(arena, live_peak=plain[0].live_peak)


def _lay_out(region: Region, groups: list[Group], sizes: Mapping[Tensor, int], nesting: "_Nesting") -> Arena:
    used: list[tuple[Tensor, int]] = [(tensor, 0) for tensor in region.inputs]
    for time, group in enumerate(groups):
        written = (
            group.outputs if group.loop or group.result else [t for node in group.nodes for t in node.outputs]
        )
        used += [(tensor, time) for tensor in (*group.inputs, *written)]
    used += [(tensor, len(groups)) for tensor in region.outputs]
    lifetimes: dict[Tensor, tuple[int, int]] = {}
    for tensor, time in used:
        block = nesting.place(tensor)[0]
        lifetimes[block] = lifetimes.get(block, (time,))[0], time
    for start, end in _loops(groups):  # What a loop reads from before it, the next iteration reads again.
        for block, (first, last) in lifetimes.items():
            if first < start <= last < end:
                lifetimes[block] = first, end

    padded = {block: round_up(sizes[block], CACHE_LINE) for block in lifetimes}
    live = np.zeros(len(groups) + 1, np.int64)
    for block, (first, last) in lifetimes.items():
        live[first : last + 1] += padded[block]
    orders = (
        sorted(lifetimes, key=lambda block: -padded[block]),
        sorted(
            lifetimes,
            key=lambda block: (-live[lifetimes[block][0] : lifetimes[block][1] + 1].max(), -padded[block]),
        ),
    )
    size, starts = min((_first_fit(order, lifetimes, padded) for order in orders), key=lambda plan: plan[0])
    offsets = {
        tensor: starts[block] + offset for tensor, _ in used for block, offset in [nesting.place(tensor)]
    }
    return Arena(offsets, size, int(live.max()))


def _loops(groups: list[Group]) -> list[tuple[int, int]]:
    """The times of each label and of the jump back to it."""
    times = {group.head: time for time, group in enumerate(groups)}
    jumps = (
        (times[node.options["label"]], time) for node, time in times.items() if node and node.op == "JUMP"
    )
    return [(start, end) for start, end in jumps if start < end]


def _first_fit(
    blocks: list[Tensor], lifetimes: Mapping[Tensor, tuple[int, int]], sizes: Mapping[Tensor, int]
) -> tuple[int, dict[Tensor, int]]:
    starts: dict[Tensor, int] = {}
    taken: dict[int, set[tuple[int, int]]] = {}  # By time.
    for block in blocks:
        times, offset = range(lifetimes[block][0], lifetimes[block][1] + 1), 0
        for start, end in sorted({extent for time in times for extent in taken.get(time, ())}):
            if offset + sizes[block] > start:
                offset = max(offset, end)
        starts[block] = offset
        for time in times:
            taken.setdefault(time, set()).add((offset, offset + sizes[block]))
    return max((starts[block] + sizes[block] for block in blocks), default=0), starts


class _Nesting:
    """Tensors that are a stretch of another: a reshape, a contiguous slice, a part of a concatenation."""

    def __init__(self, sizes: Mapping[Tensor, int], nests_parts: bool) -> None:
        self._sizes, self._nests_parts = sizes, nests_parts
        self._parents: dict[Tensor, tuple[Tensor, int]] = {}

    def place(self, tensor: Tensor) -> tuple[Tensor, int]:
        offset = 0
        while tensor in self._parents:
            tensor, more = self._parents[tensor]
            offset += more
        return tensor, offset

    def absorbs(self, copy: Copy) -> bool:
        if copy.source is None or copy.loops or is_static(copy.source):
            return False
        if not self._nests_parts and self._sizes[copy.source] != self._sizes[copy.target]:
            return False
        width = copy.target.dtype.numpy.itemsize
        if copy.run * width == self._sizes[copy.target]:
            self._parents[copy.target] = copy.source, copy.source_start * width
            return True
        block = self.place(copy.source)[0]
        if copy.run * width == self._sizes[block]:  # All of a block that is not inside another yet.
            self._parents[block] = copy.target, copy.target_start * width
            return True
        return False
