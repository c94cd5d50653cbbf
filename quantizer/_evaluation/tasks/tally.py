"""The figures of a task for a float model and its quantized models, from samples that come one by one."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from quantizer._data import Sample
from quantizer._data.images import image_layout
from quantizer._data.photos import UnfitLabelsError
from quantizer._errors import ModelError
from quantizer._evaluation.results import Estimate, WorstSample
from quantizer._evaluation.runner import Runner, have_same_shapes, single_samples
from quantizer._evaluation.tasks.choosing import choose_task
from quantizer._evaluation.tasks.language import Language
from quantizer._evaluation.tasks.pictures import data_url, thumbnail, visible
from quantizer._evaluation.tasks.task import Label, Task
from quantizer._evaluation.uncertainty import estimate, resamplings
from quantizer._notices import Notice
from quantizer._numerics import Array

_WORST_SAMPLES = 8
_LEAST_MAP50 = 10.0  # A trained detector that is fed rightly does far better.


@dataclass(order=True)
class _Case:
    loss: float
    place: int
    label: str = field(compare=False)
    note: str = field(compare=False)
    sqnr_db: float = field(compare=False)
    pixels: Array | None = field(compare=False)
    shown: tuple[Any, Any, Any] = field(compare=False)  # The truth, and both predictions.


@dataclass
class _ModelTally:
    against_float: list[Any] = field(default_factory=list)
    against_labels: list[Any] = field(default_factory=list)
    worst: list[_Case] = field(default_factory=list)


@dataclass(frozen=True)
class TaskFigures:
    """Of one model."""

    figures: dict[str, Estimate]  # Against the labels, or else the float model. The main one is first.
    against_float: dict[str, Estimate]
    drop: Estimate | None  # In the main figure.


class TaskTally:
    def __init__(self, reference: Runner, models: int, source: Any, label_offset: int) -> None:
        """`models` counts the float one too. `source` is what the user gave as data."""
        self._reference, self._offset = reference, label_offset
        self._source = Path(source) if isinstance(source, str | Path) else None
        self._models = [_ModelTally() for _ in range(models)]
        self._entry: object = None
        self.task: Task | None = Language(reference, models) if reference.language else None
        self.unfit: str | None = None  # Why the labels cannot be used.

    @property
    def has_labels(self) -> bool:
        return bool(self._models[0].against_labels) and not self.unfit

    def add(self, sample: Sample, results: Sequence[Sequence[Array]]) -> None:
        """With the arrays of `Runner.run_to_judge` for each model.

        Only the first signature counts, but for a language model each one that has logits.
        """
        if isinstance(self.task, Language):
            self._add(self.task, sample, 0, results)
            return
        if self._entry is None:
            self._entry, first = sample.entry, single_samples(sample, results[0])[0]
            self.task = choose_task(self._reference, sample, first, self._source, self._offset)
        if self.task is None or sample.entry is not self._entry:
            return
        choice = self._reference.task  # A decoder's model may give any number of boxes.
        if choice.decoder or all(have_same_shapes(sample, results[0], each) for each in results):
            rows = zip(*(single_samples(sample, each) for each in results), strict=True)
            for row, outputs in enumerate(rows):
                self._add(self.task, sample, row, outputs)
        elif choice.name:
            shapes = " against ".join(str([list(array.shape) for array in each]) for each in results)
            raise ModelError(f"--task needs outputs of the same shapes, and these have {shapes}")
        else:  # Another tool has rewritten the head, and only its values can be compared.
            self.task = None

    def _add(self, task: Task, sample: Sample, row: int, outputs: Sequence[Sequence[Array]]) -> None:
        if not (predictions := task.predictions(sample, outputs)):
            return
        wanted, truth = predictions[0], None
        label = Label(*(each[row] if row < len(each) else None for each in (sample.truths, sample.photos)))
        try:
            truth = None if self.unfit else task.truth(label, wanted)
        except UnfitLabelsError as error:
            self.unfit = str(error)
        float_truth = task.as_truth(wanted)
        for model, got, arrays in zip(self._models, predictions, outputs, strict=True):
            model.against_float.append(task.record(got, float_truth))
            model.against_labels += [] if truth is None else [task.record(got, truth)]
            if model is not self._models[0]:
                loss, note = task.loss(wanted, got)
                sqnr_db = task.sqnr_db(
                    got, zip(outputs[0][: len(sample.entry.outputs)], arrays, strict=False)
                )
                name = str(label.photo.path) if label.photo else sample.label
                place, pixels = -len(model.against_float), _pixels(sample, row)
                heapq.heappush(
                    model.worst, _Case(loss, place, name, note, sqnr_db, pixels, (truth, wanted, got))
                )
                if len(model.worst) > _WORST_SAMPLES:
                    heapq.heappop(model.worst)

    def figures(self) -> list[TaskFigures]:
        """For each model. All are resampled alike, so that the interval of a drop is paired."""
        of_float = [self._resampled(model.against_float) for model in self._models]
        main = [self._resampled(model.against_labels) for model in self._models] if self.has_labels else []
        if main and not main[0]:
            self.unfit = "they mark nothing that the model could be held to"
        main = main if self.has_labels else of_float
        count = len(self._models[0].against_labels if self.has_labels else self._models[0].against_float)
        name = next(iter(main[0]), None)
        # Against itself the float model has no error, so its PSNR is no height to drop from.
        has_drop = self.has_labels or name != "psnr"
        return [
            TaskFigures(
                {key: estimate(key, values, count) for key, values in own.items()},
                {key: estimate(key, values, count) for key, values in theirs.items()},
                estimate(name, _drop(name, main[0][name], own[name]), count, is_drop=True)
                if name in own and name and has_drop
                else None,
            )
            for own, theirs in zip(main, of_float, strict=True)
        ]

    def _resampled(self, records: list[Any]) -> dict[str, Array]:
        assert self.task
        found = self.task.figures(records, resamplings(len(records))) if records else {}
        return {name: values for name, values in found.items() if np.isfinite(values[0])}

    def warnings(self, of_float: TaskFigures) -> Iterator[Notice]:
        advice = "Check --mean, --std, --bgr and --resize"
        if self.unfit:
            text = f"The labels were not used: {self.unfit}. The float model's results stand in for them."
            yield Notice("labels-not-used", text)
        if isinstance(self.task, Language):
            yield from _language_warnings(of_float, self.task.vocabulary)
        elif not of_float.figures:
            yield Notice(
                "nothing-to-score", f"The float model finds too little in this data to score. {advice}."
            )
        elif (map50 := of_float.figures.get("map50")) and map50.value < _LEAST_MAP50:
            yield Notice(
                "float-model-looks-wrong",
                f"The float model looks wrong on this data: its mAP50 is {map50.value:.1f}. {advice}, and "
                "that the labels number the classes as the model does.",
            )

    def worst_samples(self, model: int) -> list[WorstSample]:
        assert self.task
        found = []
        for case in sorted(self._models[model].worst, reverse=True):
            truth, *predictions = case.shown
            views = self.task.views(truth if self.has_labels else None, *predictions)
            pixels = case.pixels
            found.append(
                WorstSample(
                    label=case.label,
                    sqnr_db=round(case.sqnr_db, 2),
                    thumbnail=thumbnail(pixels),
                    note=case.note,
                    picture=data_url(visible(pixels), is_photo=True)
                    if views and pixels is not None
                    else None,
                    views=views,
                )
            )
        return found


def _drop(name: str, before: Array, after: Array) -> Array:
    """In points. A perplexity gets worse by rising, which is told in percent."""
    return np.asarray(100 * (after / before - 1) if name == "perplexity" else before - after)


def _language_warnings(of_float: TaskFigures, vocabulary: int) -> Iterator[Notice]:
    if not of_float.figures:
        yield Notice("nothing-to-score", "The data holds only padding, or feeds no signature with logits.")
    elif (found := of_float.figures.get("perplexity")) and found.value >= vocabulary:
        yield Notice(
            "float-model-looks-wrong",
            f"The float model looks wrong on this data: its perplexity of {found.value:,.0f} is no better "
            f"than a guess among its {vocabulary:,} tokens. Check that the tokenizer is the model's own.",
        )


def _pixels(sample: Sample, row: int) -> Array | None:
    if sample.pixels is not None and not row:
        return sample.pixels
    layout = image_layout(sample.entry.inputs[0])
    if layout is None:
        return None
    array = sample.arrays[0]
    return np.moveaxis(array[row] if array.ndim == 4 else array, layout.channel_axis, -1)
