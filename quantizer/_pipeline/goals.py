"""What a search for mixed precision is to reach, and how a quantized model is measured against it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from tempfile import TemporaryFile
from typing import Any, Protocol

import numpy as np

from quantizer._data import Sample
from quantizer._errors import DataError, OptionError
from quantizer._evaluation import Runner
from quantizer._evaluation.accuracy import AccuracyTally
from quantizer._evaluation.judge import judge
from quantizer._evaluation.results import Estimate
from quantizer._evaluation.tasks.choosing import task_of
from quantizer._evaluation.tasks.tally import TaskTally
from quantizer._numerics import Array
from quantizer._pipeline.compare import Metric, outputs_by_sample
from quantizer._reporting.report import Goal


class Gauge(Protocol):
    def __call__(self, runner: Runner) -> Goal: ...


@dataclass(frozen=True)
class Aim:
    """The keywords of `quantize` that state a goal."""

    min_sqnr: float | None
    max_drop: float | None
    data: Any
    metric: Metric | None
    label_offset: int

    def __post_init__(self) -> None:
        if self.min_sqnr is not None and self.max_drop is not None:
            raise OptionError("give one goal: --min-sqnr or --max-drop")
        if not math.isfinite(self.min_sqnr or self.max_drop or 0):
            raise OptionError("the goal must be a finite number")
        if self.max_drop is not None and self.data is None:
            raise OptionError("--max-drop needs data to measure it on: give --eval (eval= in Python)")
        if self.metric and self.max_drop is None:
            raise OptionError("metric= needs max_drop=, the most by which the metric may fall")
        if self.data is not None and not self.is_set:
            raise OptionError("--eval serves a goal: add --min-sqnr or --max-drop")

    @property
    def is_set(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None

    def gauge(self, open_reference: Callable[[], Runner], sets: Sequence[Sequence[Sample]]) -> Gauge:
        """The worst of the sets of samples counts."""
        if self.min_sqnr is not None:
            return _Sqnr(self.min_sqnr, open_reference, sets)
        if not self.metric and task_of(open_reference(), sets[0][0]):
            return _TaskDrop(self, open_reference, sets[0])
        return _Drop(self, open_reference(), sets[0])


def margin(goal: Goal) -> float:
    """Negative where the goal is missed."""
    return goal.reached - goal.limit if goal.kind == "min_sqnr" else goal.limit - goal.reached


def spooled(samples: Iterable[Sample]) -> list[Sample]:
    """Data that can be read only once is run many times. It waits in a file, since it may be large."""
    with TemporaryFile() as file:
        places, last_shared = [], dict[int, tuple[Array, int]]()
        for sample in samples:
            layout = []
            for at, array in enumerate(sample.arrays):
                earlier, offset = last_shared.get(at, (None, 0))
                if array is not earlier:
                    offset = file.tell()
                    file.write(array.tobytes() + bytes(-array.nbytes % 16))
                if at in sample.shared:
                    last_shared[at] = array, offset
                layout.append((array.shape, array.dtype, offset))
            places.append((replace(sample, arrays=[], pixels=None), layout))
        file.write(b"\0")  # An empty file cannot be mapped.
        file.flush()
        content = np.memmap(file, mode="r")
    return [
        replace(sample, arrays=[np.ndarray(shape, dtype, content, offset) for shape, dtype, offset in layout])
        for sample, layout in places
    ]


class _Sqnr:
    def __init__(
        self, limit: float, open_reference: Callable[[], Runner], sets: Sequence[Sequence[Sample]]
    ) -> None:
        self._limit, self._open_reference, self._sets = limit, open_reference, sets

    def __call__(self, runner: Runner) -> Goal:
        reference = self._open_reference()  # Anew, as a model with state must start where the other does.
        measured = [(judge(reference, runner, samples), samples) for samples in self._sets]
        if not measured[0][0]:
            raise OptionError("--min-sqnr needs a model with an output of numbers")
        reached, count = min(
            (each.errors.least_sqnr_db or 0, _count(samples)) for found, samples in measured for each in found
        )
        return Goal(
            kind="min_sqnr", limit=self._limit, reached=reached, is_met=reached >= self._limit, samples=count
        )


class _TaskDrop:
    """In the main figure of the model's task. Without labels, the float model's results are the truth."""

    def __init__(self, aim: Aim, open_reference: Callable[[], Runner], samples: Sequence[Sample]) -> None:
        self._aim, self._open_reference, self._samples = aim, open_reference, samples
        self._drop([])  # Refuses what could not be measured, before the work.

    def __call__(self, runner: Runner) -> Goal:
        (name, drop), limit = self._drop([runner]), self._aim.max_drop or 0.0
        return Goal(
            kind="max_drop",
            limit=limit,
            reached=drop.value,
            is_met=drop.value <= limit,
            samples=_count(self._samples),
            metric=name,
            interval=drop.interval,
        )

    def _drop(self, others: list[Runner]) -> tuple[str, Estimate]:
        runners = [self._open_reference(), *others]
        tally = TaskTally(runners[0], len(runners), self._aim.data, self._aim.label_offset)
        for sample in self._samples:
            tally.add(sample, [runner.run_to_judge(sample) for runner in runners])
        if tally.task is None:
            raise OptionError("--max-drop needs outputs of fixed shapes: give decoder= or metric= in Python")
        found = tally.figures()
        if tally.unfit:
            raise DataError(f"the labels of the --eval data cannot be used: {tally.unfit}")
        if warning := next(tally.warnings(found[0]), None):
            raise DataError(f"a drop on the --eval data would say nothing. {warning}")
        if (drop := found[-1].drop) is None:
            raise DataError("--max-drop needs target images in the --eval data: give some, or use --min-sqnr")
        return next(iter(found[0].figures)), drop


class _Drop:
    def __init__(self, aim: Aim, reference: Runner, samples: Sequence[Sample]) -> None:
        self._aim, self._samples = aim, samples
        self._classes = 0
        self._before = self._measure(reference)
        if self._classes > 4 and self._before < 200 / self._classes:  # Twice what guessing gets.
            raise DataError(
                f"the float model gets only {self._before:g}% of the --eval data right, so a drop says "
                "nothing: check --label-offset, --mean and --std"
            )

    def __call__(self, runner: Runner) -> Goal:
        drop, limit = round(self._before - self._measure(runner), 6), self._aim.max_drop or 0.0
        return Goal(
            kind="max_drop", limit=limit, reached=drop, is_met=drop <= limit, samples=_count(self._samples)
        )

    def _measure(self, runner: Runner) -> float:
        results = ((sample, runner.run(sample)) for sample in self._samples)
        return self._metric(self._aim.metric, results) if self._aim.metric else self._top1(results)

    def _metric(self, metric: Metric, results: Iterable[tuple[Sample, list[Array]]]) -> float:
        outputs = [each for sample, arrays in results for each in outputs_by_sample(sample, arrays)]
        labels = [label for sample in self._samples for label in sample.truths or [None] * sample.count]
        if not math.isfinite(value := float(metric(outputs, labels))):
            raise DataError(f"the metric gave {value}")
        return value

    def _top1(self, results: Iterable[tuple[Sample, list[Array]]]) -> float:
        tally = AccuracyTally(self._aim.label_offset)
        for sample, outputs in results:
            tally.add(sample, outputs, outputs)
        if tally.stray_label is not None:
            raise DataError(
                f"the model has {tally.classes} classes, but a label is {tally.stray_label}: "
                "check --label-offset"
            )
        if not tally.classes:
            raise OptionError(
                "--max-drop measures top-1 accuracy, and the first output is no vector of class scores: "
                "use --task, --min-sqnr, or metric= in Python"
            )
        if not (accuracy := tally.accuracy()):
            raise DataError(
                "--max-drop needs labels in the --eval data: labels.csv, class folders or `labels`"
            )
        self._classes = tally.classes
        return float(accuracy["top1"])


def _count(samples: Sequence[Sample]) -> int:
    return sum(sample.count for sample in samples)
