"""Samples that no method is fitted on, and the ranges that calibration owes to them."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import ENOUGH_SAMPLES
from quantizer._calibration import Calibrator, watched_tensors
from quantizer._data import Sample
from quantizer._data.sequences import are_sequences
from quantizer._evaluation.rarity import unusual_samples
from quantizer._graph import Model, Tensor
from quantizer._interpreter.floats import bytes_of, threads_for
from quantizer._interpreter.turns import in_turns
from quantizer._numerics import DType, Range
from quantizer._numerics.statistics import Observed

FEWEST_SAMPLES, FEWEST_FITTED = 5, 3  # For the accuracy methods. The split leaves that many of those.
FEWEST_FOR_A_FIGURE = 6
_UNUSUAL_FIRST = 8
_WORTH_COLLECTING = 20_000_000  # Bytes.


@dataclass(frozen=True)
class Split:
    samples: Sequence[Sample]
    fitted: Sequence[Sample]
    held_out: Sequence[Sample]
    unusual: Sequence[Sample]  # Every second one of them is held out, but all set ranges.
    warm_up: Sequence[Sample]  # What a model with state must run on before the held-out samples.
    saw_more: bool  # Whether the ranges also rest on samples that were not kept.

    def typical(self, samples: Sequence[Sample]) -> list[Sample]:
        return _without(samples, self.unusual)

    @property
    def is_ample(self) -> bool:
        """Whether the methods lose little without the held-out samples."""
        return len(self.fitted) >= ENOUGH_SAMPLES


def split(samples: Sequence[Sample], *, has_state: bool = False, saw_more: bool = False) -> Split:
    """The last samples of each signature are held out. Their order is by chance, or by time with state.

    Where there are stretches of a sequence, those are held out instead, since only they show drift.
    """
    stretches = [sample for sample in samples if sample.moment and sample.moment.is_in_stretch]
    held_out = list(stretches)
    unusual: list[Sample] = []
    for key in dict.fromkeys(sample.entry.key for sample in samples):
        own = [sample for sample in samples if sample.entry.key == key]
        singles = _without(own, stretches)
        rare = [] if has_state else unusual_samples(singles)
        typical = _without(singles, rare)
        count = max(len(typical) // 4, min(len(typical) * 2 // 5, 16), 1)
        held_out += [*(typical[-count:] if len(singles) == len(own) else ()), *rare[1::2]]
        unusual += rare
    # The methods' quick trials take only the first samples.
    fitted = _without([*unusual[:_UNUSUAL_FIRST], *_without(samples, unusual[:_UNUSUAL_FIRST])], held_out)
    return Split(samples, fitted, held_out, unusual, fitted if has_state else [], saw_more)


def _without(samples: Sequence[Sample], others: Sequence[Sample]) -> list[Sample]:
    left_out = set(map(id, others))
    return [sample for sample in samples if id(sample) not in left_out]


class RangesSet:
    """Which of a candidate's ranges the typical held-out samples have set."""

    def __init__(self, candidate: Candidate, parts: Split) -> None:
        self._candidate, self._spans = candidate, defaultdict[Tensor, list[Range]](list)
        self.setting_none = parts.typical(parts.held_out)
        observed = candidate.plan.observed
        if not any(seen.highest for seen in observed.values()):
            return
        tensors = watched_tensors(candidate.model)
        typical = parts.typical(parts.held_out)
        threads = threads_for(candidate.model, typical, tensors)
        workers = [_extremes_in(candidate.model, parts.warm_up) for _ in range(threads)]
        is_stretched = are_sequences(parts.held_out)
        for sample, spans in zip(typical, in_turns(workers, typical), strict=True):
            for tensor, span in zip(tensors, spans, strict=True):
                if span and (seen := observed.get(tensor)) and seen.highest:
                    self._spans[tensor].append(span)
                    if _within(seen, [span]) != Range(seen.lowest[0], seen.highest[0]):
                        # A stretch with a gap would start again from the float model's state.
                        self.setting_none = [] if is_stretched else _without(self.setting_none, [sample])
        if sum(map(bytes_of, tensors)) > _WORTH_COLLECTING:
            del workers
            gc.collect()  # Their interpreters hang in cycles, and hold every activation.

    def undone(self) -> Candidate:
        """With the ranges that calibration would have found without them, or else the candidate as it is."""
        candidate, plan = self._candidate, self._candidate.plan.fresh()
        # Firmware often writes `pixel - 128` into an integer input, trusting that it spans the data.
        given = [] if plan.settings.input_type is DType.FLOAT32 else candidate.model.graphs[0].inputs
        for tensor, spans in self._spans.items():
            low, high = _within(seen := plan.observed[tensor], spans)
            chosen = Range(max(seen.chosen.low, low), min(seen.chosen.high, high))
            if chosen.low <= chosen.high and tensor not in given and not plan.is_pinned(tensor):
                plan.observed[tensor] = replace(seen, chosen=chosen, extremes=Range(low, high))
        return candidate if plan.observed == candidate.plan.observed else Candidate(candidate.model, plan)


def _extremes_in(model: Model, warm_up: Sequence[Sample]) -> Callable[[int, Sample], list[Range | None]]:
    """From a sample to the extremes of each watched tensor."""
    calibrator = Calibrator(model, ["minmax"] * len(watched_tensors(model)))
    for sample in warm_up:
        calibrator.add(sample)
    calibrator.take()

    def extremes(number: int, sample: Sample) -> list[Range | None]:
        calibrator.add(sample)
        return [observer.extremes for observer in calibrator.take()]

    return extremes


def _within(seen: Observed, held_out: Sequence[Range]) -> Range:
    """The extremes of all other samples."""
    lows, highs = zip(*held_out, strict=True)
    return Range(_next(seen.lowest, lows), _next(seen.highest, highs))


def _next(ranked: Sequence[float], held_out: Sequence[float]) -> float:
    """The first runner-up that is no held-out sample's. Saved ones may be from another processor."""
    left = list(held_out)
    for end in ranked[:-1]:
        same = next((each for each in left if math.isclose(each, end, rel_tol=1e-5)), None)
        if same is None:
            return end
        left.remove(same)
    return ranked[-1]
