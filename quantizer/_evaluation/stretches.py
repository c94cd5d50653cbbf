"""A bounded choice of runs of consecutive steps, on which a quantized model's state has time to drift."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from quantizer._data import Sample
from quantizer._evaluation.keeping import KEPT_BYTES

STRETCH = 64  # Steps.
STEPS_PER_KEPT_SAMPLE = 4


class StretchKeeper:
    """Cuts each sequence into stretches, and keeps those with the lowest hashes.

    Up to half of the room goes to the start of the first sequence, in one piece, since some drift is slow.
    """

    def __init__(self, limit: int) -> None:
        """`limit` is that of the single samples which are kept beside them."""
        self._most_steps = STEPS_PER_KEPT_SAMPLE * limit
        self._stretches: dict[bytes, list[Sample]] = {}
        self._worst_dropped: bytes | None = None
        self._first_sequence: int | None = None
        self._steps = self._bytes = 0

    def add(self, sample: Sample) -> None:
        if not (moment := sample.moment):
            return
        rank = hashlib.sha256(f"{moment.sequence} {moment.step // STRETCH}".encode()).digest()
        if self._first_sequence is None:
            self._first_sequence = moment.sequence
        if moment.sequence == self._first_sequence and moment.step < self._most_steps // 2:
            rank = bytes(1)
        if self._worst_dropped and rank >= self._worst_dropped:
            return
        self._stretches.setdefault(rank, []).append(sample)
        self._count(sample, 1)
        while self._steps > self._most_steps or self._bytes > KEPT_BYTES:
            self._worst_dropped = last = max(self._stretches)
            self._count(self._stretches[last].pop(), -1)
            if not self._stretches[last]:
                del self._stretches[last]

    def watch(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.add(sample)
            yield sample

    def after(self, singles: Sequence[Sample], seen: int) -> list[Sample]:
        """The single samples that are in no stretch, and then the stretches, up to a third of all steps."""
        stretches = [each for _, each in sorted(self._stretches.items()) if len(each) > 1]
        steps = [sample for each in stretches for sample in each][: seen // 3]
        places = set(map(_place, steps))
        return [
            *(_marked(sample, False) for sample in singles if _place(sample) not in places),
            *(_marked(sample, True) for sample in steps),
        ]

    def _count(self, sample: Sample, sign: int) -> None:
        self._steps += sign
        self._bytes += sign * sum(array.nbytes for array in sample.own_arrays)


def _place(sample: Sample) -> tuple[int, int] | None:
    return (sample.moment.sequence, sample.moment.step) if sample.moment else None


def _marked(sample: Sample, is_in_stretch: bool) -> Sample:
    if not sample.moment:
        return sample
    return replace(sample, moment=replace(sample.moment, is_in_stretch=is_in_stretch))
