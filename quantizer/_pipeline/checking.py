"""The default goal: the judge finds no output ruined, on the typical samples or on the unusual ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from quantizer._data import Sample
from quantizer._evaluation import Runner
from quantizer._evaluation.judge import Judgement, judge
from quantizer._tuning.holdout import Split

# A repair that stopped where the ruin ends would leave a poor file. This much more leaves a good one.
_REPAIRED_DB = 17.0


@dataclass(frozen=True)
class Check:
    open_reference: Callable[
        [], Runner
    ]  # Anew each time, as a model with state must start where the other does.
    parts: Split

    @property
    def samples(self) -> Sequence[Sample]:
        """Where there are few, the file learns from all of them, and all count."""
        return self.parts.held_out if self.parts.is_ample else self.parts.samples

    @property
    def warm_up(self) -> Sequence[Sample]:
        return self.parts.warm_up if self.samples is self.parts.held_out else []

    def __call__(self, runner: Runner) -> list[Judgement]:
        """Each group is judged alone, since the louder one would hide the other."""
        reference, unusual = self.open_reference(), self.parts.unusual
        typical = judge(reference, runner, self.parts.typical(self.samples), self.warm_up)
        return typical + [_of_unusual(each, len(unusual)) for each in judge(reference, runner, unusual)]


def _of_unusual(judgement: Judgement, count: int) -> Judgement:
    """The mean of so few samples varies much more, so it must be worse to count."""
    allowance = 10 * math.log10(1 + 4 / count)
    losses = [replace(loss, margin_db=loss.margin_db + allowance) for loss in judgement.losses]
    is_ruined = any(loss.margin_db < 0 for loss in losses)
    ruin = f"on the unusual samples, such as {judgement.errors.worst_sample}, {judgement.errors.ruin}"
    return Judgement(replace(judgement.errors, ruin=ruin if is_ruined else None), losses, is_of_unusual=True)


def ruins(judgements: Iterable[Judgement]) -> list[str]:
    by_head = {each.key: each.errors.ruin for each in reversed(list(judgements)) if each.errors.ruin}
    return list(reversed(by_head.values()))


def repair_margin(judgements: Iterable[Judgement], before: Iterable[Judgement]) -> float:
    """Negative until what was ruined before is good, and nothing else is ruined."""
    ruined = {each.key for each in before if each.errors.ruin}
    return min((each.margin_db - _REPAIRED_DB * (each.key in ruined) for each in judgements), default=0.0)
