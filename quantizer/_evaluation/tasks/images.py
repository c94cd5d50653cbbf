"""Models that give an image for an image, such as denoisers and super-resolution."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quantizer._data.label_images import LabelImages
from quantizer._data.photos import UnfitLabelsError
from quantizer._evaluation.errors import MAX_SQNR_DB
from quantizer._evaluation.results import View
from quantizer._evaluation.tasks.pictures import channels_last, data_url
from quantizer._evaluation.tasks.task import Label, Task, weighted_ratio
from quantizer._numerics import Array

_SPANS = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))  # From black to white.
_MAGNIFIED = 8

Record = tuple[float, float, float]  # The mean squared error, and the extremes of the truth.


@dataclass(frozen=True)
class ImageToImage(Task):
    name = "image"

    position: int
    are_channels_first: bool
    images: LabelImages = field(default_factory=LabelImages)

    def predict(self, outputs: Sequence[Array]) -> Array:
        return np.nan_to_num(
            channels_last(outputs[self.position], self.are_channels_first).astype(np.float32)
        )

    def truth(self, label: Label, prediction: Array) -> Array | None:
        """Pixels get the span and the order of channels in which they are nearest to the float model's."""
        if (values := label.array()) is not None:
            target = (
                channels_last(values, self.are_channels_first) if values.size == prediction.size else values
            )
            if target.shape != prediction.shape:
                raise UnfitLabelsError(
                    f"one has the shape {list(values.shape)}, and the output has {list(prediction.shape)}"
                )
            if target.dtype != np.uint8:
                return target
        elif label.photo and (pixels := self.images.target(label.photo, prediction.shape)) is not None:
            target = pixels
        else:
            return None
        forms = (low + (high - low) / 255 * target[..., ::step] for low, high in _SPANS for step in (1, -1))
        return min(forms, key=lambda form: float(np.square(form - prediction).mean()))

    def record(self, prediction: Array, truth: Array) -> Record:
        return (
            float(np.square(prediction - truth, dtype=np.float64).mean()),
            float(truth.min()),
            float(truth.max()),
        )

    def figures(self, records: Sequence[Record], weights: Array) -> dict[str, Array]:
        errors, lows, highs = np.array(records).T
        low, high = _span(lows.min(), highs.max())
        each = -10 * np.log10(np.maximum(errors / (high - low) ** 2, 10 ** (-MAX_SQNR_DB / 10)))
        return {"psnr": weighted_ratio([(db, 1) for db in each], weights)}

    def loss(self, wanted: Array, got: Array) -> tuple[float, str]:
        error = self.record(got, wanted)[0]
        return error, f"RMS error {error**0.5:.3g}"

    def views(self, truth: Array | None, wanted: Array, got: Array) -> list[View]:
        low, high = _span(wanted.min(), wanted.max())
        shown = {"labels": truth, "float": wanted, "quantized": got}
        shown[f"difference, times {_MAGNIFIED}"] = low + _MAGNIFIED * np.abs(got - wanted)
        return [
            View(title=title, overlay=data_url(255 * (image[..., :3] - low) / (high - low)))
            for title, image in shown.items()
            if image is not None
        ]


def _span(low: float, high: float) -> tuple[float, float]:
    """The first usual one that holds these values, of which a model may overshoot some."""
    fitting = (
        span for span in _SPANS if low > span[0] - 0.4 * span[1] and 0.1 * span[1] < high < 1.5 * span[1]
    )
    return next(fitting, (float(low), float(max(high, low + 1e-6))))
