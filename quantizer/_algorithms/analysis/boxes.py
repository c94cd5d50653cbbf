"""What counts of a detector's outputs: the scores and boxes of the few anchors that hold something.

By plain SQNR, thousands of empty anchors would outvote them, and coordinates would outvote the scores.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._data import Sample
from quantizer._evaluation.detection.anchors import Anchored
from quantizer._evaluation.detection.boxes import iou
from quantizer._evaluation.detection.detectors import NOTICED, Columns, DenseDetector, Detector, PostProcessed
from quantizer._evaluation.heads import inner_tensors
from quantizer._evaluation.runner import single_samples
from quantizer._graph import Graph, Tensor
from quantizer._interpreter.floats import variables
from quantizer._numerics import Array, Range
from quantizer._ops import Trait, has_trait
from quantizer._ops.curves import LOGISTIC_REACH
from quantizer._planning import Plan
from quantizer._runtime.constants import is_static, static_value

_FEWEST_BOXES = 8  # With fewer, the tensors tell more.
_LEAST_OFFSET, _LEAST_LOG_SIZE = -1.5, -3.0  # Against the anchor's size. No real box goes below them.
_STEEPEST = 8.0  # Times the slope of the median box.
_NUDGE = 1e-4  # Of a box's number, to find how fast it costs overlap.


@dataclass(frozen=True)
class BoxObjective:
    """Its arrays are those of `detector_tensors`."""

    detector: Detector
    energy: float  # Of the boxes in a mean sample.

    @classmethod
    def of(
        cls, detector: Detector, samples: Sequence[Sample], arrays: Sequence[Sequence[Array]]
    ) -> "BoxObjective | None":
        """None if the float model finds next to nothing, or is no detector after all."""
        images = [image for pair in zip(samples, arrays, strict=True) for image in single_samples(*pair)]
        if not all(map(detector.fits, images)):
            return None
        if sum(len(detector.boxes(image).confident()) for image in images) < _FEWEST_BOXES:
            return None
        return cls(detector, sum(detector.energy(image, image)[0] for image in images) / len(samples))

    @property
    def dense(self) -> DenseDetector | None:
        """The head that gradients can start from."""
        detector = self.detector.inside if isinstance(self.detector, PostProcessed) else self.detector
        return detector if isinstance(detector, DenseDetector) else None

    def noise(self, sample: Sample, wanted: Sequence[Array], got: Sequence[Array]) -> float:
        """As a share of the energy."""
        pairs = zip(single_samples(sample, wanted), single_samples(sample, got), strict=True)
        return sum(self.detector.energy(*pair)[1] for pair in pairs) / self.energy

    def visible_ranges(self, graph: Graph, plan: Plan) -> dict[Tensor, Range]:
        """The values that the decoding behind the graph tells apart, for the tensors that only it reads."""
        head, tensors, ranges = self.dense, detector_tensors(graph), dict[Tensor, Range]()
        if (
            head
            and isinstance(coder := head.coder, Anchored)
            and coder.has_log_sizes
            and head.box_columns.total == 4
        ):
            lowest = min(_LEAST_OFFSET * max(coder.scales[:2]), _LEAST_LOG_SIZE * max(coder.scales[2:]))
            ranges[tensors[head.box_columns.position]] = Range(lowest, math.inf)
        # Several classes could go into a softmax. And a float output is left as it is.
        if (
            head
            and head.has_logits
            and head.class_columns.total == 1
            and (graph, head.class_columns.position) in plan.returns
        ):
            ranges[tensors[head.class_columns.position]] = Range(-LOGISTIC_REACH, LOGISTIC_REACH)
        for node in reversed(graph.nodes):
            if has_trait(node, Trait.MOVES_DATA) and len(node.outputs) == 1 and node.output in ranges:
                ranges |= {t: ranges[node.output] for t in variables(node) if graph.consumer_count(t) == 1}
        return ranges

    def random_directions(
        self, sample: Sample, arrays: Sequence[Array], generator: np.random.Generator
    ) -> dict[int, Array]:
        """By position: the gradient of a sum of the errors in scores and overlaps, with random signs."""
        if (dense := self.dense) is None:
            return {}
        directions = [np.zeros(array.shape, np.float32) for array in arrays]
        for image, own in zip(
            single_samples(sample, arrays), single_samples(sample, directions), strict=True
        ):
            for columns, slopes in _slopes(dense, image):
                array, signs = own[columns.position], generator.choice([-1, 1], slopes.shape)
                table = (
                    array.reshape(columns.total, -1).T
                    if columns.are_rows
                    else array.reshape(-1, columns.total)
                )
                table[:, columns.stop - slopes.shape[1] : columns.stop] = signs * slopes / self.energy**0.5
        return {position: directions[position] for position in dense.reads}


def detector_tensors(graph: Graph) -> list[Tensor]:
    return [*graph.outputs, *inner_tensors(graph)]


def detector_arrays(graph: Graph, values: Mapping[Tensor, Array]) -> list[Array]:
    return [static_value(t) if is_static(t) else values[t] for t in detector_tensors(graph)]


def _slopes(detector: DenseDetector, arrays: Sequence[Array]) -> Iterator[tuple[Columns, Array]]:
    """For each anchor and column, how fast an error in it costs score or overlap."""
    scores = detector.scores(arrays)
    is_near = scores > NOTICED / 2  # An error could lift it out of the background.
    objectness = detector.objectness.of(arrays) if detector.objectness else np.ones((1, 1), np.float32)
    classes = scores / np.maximum(objectness, 1e-9)
    yield (
        detector.class_columns,
        is_near * objectness * (classes * (1 - classes) if detector.has_logits else 1),
    )
    if detector.objectness:
        yield detector.objectness, np.linalg.norm(is_near * classes, axis=1, keepdims=True)

    numbers = detector.box_columns.of(arrays).astype(np.float64)
    corners = detector.coder(numbers)
    has_area = iou(corners, corners)
    misfits = [has_area - iou(corners, detector.coder(numbers + nudge)) for nudge in _NUDGE * np.eye(4)]
    weights = np.linalg.norm(np.maximum(scores - NOTICED, 0), axis=1, keepdims=True)
    slopes = np.abs(np.stack(misfits, 1)) / _NUDGE
    # A box of next to no size is lost by any error, and can be lost only once.
    most = _STEEPEST * np.median(slopes[weights[:, 0] > 0], 0) if weights.any() else 0
    yield detector.box_columns, weights * np.minimum(slopes, most)
