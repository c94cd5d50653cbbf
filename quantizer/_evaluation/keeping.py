"""A bounded choice of samples from a stream that can be read only once."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from quantizer._data import Sample
from quantizer._evaluation.rarity import features

KEPT_BYTES = 2**28  # For each signature.
_EXTREME_EVERY = 4


def content_hash(sample: Sample) -> int:
    digest = hashlib.sha256()
    for array in sample.own_arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.tobytes())
    return int.from_bytes(digest.digest())


@dataclass(frozen=True)
class _Entrant:
    sample: Sample
    rank: int  # Its hash, or its place in the stream.
    extents: list[float]  # Each feature and its negative. Empty where only the rank counts.

    def beats(self, holder: "_Entrant", slot: int) -> bool:
        if self.extents and slot % _EXTREME_EVERY == _EXTREME_EVERY - 1:
            at = slot // _EXTREME_EVERY % len(self.extents)
            return (self.extents[at], holder.rank) > (holder.extents[at], self.rank)
        return self.rank < holder.rank


@dataclass
class _Shelf:
    """The samples of one signature. Each slot holds its favourite among those that no earlier slot took."""

    slots: list[_Entrant] = field(default_factory=list)
    largest: int = 1  # In bytes.

    def offer(self, entrant: _Entrant) -> None:
        if all(entrant.rank != holder.rank for holder in self.slots):
            for slot, holder in enumerate(self.slots):
                if entrant.beats(holder, slot):
                    self.slots[slot], entrant = entrant, holder
            self.slots.append(entrant)


class SampleKeeper:
    """Keeps, for each signature, three typical samples for each extreme one, and none twice.

    The typical ones have the lowest hashes, and each extreme one leads in one of the `features`. So order and
    sharding do not matter, and a smaller limit gives some of what a larger one gives.
    With `in_order`, for a model with state, it keeps the first ones instead.
    """

    def __init__(self, *, in_order: bool, limit: int = 32, max_bytes: int = KEPT_BYTES) -> None:
        self._in_order, self._limit, self._max_bytes = in_order, limit, max_bytes
        self._shelves: dict[str | None, _Shelf] = defaultdict(_Shelf)
        self.seen = 0

    @classmethod
    def restored(cls, samples: Iterable[Sample], seen: int, *, in_order: bool, limit: int) -> "SampleKeeper":
        """From what another keeper kept of `seen` samples."""
        keeper = cls(in_order=in_order, limit=limit)
        for sample in samples:
            keeper.add(sample)
        keeper.seen = seen
        return keeper

    def add(self, sample: Sample) -> None:
        self.seen += sample.count
        if self._limit and self._in_order:
            self._keep(_Entrant(sample, self.seen, []))
        elif self._limit:
            found = [] if sample.shared else features(sample).tolist()  # No token is an extreme one.
            extents = [sign * feature for feature in found for sign in (1, -1)]
            self._keep(_Entrant(sample, content_hash(sample), extents))

    def watch(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.add(sample)
            yield sample

    def merge(self, later: "SampleKeeper") -> None:
        """Take in a keeper of the same limits that watched another part of the stream."""
        offset = self.seen if self._in_order else 0
        for key, shelf in later._shelves.items():
            self._shelves[key].largest = max(self._shelves[key].largest, shelf.largest)
            for each in shelf.slots:
                self._keep(_Entrant(each.sample, each.rank + offset, each.extents))
        self.seen += later.seen

    @property
    def samples(self) -> list[Sample]:
        """In an order in which any run of them has its share of the extremes."""
        placed = []
        for key, shelf in self._shelves.items():
            goes_by_rank = self._in_order or len(shelf.slots) < self._room(shelf)
            placed += [
                (each.rank if goes_by_rank else slot, key or "", each.sample)
                for slot, each in enumerate(shelf.slots)
            ]
        return [sample for *_, sample in sorted(placed, key=lambda each: each[:2])]

    def _keep(self, entrant: _Entrant) -> None:
        shelf = self._shelves[entrant.sample.entry.key]
        shelf.largest = max(shelf.largest, sum(array.nbytes for array in entrant.sample.own_arrays))
        shelf.offer(entrant)
        del shelf.slots[self._room(shelf) :]

    def _room(self, shelf: _Shelf) -> int:
        return max(min(self._limit, self._max_bytes // shelf.largest), 1)
