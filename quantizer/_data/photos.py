"""Where an image file came from and where it lies in a model's input, so that its labels can follow it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantizer._numerics import Array

# Beside a folder called `images`, these hold its labels and no samples.
MASK_FOLDERS, TARGET_FOLDERS = ("masks", "labels", "annotations"), ("targets",)


class UnfitLabelsError(Exception):
    """The labels are sound, but cannot be used with this model. The message says why."""


@dataclass(frozen=True)
class Placement:
    """Of a whole photo, in fractions of the input. A cropped one reaches beyond 0 and 1."""

    left: float = 0.0
    top: float = 0.0
    width: float = 1.0
    height: float = 1.0

    @classmethod
    def of(cls, photo: tuple[int, int], size: tuple[int, int], method: str) -> "Placement":
        """Both are a width and a height in pixels."""
        ratios = np.divide(size, photo)
        if method == "crop":
            extent = ratios.max() / ratios
            return cls(*((1 - extent) / 2).tolist(), *extent.tolist())
        if method == "letterbox":
            inner = np.maximum(np.round(np.multiply(photo, ratios.min())), 1)
            return cls(*((size - inner) // 2 / size).tolist(), *(inner / size).tolist())
        return cls()

    def to_input(self, points: Array) -> Array:
        """From fractions of the photo. The last axis holds x and y, or several such pairs."""
        pairs = points.shape[-1] // 2
        return np.asarray(points * ([self.width, self.height] * pairs) + [self.left, self.top] * pairs)

    def sampled(self, pixels: Array, height: int, width: int, fill: int) -> Array:
        """The nearest pixel for each cell of a grid over the input, or `fill` where the photo is not."""
        rows = ((np.arange(height) + 0.5) / height - self.top) / self.height
        columns = ((np.arange(width) + 0.5) / width - self.left) / self.width
        at = (
            np.clip(each * n, 0, n - 1).astype(int)
            for each, n in zip((rows, columns), pixels.shape, strict=True)
        )
        is_inside = np.outer((rows >= 0) & (rows < 1), (columns >= 0) & (columns < 1))
        return np.where(is_inside, pixels[np.ix_(*at)], fill)


@dataclass(frozen=True)
class Photo:
    path: Path
    size: tuple[int, int]  # Its width and height, upright.
    resize: str
    placement: Placement | None  # None if a preprocess function gave it the input's size.

    def placed(self) -> Placement:
        if self.placement is None:
            raise UnfitLabelsError(
                "only the preprocess function knows where the photo lies in the input. Let --resize place it"
            )
        return self.placement

    def twin_folder(self, name: str) -> Path | None:
        """For data/images/val/1.jpg and "labels", it is data/labels/val."""
        parts = self.path.absolute().parent.parts
        at = max((at for at, part in enumerate(parts) if part.lower() == "images"), default=None)
        if at is None:
            return None
        folders = (Path(*parts[:at], each, *parts[at + 1 :]) for each in (name, name.title(), name.upper()))
        return next(filter(Path.is_dir, folders), None)


def without_label_images(files: list[Path], source: Path) -> list[Path]:
    """Masks and target images would pass for samples."""
    folders = {folder for parent in {path.parent for path in files} for folder in (parent, *parent.parents)}
    folders -= {source, *source.parents}
    with_images = {folder.parent for folder in folders if folder.name.lower() == "images"}
    names = (*MASK_FOLDERS, *TARGET_FOLDERS)
    left_out = {folder for folder in folders if folder.name.lower() in names and folder.parent in with_images}
    return [path for path in files if left_out.isdisjoint(path.parents)] if left_out else files
