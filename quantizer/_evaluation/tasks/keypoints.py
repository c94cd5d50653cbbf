"""The keypoints of one body, hand or face, as coordinates or as heatmaps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._data.annotations import ObjectLabels
from quantizer._data.photos import UnfitLabelsError
from quantizer._evaluation.detection.anchors import Size
from quantizer._evaluation.detection.boxes import CONFIDENT, area
from quantizer._evaluation.results import View
from quantizer._evaluation.tasks.pictures import channels_last
from quantizer._evaluation.tasks.task import Label, Task, weighted_ratio
from quantizer._numerics import Array

_TOLERANCE = 0.05  # Of the longer side of the object.

Reader = Callable[[Array], Array]  # From an output to the x, y and score of each keypoint.


@dataclass(frozen=True)
class Coordinates:
    columns: int  # For each keypoint. A third one is a depth, unless the keypoints are MoveNet's.
    unit: Size
    is_movenet: bool = False  # With y, x and a score.

    @classmethod
    def of(cls, output: Array, size: Size) -> "Coordinates | None":
        if output.ndim > 2 and output.shape[-1] in (2, 3, 4, 5):
            options = [output.shape[-1]]
        else:
            options = [columns for columns in (2, 3) if output.size % columns == 0 and output.size > columns]
        if not options:
            return None
        # In a flat vector, the right columns are the ones that each hold one quantity.
        columns = min(options, key=lambda each: output.reshape(-1, each).var(0).mean())
        is_in_pixels = np.abs(output.reshape(-1, columns)[:, :2]).max() > 3
        return cls(columns, size if is_in_pixels else (1, 1), is_like_movenet(output))

    def __call__(self, output: Array) -> Array:
        rows = np.nan_to_num(output.reshape(-1, self.columns)).astype(np.float64)
        if self.is_movenet:
            return rows[:, [1, 0, 2]] / [*self.unit, 1]
        return np.asarray(np.c_[rows[:, :2] / self.unit, np.ones(len(rows))])


@dataclass(frozen=True)
class Heatmaps:
    are_channels_first: bool

    def __call__(self, output: Array) -> Array:
        maps = channels_last(output, self.are_channels_first)
        height, width, count = maps.shape
        y, x = np.divmod(maps.reshape(-1, count).argmax(0), width)
        # The peak of a keypoint that is not there lies anywhere, and is low beside the others.
        peaks = maps.max((0, 1)) - np.median(maps, (0, 1))
        return np.stack([(x + 0.5) / width, (y + 0.5) / height, peaks / max(peaks.max(), 1e-30)], 1)


class Keypoints(Task):
    name = "keypoints"

    def __init__(self, position: int, read: Reader, labels: ObjectLabels, shape: tuple[int, ...]) -> None:
        self._position, self._read, self._labels, self._shape = position, read, labels, shape

    def predict(self, outputs: Sequence[Array]) -> Array:
        return self._read(outputs[self._position])

    def truth(self, label: Label, prediction: Array) -> Array | None:
        """An array like the output, or the largest object in the photo."""
        if (values := label.array()) is not None:
            if values.size != np.prod(self._shape):
                raise UnfitLabelsError(
                    f"one has the shape {list(values.shape)}, and the output has {list(self._shape)}"
                )
            return self._read(values.reshape(self._shape))
        if (objects := self._labels.of(label.photo) if label.photo else None) is None:
            return None
        sizes = area(objects.corners) * objects.keypoints[..., 2].any(1)
        return objects.keypoints[sizes.argmax()] if sizes.any() else np.zeros_like(prediction)

    def record(self, prediction: Array, truth: Array) -> tuple[int, int]:
        marked = truth[truth[:, 2] > CONFIDENT, :2]
        return (
            correct_keypoints(prediction, truth, np.ptp(marked, axis=0).max()) if len(marked) > 1 else (0, 0)
        )

    def figures(self, records: Sequence[tuple[int, int]], weights: Array) -> dict[str, Array]:
        return {"pck": 100 * weighted_ratio(records, weights)}

    def loss(self, wanted: Array, got: Array) -> tuple[float, str]:
        correct, marked = self.record(got, wanted)
        shift = float(np.abs(got - wanted)[:, :2].mean())
        return marked - correct + min(shift, 0.5), f"{marked - correct} of {marked} keypoints moved"

    def views(self, truth: Array | None, wanted: Array, got: Array) -> list[View]:
        shown = {"labels": truth, "float": wanted, "quantized": got}
        return [
            View(title=title, points=drawn_points(each)) for title, each in shown.items() if each is not None
        ]


def correct_keypoints(found: Array, truth: Array, extent: float) -> tuple[int, int]:
    """How many lie near their place, and how many were marked."""
    distances = np.linalg.norm(found[:, :2] - truth[:, :2], axis=1)[truth[:, 2] > CONFIDENT]
    return int((distances <= _TOLERANCE * extent).sum()), len(distances)


def drawn_points(keypoints: Array) -> list[tuple[float, float]]:
    return [(x, y) for x, y in keypoints[keypoints[:, 2] > CONFIDENT, :2].round(4).tolist()]


def is_like_movenet(output: Array) -> bool:
    return output.shape == (1, 1, 17, 3) and bool(np.abs(output).max() < 2)
