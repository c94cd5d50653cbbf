"""Streaming sums of the error between two tensors."""

import math

import numpy as np

from quantizer._numerics import Array

MAX_SQNR_DB = 200.0  # Stands for "no difference", since JSON has no infinity.


def decibels(signal: float, noise: float) -> float:
    if noise == 0 or signal == 0:
        return MAX_SQNR_DB if noise == 0 else -MAX_SQNR_DB
    return min(10 * math.log10(signal / noise), MAX_SQNR_DB)


def comparable(wanted: Array, got: Array) -> tuple[Array, Array]:
    """In float64. Where the float model is not finite, nothing counts. Any other misfit counts as zero."""
    wanted = wanted.astype(np.float64)
    got = got.reshape(wanted.shape).astype(np.float64) if got.size == wanted.size else np.zeros_like(wanted)
    if math.isfinite(float(wanted.sum() + got.sum())):
        return wanted, got
    usable = np.isfinite(wanted)
    return np.where(usable, wanted, 0), np.where(usable & np.isfinite(got), got, 0)


class Energy:
    def __init__(self) -> None:
        self.signal = self.noise = 0.0

    def add(self, wanted: Array, got: Array) -> "Energy":
        wanted, got = comparable(wanted, got)
        self.signal += float(np.square(wanted).sum())
        self.noise += float(np.square(wanted - got).sum())
        return self

    @property
    def sqnr_db(self) -> float:
        return decibels(self.signal, self.noise)
