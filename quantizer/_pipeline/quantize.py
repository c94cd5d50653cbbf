"""The main action: a float model and samples in, a verified and judged file out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from quantizer._algorithms.candidate import Built, Candidate
from quantizer._calibration.trained import trained_ranges
from quantizer._data import DataOptions, SampleStream, script_files
from quantizer._errors import DataError
from quantizer._evaluation.detection.naming import TaskChoice
from quantizer._evaluation.divergence import steadied
from quantizer._evaluation.tasks.choosing import task_of
from quantizer._files import StrPath, check_destination, write_atomically
from quantizer._graph import Model, Tensor
from quantizer._notices import Notice, logged
from quantizer._numerics import DType
from quantizer._numerics.statistics import Observed
from quantizer._parallel.workers import Workers
from quantizer._passes.recurrent import unrolling_notices
from quantizer._pipeline.budget import estimates_of, limits_of, missed_limits
from quantizer._pipeline.checking import Check
from quantizer._pipeline.gathering import (
    KEPT_SAMPLES,
    calibration_for,
    earlier_conventions,
    earlier_pairs,
    unused_data_options,
)
from quantizer._pipeline.goals import Aim, spooled
from quantizer._pipeline.loading import ModelFile, reference_runner
from quantizer._pipeline.preparation import prepare
from quantizer._pipeline.recipes import Recipe
from quantizer._pipeline.samples import open_samples
from quantizer._pipeline.saved import Saved
from quantizer._pipeline.state import Pairing, set_state
from quantizer._pipeline.summary import page, report_on
from quantizer._pipeline.task_libraries import suit_task_libraries
from quantizer._pipeline.tuning import Tuner
from quantizer._pipeline.verdict import verdict_on, verdict_without_data
from quantizer._planning import Plan, Settings, cut_masks, needs_data
from quantizer._reporting import Report
from quantizer._reporting.report import Goal
from quantizer._runtime.control import has_state
from quantizer._text import shorten
from quantizer._tuning.holdout import split
from quantizer._tuning.prices import Budget, Market, footprint_of


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that the user asked for, checked."""

    settings: Settings
    recipe: Recipe
    effort: str
    ranges: str | None
    aim: Aim
    budget: Budget
    task: TaskChoice
    reading: DataOptions
    workers: Workers
    report: StrPath | None
    save_recipe: StrPath | None
    profiles: list[Path]


@dataclass(frozen=True)
class _Inputs:
    calib: SampleStream | None
    eval: SampleStream | None
    files: list[Path]  # No output may replace them.


def quantize(
    original: ModelFile, calib: Any, saved: Sequence[Saved], request: Request
) -> tuple[Built, Report, list[Path]]:
    """Also gives the files that were read."""
    settings, aim, effort, has_ranges = request.settings, request.aim, request.effort, bool(request.ranges)
    module = prepare(original, settings)
    choices = request.recipe.choices(original.module, module)
    needs_ranges, trained = needs_data(settings, choices), None
    if needs_ranges and calib is None and not saved:
        needs_ranges, trained = False, _ranges_without_data(module, settings)
    inputs = _open_inputs(original, module, calib, saved, request)
    open_reference = partial(reference_runner, original, task=request.task)
    gauge = aim.gauge(open_reference, [spooled(inputs.eval)]) if inputs.eval else None

    keep = max(KEPT_SAMPLES[effort], KEPT_SAMPLES["default"] * aim.is_set)
    calibration = calibration_for(
        module,
        inputs.calib,
        saved,
        ranges=request.ranges or "minmax",
        ranges_by_tensor=choices.ranges,
        needs_ranges=needs_ranges,
        workers=request.workers,
        keep=keep,
    )
    if request.task.name and calibration.samples:
        task_of(open_reference(), calibration.samples[0])  # Refuses one that does not fit, before the work.
    set_state(module, Pairing(module, request.reading.state_names, earlier_pairs(saved, inputs.calib)).pairs)
    plan = Plan(settings, trained or calibration.observed, choices=choices)
    suit_task_libraries(module, plan)
    cut_masks(module, plan)

    are_all_kept = not any(each.summary.lacks_samples(keep) for each in saved)
    saw_more = len(calibration.samples) >= keep or not are_all_kept
    samples, unsteady = steadied(open_reference, calibration.samples)
    check = Check(open_reference, split(samples, has_state=has_state(module), saw_more=saw_more))
    market = Market(settings.target.prices, request.budget, len(original.content))
    tuner = Tuner(Candidate(module, plan), check, effort, market, has_ranges=has_ranges)
    if aim.is_set and not gauge:
        gauge = aim.gauge(open_reference, tuner.sample_sets)
    tuning = tuner.run(gauge, is_replayable=bool(request.save_recipe))

    if calibration.samples:
        verdict = verdict_on(tuning, check, effort, has_ranges=has_ranges, are_all_kept=are_all_kept)
    else:
        verdict = verdict_without_data(tuning, check, original)
    goal = gauge(tuning.file.runner()) if gauge else None
    warnings = [*calibration.warnings, *unsteady, *_warnings(request, inputs, tuning.file), *tuning.warnings]
    limits = limits_of(request.budget, taken := footprint_of(tuning.file))
    has_traded = tuner.uses_methods and settings.scheme.needs_data
    over = missed_limits(limits, has_traded=has_traded, is_too_tight=tuning.is_too_tight)
    warnings += unrolling_notices(original.module, module)
    warnings = logged([*warnings, *verdict.warnings, *_missed(goal, settings), *over])
    report = report_on(original, calibration, tuning, verdict, effort, request.ranges, goal, warnings)
    report = replace(report, estimates=estimates_of(module, taken, settings.target), limits=limits)

    if request.report:
        write_atomically(
            request.report, page(original, tuning.file, check.samples, report, request.task).encode()
        )
    if request.save_recipe:
        recipe = request.recipe.text_with(tuning.raised, original.module, module)
        write_atomically(request.save_recipe, recipe.encode())
    return tuning.file, report, inputs.files


def _open_inputs(
    original: ModelFile,
    module: Model,
    calib: Any,
    saved: Sequence[Saved],
    request: Request,
) -> _Inputs:
    """Refuses at once what would otherwise fail after the work."""
    reading, aim = request.reading, request.aim
    # For the prepared model, since the target may have fixed an open batch, and then batches must be cut up.
    opened = partial(open_samples, module.copy(), skip_nonfinite=True, pairs=earlier_pairs(saved))
    stream = None if calib is None else opened(calib, reading, earlier=earlier_conventions(saved))
    labelled = None
    if aim.data is not None:
        earlier = earlier_conventions(saved, stream)
        labelled = opened(aim.data, replace(reading, samples=None), with_labels=True, earlier=earlier)

    files = [*original.sources, *request.recipe.files, *request.profiles, *script_files(reading.preprocess)]
    files += [file for each in (*saved, stream, labelled) if each for file in each.files]
    for path in filter(None, (request.report, request.save_recipe)):
        check_destination(path, files)
    if (request.report or aim.is_set) and stream is None and not any(each.samples for each in saved):
        raise DataError(f"{'--report' if request.report else 'a goal'} needs samples: give some with --calib")
    return _Inputs(stream, labelled, files)


def _ranges_without_data(module: Model, settings: Settings) -> dict[Tensor, Observed]:
    trained, lacking = trained_ranges(module)
    is_trained = any(node.op == "QUANTIZE" for node in module.nodes())
    if is_trained and not lacking:
        return trained
    remedy = "give some typical inputs with --calib (calib= in Python)"
    if not settings.scheme.needs_data:
        raise DataError(f"the recipe needs calibration data: {remedy}")
    if is_trained:
        more = f" and {len(lacking) - 1} more" * (len(lacking) > 1)
        raise DataError(f"the model holds no range for tensor {shorten(lacking[0].name)!r}{more}: {remedy}")
    raise DataError(
        f"{settings.scheme.name} needs calibration data: {remedy}, "
        "or choose a scheme that needs none (dynamic, w8, w4 or fp16)"
    )


def _warnings(request: Request, inputs: _Inputs, file: Built) -> Iterator[str]:
    if inputs.eval:
        yield from (Notice(each.code, f"in the evaluation data: {each}") for each in inputs.eval.warnings())
    elif not inputs.calib:
        yield from unused_data_options(request.reading)
    if request.ranges and not file.plan.needs_data:
        yield Notice(
            "unused-option", "--ranges has no effect, since this scheme leaves the activations in float"
        )
    yield from file.plan.warnings
    if (target := request.settings.target).is_accelerator:
        from quantizer._pipeline.simulate import fallbacks_of  # Only these targets need the simulator.

        yield from (
            Notice("left-to-cpu", f"left to the CPU: {line}") for line in fallbacks_of(file.model, target)
        )


def _missed(goal: Goal | None, settings: Settings) -> list[Notice]:
    if goal is None or goal.is_met:
        return []
    message = f"the goal was not reached, and this is the best model found: {goal}"
    if settings.widest is not DType.FLOAT32:
        message += f"; the fallback allows nothing above {settings.widest}"
    if 8 in (settings.input_type.bits, settings.output_type.bits):
        message += "; 8-bit inputs and outputs add noise of their own (see --io-type)"
    return [Notice("goal-missed", message)]
