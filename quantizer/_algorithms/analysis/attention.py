"""Where a layer of a detector should be exact: around the objects, and not in the background."""

from collections.abc import Sequence

import numpy as np

from quantizer._algorithms.analysis.boxes import detector_arrays, detector_tensors
from quantizer._data import Sample
from quantizer._evaluation.detection.boxes import Boxes
from quantizer._evaluation.detection.detectors import NOTICED, Detector
from quantizer._evaluation.runner import single_samples
from quantizer._graph import Model, entry_points
from quantizer._interpreter.floats import trace
from quantizer._numerics import Array, Shape

_BACKGROUND = 0.25  # Its weight against that of the objects, since no false box may appear in it.
_SPREAD, _CONTEXT = 1 / 3, 1 / 32  # The width of an object's bell: shares of its box and of the image.
_MOST_OBLONG = 4  # Beyond that, a tensor is no feature map.


class Attention:
    """It goes by the boxes that the float model finds, and needs no labels."""

    def __init__(self, model: Model, samples: Sequence[Sample], detector: Detector) -> None:
        self.graph = entry_points(model)[0].graph
        self._images = [
            [detector.boxes(image) for image in single_samples(sample, detector_arrays(self.graph, values))]
            for sample, values in zip(
                samples, trace(model, samples, detector_tensors(self.graph)), strict=True
            )
        ]

    def shares(self, sample: int, shape: Shape) -> Array | None:
        """Of each pixel of a feature map, row by row. They add up to 1. None for another kind of tensor."""
        if len(shape) != 4 or not 0 < max(shape[1:3]) <= _MOST_OBLONG * min(shape[1:3]):
            return None
        weights = np.zeros(shape[:3])
        for image, boxes in zip(weights, self._images[sample], strict=False):
            image += np.sqrt(_bells(boxes[boxes.scores > NOTICED], *image.shape))
        weights = weights.ravel() / (weights.sum() or 1) + _BACKGROUND / weights.size
        return np.asarray(weights / weights.sum())


def _bells(boxes: Boxes, height: int, width: int) -> Array:
    """One for each box, whose volume is the square of its score."""
    corners = np.nan_to_num(boxes.corners).clip(0, 1)
    centres = (corners[:, :2] + corners[:, 2:]) / 2
    spreads = np.abs(corners[:, 2:] - corners[:, :2]) * _SPREAD + _CONTEXT

    def along(axis: int, size: int) -> Array:
        distances = ((np.arange(size) + 0.5) / size - centres[:, [axis]]) / spreads[:, [axis]]
        return np.asarray(np.exp(-np.square(distances) / 2) / spreads[:, [axis]])

    return np.asarray((along(1, height).T * np.square(boxes.scores)) @ along(0, width))
