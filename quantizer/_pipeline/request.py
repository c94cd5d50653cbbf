"""What `quantize` was asked for, and the data that it was given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from quantizer._calibration.trained import trained_ranges
from quantizer._data import DataOptions, SampleStream, script_files
from quantizer._errors import DataError
from quantizer._evaluation.detection.naming import TaskChoice
from quantizer._files import StrPath, check_destination
from quantizer._graph import Model, Tensor
from quantizer._numerics.statistics import Observed
from quantizer._parallel.workers import Workers
from quantizer._pipeline.gathering import (
    KEPT_SAMPLES,
    earlier_conventions,
    earlier_pairs,
)
from quantizer._pipeline.goals import Aim
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.recipes import Recipe
from quantizer._pipeline.samples import open_samples
from quantizer._pipeline.saved import Saved
from quantizer._planning import Settings
from quantizer._text import shorten
from quantizer._tuning.prices import Budget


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

    @property
    def kept_samples(self) -> int:
        return max(KEPT_SAMPLES[self.effort], KEPT_SAMPLES["default"] * self.aim.is_set)


@dataclass(frozen=True)
class Inputs:
    calib: SampleStream | None
    eval: SampleStream | None
    files: list[Path]  # No output may replace them.
    other_models: list[str]  # In the model's bundle.


def open_inputs(
    original: ModelFile, module: Model, calib: Any, saved: Sequence[Saved], request: Request
) -> Inputs:
    """Refuses at once what would otherwise fail after the work."""
    reading, aim = original.reading(request.reading), request.aim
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
    return Inputs(stream, labelled, files, original.bundle.other_models if original.bundle else [])


def ranges_without_data(module: Model, settings: Settings) -> dict[Tensor, Observed]:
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
