"""Top-1 accuracy and agreement of a classifier, in memory that does not grow with the samples."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantizer._data import Sample
from quantizer._data.sequences import state_outputs
from quantizer._evaluation.uncertainty import share_interval
from quantizer._numerics import Array


def class_scores(sample: Sample, outputs: Sequence[Array]) -> Array | None:
    """One row for each sample, if the first output that is no state is a vector."""
    rows = len(sample.arrays[0]) if sample.is_batch else 1
    first = next(array for at, array in enumerate(outputs) if at not in state_outputs(sample))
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


class AccuracyTally:
    """One model against the float model."""

    def __init__(self, label_offset: int) -> None:
        self._offset = label_offset
        self._counts: Counter[str] = Counter()
        self.classes = 0
        self.stray_label: int | None = None  # One that the first output has no class for.

    def add(self, sample: Sample, wanted: Sequence[Array], got: Sequence[Array]) -> None:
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

    def accuracy(self) -> dict[str, Any]:
        counts = self._counts
        if not counts["labelled"] or self.stray_label is not None:
            return {}
        top1, top5 = (round(100 * counts[key] / counts["labelled"], 2) for key in ("top1", "top5"))
        return {"top1": top1, "top5": top5 if self.classes > 5 else None}

    def intervals(self) -> dict[str, tuple[float, float]]:
        counts = self._counts
        shares = {
            key: (counts[key], counts["labelled"])
            for key, value in self.accuracy().items()
            if value is not None
        }
        shares |= {"agreement": (counts["agreed"], counts["classified"])} if counts["classified"] else {}
        return {key: share_interval(*share) for key, share in shares.items()}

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
