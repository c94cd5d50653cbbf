"""The ways of choosing a tensor's range from the values that it takes."""

import math

import numpy as np

from quantizer._numerics import Array, Range
from quantizer._numerics.qparams import FILL_MAGNITUDE
from quantizer._numerics.statistics import MASK_MAGNITUDE, Observed


class MinMax:
    """The extremes. The other methods build on it, and never go beyond them."""

    def __init__(self) -> None:
        self._is_reached = self._saw_nan = False
        self._lowest, self._highest = math.inf, -math.inf  # With fills and infinities.
        self._extremes: Range | None = None
        self._in_sample: Range | None = None
        self._ordinary: Range | None = None
        self._least_huge = math.inf

    def observe(self, values: Array) -> None:
        """A tensor inside a loop is observed several times in one sample."""
        self._is_reached = True
        if values.size == 0:
            return
        span: Range | None
        low, high = span = Range(float(values.min()), float(values.max()))
        if not (low > -FILL_MAGNITUDE and high < FILL_MAGNITUDE):
            self._saw_nan |= math.isnan(low)
            span = Range.of(values)
        self._lowest, self._highest = min(self._lowest, low), max(self._highest, high)
        if span:
            self._in_sample = span.union(self._in_sample)
        if not (low > -MASK_MAGNITUDE and high < MASK_MAGNITUDE):
            magnitudes = np.abs(values)
            least = magnitudes.min(where=magnitudes >= MASK_MAGNITUDE, initial=np.inf)
            self._least_huge, span = (
                min(self._least_huge, float(least)),
                Range.of(values[magnitudes < MASK_MAGNITUDE]),
            )
        if span:
            self._ordinary = span.union(self._ordinary)

    def end_sample(self) -> None:
        if self._in_sample:
            self._extremes = self._in_sample.union(self._extremes)
            self._add_sample(self._in_sample)
        self._in_sample = None

    def result(self) -> Observed | None:
        """None for a tensor that no sample reached."""
        if not self._is_reached:
            return None
        extremes = self._extremes or Range(0.0, 0.0)
        chosen = Range(*np.clip(self._choose(extremes), *extremes).tolist()) if self._extremes else extremes
        # A tensor that is nearly always zero would lose all of its other values.
        chosen = chosen if chosen.width else extremes
        with_fills = extremes.union(Range(self._lowest, self._highest))
        return Observed(chosen, extremes, with_fills, self._saw_nan, self._ordinary, self._least_huge)

    def _add_sample(self, span: Range) -> None:
        pass

    def _choose(self, extremes: Range) -> Range:
        return extremes


class Percentile(MinMax):
    """Cuts a small share of the values off each end.

    The bins are the top 16 bits of a float32. Since no sample moves them, order cannot matter.
    """

    TAIL = 1e-4

    def __init__(self) -> None:
        super().__init__()
        self._bins = self._counts = np.zeros(0, np.int64)  # Only the bins that are in use.

    def observe(self, values: Array) -> None:
        super().observe(values)
        counts = np.bincount(values.reshape(-1).view(np.uint32) >> 16, minlength=2**16)
        counts[self._bins] += self._counts
        self._bins = np.flatnonzero(counts)
        self._counts = counts[self._bins]

    def _choose(self, extremes: Range) -> Range:
        # The edge that is further from zero, so that a bin is either kept whole or cut whole.
        edges = ((self._bins.astype(np.uint32) << 16) | 0xFFFF).view(np.float32)
        edges[self._bins % 2**15 == 0] = 0
        usable = np.abs(edges) < FILL_MAGNITUDE
        order = np.argsort(edges[usable])
        edges, running = edges[usable][order], np.cumsum(self._counts[usable][order])
        if not edges.size:
            return extremes
        cut = int(running[-1] * self.TAIL)
        low, high = edges[np.searchsorted(running, [cut + 1, running[-1] - cut])].tolist()
        return Range(low, high)


class SamplePercentile(MinMax):
    """The 1st percentile of the samples' minima, and the 99th of their maxima."""

    def __init__(self) -> None:
        super().__init__()
        self._samples: list[Range] = []

    def _add_sample(self, span: Range) -> None:
        self._samples.append(span)

    def _choose(self, extremes: Range) -> Range:
        lows, highs = zip(*self._samples, strict=True)
        return Range(float(np.percentile(lows, 1)), float(np.percentile(highs, 99)))


class MovingAverage(SamplePercentile):
    """An exponential average of the extremes of batches. It depends on the order of the samples."""

    BATCH, WEIGHT = 16, 0.1

    def _choose(self, extremes: Range) -> Range:
        average = None
        for start in range(0, len(self._samples), self.BATCH):
            lows, highs = zip(*self._samples[start : start + self.BATCH], strict=True)
            batch = np.array([min(lows), max(highs)])
            average = batch if average is None else average + self.WEIGHT * (batch - average)
        return extremes if average is None else Range(*average.tolist())


RANGE_METHODS: dict[str, type[MinMax]] = {
    "minmax": MinMax,
    "percentile": Percentile,
    "sample-percentile": SamplePercentile,
    "moving-average": MovingAverage,
}
