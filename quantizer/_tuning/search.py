"""Finds a low rung of the ranking on which the real, quantized model meets a goal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quantizer._algorithms.candidate import Built, Candidate
from quantizer._numerics import DType
from quantizer._tuning.precision_ranking import Types

_REASON = "the goal needs it"
_BY_NAME = {str(dtype): dtype for dtype in DType}


@dataclass(frozen=True)
class Outcome:
    rung: int  # -1 where nothing is raised.
    file: Built
    margin: float  # By how much the goal is beaten. Negative where it is missed.


def with_types(candidate: Candidate, types: Types, *, as_recipe: bool = False) -> Candidate:
    """Shares the model, which is copied before it is edited. Only a recipe can change a weight scheme."""
    plan = candidate.plan.fresh()
    plan.requested_weights = {n: each for n, each in plan.requested_weights.items() if n not in types}
    if as_recipe or not plan.settings.scheme.needs_data:
        plan.choices.types.update(types)
    else:
        plan.requested |= {node: (_BY_NAME[name], _REASON) for node, name in types.items()}
        plan.choices.types.update(
            {node: name for node, name in types.items() if name == "int8"}
        )  # From w4a8.
    return Candidate(candidate.model, plan)


def search(
    start: Outcome,
    ranking: Sequence[Types],
    build: Callable[[Types], Built],
    margin_of: Callable[[Built], float],
) -> Outcome:
    """Doubles its steps up to a rung that is enough, then halves them. Failing that, gives the best seen."""
    best, missed, step = start, start.rung, max(len(ranking) // 32, 1)
    while missed + 1 < (best.rung if best.margin >= 0 else len(ranking)):
        rung = (missed + best.rung) // 2 if best.margin >= 0 else min(missed + step, len(ranking) - 1)
        file = build(ranking[rung])
        outcome = Outcome(rung, file, margin_of(file))
        if outcome.margin >= 0 or outcome.margin > best.margin:
            best = outcome
        if outcome.margin < 0:
            missed, step = rung, 2 * step
    return best
