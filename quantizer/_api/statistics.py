"""Calibrating once, for every later choice of range method, scheme, target and fallback."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from numbers import Integral
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from quantizer._api.model import ModelSource, open_model
from quantizer._calibration.summary import Summary
from quantizer._data import Column, Columns, DataOptions, Preprocess, State, TokenizerSource
from quantizer._errors import OptionError
from quantizer._files import StrPath, write_atomically
from quantizer._parallel.workers import Workers
from quantizer._pipeline import calibrate as pipeline
from quantizer._pipeline.gathering import KEPT_SAMPLES
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.preparation import refuse_if_quantized
from quantizer._pipeline.progress import showing_progress
from quantizer._pipeline.saved import Saved
from quantizer._pipeline.settings import default_target, profile_files
from quantizer._targets import load_target


class Statistics:
    """What `calibrate` learns from samples, and some of the samples themselves. Pass it as `stats=`."""

    def __init__(self, summary: Summary, sources: Sequence[Path], warnings: list[str]) -> None:
        self._summary, self._sources = summary, [path.absolute() for path in sources]
        self.samples: int = summary.seen
        self.kept_samples: int = sum(sample.size for sample in summary.samples)
        self.normalization: list[str] = list(summary.normalization)
        self.warnings: list[str] = warnings

    def save(self, path: StrPath) -> None:
        """Write atomically. Refuses to replace the model or the data."""
        from quantizer._calibration.storage import summary_bytes

        write_atomically(path, summary_bytes(self._summary), self._sources)


StatisticsSource = StrPath | Statistics | Sequence[StrPath | Statistics]


def open_statistics(sources: StatisticsSource | None, model: ModelFile) -> list[Saved]:
    def opened(source: object) -> Saved:
        if isinstance(source, Statistics):
            return Saved(source._summary, "the statistics", source._sources, model.module)
        if not isinstance(source, str | os.PathLike):
            raise OptionError(f"stats come as paths or from `calibrate`, not as {type(source).__name__}")
        from quantizer._calibration.storage import read_summary

        return Saved(read_summary(Path(source)), str(source), [Path(source)], model.module)

    return list(
        map(opened, () if sources is None else sources if isinstance(sources, list | tuple) else [sources])
    )


def calibrate(
    model: ModelSource,
    calib: Any = None,
    *,
    stats: StatisticsSource | None = None,
    keep: int = KEPT_SAMPLES["default"],
    target: StrPath | None = None,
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
    progress: bool = False,
) -> Statistics:
    """Run a float model on samples, and gather what `quantize(model, stats=...)` needs in place of them.

    The result holds up to `keep` of the samples themselves, for the accuracy methods. Pass `keep=0` if
    the data must not be passed on. Earlier `stats` are merged in. The result serves every target.
    `target` names the one target or profile whose rewrites are to be measured on all samples.
    """
    workers = Workers(jobs, executor, scheduler)
    if not isinstance(keep, Integral) or keep < 0:
        raise OptionError(f"keep must be a whole number of at least 0, not {keep!r}")
    original = open_model(model)
    refuse_if_quantized(original.module, load_target(target or default_target(original.module.format)))
    saved = open_statistics(stats, original)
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
    with showing_progress(progress):
        summary, inputs, warnings = pipeline.calibrate(
            original, calib, saved, reading, int(keep), target, workers
        )
    return Statistics(summary, [*inputs, *profile_files(target)], warnings)
