"""The main job: a float model and samples in, a verified int8 model out."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from quantizer._algorithms.candidate import Candidate
from quantizer._api.building import prepare, refuse_if_quantized
from quantizer._api.calibration import KEPT_SAMPLES, calibration_for, earlier_conventions, unused_data_options
from quantizer._api.checking import Check
from quantizer._api.comparison import Metric
from quantizer._api.data import open_samples
from quantizer._api.goals import Aim, spooled
from quantizer._api.model import ModelSource, load
from quantizer._api.recipes import RecipeSource, open_recipe
from quantizer._api.reference import reference_runner
from quantizer._api.result import Result
from quantizer._api.saved import StatisticsSource, open_statistics
from quantizer._api.settings import choose_settings, profile_files
from quantizer._api.status import status_line
from quantizer._api.summary import output_figures, page, type_counts
from quantizer._api.tuning import EFFORTS, Tuner
from quantizer._api.verdict import verdict_on, verdict_without_data
from quantizer._api.workers import Workers
from quantizer._calibration import RANGE_METHODS
from quantizer._data import Column, Columns, DataOptions, Preprocess, script_files
from quantizer._errors import AccuracyError, DataError, OptionError, check_choice
from quantizer._files import StrPath, check_destination, write_atomically
from quantizer._graph.garbage import collect_rarely, restoring_collector
from quantizer._numerics import DType
from quantizer._planning import (
    Plan,
    Settings,
    cut_masks,
    needs_data,
)
from quantizer._reporting import Report
from quantizer._reporting.report import Goal, MethodGain
from quantizer._runtime.control import has_state
from quantizer._tuning.holdout import split

_NO_RANGES = "--ranges has no effect, since this scheme leaves the activations in float"


@restoring_collector()
def quantize(
    model: ModelSource,
    calib: Any = None,
    *,
    stats: StatisticsSource | None = None,
    recipe: RecipeSource | None = None,
    scheme: str | None = None,
    target: StrPath | None = None,
    effort: str = "default",
    granularity: str | None = None,
    block_size: int | None = None,
    ranges: str | None = None,
    fallback: str | None = None,
    io_type: str | None = None,
    input_type: str | None = None,
    output_type: str | None = None,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    eval: Any = None,
    metric: Metric | None = None,
    label_offset: int = 0,
    save_recipe: StrPath | None = None,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    samples: int | None = None,
    resize: str | None = None,
    bgr: bool = False,
    preprocess: Preprocess | None = None,
    sample_rate: int | None = None,
    columns: Columns | None = None,
    label_column: Column | None = None,
    white_level: float | None = None,
    jobs: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    report: StrPath | None = None,
    progress: bool = False,
) -> Result:
    """Quantize a float model. The keywords mirror the flags of the `quantize` command.

    `model` is a path, the bytes of a .tflite file, or what `load` returns. `calib` is a path, an
    array, a dictionary of arrays, an iterable of samples, or a function that returns one.
    `stats`, from `calibrate` or its files, stand in for `calib` or add to it.
    `min_sqnr`, or `max_drop` on the data `eval`, has layers raised until that goal is met, as
    `result.report.goal` then tells. `metric(outputs, labels)` replaces top-1 accuracy for `max_drop`.
    Without a goal, an output that would be ruined is repaired, or else `AccuracyError` is raised.
    Nothing is printed unless `progress` is set: read `result.report` for warnings.
    """
    check_choice("effort", effort, EFFORTS)
    check_choice("ranges", ranges or "minmax", tuple(RANGE_METHODS))
    aim = Aim(min_sqnr, max_drop, eval, metric, label_offset)
    rules = open_recipe(recipe)
    workers = Workers(jobs, executor, scheduler)
    loaded = load(model)
    settings = choose_settings(
        model_format=loaded._graphs.format,
        scheme=scheme or rules.scheme,
        target=target,
        granularity=granularity or rules.granularity,
        block_size=block_size,
        fallback=fallback,
        io_type=io_type,
        input_type=input_type,
        output_type=output_type,
    )

    collect_rarely(loaded._graphs)
    refuse_if_quantized(loaded._graphs)
    saved = open_statistics(stats, loaded._graphs)
    graphs = prepare(loaded, settings)
    choices = rules.choices(loaded._graphs, graphs)
    needs_ranges = needs_data(settings, choices)
    if calib is None and not saved and needs_ranges:
        raise DataError(_why_data_is_needed(settings))
    reading = DataOptions(
        mean, std, samples, resize, bgr, preprocess, sample_rate, columns, label_column, white_level
    )
    interface = graphs.copy()  # The target may have fixed an open batch, and then batches must be cut up.
    opened = partial(open_samples, interface, skip_nonfinite=True)
    stream = None if calib is None else opened(calib, reading, earlier=earlier_conventions(saved))
    trial_stream = (
        None
        if eval is None
        else opened(
            eval, replace(reading, samples=None), with_labels=True, earlier=earlier_conventions(saved, stream)
        )
    )

    sources = [*loaded._sources, *rules.files, *(file for each in saved for file in each.files)]
    sources += [*profile_files(target), *script_files(preprocess)]
    sources += [file for each in (stream, trial_stream) if each for file in each.files]
    for path in filter(None, (report, save_recipe)):
        check_destination(path, sources)
    if report and save_recipe and Path(report).resolve() == Path(save_recipe).resolve():
        raise OptionError("report and save_recipe name the same file")
    if (report or aim.is_set) and stream is None and not any(each.samples for each in saved):
        raise DataError(f"{'--report' if report else 'a goal'} needs samples: give some with --calib")
    trials = spooled(trial_stream) if trial_stream else []
    gauge = aim.gauge(partial(reference_runner, loaded), [trials]) if trials else None

    found = calibration_for(
        graphs,
        stream,
        saved,
        ranges=ranges or "minmax",
        ranges_by_tensor=choices.ranges,
        needs_ranges=needs_ranges,
        workers=workers,
        keep=max(KEPT_SAMPLES[effort], KEPT_SAMPLES["default"] * aim.is_set),
        progress=progress,
    )
    plan = Plan(settings, found.observed, choices=choices)
    cut_masks(graphs, plan)
    check = Check(partial(reference_runner, loaded), split(found.samples, has_state=has_state(graphs)))
    with status_line(shown=progress) as say:
        tuner = Tuner(Candidate(graphs, plan), check, effort, has_ranges=bool(ranges), say=say)
        if aim.is_set and not gauge:
            # The held-out ones are unbiased, and all together are less at the mercy of one sample.
            is_split = tuner.uses_methods and not has_state(graphs)
            gauge = aim.gauge(check.open_reference, [check.parts.held_out] * is_split + [found.samples])
        tuning = tuner.run(gauge, is_replayable=bool(save_recipe))
    recipe_text = rules.text_with(tuning.raised, loaded._graphs, graphs) if save_recipe else ""
    plan, content = tuning.file.plan, tuning.file.content
    if settings.target.is_accelerator:
        from quantizer._api.simulation import fallbacks_of  # Only these targets need the simulator.

        plan.warnings += [
            f"left to the CPU: {line}" for line in fallbacks_of(tuning.file.model, settings.target)
        ]

    if found.samples:
        verdict = verdict_on(tuning, check, effort, has_ranges=bool(ranges))
    else:
        verdict = verdict_without_data(tuning, check, loaded._graphs, len(loaded._content))
    goal = gauge(tuning.file.runner()) if gauge else None
    summary = Report(
        scheme=settings.scheme.name,
        ranges=ranges or "minmax",
        effort=effort,
        samples=found.seen,
        ignored_files=found.ignored_files,
        normalization=found.normalization,
        float_bytes=len(loaded._content),
        quantized_bytes=len(content),
        **type_counts(tuning.file.model, plan),
        methods=[
            MethodGain(
                name=each.method, gain_db=each.gain_db and round(each.gain_db, 2), is_kept=each.is_kept
            )
            for each in tuning.methods
        ],
        goal=goal,
        checked_samples=verdict.samples,
        is_conclusive=verdict.is_conclusive,
        outputs=output_figures(verdict.figures),
        problems=[] if goal else verdict.problems,
        repairs=plan.repairs,
        warnings=[
            *found.warnings,
            *(
                f"in the evaluation data: {each}"
                for each in (trial_stream.warnings() if trial_stream else ())
            ),
            *(() if stream or trial_stream else unused_data_options(reading)),
            *([_NO_RANGES] if ranges and not needs_ranges else []),
            *plan.warnings,
            *tuning.warnings,
            *verdict.warnings,
            *([_missed(goal, settings)] if goal and not goal.is_met else []),
        ],
    )
    if report:
        write_atomically(report, page(loaded, content, check.samples, plan, summary).encode(), sources)
    if save_recipe:
        write_atomically(save_recipe, recipe_text.encode(), sources)
    result = Result(content, summary, sources)
    if summary.problems:
        raise AccuracyError(" ".join(f"{problem}." for problem in summary.problems), result)
    return result


def _why_data_is_needed(settings: Settings) -> str:
    remedy = "give some typical inputs with --calib (calib= in Python)"
    if not settings.scheme.needs_data:
        return f"the recipe needs calibration data: {remedy}"
    return (
        f"{settings.scheme.name} needs calibration data: {remedy}, "
        "or choose a scheme that needs none (dynamic, w8, w4 or fp16)"
    )


def _missed(goal: Goal, settings: Settings) -> str:
    message = f"the goal was not reached, and this is the best model found: {goal}"
    if settings.widest is not DType.FLOAT32:
        message += f"; the fallback allows nothing above {settings.widest}"
    if 8 in (settings.input_type.bits, settings.output_type.bits):
        message += "; 8-bit inputs and outputs add noise of their own (see --io-type)"
    return message
