"""Quantization parameters: real = scale * (code - zero_point)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quantizer._numerics.balancing import round_balanced
from quantizer._numerics.dtypes import Array, DType, Shape
from quantizer._numerics.slabs import slabs

# Values this large are fills ("the lowest float"), not data. They saturate and never widen a range.
FILL_MAGNITUDE = 1e38
FLOAT16_RANGE = 2.0**-14, 65504.0  # Of its normal numbers.

# A tensor that was only ever zero still needs a scale. A small one keeps the biases behind it precise.
_WIDTH_OF_ZERO_RANGE = 1e-3
# Products of two scales must stay normal float32 numbers.
_SMALLEST_SCALE = 1e-15


def round_half_away(values: ArrayLike) -> Array:
    """C's round(). Adding a full 0.5 would be wrong just below a tie."""
    values = np.asarray(values)
    half = np.asarray(0.5, np.result_type(values, 0.5))
    rounded = np.asarray(np.copysign(np.nextafter(half, 0), values))
    rounded += values
    np.trunc(rounded, out=rounded)
    return rounded


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, values: Array) -> Range | None:
        """The extremes, leaving out NaN, infinities and fills. None if nothing else is there."""
        if values.size == 0:
            return None
        low, high = float(values.min()), float(values.max())
        if low > -FILL_MAGNITUDE and high < FILL_MAGNITUDE:
            return cls(low, high)
        return cls.of(values[np.abs(values) < FILL_MAGNITUDE])

    def union(self, other: Range | None) -> Range:
        return self if other is None else Range(min(self.low, other.low), max(self.high, other.high))

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def width(self) -> float:
        """The span that codes must cover, which always includes zero."""
        return max(self.high, 0.0) - min(self.low, 0.0)


@dataclass(frozen=True)
class QParams:
    """One scale and zero point for the tensor, one for each index of `axis`, or one for each block.

    float16 counts as a type of code too, with a scale of 1.
    """

    dtype: DType
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0
    block: int = 0  # If set, each run of this many values in a row of a matrix has a scale.
    # How values become codes. Files do not say, and so these are not compared.
    is_narrow: bool = field(default=False, compare=False)  # The lowest code stays unused.
    is_balanced: bool = field(default=False, compare=False)  # The errors of each index of `axis` cancel.

    @classmethod
    def of(cls, dtype: DType, scales: ArrayLike, zero_points: ArrayLike = 0, axis: int = 0) -> QParams:
        """Scales are rounded to float32 here, so that what we compute with is what the file holds."""
        stored = np.atleast_1d(np.asarray(scales, np.float32))
        offsets = np.broadcast_to(zero_points, stored.shape)
        return cls(dtype, tuple(stored.tolist()), tuple(offsets.tolist()), axis if stored.size > 1 else 0)

    @classmethod
    def of_blocks(cls, dtype: DType, scales: Array, block: int) -> QParams:
        """Their scales are normal float16 numbers. There are millions, so equal ones are one object."""
        distinct, places = np.unique(
            scales.clip(*FLOAT16_RANGE).astype(np.float16).view(np.uint16), return_inverse=True
        )
        shared = distinct.view(np.float16).astype(object)[places.ravel()]
        return cls(dtype, tuple(shared), (0,) * scales.size, block=block)

    @classmethod
    def covering(
        cls, span: Range, dtype: DType, *, symmetric: bool = False, min_scale: float = 0.0
    ) -> QParams:
        """The finest parameters that hold `span` and an exact zero. int16 is always symmetric."""
        lowest, highest = dtype.limits
        if span.width == 0:
            span = Range(0.0, _WIDTH_OF_ZERO_RANGE)
        min_scale = max(min_scale, _SMALLEST_SCALE)
        # uint8 has no symmetric form.
        if (symmetric and lowest) or dtype is DType.INT16:
            return cls.of(dtype, max(span.magnitude / highest, min_scale))
        scale = max(span.width / (highest - lowest), min_scale)
        return cls.of(dtype, scale, int(round_half_away(lowest - min(span.low, 0.0) / scale)))

    @property
    def is_per_axis(self) -> bool:
        return len(self.scales) > 1

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale

    @property
    def zero_point(self) -> int:
        (zero_point,) = self.zero_points
        return zero_point

    @property
    def span(self) -> Range:
        """The real values of the lowest and the highest code."""
        return Range(*(self.scale * (code - self.zero_point) for code in self.dtype.limits))

    @property
    def code_limits(self) -> tuple[int, int]:
        """The lowest and the highest code that `quantize` gives."""
        lowest, highest = self.dtype.limits
        return lowest + self.is_narrow, highest

    def grid(self, shape: Shape) -> tuple[Array, Array]:
        """The scale and the zero point of each element of a tensor, as read-only views."""
        scales, zero_points = self._broadcastable(shape)
        return np.broadcast_to(scales, shape), np.broadcast_to(zero_points, shape)

    def quantize(self, values: ArrayLike) -> Array:
        """Round as the reference kernels do: a float32 division, ties away from zero, then saturate."""
        if self.dtype is DType.FLOAT16:
            return np.asarray(values, np.float16)
        precision = np.float32 if self.dtype.bits <= 16 else np.float64
        real = np.asarray(values, precision)
        scales, zero_points = self._broadcastable(real.shape)
        lowest, highest = self.code_limits
        with np.errstate(over="ignore", invalid="ignore"):
            steps = real / scales.astype(precision)
            if self.is_balanced:
                return self._balanced(steps).astype(self.dtype.numpy)
            codes = round_half_away(steps)
            if zero_points.any():
                codes += zero_points.astype(precision)
        return np.fmin(np.fmax(codes, lowest, out=codes), highest, out=codes).astype(self.dtype.numpy)

    def quantize_in_slabs(self, values: Array) -> Array:
        """The same for a tensor of any size, with little memory besides the result."""
        codes = np.empty(values.shape, self.dtype.numpy)
        for slab, params in self._slabs(values):
            codes[slab] = params.quantize(values[slab])
        return codes

    def round(self, values: Array) -> Array:
        """The real values that the codes of a tensor of any size stand for."""
        rounded = np.empty(values.shape, np.float32)
        for slab, params in self._slabs(values):
            rounded[slab] = params.dequantize(params.quantize(values[slab]))
        return rounded

    def _slabs(self, values: Array) -> Iterator[tuple[tuple[slice, ...], QParams]]:
        if values.ndim < 2:
            yield (), self
            return
        each = len(self.scales) // max(values.shape[self.axis], 1)
        for slab in slabs(values, self.axis):
            part = slice(slab[-1].start * each, slab[-1].stop * each) if self.is_per_axis else slice(None)
            yield slab, replace(self, scales=self.scales[part], zero_points=self.zero_points[part])

    def dequantize(self, codes: Array) -> Array:
        scales, zero_points = self._broadcastable(codes.shape)
        return np.asarray((codes - zero_points) * scales, np.float32)

    def _balanced(self, steps: Array) -> Array:
        """A depthwise filter has its channels last, and all else of it is window."""
        moved = np.moveaxis(steps, self.axis, 0)
        depth = 1 if self.axis == 3 else moved.shape[-1]
        codes = round_balanced(moved.reshape(len(moved), -1, depth), self.code_limits)
        return np.moveaxis(codes.reshape(moved.shape), 0, self.axis)

    def _broadcastable(self, shape: Shape) -> tuple[Array, Array]:
        if self.block:
            blocks = (*shape[:-1], -1)
            scales, zero_points = np.reshape(self.scales, blocks), np.reshape(self.zero_points, blocks)
            return scales.repeat(self.block, -1), zero_points.repeat(self.block, -1)
        # Old converters give a depthwise bias the axis of its weights.
        axis = min(self.axis, len(shape) - 1)
        along = [-1 if index == axis else 1 for index in range(len(shape))]
        return np.reshape(self.scales, along), np.reshape(self.zero_points, along)

    def as_type(self, dtype: DType) -> QParams:
        """The same real values in int8 or in uint8."""
        shift = dtype.limits[0] - self.dtype.limits[0]
        return replace(self, dtype=dtype, zero_points=tuple(point + shift for point in self.zero_points))

    def __str__(self) -> str:
        if self.block:
            return f"{self.dtype}, a scale for each block of {self.block}"
        if self.is_per_axis:
            return f"{self.dtype}, {len(self.scales)} scales on axis {self.axis}"
        return f"{self.dtype}, scale {self.scale:.4g}, zero point {self.zero_point}"
