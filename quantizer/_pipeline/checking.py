"""The default goal: the judge finds no output ruined, on the typical samples or on the unusual ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from quantizer._algorithms.context import FEWEST_RARE
from quantizer._data import Sample
from quantizer._evaluation import Runner
from quantizer._evaluation.judge import Judgement, judge
from quantizer._evaluation.kinds import VALUES_DB, Loss
from quantizer._text import shorten
from quantizer._tuning.holdout import Split

_KEPT_DB = 10.0


@dataclass(frozen=True)
class Check:
    # Anew each time, as a model with state must start where the other does.
    open_reference: Callable[[], Runner]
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
        typical = list(map(as_background, typical)) if len(unusual) >= FEWEST_RARE else typical
        return typical + [_of_unusual(each, len(unusual)) for each in judge(reference, runner, unusual)]


def as_background(judgement: Judgement) -> Judgement:
    """For silence, or for noise, the output barely varies. It is no ruin if at least its value is kept."""
    errors, whole = judgement.errors, judgement.losses[0]
    is_kept = whole.is_ruin and errors.sqnr_db > _KEPT_DB if errors.kl is None else not whole.is_ruin
    if not is_kept or errors.boxes:
        return judgement
    return Judgement(
        replace(errors, ruin=None), [replace(loss, slack_db=math.inf) for loss in judgement.losses]
    )


def _of_unusual(judgement: Judgement, count: int) -> Judgement:
    """They may all be of one kind, and barely differ. And a mean of so few must be worse to count."""
    errors, allowance = judgement.errors, 10 * math.log10(1 + 4 / count)
    whole = judgement.losses[0]
    if errors.kl is None and not errors.boxes:
        whole = Loss(errors.sqnr_db - VALUES_DB, f"has only {round(errors.sqnr_db)} dB")
    whole = replace(whole, margin_db=whole.margin_db + allowance)
    ruin = f"on the unusual samples, such as {errors.worst_sample}, {shorten(errors.name)!r} {whole.text}"
    return Judgement(replace(errors, ruin=ruin if whole.is_ruin else None), [whole], is_of_unusual=True)


def ruins(judgements: Iterable[Judgement]) -> list[str]:
    """One for each head, and one for all that hold a detector's boxes."""
    by_head = {
        "boxes" if each.errors.boxes else each.key: each.errors.ruin
        for each in reversed(list(judgements))
        if each.errors.ruin
    }
    return list(reversed(by_head.values()))


def repair_margin(judgements: Iterable[Judgement], before: Iterable[Judgement]) -> float:
    """Negative until what needed a repair is good, and nothing else needs one."""
    ruined = {each.key for each in before if each.margin_db < 0}
    margins = (
        loss.margin_db - loss.good_db * (each.key in ruined) for each in judgements for loss in each.losses
    )
    return min(margins, default=0.0)
