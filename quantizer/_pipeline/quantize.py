"""The main action: a float model and samples in, a verified and judged file out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from quantizer._algorithms.candidate import Built, Candidate
from quantizer._evaluation import Runner
from quantizer._evaluation.divergence import steadied
from quantizer._evaluation.tasks.choosing import task_of
from quantizer._files import write_atomically
from quantizer._graph import Model
from quantizer._notices import logged
from quantizer._passes.recurrent import unrolling_notices
from quantizer._pipeline.budget import estimates_of, limits_of, missed_limits
from quantizer._pipeline.checking import Check
from quantizer._pipeline.default_scheme import with_fastest_scheme
from quantizer._pipeline.gathering import (
    Calibration,
    calibration_for,
    earlier_pairs,
)
from quantizer._pipeline.goals import spooled
from quantizer._pipeline.loading import ModelFile, reference_runner
from quantizer._pipeline.preparation import prepare
from quantizer._pipeline.request import Inputs, Request, open_inputs, ranges_without_data
from quantizer._pipeline.saved import Saved
from quantizer._pipeline.state import Pairing, set_state
from quantizer._pipeline.summary import page, report_on
from quantizer._pipeline.task_libraries import suit_task_libraries
from quantizer._pipeline.tuning import Tuner, Tuning
from quantizer._pipeline.verdict import verdict_on, verdict_without_data
from quantizer._pipeline.warnings import missed_goal, warnings_on
from quantizer._planning import Plan, cut_masks, even_out_variances, lower_counts, needs_data
from quantizer._recipes import Choices
from quantizer._reporting import Report
from quantizer._runtime.control import has_state
from quantizer._tuning.holdout import split
from quantizer._tuning.prices import Market, footprint_of


def quantize(
    original: ModelFile, calib: Any, saved: Sequence[Saved], request: Request
) -> tuple[Built, Report, list[Path]]:
    """Also gives the files that were read."""
    request = with_fastest_scheme(original.module, request)
    settings, aim, effort, has_ranges = request.settings, request.aim, request.effort, bool(request.ranges)
    module = prepare(original, settings)
    choices = request.recipe.choices(original.module, module)
    lacks_data = calib is None and not saved and needs_data(settings, choices)
    trained = ranges_without_data(module, settings) if lacks_data else None
    inputs = open_inputs(original, module, calib, saved, request)
    open_reference = partial(reference_runner, original, task=request.task)
    gauge = aim.gauge(open_reference, [spooled(inputs.eval)]) if inputs.eval else None

    calibration = _calibrate(module, choices, inputs, saved, request)
    plan = Plan(settings, trained or calibration.observed, choices=choices)
    suit_task_libraries(module, plan)
    cut_masks(module, plan)
    lower_counts(module, plan)
    even_out_variances(module, plan)
    check, unsteady = _check_on(calibration, module, open_reference, saved, request)

    market = Market(settings.target.prices, request.budget, len(original.content))
    tuner = Tuner(Candidate(module, plan), check, effort, market, has_ranges=has_ranges)
    if aim.is_set and not gauge:
        gauge = aim.gauge(open_reference, tuner.sample_sets)
    tuning = tuner.run(gauge, is_replayable=bool(request.save_recipe))

    if calibration.samples:
        are_all_kept = _are_all_kept(saved, request)
        verdict = verdict_on(tuning, check, effort, has_ranges=has_ranges, are_all_kept=are_all_kept)
    else:
        verdict = verdict_without_data(tuning, check, original)
    goal = gauge(tuning.file.runner()) if gauge else None
    limits = limits_of(request.budget, taken := footprint_of(tuning.file))
    has_traded = tuner.uses_methods and settings.scheme.needs_data
    warnings = [
        *calibration.warnings,
        *unsteady,
        *warnings_on(request, inputs, tuning.file),
        *tuning.warnings,
        *unrolling_notices(original.module, module),
        *verdict.warnings,
        *missed_goal(goal, settings),
        *missed_limits(
            limits, has_traded=has_traded, is_too_tight=tuning.is_too_tight, has_recipe=bool(choices.types)
        ),
    ]
    report = report_on(original, calibration, tuning, verdict, effort, request.ranges, goal, logged(warnings))
    report = replace(report, estimates=estimates_of(module, taken, settings.target), limits=limits)
    _write_extras(original, module, tuning, check, report, request)
    return tuning.file, report, inputs.files


def _calibrate(
    module: Model, choices: Choices, inputs: Inputs, saved: Sequence[Saved], request: Request
) -> Calibration:
    """It also settles which outputs come back as inputs, since the data can tell."""
    calibration = calibration_for(
        module,
        inputs.calib,
        saved,
        ranges=request.ranges or "minmax",
        ranges_by_tensor=choices.ranges,
        needs_ranges=needs_data(request.settings, choices) and bool(inputs.calib or saved),
        workers=request.workers,
        keep=request.kept_samples,
    )
    set_state(module, Pairing(module, request.reading.state_names, earlier_pairs(saved, inputs.calib)).pairs)
    return calibration


def _check_on(
    calibration: Calibration,
    module: Model,
    open_reference: Callable[[], Runner],
    saved: Sequence[Saved],
    request: Request,
) -> tuple[Check, Sequence[str]]:
    """With a warning if the float model's own state is unsteady."""
    if request.task.name and calibration.samples:
        task_of(open_reference(), calibration.samples[0])  # Refuses one that does not fit, before the work.
    saw_more = len(calibration.samples) >= request.kept_samples or not _are_all_kept(saved, request)
    samples, unsteady = steadied(open_reference, calibration.samples)
    return Check(open_reference, split(samples, has_state=has_state(module), saw_more=saw_more)), unsteady


def _are_all_kept(saved: Sequence[Saved], request: Request) -> bool:
    return not any(each.summary.lacks_samples(request.kept_samples) for each in saved)


def _write_extras(
    original: ModelFile, module: Model, tuning: Tuning, check: Check, report: Report, request: Request
) -> None:
    if request.report:
        html = page(original, tuning.file, check.samples, report, request.task)
        write_atomically(request.report, html.encode())
    if request.save_recipe:
        recipe = request.recipe.text_with(tuning.raised, original.module, module)
        write_atomically(request.save_recipe, recipe.encode())
