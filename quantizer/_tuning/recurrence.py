"""Gives recurrent cells the precision that they need, since their errors add up from step to step.

If 8 bits are too few, every part of the model gets 16, and then each part goes back to 8 unless the held-out
samples miss it. Raising one at a time would show nothing while another is the limit. Weights keep 8 bits.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np

from quantizer._algorithms.candidate import Candidate
from quantizer._graph import Node
from quantizer._numerics import DType, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops import Trait, has_trait
from quantizer._planning import precisions_for
from quantizer._tuning.recurrent_parts import GATE, Recurrence
from quantizer._tuning.scorer import HoldoutScorer, Score

_log = logging.getLogger(__name__)
_ENOUGH_DB = 25.0
# Where that is out of reach, what a part must gain. Another type at the interface is work for the user.
_WORTH_16_BITS_DB, _WORTH_AN_INTERFACE_DB = 0.5, 2.0
# Some cells count up without end, far beyond what their TANH can tell apart. By the bits of the memory.
_CLIPS = {8: (16.0, 8.0, 4.0), 16: (128.0, 32.0)}
_WORTH_A_CLIP_DB = 0.3
_SATURATED = {8: 6.5, 16: 11.0}  # From here on, a LOGISTIC of so many bits gives the same value.


@dataclass(frozen=True)
class _Choice:
    roles: tuple[str, ...] = ()  # Of the parts in 16 bits.
    sides: tuple[str, ...] = ()  # Of the interface, likewise.
    clip: float | None = None


def fit_recurrence(
    start: Candidate, recurrence: Recurrence, scorer: HoldoutScorer, *, may_clip: bool
) -> Candidate:
    trials = _Trials(start, recurrence, scorer, may_clip)
    narrow = trials.best_clip(_Choice())
    if trials.score(narrow) >= _ENOUGH_DB or not trials.parts:
        return trials.candidate(narrow)

    wide = trials.best_clip(_Choice(tuple(trials.parts), trials.sides))
    for side in reversed(wide.sides):
        if trials.will_do(
            other := replace(wide, sides=_without(wide.sides, side)), wide, _WORTH_AN_INTERFACE_DB
        ):
            wide = other
    if trials.will_do(narrow, best := wide, _WORTH_16_BITS_DB):
        return trials.candidate(narrow)
    for role in reversed(wide.roles):
        if trials.will_do(other := replace(wide, roles=_without(wide.roles, role)), best, _WORTH_16_BITS_DB):
            wide = other
    return trials.candidate(wide)


def _without(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(each for each in names if each != name)


class _Trials:
    def __init__(
        self, start: Candidate, recurrence: Recurrence, scorer: HoldoutScorer, may_clip: bool
    ) -> None:
        self._start, self._scorer, self._scores = start, scorer, dict[_Choice, Score]()
        plan = start.solved()

        def can_rise(node: Node) -> bool:
            is_narrow = node in plan.types and plan.types[node].bits == 8 and node not in plan.requested
            is_free = not plan.keeps_its_type(node) and not has_trait(node, Trait.NO_BETTER_IN_INT16)
            return is_narrow and is_free and DType.INT16 in precisions_for(node, plan)

        self.parts = {
            r: own for r, nodes in recurrence.parts.items() if (own := list(filter(can_rise, nodes)))
        }
        # Only the callers of a model with state must look at the types of its interface anyway.
        sides = plan.settings.open_sides if start.model.states else ()
        pinned = {pin.side for pin in plan.choices.pins.values()}
        self.sides = tuple(
            side for side in sides if side not in pinned and getattr(plan.settings, f"{side}_type").bits == 8
        )
        self._memory, self._gate_inputs = (
            [tensor for tensor in each if may_clip and tensor in plan.observed and not plan.is_pinned(tensor)]
            for each in (recurrence.memory, recurrence.gate_inputs)
        )
        self._reach = max((plan.range_of(tensor).magnitude for tensor in self._memory), default=0.0)

    def _scored(self, choice: _Choice) -> Score:
        if choice not in self._scores:
            _log.info("Trying the precision of the recurrent cells")
            self._scores[choice] = self._scorer.score(self.candidate(choice))
        return self._scores[choice]

    def score(self, choice: _Choice) -> float:
        return self._scored(choice).sqnr_db

    def will_do(self, choice: _Choice, better: _Choice, most_loss_db: float) -> bool:
        """Loud steps set the SQNR, so the mean of each step's loss counts too. It tells of the quiet ones."""
        ours, theirs = self._scored(choice).noise, self._scored(better).noise
        both = (ours > 0) & (theirs > 0)
        mean_loss = 10 * np.log10(ours[both] / theirs[both]).sum() / max(both.sum(), 1)
        loss = max(self.score(better) - self.score(choice), float(mean_loss))
        return self.score(choice) >= _ENOUGH_DB or loss <= most_loss_db

    def best_clip(self, choice: _Choice) -> _Choice:
        bits = 16 if choice.roles else self._start.plan.settings.scheme.activations.bits
        for limit in (limit for limit in _CLIPS[bits] if 1.5 * limit < self._reach):
            if self.score(other := replace(choice, clip=limit)) > self.score(choice) + _WORTH_A_CLIP_DB:
                choice = other
        return choice

    def candidate(self, choice: _Choice) -> Candidate:
        plan = self._start.plan.fresh()
        plan.requested |= {node: (DType.INT16, role) for role in choice.roles for node in self.parts[role]}
        for side in choice.sides:
            plan.settings = replace(plan.settings, **{f"{side}_type": DType.INT16})  # type: ignore[arg-type]
            plan.repairs.append(
                f"made the {side}s int16, since int8 is too coarse (--{side}-type int8 keeps that)"
            )
        bits = 16 if GATE in choice.roles else plan.settings.scheme.activations.bits
        for tensor in self._gate_inputs:
            plan.observed[tensor] = _clipped(plan.observed[tensor], _SATURATED[bits])
        if limit := choice.clip:
            for tensor in self._memory:
                plan.observed[tensor] = _clipped(plan.observed[tensor], limit)
            plan.repairs.append(
                f"clipped the memory of the recurrent cells, which reaches {self._reach:.0f} in float"
            )
        return Candidate(self._start.model, plan)


def _clipped(seen: Observed, limit: float) -> Observed:
    chosen, extremes, lowest, highest = (
        tuple(min(max(end, -limit), limit) for end in ends)
        for ends in (seen.chosen, seen.extremes, seen.lowest, seen.highest)
    )
    return replace(seen, chosen=Range(*chosen), extremes=Range(*extremes), lowest=lowest, highest=highest)
