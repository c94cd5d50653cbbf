"""Gives up accuracy where it is worth less than the time and memory that it takes."""

import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quantizer._algorithms.algorithm import Algorithm
from quantizer._algorithms.candidate import build
from quantizer._algorithms.catalog import ALGORITHMS, ECONOMIES
from quantizer._algorithms.context import Context
from quantizer._algorithms.int4_layers import int4_layers
from quantizer._algorithms.layerwise import Fit
from quantizer._numerics import Array
from quantizer._tuning.prices import Market, footprint_of
from quantizer._tuning.scorer import HoldoutScorer, Score
from quantizer._tuning.tuner import Trial, Tuned

_log = logging.getLogger(__name__)
_WORTH_A_TRIAL = 3e-4  # A smaller saving would not buy a tenth of a decibel at 30 dB.
_INT4_ROUNDS = 3
_EVERY_FIT = sum(
    (fit for each in ALGORITHMS if isinstance(fit := each.apply, Fit) and not fit.adds_biases), Fit()
)


def trade(tuned: Tuned, context: Context, scorer: HoldoutScorer, market: Market) -> Tuned:
    """It comes after the methods, since noise that they remove would hide what an economy adds."""
    context = replace(context, caution=tuned.caution)
    taken, score = footprint_of(build(tuned.fitted)), None

    def economies() -> Iterator[Algorithm]:
        yield from ECONOMIES
        for _ in range(_INT4_ROUNDS):
            if market.budget.flash and taken.flash > market.budget.flash:
                yield int4_layers(taken.flash - market.budget.flash)

    for economy in economies():
        cheaper = economy.apply(tuned.candidate, context).candidate
        # The fitted layers take as much as refitted ones would, and tell the saving at once.
        preview = cheaper and economy.apply(tuned.fitted, context).candidate
        if not (cheaper and preview):
            continue
        less = footprint_of(build(preview))
        if (saving := market.price(taken) - market.price(less)) < _WORTH_A_TRIAL:
            continue
        _log.info("Trying %s", economy.name)
        score = score or scorer.score(tuned.fitted)
        # Coarser weights may need the corrections that the finer ones did without.
        options = [replace(tuned, fit=fit) for fit in dict.fromkeys([tuned.fit, tuned.fit + _EVERY_FIT])]
        options = [
            replace(each, candidate=cheaper, fitted=each.refitted(cheaper, context)) for each in options
        ]
        best, lower = max(
            ((each, scorer.score(each.fitted)) for each in options), key=lambda pair: pair[1].sqnr_db
        )
        if _loss(score, lower) < saving:
            trial = Trial(economy.name, lower.gain_over(score)[0], is_kept=True)
            tuned = replace(best, steps=(*best.steps, economy), trials=(*best.trials, trial), is_thrifty=True)
            taken, score = less, lower
    return tuned


def _loss(before: Score, after: Score) -> float:
    """In amplitude, for the output that loses most, on all samples or on the unusual ones."""
    pairs = [(before, after), *[(before.on_unusual, after.on_unusual)] * bool(before.is_unusual.any())]
    return max(float(_likely_losses(old.noise, new.noise).max(initial=0)) for old, new in pairs)


def _likely_losses(before: Array, after: Array) -> Array:
    """An economy hardly ever gains. So where the samples cannot tell, it loses by their standard error."""
    old, new = np.sqrt(before.mean(0)), np.sqrt(after.mean(0))
    if len(before) < 2:
        return np.asarray(new - old)
    shares = after / np.where(new > 0, 2 * new, 1) - before / np.where(old > 0, 2 * old, 1)
    error = shares.std(0, ddof=1) / np.sqrt(len(shares))
    # This is close to the mean of a normal distribution that is cut off at zero.
    return np.asarray(np.maximum(new - old, (new - old) / 2 + error))
