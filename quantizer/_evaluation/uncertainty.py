"""How far a figure could move on other samples of the same kind, as 95% intervals."""

import math

import numpy as np

from quantizer._evaluation.errors import decibels
from quantizer._evaluation.results import Estimate
from quantizer._numerics import Array

_Z, _RESAMPLINGS = 1.96, 200
_NOT_IN_PERCENT = {  # Their limits and digits.
    "psnr": (-math.inf, math.inf, 2),
    "cosine": (-1.0, 1.0, 5),
    "perplexity": (1.0, math.inf, 3),
    "kl": (0.0, math.inf, 5),
}


def resamplings(count: int) -> Array:
    """How often each sample counts: once in the first row, and as the bootstrap draws it in the others."""
    drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLINGS)
    return np.vstack([np.ones(count), drawn])


def estimate(name: str, values: Array, count: int, *, is_drop: bool = False) -> Estimate:
    """From a figure in each of the `resamplings` of `count` samples.

    Only their spread is used, since a mean over classes is biased where rare ones drop out. They cannot show
    an error that no sample has, so a percentage is uncertain by at least the share of one sample.
    """
    low, high, digits = _NOT_IN_PERCENT.get(name, (0.0, 100.0, 2))
    low, high = (low - high, high - low) if is_drop else (low, high)
    value, others = float(values[0]), values[1:][np.isfinite(values[1:])]
    has_floor = name not in (*_NOT_IN_PERCENT, "agreement")  # That is a share of many tokens in each sample.
    margin = max(_Z * float(others.std()), 100 / count * has_floor)
    interval = round(max(value - margin, low), digits), round(min(value + margin, high), digits)
    return Estimate(value=round(value, digits), interval=interval if count > 1 else None)


def share_interval(hits: int, total: int) -> tuple[float, float]:
    """Wilson's, in percent."""
    middle, size = hits + _Z**2 / 2, total + _Z**2
    margin = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4)
    return round(100 * abs(middle - margin) / size, 2), round(100 * (middle + margin) / size, 2)


class SqnrSpread:
    """The interval of an SQNR, from the standard error of a ratio of two sums over the samples."""

    def __init__(self) -> None:
        self._count, self._sums, self._products = 0, np.zeros(2), np.zeros((2, 2))

    def add(self, signal: float, noise: float) -> None:
        pair = np.array([signal, noise])
        self._count, self._sums = self._count + 1, self._sums + pair
        self._products += np.outer(pair, pair)

    def interval(self) -> tuple[float, float] | None:
        if self._count < 2 or not self._sums.all():
            return None
        slopes = np.array([1, -1]) / self._sums
        variance = max(float(slopes @ self._products @ slopes), 0) * self._count / (self._count - 1)
        db, margin = decibels(*self._sums), _Z * 10 / math.log(10) * math.sqrt(variance)
        return round(db - margin, 2), round(db + margin, 2)
