"""Sparse constants, stored as a tree with one dense or compressed level for each dimension."""

from dataclasses import dataclass

import numpy as np

from quantizer._numerics import Array, Shape


@dataclass(frozen=True, eq=False)
class SparseLevel:
    """A dense level has `size` children under each parent. A compressed one lists them, as CSR does."""

    size: int = 0
    segments: Array | None = None
    indices: Array | None = None


@dataclass(frozen=True, eq=False)
class Sparsity:
    traversal_order: tuple[int, ...]  # Numbers from the rank up are the dimensions inside a block.
    block_map: tuple[int, ...]  # The dimension that each of those divides.
    levels: tuple[SparseLevel, ...]

    def densify(self, stored: Array, shape: Shape, fill: int = 0) -> Array:
        paths = self._paths()
        rank = len(shape)
        by_dimension = dict(zip(self.traversal_order, paths, strict=True))
        position = [by_dimension[dimension] for dimension in range(rank)]
        for block, dimension in enumerate(self.block_map, rank):
            block_size = self.levels[self.traversal_order.index(block)].size
            position[dimension] = position[dimension] * block_size + by_dimension[block]
        dense = np.full(shape, fill, stored.dtype)
        dense[tuple(position)] = stored[: len(position[0])]
        return dense

    def _paths(self) -> list[Array]:
        """For each level, the index that every stored value has on it."""
        paths: list[Array] = []
        parents = 1
        for level in self.levels:
            if level.segments is None or level.indices is None:
                children = np.full(parents, level.size)
                indices = np.tile(np.arange(level.size), parents)
            else:
                children = np.diff(level.segments.astype(np.int64))
                indices = level.indices.astype(np.int64)
            paths = [*(np.repeat(path, children) for path in paths), indices]
            parents = len(indices)
        return paths
