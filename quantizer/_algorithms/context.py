"""What a method may look at, and how boldly it acts on it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from quantizer._algorithms.analysis.boxes import BoxObjective
from quantizer._algorithms.analysis.objective import Scored
from quantizer._data import Sample

ENOUGH_SAMPLES = 40  # From here on, a few more hardly change a range.
QUICK_SAMPLES = 16
# The bytes of activations that a pass over a detector may go through. Each image has thousands of patches.
QUICK_WORK, BACKWARD_WORK, FITTING_WORK = 7e8, 1.5e9, 2.4e9
_MOST_COUNTED_BYTES = 175_000_000  # So that the largest still get 4, 8 and 13 samples.
_UNSEEN = 6
FEWEST_RARE = 5  # Fewer unusual samples are outliers, and no kind of event.
_FAR_BEYOND = 2.0


@dataclass(frozen=True)
class Caution:
    """Each weighs what was seen in the samples against what new data may bring."""

    headroom: float = 0.35  # The noise to spend on room above a channel's values, as a share of the least.
    clipping: float = 4.0  # The weight of an error from clipping, against one from rounding.
    damping: float = 15.0  # Of the correlations between a layer's inputs.


# The largest activations lie in a few pixels, and an object is seen by many.
FOR_DETECTORS = Caution(clipping=1.0)


@dataclass(frozen=True)
class Context:
    samples: Sequence[Sample]
    heads: Mapping[str | None, Sequence[Scored]]  # By signature.
    unusual_count: int
    backward_passes: int = 16  # How many of the samples get a pass back, which takes the longest.
    caution: Caution = Caution()
    saw_more: bool = False  # Calibration saw samples that were not kept, and so nobody can judge by them.
    boxes: BoxObjective | None = None  # For a detector.
    sample_bytes: int = 0  # Of a detector's activations. Its large images make each pass slow.

    def quick(self) -> "Context":
        """With only the first few samples of each signature."""
        counts: dict[str | None, Iterator[int]] = defaultdict(count)
        most = min(QUICK_SAMPLES, self.affordable(QUICK_WORK))
        return replace(self, samples=[s for s in self.samples if next(counts[s.entry.key]) < most])

    def affordable(self, work: float) -> int:
        """How many samples a pass may take, if it has time for this many bytes at the default effort."""
        if not self.sample_bytes:
            return len(self.samples)
        counted = min(self.sample_bytes, _MOST_COUNTED_BYTES)
        return max(int(work / counted * self.backward_passes / QUICK_SAMPLES), 1)

    @property
    def has_rare_events(self) -> bool:
        return self.unusual_count >= FEWEST_RARE

    @property
    def far_beyond(self) -> float:
        """Where a range is this many times what the samples show, nothing of it may be cut off."""
        return _FAR_BEYOND if self.saw_more else 1e30

    @property
    def margin(self) -> float:
        """How many times further than in the samples one channel may go in new data."""
        return 1 + _UNSEEN / (self.unusual_count / 2 if self.has_rare_events else len(self.samples))

    @property
    def room(self) -> float:
        """The same for a whole tensor, whose calibrated range varies less."""
        return 1 + _UNSEEN / 2 / len(self.samples) if len(self.samples) < ENOUGH_SAMPLES else 1.0

    @property
    def reach(self) -> float:
        """Like `room`, but it only limits what the methods narrow. Rare events set the ranges alone."""
        return 1 + _UNSEEN / 2 / self.unusual_count if self.has_rare_events else self.room
