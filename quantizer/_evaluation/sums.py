"""Running sums of one tensor's error: as a whole, and for each index of each axis."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from quantizer._evaluation.errors import decibels
from quantizer._numerics import Array

_LONGEST_AXIS = 4096  # That is searched for slices.
MOST_COLUMNS = 32  # Up to here each column is a quantity of its own. More make an embedding or a map.
_CHANCE = 1e-3  # Along a longer axis, a run of indices is a slice if it is less likely than this.
_ROUNDING = 1e-9  # Of the energy: a variation below it is that of float32 itself.
_FEWEST_VALUES = 8  # For a mean that is worth taking off.
_TERMS = 8


@dataclass(frozen=True)
class Sums:
    """Each field has one entry for each index of an axis, or a single one."""

    signal: Array
    noise: Array
    product: Array
    energy: Array  # Of the quantized model's values.
    error: Array
    count: Array
    total: Array  # Of the float model's values.
    nonzero: Array
    largest_error: Array

    @classmethod
    def zeros(cls, size: int) -> "Sums":
        return cls(*np.zeros((_TERMS + 1, size)))

    def __add__(self, other: "Sums") -> "Sums":
        sums = [ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)]
        return Sums(*sums[:_TERMS], largest_error=np.maximum(self.largest_error, other.largest_error))  # type: ignore[misc]

    def __getitem__(self, part: slice) -> "Sums":
        return Sums(*(values[part] for values in vars(self).values()))

    def __len__(self) -> int:
        return len(self.signal)

    @property
    def are_enough(self) -> Array:
        return self.count >= _FEWEST_VALUES

    @property
    def variation(self) -> Array:
        """The signal about each index's mean, which is what tells samples apart. A constant keeps all."""
        variation = self.signal - self.total**2 / np.maximum(self.count, 1)
        return np.where((variation > _ROUNDING * self.signal) & self.are_enough, variation, self.signal)

    @property
    def sqnr_db(self) -> float:
        return decibels(float(self.signal.sum()), float(self.noise.sum()))

    @property
    def cosine(self) -> float:
        product, signal, energy = (float(each.sum()) for each in (self.product, self.signal, self.energy))
        return product / math.sqrt(signal * energy) if signal * energy > 0 else float(signal == energy)

    def figures(self) -> dict[str, Any]:
        return {
            "sqnr_db": round(self.sqnr_db, 2),
            "cosine": round(self.cosine, 6),
            "mean_error": float(self.error.sum() / max(self.count.sum(), 1)),
            "max_error": float(self.largest_error.max()),
        }


@dataclass(frozen=True)
class Slice:
    axis: int
    start: int
    stop: int
    sums: Sums

    def __str__(self) -> str:
        return f"the slice {self.start}:{self.stop} on axis {self.axis}"


class TensorSums:
    def __init__(self) -> None:
        self.whole = Sums.zeros(1)
        self._by_axis: dict[int, Sums | None] = {}  # None for an axis that is too long, or changes its size.

    def add(self, wanted: Array, got: Array) -> Sums:
        """Both are float64 and of one shape. Gives the sums of this sample alone."""
        error = np.abs(wanted - got)
        products = wanted * wanted, error * error, wanted * got, got * got
        terms = np.stack([*products, error, np.ones_like(error), wanted, wanted != 0])

        def summed(axis: int | None) -> Sums:
            others = tuple(each for each in range(error.ndim) if each != axis)
            totals = terms.sum(tuple(each + 1 for each in others)).reshape(_TERMS, -1)
            return Sums(*totals, largest_error=error.max(others, initial=0).reshape(-1))  # type: ignore[misc]

        for axis, size in enumerate(wanted.shape):
            sums = self._by_axis.setdefault(axis, Sums.zeros(size) if 1 < size <= _LONGEST_AXIS else None)
            self._by_axis[axis] = sums + summed(axis) if sums and len(sums) == size else None
        own = summed(None)
        self.whole += own
        return own

    @property
    def columns(self) -> Sums:
        """Along the last axis, or else the whole."""
        return self._by_axis.get(len(self._by_axis) - 1) or self.whole

    @property
    def axes(self) -> dict[int, Sums]:
        return {axis: sums for axis, sums in self._by_axis.items() if sums}

    def slices(self, axis: int, is_marked: Array, *, are_apart: bool) -> list[Slice]:
        """The runs of marked indices that stand for a quantity of their own. With `are_apart`, all do."""
        sums = self.axes[axis]
        size, marked = len(sums), int(is_marked.sum())

        def stands_out(length: int) -> bool:
            elsewhere = (marked - length + 1) / (size - length + 2)
            return size * elsewhere**length < _CHANCE and length * MOST_COLUMNS >= size

        runs = (list(run) for counts, run in groupby(range(size), is_marked.__getitem__) if counts)
        return [
            Slice(axis, run[0], run[-1] + 1, sums[run[0] : run[-1] + 1])
            for run in runs
            if are_apart or 2 * len(run) > size or stands_out(len(run))
        ]
