"""From a calibrated model to the file that is written: accuracy methods, then the search for a goal."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from quantizer import _graph
from quantizer._algorithms.candidate import Built, Candidate, build
from quantizer._algorithms.catalog import ALGORITHMS
from quantizer._algorithms.column_scaling import scale_columns
from quantizer._algorithms.context import Context
from quantizer._algorithms.layerwise import Fit
from quantizer._algorithms.mse_clipping import MSE_CLIPPING
from quantizer._algorithms.range_headroom import RANGE_HEADROOM, add_headroom
from quantizer._data import Sample
from quantizer._evaluation.judge import Judgement
from quantizer._notices import Notice
from quantizer._passes.rotation import ROTATED
from quantizer._pipeline.checking import Check, repair_margin, ruins
from quantizer._pipeline.goals import Gauge, margin
from quantizer._pipeline.remedies import interface_causes
from quantizer._runtime.control import has_state, obstacle_to_stepping
from quantizer._tuning.effects import measure_effects
from quantizer._tuning.holdout import FEWEST_FITTED, FEWEST_FOR_A_FIGURE, FEWEST_SAMPLES, RangesSet
from quantizer._tuning.language import is_for_language, laid_out, tune_language, tune_on_own_text
from quantizer._tuning.precision_ranking import Types, rank_precisions
from quantizer._tuning.prices import FREE, Budget, Market
from quantizer._tuning.recurrence import fit_recurrence
from quantizer._tuning.recurrent_parts import find_recurrence
from quantizer._tuning.scorer import HoldoutScorer
from quantizer._tuning.search import Outcome, search, with_types
from quantizer._tuning.trading import trade
from quantizer._tuning.tuner import Trial, Tuned, tune
from quantizer._tuning.weight_ranking import rank_from_int4, rank_weight_precisions

_log = logging.getLogger(__name__)
EFFORTS = ("fast", "default", "max")
_BACKWARD_PASSES = {"fast": 16, "default": 16, "max": 64}
_REPLAYS = 4
_SLOW_BYTES, _ENOUGH_IMAGES = 32_000_000, 24
_WORTH_RAISING_DB = 3.0  # Where the goal is out of reach. Of what can be had, the last third of it is left.


@dataclass(frozen=True)
class Attempt:
    """The methods' work on one candidate."""

    start: Candidate
    tuned: Tuned
    types: Types = field(default_factory=dict)  # Raised by the search. Nodes of `tuned.candidate`.
    leaves_out: bool = False  # The held-out samples have set no range and no weight.


@dataclass(frozen=True)
class Tuning:
    file: Built
    judgements: list[Judgement] | None = None  # Those of the default goal.
    # For an honest figure: samples that set no range of this file. It may be `file` made anew without them.
    unseen: tuple[Built, Sequence[Sample]] | None = None
    methods: tuple[Trial, ...] = ()
    raised: Types = field(default_factory=dict)  # Nodes of the first candidate.
    warnings: list[str] = field(default_factory=list)
    is_too_tight: bool = False  # The budget was given up, since the goal cannot be met within it.


Margin = Callable[[Built], float]  # By how much a file beats its goal. Negative where it misses it.


class Tuner:
    def __init__(
        self, candidate: Candidate, check: Check, effort: str, market: Market, *, has_ranges: bool
    ) -> None:
        """`has_ranges` says that the user chose a range method, which then stands."""
        self._start, self._check, self._parts, self._effort = candidate, check, check.parts, effort
        self._market = market
        self._methods = [each for each in ALGORITHMS if not (has_ranges and each.chooses_ranges)]
        self._obstacle = obstacle_to_stepping(candidate.model)
        self.uses_methods = (
            effort != "fast" and not self._obstacle and len(self._parts.fitted) >= FEWEST_FITTED
        )
        self._warnings = self._why_no_methods()

    @property
    def sample_sets(self) -> list[Sequence[Sample]]:
        """For a goal. The held-out ones are unbiased, and all together are less at the mercy of one."""
        is_split = self.uses_methods and not has_state(self._start.model)
        return [self._parts.held_out, self._parts.samples] if is_split else [self._parts.samples]

    def run(self, gauge: Gauge | None, *, is_replayable: bool) -> Tuning:
        """Without a gauge, the default goal holds. With `is_replayable`, a recipe gives the same file."""
        self._start = laid_out(self._start, self._market.budget)
        if not self._parts.samples:
            if self._effort == "fast" or self._obstacle or not is_for_language(self._start):
                return Tuning(build(self._start))
            tuned = tune_on_own_text(self._start, self._check.open_reference, self._market)
            return Tuning(build(tuned.fitted), methods=tuned.trials)
        self._start = self._with_fitted_cells(self._start)
        tuning = self._run(gauge, is_replayable)
        if self._has_cut_in_vain(tuning):
            prices = self._start.plan.settings.target.prices
            self._market = replace(self._market, prices=prices, budget=Budget())
            tuning = replace(self._run(gauge, is_replayable), is_too_tight=True)
        return tuning

    def _has_cut_in_vain(self, tuning: Tuning) -> bool:
        """The cuts for a budget ruined the file, or the search made up for them and left the budget."""
        if (budget := self._market.budget) == Budget() or not self.uses_methods:
            return False
        return bool(ruins(tuning.judgements or ()) or (tuning.raised and not budget.holds(tuning.file)))

    def _run(self, gauge: Gauge | None, is_replayable: bool) -> Tuning:
        attempt = self._attempt(self._start)
        file = first = build(attempt.tuned.fitted)
        found = self._check(file.runner()) if gauge is None else None
        if attempt.tuned.is_thrifty and not is_replayable and self._misses(file, gauge, found):
            # A goal comes before any price, and what was given up is the cheapest way to it.
            self._market = replace(self._market, prices=FREE)
            attempt = self._attempt(self._start)
            file = first = build(attempt.tuned.fitted)
            found = found and self._check(file.runner())
        if gauge and not self._obstacle:
            attempt, file = self._reach(attempt, file, partial(self._goal_margin, gauge), is_replayable)
        elif found and self._can_repair(file, found):
            attempt, file = self._reach(
                attempt, file, partial(self._repair_margin, found), is_replayable, found
            )
            found = found if file is first else self._check(file.runner())
        raised = _moved(attempt.types, self._start)
        return Tuning(file, found, self._unseen(attempt, file), attempt.tuned.trials, raised, self._warnings)

    def _with_fitted_cells(self, start: Candidate) -> Candidate:
        if self._obstacle or not start.plan.settings.scheme.needs_data:
            return start
        if not (recurrence := find_recurrence(start.model)):
            return start
        scorer = HoldoutScorer(start.model, self._parts)
        return fit_recurrence(start, recurrence, scorer, may_clip=MSE_CLIPPING in self._methods)

    def _attempt(self, start: Candidate) -> Attempt:
        if not self.uses_methods:
            return Attempt(start, Tuned(start, Fit(), start))
        if is_for_language(start):
            tuned = tune_language(start, self._parts, self._check.open_reference, self._market)
            return Attempt(start, tuned, leaves_out=True)
        # With few samples, the choices must allow for what the ranges clip, and the file must use them all.
        is_ample, scorer = self._parts.is_ample, self._scorer(start)
        context = scorer.context(_BACKWARD_PASSES[self._effort])
        # A detector's passes are too slow to repeat for an honest figure, so it leaves those samples out.
        leaves_out = context.sample_bytes > _SLOW_BYTES and len(context.samples) >= _ENOUGH_IMAGES
        first = start if is_ample and not leaves_out else RangesSet(start, self._parts).undone()
        tuned = tune(
            first,
            context,
            scorer,
            self._methods,
            is_thorough=self._effort == "max",
            market=self._market,
        )
        tuned = trade(tuned, context, scorer, self._market)
        if leaves_out:
            return Attempt(start, tuned, leaves_out=True)
        return Attempt(start, tuned if is_ample else tuned.repeated(start, self._with_all(context)))

    def _scorer(self, candidate: Candidate) -> HoldoutScorer:
        return HoldoutScorer(candidate.model, self._parts, self._check.open_reference().detector)

    def _with_all(self, context: Context) -> Context:
        return replace(context, samples=self._parts.samples)

    def _context(self, candidate: Candidate) -> Context:
        return self._scorer(candidate).context(_BACKWARD_PASSES[self._effort])

    def _misses(self, file: Built, gauge: Gauge | None, found: list[Judgement] | None) -> bool:
        return self._goal_margin(gauge, file) < 0 if gauge else bool(found and self._can_repair(file, found))

    def _can_repair(self, file: Built, found: list[Judgement]) -> bool:
        if repair_margin(found, found) >= 0 or self._effort == "fast" or self._obstacle:
            return False
        return not any(cause.is_ruin_alone for cause in interface_causes(self._check, file.runner(), found))

    def _goal_margin(self, gauge: Gauge, file: Built) -> float:
        goal = gauge(file.runner())
        _log.info("Searching: %s", goal)
        return margin(goal)

    def _repair_margin(self, before: list[Judgement], file: Built) -> float:
        _log.info("Repairing what the judge found lost")
        return repair_margin(self._check(file.runner()), before)

    def _reach(
        self,
        attempt: Attempt,
        file: Built,
        margin_of: Margin,
        is_replayable: bool,
        ruined: list[Judgement] | None = None,
    ) -> tuple[Attempt, Built]:
        start = Outcome(-1, file, margin_of(file))
        # No recipe could say that the columns were scaled.
        if start.margin < 0 and self.uses_methods and not is_replayable:
            attempt, start = self._with_scaled_columns(attempt, start, margin_of)
        if start.margin >= 0:
            return attempt, start.file

        scorer = self._scorer(attempt.start)
        scorer.emphasize(self._check(start.file.runner()))
        context = scorer.context(_BACKWARD_PASSES[self._effort])
        if not (self.uses_methods and self._parts.is_ample):
            context = self._with_all(context)
        ranking = _ranking(attempt.tuned, context)

        def file_with(types: Types) -> Built:
            return build(self._fitted_with(attempt.tuned, types, context))

        best = search(start, ranking, file_with, margin_of)
        if ruined and best.margin < 0:  # The best file may have every layer raised, for next to nothing.
            enough = best.margin - _WORTH_RAISING_DB / 3
            is_worth_it = best.margin > start.margin + _WORTH_RAISING_DB
            lower = replace(start, margin=start.margin - enough)
            best = (
                search(lower, ranking, file_with, lambda each: margin_of(each) - enough)
                if is_worth_it
                else start
            )
        if best.rung < 0:
            return attempt, start.file
        found = replace(attempt, types=ranking[best.rung]), best.file
        if self.uses_methods and (is_replayable or best.margin < 0):
            return self._retuned(attempt.start, ranking, best, margin_of, is_replayable) or found
        return found

    def _with_scaled_columns(
        self, attempt: Attempt, start: Outcome, margin_of: Margin
    ) -> tuple[Attempt, Outcome]:
        if scaled := scale_columns(attempt.start, self._parts.samples):
            other = self._attempt(scaled)
            file = build(other.tuned.fitted)
            if (reached := margin_of(file)) >= min(start.margin + _WORTH_RAISING_DB, 0):
                return other, Outcome(-1, file, reached)
        return attempt, start

    def _retuned(
        self, start: Candidate, ranking: list[Types], best: Outcome, margin_of: Margin, is_replayable: bool
    ) -> tuple[Attempt, Built] | None:
        """The methods choose differently once they know the types from the outset, as with a recipe."""
        steps = (best.rung + step**2 * max(len(ranking) // 32, 1) for step in range(_REPLAYS))
        rungs = [min(rung, len(ranking) - 1) for rung in steps] if is_replayable else [len(ranking) - 1]
        for rung in dict.fromkeys(rungs):
            raised = _moved(ranking[rung], start)
            again = self._attempt(with_types(start, raised, as_recipe=True))
            file = build(again.tuned.fitted)
            if margin_of(file) >= min(best.margin, 0):
                return replace(again, types=_moved(raised, again.tuned.candidate)), file
        if is_replayable:
            text = "with the saved recipe the accuracy methods choose otherwise, and reach less"
            self._warnings.append(Notice("recipe-differs", text))
        return None

    def _fitted_with(self, tuned: Tuned, types: Types, context: Context) -> Candidate:
        candidate = with_types(tuned.candidate, types)
        if types and self.uses_methods and RANGE_HEADROOM in self._methods:
            candidate = add_headroom(candidate, context, only_int16=True).candidate or candidate
        return tuned.refitted(candidate, context)

    def _unseen(self, attempt: Attempt, file: Built) -> tuple[Built, Sequence[Sample]] | None:
        parts, tuned = self._parts, attempt.tuned
        if file.plan.needs_data and (self._obstacle or not parts.fitted):
            return None
        if attempt.leaves_out and not attempt.types:
            return file, parts.typical(parts.held_out)
        ranges, held_out = RangesSet(attempt.start, parts), parts.typical(parts.held_out)
        is_fitted_on_all = not parts.is_ample and (tuned.steps or tuned.fit != Fit())
        if not is_fitted_on_all and len(ranges.setting_none) >= min(len(held_out), 2 * FEWEST_FOR_A_FIGURE):
            return file, ranges.setting_none
        if not (self.uses_methods or attempt.types):
            return build(ranges.undone()), held_out
        context = self._context(attempt.start)
        tuned = tuned.repeated(ranges.undone(), context, fits=False)
        return build(self._fitted_with(tuned, _moved(attempt.types, tuned.candidate), context)), held_out

    def _why_no_methods(self) -> list[str]:
        if self._effort == "fast" or self.uses_methods or not self._parts.samples:
            return []
        reason = self._obstacle or f"they need {FEWEST_SAMPLES} different samples"
        return [Notice("methods-left-out", f"the accuracy methods were left out, since {reason}")]


def _ranking(tuned: Tuned, context: Context) -> list[Types]:
    plan = tuned.candidate.solved()
    static = rank_from_int4 if plan.settings.scheme.weights.bits < 8 else rank_precisions
    ranking_of = static if plan.settings.scheme.needs_data else rank_weight_precisions
    effects = measure_effects(tuned.candidate, plan, context, corrects_biases=bool(tuned.fit.biases))
    return ranking_of(tuned.candidate.model, plan, effects)


def _moved(types: Types, candidate: Candidate) -> dict[_graph.Node, str]:
    """To another candidate. Methods replace and add operators, but keep the names of the tensors."""
    by_name = {node.name.removesuffix(ROTATED): name for node, name in types.items()}
    own = {node: node.name.removesuffix(ROTATED) for node in candidate.model.nodes()}
    return {node: by_name[name] for node, name in own.items() if name in by_name}
