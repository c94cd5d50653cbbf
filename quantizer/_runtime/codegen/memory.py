"""Where tensors and constants live while generated code runs."""

from collections.abc import Mapping

import numpy as np

from quantizer._graph import Tensor
from quantizer._numerics import Array
from quantizer._ops.layout import RESHAPES
from quantizer._runtime.partition import Region

_CACHE_LINE = 64


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_bytes(size: int) -> Array:
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size]


class ConstantPool:
    def __init__(self) -> None:
        self._parts: list[tuple[int, bytes]] = []
        self._size = 0

    def add(self, values: Array) -> int:
        offset = self._size
        self._parts.append((offset, values.tobytes()))
        self._size = round_up(offset + values.nbytes, _CACHE_LINE)
        return offset

    def freeze(self) -> Array:
        memory = aligned_bytes(self._size)
        for offset, content in self._parts:
            memory[offset : offset + len(content)] = np.frombuffer(content, np.uint8)
        return memory


def plan_arena(region: Region, sizes: Mapping[Tensor, int]) -> tuple[dict[Tensor, int], int]:
    """Each tensor's offset, and the arena's size. Tensors that are never live together may overlap."""
    owners = {tensor: tensor for tensor in region.inputs}
    lifetimes = dict.fromkeys(region.inputs, (0, 0))
    for time, node in enumerate(region.nodes):
        # A reshape only gives its input's bytes another name.
        owner = owners[node.output] = owners[node.input(0)] if node.op in RESHAPES else node.output
        lifetimes.setdefault(owner, (time, time))
        for read in (owners[tensor] for tensor in node.present_inputs if tensor in owners):
            lifetimes[read] = lifetimes[read][0], time
    for kept in (owners[tensor] for tensor in region.outputs):
        lifetimes[kept] = lifetimes[kept][0], len(region.nodes)

    extents: dict[Tensor, tuple[int, int]] = {}
    for tensor in sorted(lifetimes, key=sizes.__getitem__, reverse=True):
        (first, last), size, offset = lifetimes[tensor], round_up(sizes[tensor], _CACHE_LINE), 0
        taken = (extents[t] for t in extents if lifetimes[t][0] <= last and first <= lifetimes[t][1])
        for start, end in sorted(taken):
            if offset + size > start:
                offset = max(offset, end)
        extents[tensor] = offset, offset + size
    offsets = {tensor: extents[owner][0] for tensor, owner in owners.items()}
    return offsets, max((end for _, end in extents.values()), default=0)
