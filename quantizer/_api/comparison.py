"""Comparing quantized models with their float model."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

from numpy.typing import ArrayLike

from quantizer._api.model import ModelSource, open_model
from quantizer._data import Column, Columns, DataOptions, Preprocess, State, TokenizerSource
from quantizer._errors import OptionError
from quantizer._evaluation.detection.detectors import Decoder
from quantizer._evaluation.detection.naming import TaskChoice
from quantizer._files import StrPath
from quantizer._parallel.workers import Workers
from quantizer._pipeline import compare as pipeline
from quantizer._pipeline.compare import ComparisonJob, Metric, default_device
from quantizer._pipeline.progress import showing_progress
from quantizer._pipeline.settings import profile_files
from quantizer._reporting.comparison import Comparison
from quantizer._runtime import choose_device


def compare(
    float_model: ModelSource,
    quantized_model: ModelSource | Sequence[ModelSource],
    data: Any,
    *,
    device: StrPath | None = None,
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
    label_offset: int = 0,
    task: str | None = None,
    decoder: Decoder | None = None,
    metric: Metric | None = None,
    layers: bool = True,
    jobs: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    report: StrPath | None = None,
    progress: bool = False,
) -> Comparison:
    """Compare one or several quantized models, from any tool, with their float model.

    `data` takes the same forms as `calib`, and is streamed. `metric(outputs, labels)` is called once
    for each model, with a dictionary of real values and a label for each sample; only then are all
    outputs kept. `layers=False` leaves out the search for where the loss arises. `jobs`,
    `executor` and `scheduler` spread the samples over workers, which changes no figure.
    `task` says what the model is for, where its graph does not. `decoder(outputs)` gives a detector's boxes.
    `device` is by default `cpu`, or `litert` for a language model.
    `report` names a file for the page that `to_html` gives.
    """
    choose_device(device or "cpu")  # Refuses an unknown one before any work is done.
    workers = Workers(jobs, executor, scheduler)
    sources = quantized_model if isinstance(quantized_model, list | tuple) else [quantized_model]
    if not sources:
        raise OptionError("compare needs at least one quantized model")
    reference, candidates = open_model(float_model), list(map(open_model, sources))  # type: ignore[arg-type]
    device = device or default_device(reference)
    reading = DataOptions(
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
    )
    job = ComparisonJob(
        reference, candidates, str(device), label_offset, metric, layers, workers, TaskChoice(task, decoder)
    )
    with showing_progress(progress):
        return pipeline.compare(job, data, reading, report, profile_files(device))
