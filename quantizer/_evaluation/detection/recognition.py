"""Telling a detector's head from a model's graph.

A shape alone proves nothing, so each rule also asks which layers computed the columns.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, permutations

import numpy as np
from flatbuffers import flexbuffers

from quantizer._data.images import image_layout
from quantizer._evaluation.detection.anchors import (
    Anchored,
    Decoded,
    Level,
    Size,
    blazeface_anchors,
    ssd_anchors,
    yolox_anchors,
)
from quantizer._evaluation.detection.detectors import (
    Columns,
    DenseDetector,
    Detector,
    EndToEnd,
    PostProcessed,
)
from quantizer._evaluation.detection.provenance import Provenance, provenance_of
from quantizer._evaluation.heads import inner_tensors
from quantizer._evaluation.isolation import unconverted
from quantizer._formats.archive import export_metadata
from quantizer._formats.metadata import stated_anchors
from quantizer._graph import EntryPoint, Model, Tensor, entry_points
from quantizer._ops import Trait, UnsupportedError, has_trait
from quantizer._runtime.constants import is_static, static_value

BOXES, SCORES = "boxes", "scores"  # They end the names of the parts of a split output.
_POST_PROCESS = "CUSTOM:TFLite_Detection_PostProcess"
_SELECTS_BOXES = ("TOPK_V2", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "STABLEHLO_SORT")
_LARGEST_OUTPUT = 2**25
_MASK_COEFFICIENTS = 32


@dataclass(frozen=True)
class Table:
    """An output, read as a row for each anchor."""

    position: int
    origin: Provenance
    are_rows: bool

    @property
    def anchors(self) -> int:
        return len(self.origin.source)

    @property
    def width(self) -> int:
        return int(self.origin.source.shape[1])

    @property
    def scores(self) -> list[bool]:
        return list(map(bool, self.origin.is_score.min(0)))

    def columns(self, start: int, stop: int | None = None) -> Columns:
        return Columns(self.position, start, stop or self.width, self.width, self.are_rows)

    def levels(self, column: int, *, in_order: bool = False) -> list[Level]:
        """The feature maps that a column comes straight from, or none. `in_order` is the order of `Level`."""
        source, index = self.origin.source[:, column], self.origin.index[:, column]
        edges = [0, *(np.flatnonzero(np.diff(source)) + 1), len(source)]
        levels = []
        for start, stop in pairwise(edges):
            tensor = self.origin.sources[source[start]]
            if not _is_feature_map(tensor):
                return []
            _, height, width, channels = tensor.shape
            each, rest = divmod(int(stop - start), height * width)
            if rest or (
                in_order and (index[start:stop] // channels != np.arange(stop - start) // each).any()
            ):
                return []
            levels.append(Level(width, height, each))
        return levels


def input_size(entry: EntryPoint) -> Size | None:
    """If the model takes one image of a fixed size."""
    layout = image_layout(entry.inputs[0]) if len(entry.inputs) == 1 else None
    return (layout.width, layout.height) if layout and min(layout.width, layout.height) > 0 else None


def recognize(model: Model) -> Detector | None:
    entry, *others = entry_points(model)
    if others:
        return None
    if found := post_processed(entry):
        return found
    if not (size := input_size(entry)):
        return None
    tables = list(tables_of(entry))
    if len(stated := list(_as_stated(model, tables, size))) == 1:
        return stated[0]
    if split := _split_yolo(entry, tables, size):
        return split
    candidates = (
        *(_yolo(table, size) for table in tables),
        *(_two_tables(*pair, size) for pair in permutations(tables, 2)),
        *(_end_to_end(entry, table, size) for table in tables),
    )
    detectors = list(filter(None, candidates))
    return detectors[0] if len(detectors) == 1 else None


def tables_of(entry: EntryPoint) -> Iterator[Table]:
    """Each output that has two axes beside the batch, both ways round."""
    for position, port in enumerate(entry.outputs):
        shape = port.tensor.shape
        shape = (*shape[:2], shape[3]) if len(shape) == 4 and shape[2] == 1 else shape
        if len(shape) == 3 and 0 < math.prod(shape) <= _LARGEST_OUTPUT:
            try:
                origin = provenance_of(port.tensor, (shape[1], shape[2]))
            except UnsupportedError:  # Without a kernel for a slice, nothing is known of its columns.
                continue
            yield Table(position, origin, are_rows=False)
            yield Table(position, origin.transposed(), are_rows=True)


def post_processed(entry: EntryPoint) -> Detector | None:
    outputs = [unconverted(port.tensor) for port in entry.outputs]
    node = next((t.producer for t in outputs if t.producer and t.producer.op == _POST_PROCESS), None)
    if node is None or len(node.outputs) != 4 or not set(node.outputs) <= set(outputs):
        return None
    options = flexbuffers.Loads(bytes(node.extras["customOptions"]))
    boxes, scores, anchors = (unconverted(node.input(at)) for at in range(3))
    inner = {tensor: at for at, tensor in enumerate(inner_tensors(entry.graph), len(outputs))}
    classes, inside = options["num_classes"], None
    if boxes in inner and scores in inner and is_static(node.input(2)):
        scales = tuple(options[f"{name}_scale"] for name in "xywh")
        values = anchors.params.dequantize(anchors.value) if anchors.is_quantized else static_value(anchors)
        width = scores.shape[-1]
        inside = DenseDetector(
            name="ssd",
            box_columns=Columns(inner[boxes], 0, 4, boxes.shape[-1]),
            class_columns=Columns(inner[scores], width - classes, width, width),
            coder=Anchored(values[:, [1, 0, 3, 2]].astype(np.float64), scales, is_y_first=True),
        )
    return PostProcessed(outputs=tuple(map(outputs.index, node.outputs)), inside=inside, classes=classes)


def yolo_with(table: Table, name: str, coder: Anchored | Decoded, *, has_objectness: bool) -> DenseDetector:
    """The scores end where keypoints or the coefficients of a mask begin."""
    stop = [*table.scores, False].index(False, 5) if table.scores[5 if has_objectness else 4] else table.width
    count = (table.width - stop) // 3
    return DenseDetector(
        name=name,
        keypoint_count=count
        * (isinstance(coder, Decoded) and table.scores[stop:] == [False, False, True] * count),
        box_columns=table.columns(0, 4),
        objectness=table.columns(4, 5) if has_objectness else None,
        class_columns=table.columns(4 + has_objectness, stop),
        coder=coder,
    )


def _yolo(table: Table, size: Size) -> Detector | None:
    """Four columns of a box, and then scores from the feature maps of several scales."""
    scores = [*table.scores, False, False]
    if table.width < 5 or any(scores[:4]):
        return None
    sources = table.origin.source
    # YOLOv6 has a constant in the place of the objectness.
    first = 5 if is_static(table.origin.sources[sources[0, 4]]) else 4
    if not scores[first] or len(set(levels := table.levels(first))) < 2:
        return None
    if table.levels(0):
        is_yolox = scores[5] and table.levels(0, in_order=True) == levels and levels[0].anchors_per_cell == 1
        return yolo_with(table, "yolox", yolox_anchors(levels), has_objectness=True) if is_yolox else None
    has_objectness = scores[5] and (levels[0].anchors_per_cell > 1 or sources[0, 4] != sources[0, 5])
    name = "yolov5" if has_objectness else "yolov8"
    detector = yolo_with(table, name, Decoded(size), has_objectness=bool(has_objectness))
    is_rotated = table.width == detector.class_columns.stop + 1  # The last column is an angle.
    return None if is_rotated else detector


def _split_yolo(entry: EntryPoint, tables: list[Table], size: Size) -> Detector | None:
    """As `optimize --split-outputs` leaves it. Only the names tell its centres and sizes from corners."""
    for boxes, scores in permutations(tables, 2):
        labels = [entry.outputs[table.position].tensor.name.rpartition("/")[2] for table in (boxes, scores)]
        if labels != [BOXES, SCORES] or boxes.width != 4 or boxes.anchors != scores.anchors:
            continue
        if not (levels := scores.levels(scores.width - 1)):
            continue
        sources, is_raw = scores.origin.source[0], bool(boxes.levels(0))
        has_objectness = scores.width > 1 and bool(levels[0].anchors_per_cell > 1 or sources[0] != sources[1])
        return DenseDetector(
            name="yolox" if is_raw else "yolov5" if has_objectness else "yolov8",
            box_columns=boxes.columns(0, 4),
            objectness=scores.columns(0, 1) if has_objectness else None,
            class_columns=scores.columns(has_objectness),
            coder=yolox_anchors(levels) if is_raw else Decoded(size),
        )
    return None


def two_tables_with(boxes: Table, scores: Table, name: str, coder: Anchored | Decoded) -> DenseDetector:
    return DenseDetector(
        name=name,
        box_columns=boxes.columns(0, 4),
        class_columns=scores.columns(0),
        coder=coder,
        has_logits=bool(scores.levels(0)) and not scores.scores[0],
        may_have_background=name == "ssd",
    )


def _two_tables(boxes: Table, scores: Table, size: Size) -> Detector | None:
    """Boxes in one output and scores in another, for the same anchors on several scales."""
    if boxes.position == scores.position or boxes.anchors != scores.anchors or any(boxes.scores):
        return None
    levels = scores.levels(0)
    if len(set(levels)) < 2:
        return None
    if boxes.levels(0, in_order=True) == levels:
        if boxes.width == 4 and levels[0].anchors_per_cell > 1:
            return two_tables_with(boxes, scores, "ssd", ssd_anchors(levels))
        if boxes.width > 4 and boxes.width % 2 == 0 and scores.width == 1:  # With keypoints.
            return two_tables_with(boxes, scores, "blazeface", blazeface_anchors(levels, size))
    elif boxes.width == 4 and not boxes.levels(0) and all(scores.scores):
        return two_tables_with(boxes, scores, "yolo-nas", Decoded(size, gives_corners=True))
    return None


def _end_to_end(entry: EntryPoint, table: Table, size: Size) -> Detector | None:
    """Its rows may go on with the coefficients of a mask, or with keypoints."""
    operators = {node.op for node in entry.graph.nodes}
    more = table.width - 6
    if (
        table.are_rows
        or more < 0
        or (more % 3 and more != _MASK_COEFFICIENTS)
        or table.anchors <= table.width
    ):
        return None
    if "LOGISTIC" not in operators or operators.isdisjoint(_SELECTS_BOXES):
        return None
    coder, keypoints = Decoded(size, gives_corners=True), 0 if more % 3 else more // 3
    return EndToEnd(columns=table.columns(0, 6), coder=coder, keypoint_count=keypoints)


def _as_stated(model: Model, tables: list[Table], size: Size) -> Iterator[Detector]:
    """By the metadata of MediaPipe or of Ultralytics, if the shapes agree with it."""
    if stated := stated_anchors(model):
        coder = Anchored(np.array(stated.anchors), stated.scales, True, stated.has_log_sizes)
        fitting = [table for table in tables if table.anchors == len(stated.anchors) and not table.are_rows]
        for boxes, scores in permutations(fitting, 2):
            if boxes.width == 4 and not any(boxes.scores):
                yield replace(two_tables_with(boxes, scores, "ssd", coder), may_have_background=False)
    export = export_metadata(model.archive)
    for table in tables if export.get("task") == "detect" else ():
        if table.width == 4 + len(export["names"]) < table.anchors and all(table.scores[4:]):
            yield yolo_with(table, "yolov8", Decoded(size), has_objectness=False)


def _is_feature_map(tensor: Tensor) -> bool:
    node = tensor.producer
    return len(tensor.shape) == 4 and node is not None and has_trait(node, Trait.MULTIPLIES_MATRICES)
