"""Mean average precision, as the COCO benchmark defines it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._evaluation.detection.boxes import Boxes, area, intersection, iou
from quantizer._numerics import Array

THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_PER_CLASS = 100  # In one image.


@dataclass(frozen=True)
class Matches:
    """All that the figures need of one image."""

    classes: Array
    scores: Array
    outcomes: Array  # For each box and threshold: 1 if it found an object, 0 if not, -1 if it does not count.
    true_classes: Array


def match_boxes(found: Boxes, truth: Boxes, is_crowd: Array | None = None) -> Matches:
    """A crowd need not be found, and a box that lies within one is no mistake."""
    is_crowd = np.zeros(len(truth), bool) if is_crowd is None else is_crowd
    own, true = found.corners[:, None], truth.corners
    within = intersection(own, true) / np.maximum(area(own), 1e-30)
    return match(found, truth.classes, np.where(is_crowd, within, iou(own, true)), is_crowd)


def match(found: Boxes, true_classes: Array, similarity: Array, is_crowd: Array) -> Matches:
    """From the highest score down, each box takes the most similar object of its class that is still free."""
    order = np.argsort(-found.scores, kind="stable")
    ranks = np.tril(found.classes[order, None] == found.classes[order], -1).sum(1)
    order = order[ranks < _MOST_PER_CLASS]
    similarity = (similarity * (found.classes[:, None] == true_classes))[order]
    outcomes = np.zeros((len(order), len(THRESHOLDS)), np.int8)
    is_free = np.tile(~is_crowd, (len(THRESHOLDS), 1))
    for at in np.flatnonzero(similarity.max(1, initial=0) >= THRESHOLDS[0]):
        reaches = similarity[at] >= THRESHOLDS[:, None]
        options = similarity[at] * (reaches & is_free)
        best, is_hit = len(true_classes) - 1 - options[:, ::-1].argmax(1), options.any(1)
        is_free[is_hit, best[is_hit]] = False
        outcomes[at] = np.where(is_hit, 1, -1 * (reaches & is_crowd).any(1))
    return Matches(found.classes[order], found.scores[order], outcomes, true_classes[~is_crowd])


def mean_average_precision(images: Sequence[Matches], weights: Array) -> Array:
    """In percent, for each threshold and each row of `weights`, which says how often each image counts.

    NaN where there is no object.
    """
    classes, scores, outcomes, true_classes = (
        np.concatenate([getattr(each, name) for each in images])
        for name in ("classes", "scores", "outcomes", "true_classes")
    )
    image = np.repeat(np.arange(len(images)), [len(each.classes) for each in images])
    true_image = np.repeat(np.arange(len(images)), [len(each.true_classes) for each in images])
    order = np.argsort(-scores, kind="stable")
    total, present = np.zeros((len(THRESHOLDS), len(weights))), np.zeros(len(weights))
    for kind in np.unique(true_classes):
        own = order[classes[order] == kind]
        objects, counts = weights[:, true_image[true_classes == kind]].sum(1), weights[:, image[own]]
        present += objects > 0
        total += [_average_precision(column, counts, objects) for column in outcomes[own].T]
    return np.asarray(100 * total / np.where(present, present, np.nan))


def _average_precision(outcomes: Array, counts: Array, objects: Array) -> Array:
    """The mean, over 101 levels of recall, of the best precision at that level or beyond."""
    hits = counts[:, outcomes == 1].cumsum(1)
    tried = (counts * (outcomes >= 0)).cumsum(1)[:, outcomes == 1]
    best = np.maximum.accumulate((hits / np.maximum(tried, 1))[:, ::-1], 1)[:, ::-1]
    levels = np.searchsorted(_RECALLS, hits / np.maximum(objects, 1)[:, None], side="right")
    return np.asarray((best * np.diff(levels, prepend=0)).sum(1) / len(_RECALLS))
