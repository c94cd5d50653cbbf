"""The ways of choosing a tensor's range from what was observed. None goes beyond the extremes."""

from array import array

import numpy as np

from quantizer._calibration.observers import BINS, Histogram, Observer
from quantizer._numerics import Array, Range
from quantizer._numerics.qparams import FILL_MAGNITUDE
from quantizer._numerics.statistics import Observed

EVERY_METHOD = "every"  # In place of a method's name, for statistics that are saved.

_TAIL = 1e-4
_SAMPLE_PERCENT = 1
_BATCH, _BATCH_WEIGHT = 16, 0.1


def observer_for(method: str) -> Observer:
    return Observer(
        Histogram() if method in ("percentile", EVERY_METHOD) else None,
        array("f") if method in ("sample-percentile", "moving-average", EVERY_METHOD) else None,
    )


def choose_range(observer: Observer, method: str) -> Observed:
    extremes = chosen = observer.extremes or Range(0.0, 0.0)
    if observer.extremes and method != "minmax":
        wanted = Range(*np.clip(_wanted(observer, method), *extremes).tolist())
        # A tensor that is nearly always zero would lose all of its other values.
        chosen = wanted if wanted.width else extremes
    with_fills = extremes.union(observer.with_fills)
    masks, runners_up = (observer.ordinary, observer.least_huge), (observer.lowest, observer.highest)
    return Observed(chosen, extremes, with_fills, observer.saw_nan, *masks, *runners_up)


def _wanted(observer: Observer, method: str) -> Range:
    if method == "percentile":
        assert observer.histogram
        return _percentile(observer.histogram)
    lows, highs = np.array(observer.spans, np.float64).reshape(-1, 2).T
    if method == "sample-percentile":
        return Range(np.percentile(lows, _SAMPLE_PERCENT), np.percentile(highs, 100 - _SAMPLE_PERCENT))
    return Range(_moving_average(lows, np.minimum), _moving_average(highs, np.maximum))


def _percentile(histogram: Histogram) -> Range:
    """Cuts a small share of the values off each end."""
    # The edge that is further from zero, so that a bin is either kept whole or cut whole.
    edges = ((histogram.bins.astype(np.uint32) << 16) | 0xFFFF).view(np.float32)
    edges[histogram.bins % (BINS // 2) == 0] = 0
    usable = np.abs(edges) < FILL_MAGNITUDE
    order = np.argsort(edges[usable])
    edges, running = edges[usable][order], np.cumsum(histogram.counts[usable][order])
    if not edges.size:
        return Range(-np.inf, np.inf)
    cut = int(running[-1] * _TAIL)
    return Range(*edges[np.searchsorted(running, [cut + 1, running[-1] - cut])].tolist())


def _moving_average(values: Array, extreme: np.ufunc) -> float:
    """Of the extremes of batches. It depends on the order of the samples."""
    average, *others = extreme.reduceat(values, range(0, len(values), _BATCH)).tolist()
    for batch in others:
        average += _BATCH_WEIGHT * (batch - average)
    return float(average)
