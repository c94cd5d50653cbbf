"""Semantic segmentation: a class for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quantizer._data.label_images import IGNORED, LabelImages
from quantizer._data.photos import UnfitLabelsError
from quantizer._evaluation.results import View
from quantizer._evaluation.tasks.pictures import channels_last, data_url
from quantizer._evaluation.tasks.task import Label, Task
from quantizer._numerics import Array

_VOID, _OPACITY = 255, 150
_COLOURS = np.array(
    [(47, 111, 208), (46, 160, 67), (230, 190, 0), (150, 80, 200), (0, 180, 190), (230, 110, 170)]
)
_DIFFERENT = (255, 60, 0, 255)


@dataclass(frozen=True)
class Segmentation(Task):
    name = "segmentation"

    position: int
    are_channels_first: bool
    classes: int | None  # None if the output holds class numbers.
    threshold: float  # For the one channel of two classes.
    offset: int
    images: LabelImages = field(default_factory=LabelImages)

    def predict(self, outputs: Sequence[Array]) -> Array:
        return self._mask(outputs[self.position])

    def _mask(self, output: Array) -> Array:
        scores = channels_last(output, self.are_channels_first)
        if self.classes is None:
            return np.asarray(np.maximum(scores[..., 0], 0).round(), np.int32)
        return np.asarray(
            scores.argmax(-1) if scores.shape[-1] > 1 else scores[..., 0] > self.threshold, np.int32
        )

    def truth(self, label: Label, prediction: Array) -> Array | None:
        if (values := label.array()) is not None:
            mask: Array | None = self._given_mask(values, prediction)
        else:
            mask = self.images.mask(label.photo, prediction.shape, self.classes) if label.photo else None
        if mask is None:
            return None
        mask = np.where(mask == IGNORED, IGNORED, np.maximum(mask + self.offset, IGNORED))
        if self.classes and mask.max() >= self.classes:
            raise UnfitLabelsError(
                f"there is a label {mask.max()}, and the model has {self.classes} classes. "
                "If they are counted differently, give --label-offset"
            )
        return mask

    def _given_mask(self, values: Array, prediction: Array) -> Array:
        if values.size == prediction.size * (self.classes or 0):  # One-hot.
            return self._mask(values)
        if np.squeeze(values).shape != np.squeeze(prediction).shape:
            raise UnfitLabelsError(
                f"one has the shape {list(values.shape)}, and the model's mask has {list(prediction.shape)}"
            )
        mask = np.round(values.reshape(prediction.shape).astype(np.float64)).astype(np.int32)
        return np.where(mask == _VOID, 1 if self.classes == 2 and 1 not in mask else IGNORED, mask)

    def record(self, prediction: Array, truth: Array) -> Array:
        """For each class, the pixels that have it in both, and in either."""
        found, true = prediction[truth >= 0], truth[truth >= 0]
        size = max(found.max(initial=0), true.max(initial=0)) + 1
        both, ours, theirs = (
            np.bincount(each, minlength=size) for each in (true[found == true], found, true)
        )
        return np.stack([both, ours + theirs - both])

    def figures(self, records: Sequence[Array], weights: Array) -> dict[str, Array]:
        """The mean is over the classes that occur."""
        size = max(each.shape[1] for each in records)
        counts = np.array([np.pad(each, ((0, 0), (0, size - each.shape[1]))) for each in records])
        both, either = weights @ counts[:, 0], weights @ counts[:, 1]
        present = (either > 0).sum(1)
        return {"miou": 100 * (both / np.maximum(either, 1)).sum(1) / np.where(present, present, np.nan)}

    def loss(self, wanted: Array, got: Array) -> tuple[float, str]:
        share = float(np.mean(wanted != got))
        return share, f"{share:.1%} of the pixels changed"

    def views(self, truth: Array | None, wanted: Array, got: Array) -> list[View]:
        shown = {"labels": truth, "float": wanted, "quantized": got}
        views = [View(title=title, overlay=_drawn(mask)) for title, mask in shown.items() if mask is not None]
        return [*views, View(title="changed", overlay=data_url((wanted != got)[..., None] * _DIFFERENT))]


def _drawn(mask: Array) -> str:
    """The first class is mostly the background, and stays clear."""
    turns, colour = np.divmod(mask - 1, len(_COLOURS))
    shades = _COLOURS[colour] * (1 - turns % 3 / 4)[..., None]
    return data_url(np.concatenate([shades, _OPACITY * (mask > 0)[..., None]], -1))
