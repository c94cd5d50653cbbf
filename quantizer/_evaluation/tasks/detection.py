"""Detection, and the keypoints that some detectors give with each box."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantizer._data.annotations import ObjectLabels, Objects
from quantizer._data.photos import UnfitLabelsError
from quantizer._evaluation.detection.average_precision import Matches, match_boxes, mean_average_precision
from quantizer._evaluation.detection.boxes import CONFIDENT, Boxes, iou
from quantizer._evaluation.detection.detectors import Detector
from quantizer._evaluation.results import DrawnBox, View
from quantizer._evaluation.tasks.keypoints import correct_keypoints, drawn_points
from quantizer._evaluation.tasks.task import Label, Task, weighted_ratio
from quantizer._numerics import Array

_SAME_IOU = 0.5
_MOST_DRAWN = 40


@dataclass(frozen=True)
class Found:
    boxes: Boxes
    keypoints: Array  # For each box and keypoint: x, y and a score.

    def confident(self) -> "Found":
        return Found(self.boxes.confident(), self.keypoints[self.boxes.scores > CONFIDENT])


class Detection(Task):
    name = "detection"

    def __init__(self, detector: Detector, labels: ObjectLabels) -> None:
        self._detector, self._labels = detector, labels

    def predict(self, outputs: Sequence[Array]) -> Found:
        return Found(*self._detector.boxes_and_keypoints(outputs))

    def as_truth(self, prediction: Found) -> Objects:
        found = prediction.confident()
        marked = np.concatenate([found.keypoints[..., :2], found.keypoints[..., 2:] > CONFIDENT], -1)
        return Objects(found.boxes.corners, found.boxes.classes, np.zeros(len(found.boxes), bool), marked)

    def truth(self, label: Label, prediction: Found) -> Objects | None:
        if (rows := label.array()) is not None and (rows.ndim == 2 or not rows.size):
            objects: Objects | None = self._labels.from_rows(rows)
        else:
            objects = self._labels.of(label.photo) if label.photo else None
        if objects and not self._detector.fits_labels:
            raise UnfitLabelsError("the file does not hold the model's anchors. In Python, give a decoder")
        return objects

    def record(self, prediction: Found, truth: Objects) -> tuple[Matches, tuple[int, int]]:
        """Keypoints count on the objects that were found, so that they are measured apart from the boxes."""
        boxes, correct, marked = prediction.boxes, 0, 0
        if truth.keypoints.size and len(boxes):
            scores = _are_same(_as_boxes(truth), boxes) * boxes.scores
            for own, points, corners in zip(scores, truth.keypoints, truth.corners, strict=True):
                if own.any():
                    extent = float((corners[2:] - corners[:2]).max())
                    counts = correct_keypoints(prediction.keypoints[own.argmax()], points, extent)
                    correct, marked = correct + counts[0], marked + counts[1]
        return match_boxes(boxes, _as_boxes(truth), truth.is_crowd), (correct, marked)

    def figures(self, records: Sequence[tuple[Matches, tuple[int, int]]], weights: Array) -> dict[str, Array]:
        matches, keypoints = zip(*records, strict=True)
        by_threshold = mean_average_precision(matches, weights)
        pck = 100 * weighted_ratio(keypoints, weights)
        return {"map50": by_threshold[0], "map": by_threshold.mean(0), "pck": pck}

    def loss(self, wanted: Found, got: Found) -> tuple[float, str]:
        ours, theirs = wanted.boxes.confident(), got.boxes.confident()
        is_lost, is_new = _unmatched(ours, got.boxes), _unmatched(theirs, wanted.boxes)
        weight = float(ours.scores[is_lost].sum() + theirs.scores[is_new].sum())
        return weight, f"{is_lost.sum()} of {len(ours)} boxes lost, {is_new.sum()} new"

    def views(self, truth: Objects | None, wanted: Found, got: Found) -> list[View]:
        ours, theirs = wanted.confident(), got.confident()
        views = [
            self._view("float", ours, _unmatched(ours.boxes, got.boxes)),
            self._view("quantized", theirs, _unmatched(theirs.boxes, wanted.boxes)),
        ]
        if truth is None:
            return views
        marked = self._view("labels", Found(_as_boxes(truth), truth.keypoints), np.zeros(len(truth.classes)))
        return [replace(marked, boxes=[replace(box, score=None) for box in marked.boxes]), *views]

    def _view(self, title: str, found: Found, differs: Array) -> View:
        boxes = found.boxes
        drawn = [
            DrawnBox(
                corners=np.clip(boxes.corners[at], 0, 1).round(4).tolist(),
                name=self._labels.names.get(int(boxes.classes[at])) or f"#{boxes.classes[at]}",
                score=round(float(boxes.scores[at]), 2),
                differs=bool(differs[at]),
            )
            for at in np.argsort(-boxes.scores, kind="stable")[:_MOST_DRAWN]
        ]
        return View(title=title, boxes=drawn, points=drawn_points(found.keypoints.reshape(-1, 3)))


def _as_boxes(objects: Objects) -> Boxes:
    return Boxes(objects.corners, objects.classes, np.ones(len(objects.classes)))


def _unmatched(boxes: Boxes, others: Boxes) -> Array:
    """A score that only slips below the threshold has lost little."""
    return np.asarray(~(_are_same(boxes, others) & (others.scores > boxes.scores[:, None] / 2)).any(1))


def _are_same(one: Boxes, other: Boxes) -> Array:
    overlaps = iou(one.corners[:, None], other.corners) >= _SAME_IOU
    return np.asarray(overlaps & (one.classes[:, None] == other.classes))
