"""Errors of the outputs and accuracy of a classifier, in memory that does not grow with the samples."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from quantizer._data import Sample
from quantizer._evaluation.errors import comparable, decibels
from quantizer._evaluation.results import OutputErrors, WeakSlice
from quantizer._numerics import Array

_LONGEST_AXIS = 4096  # That is searched for weak slices.
_WEAK_DB = 15.0  # A slice is weak below this SQNR, if that is also this far below the whole.
_WORST_SAMPLES = 8


def _cosine(dot: float, one: float, other: float) -> float:
    return dot / math.sqrt(one * other) if one * other > 0 else float(one == other)


class _OutputTally:
    def __init__(self) -> None:
        # Rows: signal, noise, product, energy of the result, absolute error, count, and the largest error.
        self._whole = np.zeros((7, 1))
        self._by_axis: dict[int, Array | None] = {}
        self._cosines, self._samples = 0.0, 0
        self._is_distribution = True

    def add(self, wanted: Array, got: Array) -> tuple[float, float]:
        """Gives this sample's signal and noise."""
        wanted, got = comparable(np.atleast_1d(wanted), got)
        error = np.abs(wanted - got)
        terms = np.stack(
            [wanted * wanted, error * error, wanted * got, got * got, error, np.ones_like(error)]
        )
        whole = _merge(self._whole, terms.reshape(6, 1, -1), error.reshape(1, -1), axis=0)
        for axis, size in enumerate(wanted.shape):
            sums = self._by_axis.setdefault(axis, np.zeros((7, size)) if 1 < size <= _LONGEST_AXIS else None)
            if sums is not None and sums.shape[1] == size:
                _merge(sums, terms, error, axis)
            else:
                self._by_axis[axis] = None
        self._cosines, self._samples = (
            self._cosines + _cosine(whole[2, 0], whole[0, 0], whole[3, 0]),
            self._samples + 1,
        )
        self._is_distribution &= bool(np.allclose(wanted.sum(axis=-1), 1, atol=1e-3))
        return float(whole[0, 0]), float(whole[1, 0])

    def result(self, signature: str | None, name: str) -> OutputErrors:
        figures = _figures(self._whole) | {"cosine": round(self._cosines / self._samples, 6)}
        # Among probabilities, every rare class would look weak.
        slices = (
            []
            if self._is_distribution
            else list(self._weak_slices(min(figures["sqnr_db"] - _WEAK_DB, _WEAK_DB)))
        )
        slices.sort(key=lambda part: (part.start - part.stop) / self._size(part.axis))
        return OutputErrors(name=name, signature=signature, weak_slices=slices[:3], **figures)

    def _size(self, axis: int) -> int:
        sums = self._by_axis[axis]
        return 0 if sums is None else int(sums.shape[1])

    def _weak_slices(self, limit: float) -> Iterator[WeakSlice]:
        for axis, sums in self._by_axis.items():
            if sums is not None:
                is_weak = (sums[0] > 0) & (sums[1] > sums[0] * 10 ** (-limit / 10))
                for run in (
                    list(run) for weak, run in groupby(range(len(is_weak)), is_weak.__getitem__) if weak
                ):
                    yield WeakSlice(axis=axis, start=run[0], stop=run[-1] + 1, **_figures(sums[:, run]))


def _merge(sums: Array, terms: Array, error: Array, axis: int) -> Array:
    others = tuple(each for each in range(error.ndim) if each != axis)
    added: Array = terms.sum(axis=tuple(each + 1 for each in others))
    sums[:6] += added
    sums[6] = np.maximum(sums[6], error.max(axis=others, initial=0))
    return added


def _figures(sums: Array) -> dict[str, Any]:
    signal, noise, product, energy, error, count = sums[:6].sum(axis=1).tolist()
    return {
        "sqnr_db": round(decibels(signal, noise), 2),
        "cosine": round(_cosine(product, signal, energy), 6),
        "mean_error": error / max(count, 1),
        "max_error": float(sums[6].max()),
    }


def class_scores(sample: Sample, outputs: Sequence[Array]) -> Array | None:
    """One row for each sample, if the first output is a vector."""
    rows = len(sample.arrays[0]) if sample.is_batch else 1
    first = outputs[0]
    is_vector = first.ndim > 0 and first.shape[-1] > 1 and first.size == rows * first.shape[-1]
    return first.reshape(rows, -1)[: sample.count] if is_vector else None


def class_numbers(sample: Sample, offset: int) -> list[int] | None:
    """None unless each label is a whole number or a one-hot vector."""
    numbers = []
    for truth in map(np.asarray, sample.truths):
        if truth.dtype.kind not in "biuf":
            return None
        if truth.size == 1 and float(truth.item()).is_integer():
            numbers.append(int(truth.item()) + offset)
        elif truth.size > 1 and np.count_nonzero(truth) == truth.sum() == 1:
            numbers.append(int(truth.argmax()) + offset)
        else:
            return None
    return numbers or None


class Tally:
    """One model against the float model."""

    def __init__(self, label_offset: int) -> None:
        self._offset = label_offset
        self._outputs: dict[tuple[str | None, str], _OutputTally] = {}
        self._counts: Counter[str] = Counter()
        self._worst: list[tuple[float, int, Sample]] = []
        self.classes = 0
        self.stray_label: int | None = None  # One that the first output has no class for.

    def add_errors(self, sample: Sample, wanted: Sequence[Array], got: Sequence[Array]) -> None:
        sqnrs = [
            decibels(*self._outputs.setdefault((sample.entry.key, port.name), _OutputTally()).add(one, other))
            for port, one, other in zip(sample.entry.outputs, wanted, got, strict=True)
            if one.dtype.kind in "biuf"
        ]
        self._counts["samples"] += 1
        heapq.heappush(self._worst, (-min(sqnrs, default=0), -self._counts["samples"], sample))
        if len(self._worst) > _WORST_SAMPLES:
            heapq.heappop(self._worst)

    def add_classes(self, sample: Sample, wanted: Sequence[Array], got: Sequence[Array]) -> None:
        expected, actual = class_scores(sample, wanted), class_scores(sample, got)
        if expected is not None and actual is not None:
            self._classify(expected, actual, class_numbers(sample, self._offset))

    def _classify(self, expected: Array, actual: Array, labels: list[int] | None) -> None:
        counts, self.classes = self._counts, expected.shape[1]
        counts.update(classified=len(expected), agreed=int(np.sum(expected.argmax(1) == actual.argmax(1))))
        for label, float_scores, scores in zip(labels or (), expected, actual, strict=False):
            if not 0 <= label < self.classes:
                self.stray_label = label
                continue
            was_right, is_right = int(float_scores.argmax() == label), int(scores.argmax() == label)
            is_in_five = int(label in np.argsort(-scores.astype(np.float64), kind="stable")[:5])
            counts.update(
                labelled=1,
                top1=is_right,
                top5=is_in_five,
                lost=was_right > is_right,
                won=is_right > was_right,
            )

    @property
    def outputs(self) -> list[OutputErrors]:
        return [tally.result(*key) for key, tally in self._outputs.items()]

    @property
    def worst(self) -> list[tuple[float, Sample]]:
        return [(-score, sample) for score, _, sample in sorted(self._worst, reverse=True)]

    def accuracy(self) -> dict[str, Any]:
        counts = self._counts
        if not counts["labelled"] or self.stray_label is not None:
            return {}
        top1, top5 = (round(100 * counts[key] / counts["labelled"], 2) for key in ("top1", "top5"))
        return {"top1": top1, "top5": top5 if self.classes > 5 else None}

    def against_float(self) -> dict[str, Any]:
        counts = self._counts
        figures: dict[str, Any] = {}
        if counts["classified"]:
            figures["agreement"] = round(100 * counts["agreed"] / counts["classified"], 2)
        if self.accuracy():
            figures["drop"] = round(100 * (counts["lost"] - counts["won"]) / counts["labelled"], 2)
            figures["drop_interval"] = paired_interval(counts["lost"], counts["won"], counts["labelled"])
        return figures


def paired_interval(lost: int, won: int, total: int) -> tuple[float, float]:
    """At 95%, in points. Half a sample is added to each of the four outcomes (Agresti and Min, 2005)."""
    size, difference, discordant = total + 2, lost - won, lost + won + 1
    margin = 1.96 * math.sqrt(discordant - difference**2 / size) / size
    return round(100 * max(difference / size - margin, -1), 2), round(
        100 * min(difference / size + margin, 1), 2
    )
