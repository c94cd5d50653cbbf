"""The boxes of one image, as fractions of the width and the height of the model's input."""

from dataclasses import dataclass

import numpy as np

from quantizer._numerics import Array

CONFIDENT = 0.3  # Above this score, a box of the float model counts as an object.
LEAST_SCORE, _MOST_CANDIDATES, _SAME_OBJECT_IOU, _MOST_BOXES = 0.01, 1000, 0.6, 100


@dataclass(frozen=True)
class Boxes:
    corners: Array  # Left, top, right and bottom in each row.
    classes: Array
    scores: Array

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, chosen: Array) -> "Boxes":
        return Boxes(self.corners[chosen], self.classes[chosen], self.scores[chosen])

    def best_first(self) -> "Boxes":
        return self[np.argsort(-self.scores, kind="stable")]

    def confident(self) -> "Boxes":
        return self[self.scores > CONFIDENT]


def corners_of(centres: Array, sizes: Array) -> Array:
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def area(corners: Array) -> Array:
    return np.asarray(np.maximum(corners[..., 2:] - corners[..., :2], 0).prod(-1))


def intersection(one: Array, other: Array) -> Array:
    starts, ends = np.maximum(one[..., :2], other[..., :2]), np.minimum(one[..., 2:], other[..., 2:])
    return np.asarray(np.maximum(ends - starts, 0).prod(-1))


def iou(one: Array, other: Array) -> Array:
    """Intersection over union, with broadcasting."""
    shared = intersection(one, other)
    return np.asarray(shared / np.maximum(area(one) + area(other) - shared, 1e-30))


def suppress(corners: Array, scores: Array) -> Array:
    """The anchors that non-maximum suppression keeps. Each stands for its best class, among its own kind."""
    classes, best = scores.argmax(1), scores.max(1)
    left = np.flatnonzero(best > LEAST_SCORE)
    left, kept = left[np.argsort(-best[left], kind="stable")[:_MOST_CANDIDATES]], list[int]()
    while len(left) and len(kept) < _MOST_BOXES:
        first, left = left[0], left[1:]
        kept.append(first)
        left = left[
            (classes[left] != classes[first]) | (iou(corners[first], corners[left]) < _SAME_OBJECT_IOU)
        ]
    return np.array(kept, np.intp)
