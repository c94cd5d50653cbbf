"""How samples differ from each other, so that the extreme and the unusual ones can be told from the rest."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from quantizer._data import Sample
from quantizer._numerics import Array

_PROJECTIONS = 61
_UNUSUAL = 3.0  # Times the median sample's distance from the middle.
_FEWEST_TO_TELL = 16
_LARGEST = 1e20


def features(sample: Sample) -> Array:
    """Each input's extremes and magnitude, then random projections. A short input is its own projection."""
    columns = [_features_of(array.reshape(-1).astype(np.float32, copy=False)) for array in sample.arrays]
    found = np.array(columns or [np.zeros(1)]).T.ravel()
    return found if np.isfinite(found).all() else np.nan_to_num(found)


def unusual_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Those of one signature that lie far from most others, like words among silence, furthest first."""
    if len(samples) < _FEWEST_TO_TELL or samples[0].shared:  # The number of a token tells nothing.
        return []
    # Ordinary photos differ much in their brightest and darkest pixel, which most others share.
    rows = np.array([features(sample)[2 * len(sample.arrays) :] for sample in samples])
    offsets = np.abs(rows - np.median(rows, 0))
    # A feature that most samples share exactly, such as a flag, has no spread to measure by but its mean one.
    spreads = np.maximum(np.median(offsets, 0), offsets.mean(0) / 4)
    distances = np.linalg.norm(offsets[:, spreads > 0] / spreads[spreads > 0], axis=1)
    order = np.argsort(-distances, kind="stable")
    return [samples[at] for at in order if distances[at] > _UNUSUAL * np.median(distances)]


def _features_of(values: Array) -> Array:
    if not values.size:
        return np.zeros(3 + _PROJECTIONS)
    width = min(values.size, _PROJECTIONS)
    values = np.clip(values, -_LARGEST, _LARGEST)  # A mask may hold the lowest float, whose sums overflow.
    with np.errstate(all="ignore"):
        signed = np.zeros(-(-values.size // width) * width, np.float32)
        np.multiply(values, _signs(values.size), out=signed[: values.size])
        projections = signed.reshape(-1, width).sum(0).take(np.arange(_PROJECTIONS), mode="wrap")
        return np.concatenate(
            [[values.max(), values.min(), np.abs(values).mean()], projections], dtype=np.float64
        )


@lru_cache(maxsize=4)
def _signs(count: int) -> Array:
    # NumPy promises that this generator's numbers never change.
    return np.random.RandomState(0).randint(0, 2, count, np.int8) * 2 - 1
