"""Figures of a tensor of weights. They are remembered, since a plan is solved many times."""

from collections.abc import Callable, Hashable, Iterator
from functools import wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import Buffer, Tensor
from quantizer._numerics import Array, DType
from quantizer._numerics.slabs import slabs
from quantizer._numerics.weight_scales import least_error_scales

_Result = TypeVar("_Result")


class Extents(NamedTuple):
    """Of each channel. The extremes include zero."""

    low: Array
    high: Array
    total: Array  # Of the magnitudes.


def _remembered(measure: Callable[..., _Result]) -> Callable[..., _Result]:
    """For as long as the tensor's bytes, which never change, are alive."""
    results: WeakKeyDictionary[Buffer, dict[Hashable, Any]] = WeakKeyDictionary()

    @wraps(measure)
    def recall(tensor: Tensor, *arguments: Hashable) -> _Result:
        assert tensor.buffer is not None
        known: dict[Hashable, _Result] = results.setdefault(tensor.buffer, {})
        if (key := (tensor.shape, *arguments)) not in known:
            known[key] = measure(tensor, *arguments)
        return known[key]

    return recall


def finite(values: Array, tensor: Tensor) -> Array:
    if not np.isfinite(values).all():
        raise ModelError(f"the weights or bias {tensor.name!r} hold NaN or infinity")
    return values


def _rows(tensor: Tensor, axis: int) -> Iterator[Array]:
    """A row for each channel, a slab at a time."""
    values = tensor.value
    for slab in slabs(values, axis):
        moved = np.moveaxis(values[slab], axis, 0)
        yield moved.reshape(len(moved), -1)


@_remembered
def extents(tensor: Tensor, axis: int) -> Extents:
    parts = [
        (rows.min(1, initial=0), rows.max(1, initial=0), np.abs(rows).sum(1, np.float64))
        for rows in _rows(tensor, axis)
    ]
    return Extents(*finite(np.concatenate([np.zeros((3, 0)), *parts], axis=1), tensor))


@_remembered
def searched_scales(tensor: Tensor, axis: int | None, block: int) -> Array:
    """The int4 scales with the least error: for each block, each index of `axis`, or the whole."""
    limits = DType.INT4.limits
    if block:
        return np.concatenate([least_error_scales(r.reshape(-1, block), limits) for r in _rows(tensor, 0)])
    if axis is None:
        return least_error_scales(tensor.value.reshape(1, -1), limits)
    return np.concatenate([least_error_scales(rows, limits) for rows in _rows(tensor, axis)])
