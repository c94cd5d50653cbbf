"""The ways in which a model's outputs hold boxes.

A detector knows outputs by their position, so one serves the float model and all its quantized forms. It
takes the arrays of `Runner.run_to_judge` for one image.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantizer._errors import OptionError
from quantizer._evaluation.detection.anchors import Anchored, Decoded
from quantizer._evaluation.detection.boxes import CONFIDENT, Boxes, iou, suppress
from quantizer._numerics import Array

Decoder = Callable[[dict[str, Array]], Any]

NOTICED = 0.05  # Scores below this are background, and count as equal.


class Detector(ABC):
    name: str
    classes: int | None = None  # How many it knows, if its outputs tell.
    keypoint_count: int = 0  # For each box. They fill the last columns.

    @property
    @abstractmethod
    def positions(self) -> tuple[int, ...]:
        """Of the arrays that hold nothing but boxes and their scores."""

    @property
    def reads(self) -> tuple[int, ...]:
        """The positions of all arrays that it reads. Some also hold keypoints or masks."""
        return self.positions

    @abstractmethod
    def boxes(self, outputs: Sequence[Array]) -> Boxes: ...

    def boxes_and_keypoints(self, outputs: Sequence[Array]) -> tuple[Boxes, Array]:
        """The latter with the x, y and score of each keypoint of each box."""
        boxes = self.boxes(outputs)
        return boxes, np.zeros((len(boxes), 0, 3))

    def fits(self, outputs: Sequence[Array]) -> bool:
        """Whether the float model's values are those of such a head."""
        return True

    @property
    def fits_labels(self) -> bool:
        return True

    def energy(self, wanted: Sequence[Array], got: Sequence[Array]) -> tuple[float, float]:
        """The signal and the noise of one image's boxes, which unlike mAP change smoothly with the error.

        The signal is the square of each score. The noise is the square of its error, and of 1 - IoU in
        proportion to both scores. The empty anchors add to neither.
        """
        ours, theirs = self.boxes(wanted).best_first(), self.boxes(got)
        overlaps = iou(ours.corners[:, None], theirs.corners) * (ours.classes[:, None] == theirs.classes)
        p, q = _noticed(ours.scores), _noticed(theirs.scores)
        # Each pair takes back a part of what the two boxes would cost if one were missed and one made up.
        gains = np.outer(p, q) * (2 - (1 - overlaps) ** 2) * (overlaps > 0.3)
        noise = float(p @ p + q @ q)
        for row in gains if gains.size else ():
            noise -= float(row.max())
            gains[:, row.argmax()] *= row.max() == 0
        return float(p @ p), max(noise, 0.0)


@dataclass(frozen=True)
class Columns:
    """Some of the numbers that an array holds for each anchor."""

    position: int
    start: int
    stop: int
    total: int  # The numbers for each anchor.
    are_rows: bool = False  # The anchors lie along the last axis.

    def of(self, outputs: Sequence[Array]) -> Array:
        array = outputs[self.position]
        table = array.reshape(self.total, -1).T if self.are_rows else array.reshape(-1, self.total)
        return np.asarray(np.nan_to_num(table[:, self.start : self.stop]))


@dataclass(frozen=True, kw_only=True)
class DenseDetector(Detector):
    """A box and scores for each of thousands of anchors."""

    name: str
    box_columns: Columns
    class_columns: Columns
    coder: Anchored | Decoded
    objectness: Columns | None = None  # It multiplies the scores of the classes.
    has_logits: bool = False
    may_have_background: bool = False  # As its first class.
    keypoint_count: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", self.class_columns.stop - self.class_columns.start)

    @property
    def positions(self) -> tuple[int, ...]:
        box, last = self.box_columns, self.class_columns
        is_box_alone = box.position != last.position and box.total == 4
        return (box.position,) * is_box_alone + (last.position,) * (last.stop == last.total)

    @property
    def reads(self) -> tuple[int, ...]:
        return self.box_columns.position, self.class_columns.position

    @property
    def fits_labels(self) -> bool:
        return not (isinstance(self.coder, Anchored) and self.coder.is_guessed)

    def corners(self, outputs: Sequence[Array]) -> Array:
        return self.coder(self.box_columns.of(outputs).astype(np.float64))

    def scores(self, outputs: Sequence[Array]) -> Array:
        """For each anchor and class."""
        scores = self.class_columns.of(outputs)
        scores = (1 + np.tanh(scores / 2)) / 2 if self.has_logits else scores
        if self.may_have_background and scores.shape[1] > 1 and np.median(scores[:, 0]) > 0.5:
            scores = scores[:, 1:]
        return scores * self.objectness.of(outputs) if self.objectness else scores

    def boxes(self, outputs: Sequence[Array]) -> Boxes:
        return self.boxes_and_keypoints(outputs)[0]

    def boxes_and_keypoints(self, outputs: Sequence[Array]) -> tuple[Boxes, Array]:
        corners, scores = self.corners(outputs), self.scores(outputs)
        anchors = suppress(corners, scores)
        boxes = Boxes(corners[anchors], scores[anchors].argmax(1), scores[anchors].max(1))
        return boxes, _keypoints(self.box_columns, self.keypoint_count, self.coder, outputs)[anchors]

    def fits(self, outputs: Sequence[Array]) -> bool:
        """Two bare convolutions could be anything. In a detector, most anchors are empty."""
        if isinstance(self.coder, Decoded):
            return not self.coder.gives_corners or _are_corners(self.box_columns.of(outputs))
        return self.objectness is not None or np.mean(self.scores(outputs).max(1) > CONFIDENT) < 0.25

    def energy(self, wanted: Sequence[Array], got: Sequence[Array]) -> tuple[float, float]:
        """Anchor by anchor, so that no suppression makes it jump."""
        p, q = _noticed(self.scores(wanted)), _noticed(self.scores(got))
        q = q if q.shape == p.shape else np.zeros_like(p)  # A ruined background passes for a class.
        misfit = 1 - iou(self.corners(wanted), self.corners(got))
        return float(np.square(p).sum()), float(np.square(p - q).sum() + (p * q).sum(1) @ misfit**2)


@dataclass(frozen=True, kw_only=True)
class PostProcessed(Detector):
    """The four outputs of TFLite_Detection_PostProcess."""

    outputs: tuple[int, ...]  # The positions of the boxes, the classes, the scores and their count.
    inside: DenseDetector | None  # What the operator reads.
    classes: int | None
    name: str = "TFLite_Detection_PostProcess"

    @property
    def positions(self) -> tuple[int, ...]:
        return (*self.outputs, *(self.inside.reads if self.inside else ()))

    def boxes(self, outputs: Sequence[Array]) -> Boxes:
        corners, classes, scores, count = (np.nan_to_num(outputs[at]).ravel() for at in self.outputs)
        found = Boxes(corners.reshape(-1, 4)[:, [1, 0, 3, 2]].astype(np.float64), _whole(classes), scores)
        return found[np.arange(len(found)) < round(count[0])]

    def energy(self, wanted: Sequence[Array], got: Sequence[Array]) -> tuple[float, float]:
        """Another tool may have rewritten what lies in front of the operator."""
        if self.inside and [each.size for each in wanted] == [each.size for each in got]:
            return self.inside.energy(wanted, got)
        return super().energy(wanted, got)


@dataclass(frozen=True, kw_only=True)
class EndToEnd(Detector):
    """A row of corners, score and class for each box that the model has selected itself."""

    columns: Columns
    coder: Decoded
    name: str = "yolov10"
    keypoint_count: int = 0

    @property
    def positions(self) -> tuple[int, ...]:
        return (self.columns.position,) * (self.columns.total == 6)

    @property
    def reads(self) -> tuple[int, ...]:
        return (self.columns.position,)

    def boxes(self, outputs: Sequence[Array]) -> Boxes:
        return self.boxes_and_keypoints(outputs)[0]

    def boxes_and_keypoints(self, outputs: Sequence[Array]) -> tuple[Boxes, Array]:
        rows = self.columns.of(outputs).astype(np.float64)
        boxes, is_used = Boxes(self.coder(rows[:, :4]), _whole(rows[:, 5]), rows[:, 4]), rows[:, 4] > 0
        return boxes[is_used], _keypoints(self.columns, self.keypoint_count, self.coder, outputs)[is_used]

    def fits(self, outputs: Sequence[Array]) -> bool:
        rows = self.columns.of(outputs)
        scores, classes = rows[:, 4], rows[:, 5]
        are_scores = scores.min() >= 0 and scores.max() <= 1
        return bool(are_scores and not (classes % 1).any() and _are_corners(rows[:, :4]))


@dataclass(frozen=True, kw_only=True)
class UserDecoded(Detector):
    decoder: Decoder
    names: tuple[str, ...]  # Of the outputs.
    name: str = "decoder"

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(range(len(self.names)))

    def boxes(self, outputs: Sequence[Array]) -> Boxes:
        result = self.decoder({name: np.array(each) for name, each in zip(self.names, outputs, strict=False)})
        wanted = "decoder must return corners of shape [N, 4], N whole classes and N scores"
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise OptionError(f"{wanted}, not {type(result).__name__}")
        corners, classes, scores = (np.nan_to_num(np.asarray(each, np.float64)) for each in result)
        corners = corners if corners.size else corners.reshape(0, 4)
        if corners.shape != (scores.size, 4) or not classes.shape == scores.shape == (scores.size,):
            raise OptionError(f"{wanted}, not the shapes {[list(np.shape(each)) for each in result]}")
        if (classes % 1).any():
            raise OptionError(f"{wanted}, in this order, but a class is {classes[classes % 1 != 0][0]:g}")
        return Boxes(corners, _whole(classes), scores)


def _keypoints(beside: Columns, count: int, coder: Anchored | Decoded, outputs: Sequence[Array]) -> Array:
    """Some exports have them in pixels although their boxes are fractions."""
    rows = replace(beside, start=beside.total - 3 * count, stop=beside.total).of(outputs)
    points = rows.reshape(len(rows), count, 3).astype(np.float64)
    if count and isinstance(coder, Decoded):
        points[..., :2] /= coder.unit(points[:, 0, :2])
    return points


def _noticed(scores: Array) -> Array:
    return np.asarray(np.maximum(scores - NOTICED, 0))


def _whole(classes: Array) -> Array:
    return np.asarray(np.round(classes), np.int64)


def _are_corners(numbers: Array) -> bool:
    return bool(np.mean((numbers[:, 2:] >= numbers[:, :2]).all(1)) > 0.9)
