"""What is remembered of the values that a tensor takes. Observers of parts of the samples merge exactly."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from quantizer._numerics import Array, Range
from quantizer._numerics.qparams import FILL_MAGNITUDE
from quantizer._numerics.statistics import MASK_MAGNITUDE

BINS = 2**16
_RUNNERS_UP = 8


@dataclass
class Histogram:
    """The bins are the top 16 bits of a float32. Since no sample moves them, order cannot matter."""

    bins: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # Only those that are in use.
    counts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    _waiting: bytearray = field(default_factory=bytearray)  # Counting costs as much for few as for BINS.

    def add(self, values: Array) -> None:
        self._waiting += (values.reshape(-1).view(np.uint32) >> 16).astype(np.uint16).data
        if len(self._waiting) >= BINS:
            self.settle()

    def settle(self) -> None:
        """Call it before reading or merging."""
        waiting, self._waiting = self._waiting, bytearray()
        if waiting:
            self._take_in(np.bincount(np.frombuffer(waiting, np.uint16), minlength=BINS))

    def merge(self, other: "Histogram") -> None:
        counts = np.zeros(BINS, np.int64)
        counts[other.bins] = other.counts
        self._take_in(counts)

    def _take_in(self, counts: Array) -> None:
        counts[self.bins] += self.counts
        self.bins = np.flatnonzero(counts > 0)
        self.counts = counts[self.bins]


@dataclass
class Observer:
    """The extremes are always kept. The two costly parts are None unless a range method needs them."""

    histogram: Histogram | None = None
    spans: "array[float] | None" = None  # Each sample's lowest and highest value, in turn.
    is_reached: bool = False
    saw_nan: bool = False
    extremes: Range | None = None  # Of all values but fills.
    with_fills: Range | None = None
    ordinary: Range | None = None  # Of the values below MASK_MAGNITUDE.
    least_huge: float = math.inf
    lowest: tuple[float, ...] = ()  # See `Observed`.
    highest: tuple[float, ...] = ()
    _in_sample: Range | None = None

    def observe(self, values: Array) -> None:
        """A tensor inside a loop is observed several times in one sample."""
        self.is_reached = True
        if values.size == 0:
            return
        if self.histogram:
            self.histogram.add(values)
        span: Range | None
        low, high = span = Range(float(values.min()), float(values.max()))
        if math.isnan(low):
            self.saw_nan = True
        else:
            self.with_fills = span.union(self.with_fills)
        if not (low > -FILL_MAGNITUDE and high < FILL_MAGNITUDE):
            span = Range.of(values)
        self._in_sample = _union(span, self._in_sample)
        if not (low > -MASK_MAGNITUDE and high < MASK_MAGNITUDE):
            magnitudes = np.abs(values)
            least = magnitudes.min(where=magnitudes >= MASK_MAGNITUDE, initial=np.inf)
            self.least_huge = min(self.least_huge, float(least))
            span = Range.of(values[magnitudes < MASK_MAGNITUDE])
        self.ordinary = _union(span, self.ordinary)

    def end_sample(self) -> None:
        self.extremes = _union(self._in_sample, self.extremes)
        if self._in_sample:
            self.rank([self._in_sample.low], [self._in_sample.high])
            if self.spans is not None:
                self.spans.extend(self._in_sample)
        self._in_sample = None

    def rank(self, lows: Iterable[float], highs: Iterable[float]) -> None:
        """Takes the extremes of further samples among the runners-up."""
        self.lowest = tuple(sorted([*self.lowest, *lows])[:_RUNNERS_UP])
        self.highest = tuple(sorted([*self.highest, *highs], reverse=True)[:_RUNNERS_UP])

    def merge(self, later: "Observer") -> None:
        self.is_reached |= later.is_reached
        self.saw_nan |= later.saw_nan
        self.extremes = _union(later.extremes, self.extremes)
        self.with_fills = _union(later.with_fills, self.with_fills)
        self.ordinary = _union(later.ordinary, self.ordinary)
        self.least_huge = min(self.least_huge, later.least_huge)
        self.rank(later.lowest, later.highest)
        if self.histogram and later.histogram:
            self.histogram.merge(later.histogram)
        if self.spans is not None and later.spans:
            self.spans.extend(later.spans)


def _union(one: Range | None, other: Range | None) -> Range | None:
    return one.union(other) if one else other
