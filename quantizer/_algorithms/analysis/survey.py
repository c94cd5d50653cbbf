"""For each channel of each tensor: how far its values go, and how much an error in them matters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantizer._algorithms.analysis.sensitivity import sensitivities
from quantizer._algorithms.context import BACKWARD_WORK, Context
from quantizer._graph import Model, Tensor
from quantizer._interpreter.floats import look_at
from quantizer._numerics import Array, Shape

_ROW = 2048  # NumPy reduces slowly over rows that are much shorter.


@dataclass
class Profile:
    low: Array
    high: Array
    weight: Array  # The noise at the outputs for each unit of variance of an error in the channel.


def survey(model: Model, shapes: Mapping[Tensor, Shape], context: Context) -> dict[Tensor, Profile]:
    """A profile's arrays get their tensor's entry in `shapes`, which has 1 on the axes to sum over."""
    samples = context.samples
    profiles = {
        tensor: Profile(np.zeros(shape, np.float32), np.zeros(shape, np.float32), np.zeros(shape))
        for tensor, shape in shapes.items()
    }
    first = samples[: min(context.backward_passes, context.affordable(BACKWARD_WORK))]

    def extremes(tensor: Tensor, values: Array, number: int = 0) -> tuple[Array, Array]:
        return _reduced(np.minimum, values, shapes[tensor]), _reduced(np.maximum, values, shapes[tensor])

    def widen(tensor: Tensor, low: Array, high: Array) -> None:
        profile = profiles[tensor]
        profile.low, profile.high = np.fmin(profile.low, low), np.fmax(profile.high, high)

    for tensor, gradient, values in sensitivities(model, first, context):
        if tensor in profiles:
            widen(tensor, *extremes(tensor, values[tensor]))
        if tensor in profiles and gradient is not None:
            # Zero has a code of its own, so the zeros behind a RELU are never in error.
            squares = np.square(gradient) * (values[tensor] != 0)
            profiles[tensor].weight += _reduced(np.add, squares, shapes[tensor]) / len(first)
    for tensor, ends in look_at(model, samples[len(first) :], profiles, extremes):
        widen(tensor, *ends)
    return profiles


def _reduced(operation: np.ufunc, values: Array, shape: Shape) -> Array:
    fits = values.ndim == len(shape) and all(a in (1, b) for a, b in zip(shape, values.shape, strict=True))
    if not (fits and values.size):
        return np.zeros(shape, np.float32)
    if shape and math.prod(shape) == shape[-1] == values.shape[-1]:
        rows = math.gcd(values.size // shape[-1], 2 ** (_ROW // shape[-1]).bit_length())
        values = operation.reduce(values.reshape(-1, rows * shape[-1]))
        return np.reshape(operation.reduce(values.reshape(rows, -1)), shape)
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return np.asarray(operation.reduce(values, axes, keepdims=True))
