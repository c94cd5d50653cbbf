"""A place in the arena for each tensor, and for each step's scratch memory.

Blocks that are alive together are kept apart, but for an output that may trail through a dying input.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from quantizer._firmware.flatten import Listing
from quantizer._firmware.geometry import size_of
from quantizer._firmware.rewrites import is_view
from quantizer._firmware.routine import OVERREAD, Overlap
from quantizer._firmware.steps import Step
from quantizer._graph import Tensor
from quantizer._runtime.schedule.arena import round_up

ALIGNMENT = 16
_SEARCH_WORK = 20_000  # Blocks placed, over all the orders that are tried.

Owner = Tensor | Step


@dataclass(frozen=True)
class Layout:
    offsets: dict[Owner, int]
    size: int


class Lifetimes:
    """When each block is first and last needed. A view shares the block of the tensor that it shows."""

    def __init__(self, listing: Listing, steps: Sequence[Step]) -> None:
        self._homes: dict[Tensor, Tensor] = {}
        for node in filter(is_view, listing.nodes):
            self._homes[node.output] = self.home(node.input(0))
        self.first: dict[Tensor, int] = dict.fromkeys((*listing.state, *listing.inputs), -1)
        self.last = dict(self.first)
        for time, step in enumerate(steps):
            for tensor in map(self.home, (*step.reads, *step.writes)):
                self.first.setdefault(tensor, time)
                self.last[tensor] = time
        for tensor in map(self.home, (*listing.state, *listing.outputs)):
            self.first.setdefault(tensor, len(steps))
            self.last[tensor] = len(steps)

    def home(self, tensor: Tensor) -> Tensor:
        return self._homes.get(tensor, tensor)

    @property
    def views(self) -> list[Tensor]:
        return list(self._homes)

    def overlaps(self, step: Step, start: int, end: int) -> dict[Tensor, Overlap]:
        """Those that a step from `start` to `end` can use: its output is new, and the input dies."""
        if not step.overlaps or self.first[step.writes[-1]] < start:
            return {}
        homes = [self.home(tensor) for tensor in dict.fromkeys(step.reads)]
        return {
            self.home(tensor): Overlap(round_up(overlap.lead, ALIGNMENT), overlap.is_exact)
            for tensor, overlap in step.overlaps.items()
            if homes.count(self.home(tensor)) == 1 and self.last[self.home(tensor)] <= end
        }

    def bytes_during(self, step: Step, start: int, end: int) -> int:
        """The least that the arena can be, if this step replaces those from `start` to `end`."""
        alive = [t for t, first in self.first.items() if first <= end and self.last[t] >= start]
        kept = [t for t in alive if self.first[t] < start or self.last[t] > end or t in step.writes]
        saved = (
            min(size_of(step.writes[-1]) - overlap.lead, size_of(tensor))
            for tensor, overlap in self.overlaps(step, start, end).items()
        )
        return sum(map(size_of, kept)) + step.scratch_bytes - max([0, *saved])


def plan_memory(listing: Listing, steps: Sequence[Step]) -> Layout:
    lives = Lifetimes(listing, steps)
    spans: dict[Owner, tuple[int, int]] = {t: (first, lives.last[t]) for t, first in lives.first.items()}
    sizes: dict[Owner, int] = {tensor: size_of(tensor) for tensor in lives.first}
    slack: dict[Owner, int] = defaultdict(int)
    overlaps: dict[tuple[Owner, Owner], Overlap] = {}
    for time, step in enumerate(steps):
        if step.scratch_bytes:
            spans[step], sizes[step] = (time, time), step.scratch_bytes
        if any(routine.reads_past_end for routine in step.routines):
            slack.update(dict.fromkeys((step, *map(lives.home, step.reads)), OVERREAD))
        overlaps |= {(step.writes[-1], t): each for t, each in lives.overlaps(step, time, time).items()}

    placer = _Placer(spans, sizes, slack, overlaps)
    layout = placer.search(max((lives.bytes_during(s, at, at) for at, s in enumerate(steps)), default=0))
    return Layout(
        layout.offsets | {view: layout.offsets[lives.home(view)] for view in lives.views}, layout.size
    )


class _Placer:
    def __init__(
        self,
        spans: dict[Owner, tuple[int, int]],
        sizes: dict[Owner, int],
        slack: dict[Owner, int],
        overlaps: dict[tuple[Owner, Owner], Overlap],
    ) -> None:
        self._spans, self._slack, self._overlaps = spans, slack, overlaps
        self._exact_sizes = sizes
        self._sizes = {owner: round_up(size, ALIGNMENT) for owner, size in sizes.items()}
        self._rivals: dict[Owner, list[Owner]] = {owner: [] for owner in spans}
        alive: list[Owner] = []
        for owner in sorted(spans, key=spans.__getitem__):
            alive = [other for other in alive if spans[other][1] >= spans[owner][0]]
            for other in alive:
                self._rivals[owner].append(other)
                self._rivals[other].append(owner)
            alive.append(owner)

    def search(self, bound: int) -> Layout:
        """First fit in a few natural orders. Then a random walk from the best of them."""
        spans, sizes = self._spans, self._sizes
        orders = [
            sorted(spans, key=lambda owner: (isinstance(owner, Step), -spans[owner][0])),
            sorted(spans, key=lambda owner: (-sizes[owner], -spans[owner][0])),
            sorted(spans, key=lambda owner: (spans[owner][0] - spans[owner][1], -sizes[owner])),
        ]
        order, best = min(((each, self._first_fit(each)) for each in orders), key=lambda pair: pair[1].size)
        chance = random.Random(0)
        for _ in range(_SEARCH_WORK // max(len(order), 20)):
            if best.size <= bound + 2 * ALIGNMENT:
                break
            highest = max(order, key=lambda owner: best.offsets[owner] + sizes[owner])
            moved = highest
            for _ in range(chance.randrange(4)):
                moved = chance.choice(self._rivals[moved] or [moved])
            trial = [owner for owner in order if owner is not moved]
            trial.insert(chance.randrange(len(order)), moved)
            if (layout := self._first_fit(trial)).size <= best.size:
                order, best = trial, layout
        return best

    def _first_fit(self, order: list[Owner]) -> Layout:
        offsets: dict[Owner, int] = {}
        for owner in order:
            barred = [
                interval
                for other in self._rivals[owner]
                if other in offsets
                for interval in self._barred(owner, other, offsets[other])
            ]
            offset = 0
            for low, high in sorted(barred):
                if low < offset < high:
                    offset = high
            offsets[owner] = offset
        ends = (offsets[owner] + self._exact_sizes[owner] + self._slack[owner] for owner in order)
        return Layout(offsets, round_up(max([1, *ends]), ALIGNMENT))

    def _barred(self, owner: Owner, other: Owner, at: int) -> list[tuple[int, int]]:
        """The open intervals in which `owner` cannot start, with `other` at `at`."""
        low, high = at - self._sizes[owner], at + self._sizes[other]
        if overlap := self._overlaps.get((owner, other)):
            edge = max(at - overlap.lead, low)
            return [(low, edge)] * overlap.is_exact + [(edge, high)]
        if overlap := self._overlaps.get((other, owner)):
            edge = min(at + overlap.lead, high)
            return [(low, edge)] + [(edge, high)] * overlap.is_exact
        return [(low, high)]
