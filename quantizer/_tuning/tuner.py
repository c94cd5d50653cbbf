"""Tries the accuracy methods in turn, and keeps those that help on samples they were not fitted on."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Caution, Context
from quantizer._algorithms.cross_layer_equalization import equalize
from quantizer._algorithms.gated_activations import open_gates
from quantizer._algorithms.layerwise import Fit, fit_layers
from quantizer._algorithms.mse_clipping import clip_ranges
from quantizer._algorithms.pool_scales import free_pools
from quantizer._algorithms.range_headroom import add_headroom
from quantizer._algorithms.residual_streams import raise_residuals
from quantizer._algorithms.smoothquant import open_borders
from quantizer._errors import ModelError
from quantizer._tuning.scorer import HoldoutScorer

Method = Callable[[Candidate, Context], Candidate | None]  # None if it finds nothing to do.

BIASES, POOLS, RESIDUALS = "bias correction", "pool scales", "residual streams"
EQUALIZATION, GATES, OUTLIERS = "channel equalization", "gated activations", "outlier migration"
RANGES, REFIT, ROUNDING = "ranges by error", "weight refit", "error-feedback rounding"
ROOM, RETRIES = "room for unseen values", "other strengths"
METHODS = (ROOM, BIASES, POOLS, RESIDUALS, EQUALIZATION, GATES, OUTLIERS, RANGES, REFIT, ROUNDING)

_QUICK_SAMPLES = 16
_WORTH_AN_OPERATOR = 0.5  # In dB. A method that adds operators makes the model slower.
_BEYOND_LUCK = 4.0  # In dB, on a handful of samples.
_OTHER_STRENGTHS = {"headroom": (0.25, 4.0), "clipping": (0.125, 8.0), "damping": (0.2, 5.0)}  # Factors.


@dataclass(frozen=True)
class Trial:
    method: str
    gain_db: float | None  # None if it gave no valid model.
    is_kept: bool


@dataclass(frozen=True)
class Tuned:
    candidate: Candidate  # Equal to the float model, but for rounding.
    fit: Fit  # What turned it into `fitted`, and would again after a change of precision.
    fitted: Candidate
    steps: tuple[Method, ...] = ()  # What made `candidate`.
    caution: Caution = field(default_factory=Caution)
    trials: tuple[Trial, ...] = ()

    def repeated(self, start: Candidate, context: Context, *, fits: bool = True) -> "Tuned":
        """The same choices, with other ranges or samples."""
        context = replace(context, caution=self.caution)
        candidate = _applied(self.steps, start, context) or start
        return replace(
            self, candidate=candidate, fitted=fit_layers(candidate, context, self.fit) if fits else candidate
        )


def _applied(steps: Sequence[Method], start: Candidate, context: Context) -> Candidate | None:
    """None if no step finds anything to do."""
    candidate = start
    for step in steps:
        candidate = step(candidate, context) or candidate
    return None if candidate is start else candidate


def tune(
    candidate: Candidate,
    context: Context,
    scorer: HoldoutScorer,
    methods: Collection[str],
    *,
    is_thorough: bool,
    announce: Callable[[str], None],
) -> Tuned:
    tuner = _Tuner(candidate, context, scorer, methods, announce)
    tuner.run(is_thorough)
    return tuner.result()


class _Tuner:
    def __init__(
        self,
        candidate: Candidate,
        context: Context,
        scorer: HoldoutScorer,
        methods: Collection[str],
        announce: Callable[[str], None],
    ) -> None:
        self._context, self._methods, self._announce = context, methods, announce
        self._scorer = scorer
        self._start = self._best = Tuned(candidate, Fit(), candidate)
        self._start_score = self._best_score = self._scorer.score(candidate)
        self._floor = self._start_score  # No method may take an output below this.
        self._trials: list[Trial] = []

    def run(self, is_thorough: bool) -> None:
        self._try_method(ROOM, add_headroom, -math.inf)
        self._floor = self._best_score
        # The biases come first, and are corrected anew in every trial: their error would hide all others.
        if BIASES in self._methods:
            self._try(BIASES, self._best, [], Fit(biases=True))
        self._try_method(POOLS, free_pools)
        self._try_method(RESIDUALS, raise_residuals, _WORTH_AN_OPERATOR)

        uneven = self._best
        self._try_method(EQUALIZATION, equalize)
        for name, opener in ((GATES, open_gates), (OUTLIERS, self._open_borders)):
            opened = None
            if name in self._methods:
                with self._guarded(name):
                    opened = opener(uneven.candidate, self._context)
            if opened:
                base = replace(uneven, candidate=opened, steps=(*uneven.steps, opener))
                uneven = base if self._try(name, base, [equalize], margin=_WORTH_AN_OPERATOR) else uneven
        self._try_method(RANGES, clip_ranges)

        for name, fit in self._full_fits(is_thorough):
            self._try(name, self._best, [], fit, is_quick=False)
        if is_thorough:
            self._try_other_strengths(uneven)

    def result(self) -> Tuned:
        """Of several trials, one wins by luck alone. So the whole gain must be larger than its error."""
        gain, error = self._best_score.gain_over(self._start_score)
        # With few samples the error is itself uncertain.
        is_clear = gain > error * (1 + 2 / max(len(self._scorer.samples) - 1, 1))
        if self._context.has_rare_events:  # They are too few for that test, and may be what matters most.
            is_clear &= self._best_score.on_unusual.gain_over(self._start_score.on_unusual)[0] > _BEYOND_LUCK
        if is_clear and not self._best_score.loses_to(self._start_score):
            return replace(self._best, trials=tuple(self._trials))
        return replace(self._start, trials=tuple(replace(trial, is_kept=False) for trial in self._trials))

    def _open_borders(self, candidate: Candidate, context: Context) -> Candidate | None:
        """A float residual stream may only pay once the layers that write to it have lost their outliers."""
        raised = raise_residuals(candidate, context) if RESIDUALS in self._methods else None
        return open_borders(raised or candidate, context)

    def _full_fits(self, is_thorough: bool) -> Iterator[tuple[str, Fit]]:
        """New weights shift a layer's mean, so they come with a new bias even if that did not help alone."""
        biases, refits, rounds = (name in self._methods for name in (BIASES, REFIT, ROUNDING))
        if refits and rounds and not is_thorough:
            yield f"{REFIT} and {ROUNDING}", Fit(biases, refit=True, rounding=True)
            refits, rounds = not self._best.fit.refit, False
        if refits:
            yield REFIT, Fit(biases, refit=True)
        if rounds:
            yield ROUNDING, Fit(biases, self._best.fit.refit, rounding=True)
        if self._best.fit == Fit(biases=True) and len(self._context.samples) > _QUICK_SAMPLES:
            yield BIASES, self._best.fit

    def _try_other_strengths(self, uneven: Tuned) -> None:
        kept = {trial.method for trial in self._trials if trial.is_kept}
        steps: list[Method] = [equalize] if kept & {EQUALIZATION, GATES, OUTLIERS} else []
        steps += [clip_ranges] if RANGES in self._methods else []
        for name, factors in _OTHER_STRENGTHS.items():
            for factor in factors:
                before = self._context
                caution = replace(before.caution, **{name: getattr(Caution(), name) * factor})
                self._context = replace(before, caution=caution)
                if self._try(RETRIES, uneven, steps, is_quick=False):
                    break
                self._context = before

    def _try_method(self, name: str, method: Method, margin: float = 0.0) -> None:
        if name in self._methods:
            self._try(name, self._best, [method], margin=margin)

    def _try(
        self,
        name: str,
        base: Tuned,
        steps: Sequence[Method],
        fit: Fit | None = None,
        margin: float = 0.0,
        *,
        is_quick: bool = True,
    ) -> bool:
        self._announce(name)
        context, fit = self._context, fit or self._best.fit
        with self._guarded(name):
            if (candidate := _applied(steps, base.candidate, context) if steps else base.candidate) is None:
                return False
            fitted = fit_layers(candidate, context, fit, _QUICK_SAMPLES if is_quick else None)
            score = self._scorer.score(fitted)
            gain, _ = score.gain_over(self._best_score)
            is_kept = gain > margin and (name == ROOM or not score.loses_to(self._floor))
            if is_kept:
                self._best = Tuned(candidate, fit, fitted, (*base.steps, *steps), context.caution)
                self._best_score = score
            self._record(Trial(name, gain, is_kept))
            return is_kept
        return False

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """A graph that one method cannot handle still gets the others. The summary names the one."""
        try:
            yield
        except (ModelError, ValueError, LookupError):
            self._record(Trial(name, None, is_kept=False))

    def _record(self, trial: Trial) -> None:
        """A method that is tried again has one entry, with what it gained in all."""
        at = next((at for at, each in enumerate(self._trials) if each.method == trial.method), None)
        if at is None:
            self._trials.append(trial)
        elif trial.is_kept:
            earlier = self._trials[at]
            total = (trial.gain_db or 0) + (earlier.gain_db or 0) * earlier.is_kept
            self._trials[at] = replace(trial, gain_db=total)
