"""The detector that the user names, where the graph does not tell."""

from dataclasses import dataclass

from quantizer._errors import OptionError, check_choice
from quantizer._evaluation.detection.anchors import Decoded, Level, Size, ssd_anchors, yolox_anchors
from quantizer._evaluation.detection.detectors import Decoder, Detector, EndToEnd, UserDecoded
from quantizer._evaluation.detection.recognition import (
    Table,
    input_size,
    recognize,
    tables_of,
    two_tables_with,
    yolo_with,
)
from quantizer._graph import Model, entry_points
from quantizer._task_names import HEADS, TASKS

_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (8, 16), (16, 32))


@dataclass(frozen=True)
class TaskChoice:
    """The keywords `task` and `decoder`."""

    name: str | None = None
    decoder: Decoder | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            check_choice("task", self.name, (*TASKS, *HEADS))
        if self.decoder is not None and (not callable(self.decoder) or self.name not in (None, "detection")):
            raise OptionError("decoder must be a function that gives boxes, and goes with no other task")


def choose_detector(model: Model, choice: TaskChoice) -> Detector | None:
    entry, *others = entry_points(model)
    if choice.decoder and not others:
        return UserDecoded(decoder=choice.decoder, names=tuple(port.name for port in entry.outputs))
    if choice.name is None and not choice.decoder:
        return recognize(model)
    if choice.name == "keypoints":
        return found if (found := recognize(model)) and found.keypoint_count else None
    if choice.name not in (None, "detection", *HEADS):
        return None
    if others:
        raise OptionError("only a model with one signature can be scored as a detector")
    found, size = recognize(model), input_size(entry)
    if found and (
        choice.name in ("detection", found.name) or (choice.name, found.name[:6]) == ("ssd", "TFLite")
    ):
        return found
    tables = [table for table in tables_of(entry) if table.anchors > table.width]
    if size and choice.name and (named := _named(choice.name, tables, size)):
        return named
    shapes = ", ".join(str(list(port.tensor.dimensions)) for port in entry.outputs)
    raise OptionError(
        f"--task {choice.name} does not fit the model, whose outputs are {shapes}. Name its head "
        f"({', '.join(HEADS)}), which needs an input of a fixed size, or give decoder= in Python"
    )


def _named(name: str, tables: list[Table], size: Size) -> Detector | None:
    if name == "ssd":
        boxes = next((each for each in tables if each.width == 4 and not any(each.scores)), None)
        others = (each for each in tables if boxes and each is not boxes and each.anchors == boxes.anchors)
        if boxes and (scores := next(others, None)) and (levels := boxes.levels(0)):
            return two_tables_with(boxes, scores, name, ssd_anchors(levels))
        return None
    table = max(tables, key=lambda each: each.width, default=None)
    if table is None or table.width < (5 if name == "yolov8" else 6):
        return None
    if name == "yolov10":
        return EndToEnd(columns=table.columns(0, 6), coder=Decoded(size, gives_corners=True))
    if name == "yolox":
        grids = ([Level(size[0] // each, size[1] // each) for each in strides] for strides in _YOLOX_STRIDES)
        grid = next((g for g in grids if sum(each.width * each.height for each in g) == table.anchors), None)
        return yolo_with(table, name, yolox_anchors(grid), has_objectness=True) if grid else None
    return (
        None
        if name == "detection"
        else yolo_with(table, name, Decoded(size), has_objectness=name == "yolov5")
    )
