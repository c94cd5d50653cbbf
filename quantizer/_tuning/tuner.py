"""Tries the accuracy methods in turn, and judges them on samples that they were not fitted on."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import dropwhile

from quantizer._algorithms.algorithm import Algorithm
from quantizer._algorithms.bias_correction import lacks_biases
from quantizer._algorithms.candidate import Candidate, build
from quantizer._algorithms.context import QUICK_SAMPLES, Caution, Context
from quantizer._algorithms.layerwise import Fit
from quantizer._errors import ModelError
from quantizer._graph import Node
from quantizer._tuning.prices import Market, amplitude, footprint_of
from quantizer._tuning.scorer import HoldoutScorer, Score

_log = logging.getLogger(__name__)
_DAMPING_STEPS, _WORTH_A_STEP = 4, 0.2  # The latter in dB.
# In dB. Fitted on a few images, they would make every later trial a matter of luck.
_BIASES_OF_A_DETECTOR = 1.0
_BEYOND_LUCK = 4.0  # In dB, on a handful of samples.


@dataclass(frozen=True)
class Trial:
    method: str
    gain_db: float
    is_kept: bool
    skipped: Mapping[Node, str] = field(default_factory=dict)  # The layers that it left alone, and why.
    objection: str | None = None  # Why it was left out although it gained.


@dataclass(frozen=True)
class Tuned:
    candidate: Candidate  # Equal to the float model, but for rounding.
    fit: Fit  # What turned it into `fitted`, and would again after a change of precision.
    fitted: Candidate
    steps: tuple[Algorithm, ...] = ()  # What made `candidate`.
    caution: Caution = field(default_factory=Caution)
    trials: tuple[Trial, ...] = ()
    is_thrifty: bool = False  # Some accuracy was given up for its price.

    def repeated(self, start: Candidate, context: Context, *, fits: bool = True) -> "Tuned":
        """The same choices, with other ranges or samples."""
        context, candidate = replace(context, caution=self.caution), start
        for step in self.steps:
            with _blamed_on(step.name):
                candidate = step.apply(candidate, context).candidate or candidate
        return replace(
            self, candidate=candidate, fitted=self.refitted(candidate, context) if fits else candidate
        )

    def refitted(self, candidate: Candidate, context: Context) -> Candidate:
        with _blamed_on("layer-wise reconstruction"):
            return self.fit(candidate, replace(context, caution=self.caution)).candidate or candidate


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:  # Of these, users see only the message.
        raise ModelError(f"{name} failed: {error}. --effort fast leaves the accuracy methods out") from error
    except Exception as error:
        error.add_note(f"This happened in {name}.")
        raise


def _outline(candidate: Candidate) -> object:
    """Candidates that differ only in values and ranges take the same time and memory."""
    nodes = [(node.op, len(node.present_inputs)) for node in candidate.model.nodes()]
    return nodes, sorted(dtype.bits for dtype, _ in candidate.plan.requested.values())


def tune(
    candidate: Candidate,
    context: Context,
    scorer: HoldoutScorer,
    algorithms: Sequence[Algorithm],
    *,
    is_thorough: bool,
    market: Market = Market(),  # noqa: B008 - it is frozen
) -> Tuned:
    tuner = _Tuner(candidate, context, scorer, algorithms, market)
    tuner.try_rewrites()
    tuner.try_new_weights(is_thorough)
    if candidate.plan.settings.scheme.weights.bits < 8:
        tuner.try_less_damping()
    if is_thorough:
        tuner.try_other_strengths()
    return tuner.result()


class _Tuner:
    def __init__(
        self,
        candidate: Candidate,
        context: Context,
        scorer: HoldoutScorer,
        algorithms: Sequence[Algorithm],
        market: Market,
    ) -> None:
        self._market, self._is_thrifty = market, False
        self._context, self._scorer, self._algorithms = context, scorer, algorithms
        self._fits = {each: each.apply for each in algorithms if isinstance(each.apply, Fit)}
        self._start = self._best = Tuned(candidate, Fit(), candidate)
        self._start_score = self._best_score = scorer.score(candidate)
        self._floor = self._start_score  # No method may take an output below this.
        self._before: dict[Algorithm, Tuned] = {}  # What each rewrite starts from.
        self._trials: dict[str, Trial] = {}

    def try_rewrites(self) -> None:
        """And bias correction, which is quick, as it takes only a few samples here."""
        for each in self._algorithms:
            if each.is_baseline:
                self._try(each.name, self._best, [each], Fit(), -math.inf)
                self._start, self._start_score = self._best, self._best_score
            elif fit := self._fits.get(each):
                if not fit.weights and (not fit.adds_biases or lacks_biases(self._best.candidate)):
                    least = _BIASES_OF_A_DETECTOR if self._context.boxes else each.min_gain_db
                    self._try(each.name, self._best, [], self._best.fit + fit, least)
            elif each.prepares:
                base = self._before.get(each.prepares, self._best)
                if (opened := self._applied(each, base)) is not base and self._try(
                    each.name, opened, [each.prepares], self._best.fit, each.min_gain_db
                ):
                    self._before[each.prepares] = opened
            else:
                self._before[each] = self._best
                self._try(each.name, self._best, [each], self._best.fit, each.min_gain_db)

    def try_new_weights(self, is_thorough: bool) -> None:
        """New weights shift a layer's mean, so they come with a new bias even if that did not help alone."""
        methods = [each for each, fit in self._fits.items() if fit.weights]
        for_biases = [each for each in self._fits if each not in methods and not self._fits[each].adds_biases]

        def try_together(chosen: list[Algorithm]) -> bool:
            fit = sum((self._fits[each] for each in (*for_biases, *chosen)), self._best.fit)
            name, least = " and ".join(each.name for each in chosen), max(each.min_gain_db for each in chosen)
            return self._try(name, self._best, [], fit, least, is_quick=False)

        one_by_one = methods
        if len(methods) > 1 and not is_thorough:
            one_by_one = [] if try_together(methods) else methods[:-1]
        for each in one_by_one:
            try_together([each])
        if (
            self._best.fit.biases
            and not self._best.fit.weights
            and len(self._context.samples) > QUICK_SAMPLES
        ):
            try_together(for_biases)

    def try_less_damping(self) -> None:
        """With 4 bits the weights are all of the error, and a few dominant directions need few samples."""
        methods = [each for each, fit in self._fits.items() if fit.weights]
        fit = sum((fit for fit in self._fits.values() if not fit.adds_biases), self._best.fit)
        name = " and ".join(each.name for each in methods)
        for _ in range(_DAMPING_STEPS if methods else 0):
            before = self._context
            self._context = replace(
                before, caution=replace(before.caution, damping=before.caution.damping / 8)
            )
            if not self._try(name, self._best, [], fit, _WORTH_A_STEP, is_quick=False):
                self._context = before
                return

    def try_other_strengths(self) -> None:
        """From the first rewrite that has a strength. Ranges are always worth another try."""
        rewrites = list(dropwhile(lambda each: not each.strengths, self._before))
        base = self._before[rewrites[0]] if rewrites else self._best
        tried = [each for each in self._algorithms if each.name in self._trials]
        steps = [
            each for each in rewrites if each in self._best.steps or (each.chooses_ranges and each in tried)
        ]
        for name, factors in (item for each in tried for item in each.strengths.items()):
            for factor in factors:
                before = self._context
                caution = replace(before.caution, **{name: getattr(before.caution, name) * factor})
                self._context = replace(before, caution=caution)
                if self._try("other strengths", base, steps, self._best.fit, is_quick=False, is_guess=True):
                    break
                self._context = before

    def result(self) -> Tuned:
        """Of several trials, one wins by luck alone. So the whole gain must be larger than its error."""
        gain, error = self._best_score.gain_over(self._start_score)
        # With few samples the error is itself uncertain.
        is_clear = gain > error * (1 + 2 / max(len(self._scorer.samples) - 1, 1))
        if self._context.has_rare_events:  # They are too few for that test, and may be what matters most.
            is_clear &= self._best_score.on_unusual.gain_over(self._start_score.on_unusual)[0] > _BEYOND_LUCK
        if is_clear and not self._best_score.loses_to(self._start_score):
            return replace(self._best, trials=tuple(self._trials.values()), is_thrifty=self._is_thrifty)
        return replace(
            self._start,
            is_thrifty=self._is_thrifty,
            trials=tuple(
                replace(each, is_kept=False, objection="the whole gain may be chance")
                if each.is_kept and each.method not in (step.name for step in self._start.steps)
                else each
                for each in self._trials.values()
            ),
        )

    def _applied(self, step: Algorithm, base: Tuned) -> Tuned:
        """`base` itself, if the step finds nothing to do."""
        with _blamed_on(step.name):
            candidate, skipped = step.apply(base.candidate, self._context)
        if skipped:
            self._trials.setdefault(step.name, Trial(step.name, 0.0, False, skipped))
        return replace(base, candidate=candidate, steps=(*base.steps, step)) if candidate else base

    def _try(
        self,
        name: str,
        base: Tuned,
        steps: Sequence[Algorithm],
        fit: Fit,
        min_gain_db: float = 0.0,
        *,
        is_quick: bool = True,
        is_guess: bool = False,
    ) -> bool:
        _log.info("Trying %s", name)
        context, trial = self._context, base
        for step in steps:
            trial = self._applied(step, trial)
        if steps and trial is base:
            return False
        with _blamed_on(name):
            fitted, skipped = fit(trial.candidate, context.quick() if is_quick else context)
            score = self._scorer.score(fitted := fitted or trial.candidate)
        gain, error = score.gain_over(self._best_score)
        if min_gain_db == 0 and not is_guess and _outline(fitted) == _outline(self._best.fitted):
            # The methods mostly help, and often by less than a few samples can show. This one costs nothing.
            min_gain_db = -error
        is_forced = min_gain_db == -math.inf
        objection = None if is_forced else self._objection(fitted, score, gain - min_gain_db)
        if is_kept := objection is None:
            self._best, self._best_score = (
                Tuned(trial.candidate, fit, fitted, trial.steps, context.caution),
                score,
            )
        if is_forced:
            self._floor = score
        self._record(Trial(name, gain, is_kept, {} if steps else skipped, objection if gain > 0 else None))
        return is_kept

    def _objection(self, fitted: Candidate, score: Score, spare_gain: float) -> str | None:
        if spare_gain <= 0:
            return "too little gain"
        if score.loses_to(self._floor):
            return "worse on an output or on the unusual samples"
        if self._market == Market() or _outline(fitted) == _outline(self._best.fitted):
            return None
        before, after = (
            self._market.price(footprint_of(build(each))) for each in (self._best.fitted, fitted)
        )
        if after - before < amplitude(self._best_score.sqnr_db) - amplitude(score.sqnr_db):
            return None
        self._is_thrifty = True
        return "not worth its time or memory"

    def _record(self, trial: Trial) -> None:
        """A method that is tried again has one entry, with what it gained in all."""
        earlier = self._trials.get(trial.method, replace(trial, is_kept=False))
        if trial.is_kept or not earlier.is_kept:
            gain = trial.gain_db + earlier.gain_db * earlier.is_kept
            self._trials[trial.method] = replace(
                trial, gain_db=gain, skipped=trial.skipped or earlier.skipped
            )
