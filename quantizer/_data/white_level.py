"""Bringing images of more than 8 bits to 0..255. Their files rarely say which value is white."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quantizer._data.files import Kind, kind_of
from quantizer._data.images import Decoded, decode_image
from quantizer._data.sources import naming
from quantizer._errors import DataError
from quantizer._numerics import Array

_CAMERA_WHITES = (1023, 4095, 16383)  # Of 10, 12 and 14 bits.
_FULL = 65535
_IMAGES_SURVEYED = 64


@dataclass
class WhiteLevels:
    """One for all images of a type, since a dark image alone would pass for one of fewer bits."""

    given: float | None
    _found: dict[str, float] = field(default_factory=dict)

    def of(self, image: Decoded, siblings: Sequence[Path]) -> float:
        white = image.white or self.given or self._from_values(image, siblings)
        if white is None or (image.is_truncated and white != _FULL):
            raise DataError(
                "it is in 16-bit colour and does not use the upper bits, which are all that Pillow reads: "
                f"save the images with 8 bits or as .npy. If they are just dark, give --white-level {_FULL}"
            )
        return white

    def _from_values(self, image: Decoded, siblings: Sequence[Path]) -> float | None:
        kind, (low, peak) = image.pixels.dtype.kind, image.bounds
        if kind not in self._found:
            others = _survey(siblings, kind)
            low, peak = min([low, *others]), max([peak, *others])
            if found := _white_for(peak, is_float=kind == "f"):
                self._found[kind] = found
        white = self._found.get(kind)
        if image.is_truncated or (white and low >= 0 and peak <= 1.001 * white):
            return white
        bits = next((bits for bits in (8, 10, 12, 14, 16) if peak < 2**bits), 32)
        example = "" if kind == "f" else f", such as {2**bits - 1} for {bits} bits"
        raise DataError(
            f"values from {low:g} to {peak:g} do not tell what white is in these images: give --white-level"
            f"{example}. With --white-level 255, the values stay as they are"
        )


def _survey(files: Sequence[Path], kind: str) -> list[float]:
    """The lowest and highest values of some images from all over the data."""
    paths = [path for path in files if kind_of(path) is Kind.IMAGE]
    values: list[float] = []
    for path in paths[:: math.ceil(len(paths) / _IMAGES_SURVEYED) or 1]:
        with naming(str(path)):
            image = decode_image(path, channels=3)
        if image.white is None and image.pixels.dtype.kind == kind:
            values += image.bounds
    return values


def _white_for(peak: float, *, is_float: bool) -> int | None:
    if is_float and peak <= 1.001:
        return 1
    if 127 < peak <= 255.25:
        return 255
    if _CAMERA_WHITES[-1] < peak <= _FULL and not is_float:
        return _FULL
    # Dark images of 16 bits have the values of bright ones of 12, but do not stop just where those end.
    return next((white for white in _CAMERA_WHITES if 0.99 * white <= peak <= white), None)


def as_8_bits(image: Decoded, white: float, channels: int) -> Array:
    """From 0 to 255, without rounding. Grey becomes opaque colour, as Pillow converts it."""
    pixels = image.pixels.astype(np.float64) * 255 / white
    if pixels.shape[-1] == channels:
        return pixels
    return np.concatenate([pixels, pixels, pixels, np.full_like(pixels, 255)][:channels], axis=-1)
