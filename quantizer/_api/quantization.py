"""Quantizing."""

from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from quantizer._api.model import ModelSource, open_model
from quantizer._api.result import Result
from quantizer._api.statistics import StatisticsSource, open_statistics
from quantizer._calibration import RANGE_METHODS
from quantizer._data import Column, Columns, DataOptions, Preprocess, State, TokenizerSource
from quantizer._errors import AccuracyError, OptionError, check_choice
from quantizer._evaluation.detection.detectors import Decoder
from quantizer._evaluation.detection.naming import TaskChoice
from quantizer._files import StrPath
from quantizer._graph.garbage import collect_rarely, restoring_collector
from quantizer._parallel.blas import serial_blas
from quantizer._parallel.workers import Workers
from quantizer._pipeline import quantize as pipeline
from quantizer._pipeline.budget import choose_budget
from quantizer._pipeline.compare import Metric
from quantizer._pipeline.goals import Aim
from quantizer._pipeline.preparation import refuse_if_quantized
from quantizer._pipeline.progress import showing_progress
from quantizer._pipeline.recipes import RecipeSource, open_recipe
from quantizer._pipeline.request import Request
from quantizer._pipeline.settings import choose_settings, profile_files
from quantizer._pipeline.tuning import EFFORTS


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
    max_ram: int | str | None = None,
    max_flash: int | str | None = None,
    eval: Any = None,
    metric: Metric | None = None,
    label_offset: int = 0,
    task: str | None = None,
    decoder: Decoder | None = None,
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
    state: State | None = None,
    tokenizer: TokenizerSource | None = None,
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
    `state` maps each output that is a state to the input that it feeds, where that cannot be worked out.
    `tokenizer` turns text into tokens: a name on Hugging Face's hub, a file, or a tokenizer object.
    `min_sqnr`, or `max_drop` on the data `eval`, has layers raised until that goal is met, as
    `result.report.goal` then tells. `metric(outputs, labels)` replaces top-1 accuracy for `max_drop`.
    `task` says what the model is for, where its graph does not. `decoder(outputs)` gives a detector's boxes.
    `max_ram` and `max_flash`, in bytes, have accuracy traded for memory, as `result.report.limits` tells.
    Without a goal, an output that would be ruined is repaired, or else `AccuracyError` is raised.
    Nothing is printed unless `progress` is set: read `result.report` for warnings.
    """
    check_choice("effort", effort, EFFORTS)
    check_choice("ranges", ranges or "minmax", tuple(RANGE_METHODS))
    aim = Aim(min_sqnr, max_drop, eval, metric, label_offset)
    rules = open_recipe(recipe)
    workers = Workers(jobs, executor, scheduler)
    original = open_model(model)
    settings = choose_settings(
        model_format=original.module.format,
        scheme=scheme or rules.scheme,
        target=target,
        granularity=granularity or rules.granularity,
        block_size=block_size,
        fallback=fallback,
        io_type=io_type,
        input_type=input_type,
        output_type=output_type,
    )
    if report and save_recipe and Path(report).resolve() == Path(save_recipe).resolve():
        raise OptionError("report and save_recipe name the same file")
    request = Request(
        settings=settings,
        recipe=rules,
        effort=effort,
        ranges=ranges,
        aim=aim,
        budget=choose_budget(original.module, settings.target, max_ram, max_flash),
        task=TaskChoice(task, decoder),
        reading=DataOptions(
            mean,
            std,
            samples,
            resize,
            bgr,
            preprocess,
            sample_rate,
            columns,
            label_column,
            white_level,
            state,
            tokenizer,
        ),
        workers=workers,
        report=report,
        save_recipe=save_recipe,
        profiles=profile_files(target),
    )
    collect_rarely(original.module)
    refuse_if_quantized(original.module, settings.target)
    with showing_progress(progress), serial_blas(original.module):
        file, summary, inputs = pipeline.quantize(original, calib, open_statistics(stats, original), request)
    result = Result(file.content, summary, inputs, original.bundle)
    if summary.problems:
        raise AccuracyError(" ".join(f"{problem}." for problem in summary.problems), result)
    return result
