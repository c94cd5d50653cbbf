"""A model's task: the one that the user names, or one of which its graph and outputs leave no doubt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantizer._data import Sample
from quantizer._data.annotations import ObjectLabels, Vocabulary
from quantizer._data.images import image_layout
from quantizer._errors import OptionError
from quantizer._evaluation.detection.anchors import Size
from quantizer._evaluation.heads import Head
from quantizer._evaluation.runner import Runner, single_samples
from quantizer._evaluation.tasks.detection import Detection
from quantizer._evaluation.tasks.embeddings import Embedding
from quantizer._evaluation.tasks.images import ImageToImage
from quantizer._evaluation.tasks.keypoints import Coordinates, Heatmaps, Keypoints, is_like_movenet
from quantizer._evaluation.tasks.language import Language
from quantizer._evaluation.tasks.segmentation import Segmentation
from quantizer._evaluation.tasks.task import Task
from quantizer._formats.archive import class_names, export_metadata
from quantizer._numerics import Array

_SMALLEST_MAP = 8  # In pixels along a side.
_SHORTEST_EMBEDDING = 16


@dataclass(frozen=True)
class _Output:
    """One output of the float model for the first sample, with what else tells its meaning."""

    head: Head
    values: Array
    size: Size | None  # Of the input, if that is one image.
    channels: int
    is_named: bool  # The user has named the task, so it need only be possible.
    source: Path | None
    vocabulary: Vocabulary

    def as_map(self) -> tuple[bool, int, float] | None:
        """Whether the channels come first, their number, and how much wider than the input it is."""
        shape = self.values.shape
        if len(shape) not in (3, 4) or shape[0] != 1:
            return None
        forms = [(False, *shape[1:], 1)[:4], *[(True, *shape[2:], shape[1])] * (len(shape) == 4)]
        width, height = self.size or (0, 0)
        maps = [form for form in forms if min(form[1:3]) >= _SMALLEST_MAP]
        fitting = [form for form in maps if math.isclose(form[2] * height, form[1] * width, rel_tol=0.1)]
        if not (found := fitting or maps * self.is_named):
            return None
        return bool(found[0][0]), found[0][3], found[0][2] / width if width else 0


def choose_task(
    reference: Runner, sample: Sample, outputs: Sequence[Array], source: Path | None, label_offset: int
) -> Task | None:
    """`outputs` are the float model's for one image of `sample`."""
    name, detector, archive = reference.task.name, reference.detector, reference.model.archive
    names = class_names(archive) or list(export_metadata(archive).get("names", {}).values())
    vocabulary = Vocabulary(names=names, offset=label_offset)
    if detector and detector.fits(outputs):
        vocabulary = replace(vocabulary, classes=detector.classes, keypoints=detector.keypoint_count)
        return Detection(detector, ObjectLabels(source, vocabulary))
    if name == "none" or (detector and name is None):
        return None
    layout = image_layout(sample.entry.inputs[0]) if len(sample.arrays) == 1 else None
    shape = np.moveaxis(sample.arrays[0], layout.channel_axis, -1).shape if layout else None
    size, channels = ((shape[-2], shape[-3]), shape[-1]) if shape else (None, 0)
    candidates = [
        _Output(Head(port.name, port.tensor, at), outputs[at], size, channels, bool(name), source, vocabulary)
        for at, port in enumerate(sample.entry.outputs)
        if outputs[at].dtype.kind in "biuf" and outputs[at].size
    ]
    if name is None:  # Beside other outputs, a map or a direction may be a mere by-product.
        found = (rule(each) for each in candidates * (len(candidates) == 1) for rule in _RULES.values())
        return next(filter(None, found), None)
    if name in _RULES and (task := next(filter(None, map(_RULES[name], candidates)), None)):
        return task
    shapes = ", ".join(str(list(each.values.shape)) for each in candidates)
    raise OptionError(f"--task {name} does not fit the outputs of the float model: {shapes}")


def task_of(reference: Runner, sample: Sample) -> Task | None:
    """Runs the float model on the sample."""
    if reference.language:
        return Language(reference, 1)
    return choose_task(reference, sample, single_samples(sample, reference.run_to_judge(sample))[0], None, 0)


def _segmentation(output: _Output) -> Task | None:
    if (form := output.as_map()) is None:
        return None
    is_first, channels, zoom = form
    origins, values = output.head.origins, output.values
    is_chosen = values.dtype.kind == "b" or "ARG_MAX" in _operators_behind(output.head)
    has_numbers = channels == 1 and (is_chosen or values.dtype.kind != "f")
    is_sure = (
        (has_numbers and is_chosen)
        or (origins == {"RESIZE_BILINEAR"} and zoom == 1 and channels > 4)  # DeepLab's logits.
        or (origins == {"SOFTMAX"} and channels > 1)
        or (origins == {"LOGISTIC"} and channels == 1 and output.channels == 3)
    )
    if not (output.is_named or (is_sure and zoom and values.ndim + has_numbers > 3)):
        return None
    classes = None if has_numbers and values.dtype.kind != "b" else max(channels, 2)
    threshold = 0.5 if origins == {"LOGISTIC"} or (values.min() >= 0 and values.max() <= 1) else 0.0
    return Segmentation(output.head.position, is_first, classes, threshold, output.vocabulary.offset)


def _operators_behind(head: Head) -> list[str]:
    """The last two that compute, since class numbers may be cast to float."""
    node = head.producer
    before = node.input(0).producer if node and node.op == "CAST" else None
    return [each.op for each in (node, before) if each]


def _image(output: _Output) -> Task | None:
    if (form := output.as_map()) is None or form[1] not in (1, 3, 4):
        return None
    is_first, channels, zoom = form
    is_sure = channels == output.channels == 3 and zoom >= 1 and output.values.ndim == 4
    return ImageToImage(output.head.position, is_first) if output.is_named or is_sure else None


def _keypoints(output: _Output) -> Task | None:
    values = output.values
    if not (output.is_named or (output.size and is_like_movenet(values))):
        return None
    form = output.as_map() if values.ndim == 4 else None
    if (read := Heatmaps(form[0]) if form else Coordinates.of(values, output.size or (1, 1))) is None:
        return None
    labels = ObjectLabels(output.source, replace(output.vocabulary, keypoints=len(read(values))))
    return Keypoints(output.head.position, read, labels, values.shape)


def _embedding(output: _Output) -> Task | None:
    values = output.values
    if values.size < 2 or values.size != max(values.shape):
        return None
    is_direction = math.isclose(np.linalg.norm(values), 1, rel_tol=1e-3) and values.min() < 0
    is_sure = values.size >= _SHORTEST_EMBEDDING and is_direction
    is_sure = is_sure and output.head.origins <= {"L2_NORMALIZATION", "DIV", "MUL"}
    return Embedding(output.head.position) if output.is_named or is_sure else None


_RULES: dict[str, Callable[[_Output], Task | None]] = {
    "segmentation": _segmentation,
    "keypoints": _keypoints,
    "image": _image,
    "embedding": _embedding,
}
