"""Labels that are images: masks of classes, and what an image-to-image model should give."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from quantizer._data.files import Kind, kind_of
from quantizer._data.images import Layout, decode_image, resize_pixels
from quantizer._data.photos import MASK_FOLDERS, TARGET_FOLDERS, Photo, UnfitLabelsError
from quantizer._data.sources import naming
from quantizer._errors import DataError
from quantizer._numerics import Array

IGNORED = -1  # In a mask.
_VOID = 255  # As PASCAL VOC and Cityscapes mark what does not count.


class LabelImages:
    def __init__(self) -> None:
        self._images_in = cache(_images_in)

    def mask(self, photo: Photo, shape: Sequence[int], classes: int | None) -> Array | None:
        """The class of each cell of a grid over the input."""
        if (path := self._twin(photo, MASK_FOLDERS)) is None:
            return None
        with naming(str(path)):
            values = _mask_values(path)
            _check_proportions(values, photo)
        # A mask of two classes is mostly black and white, perhaps with soft edges.
        if classes == 2 and values.max() > _VOID / 2 and set(np.unique(values)) - {0, _VOID} != {1}:
            values = values > _VOID / 2
        values = np.where(values == _VOID, IGNORED, values.astype(np.int32))
        return photo.placed().sampled(values, shape[0], shape[1], IGNORED)

    def target(self, photo: Photo, shape: Sequence[int]) -> Array | None:
        """From 0 to 255, resized as the photo was, to this height, width and number of channels."""
        if (path := self._twin(photo, TARGET_FOLDERS)) is None:
            return None
        photo.placed()
        with naming(str(path)):
            image = decode_image(path, shape[2])
            _check_proportions(image.pixels, photo)
            if image.pixels.dtype != np.uint8:
                raise DataError("a target image must have 8 bits: give deeper ones as arrays")
        return resize_pixels(image.pixels, Layout(*shape), photo.resize.replace("none", "stretch"))

    def _twin(self, photo: Photo, names: Sequence[str]) -> Path | None:
        for folder in filter(None, map(photo.twin_folder, names)):
            if images := self._images_in(folder):
                stem = photo.path.stem
                if path := images.get(stem) or images.get(f"{stem}_mask"):
                    return path
                raise DataError(f"{folder} has no image called {stem}, for {photo.path}")
        return None


def _images_in(folder: Path) -> dict[str, Path]:
    paths = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    return {path.stem: path for path in paths if kind_of(path) is Kind.IMAGE}


def _mask_values(path: Path) -> Array:
    """The numbers that the file stores, which for a palette are not its colours."""
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image))).astype(np.int32)
    if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
        raise UnfitLabelsError(f"{path} has colours. Save masks in grey or with a palette, as class numbers")
    return values[..., 0]


def _check_proportions(pixels: Array, photo: Photo) -> None:
    height, width = pixels.shape[:2]
    if not math.isclose(width / height, photo.size[0] / photo.size[1], rel_tol=0.05):
        raise DataError(f"it is {width} by {height}, and its photo is {photo.size[0]} by {photo.size[1]}")
