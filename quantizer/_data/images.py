"""Decoding an image, and giving it the size of a model's input."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._numerics import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLES_PER_PIXEL = 258, 262, 277  # Tags of TIFF.


class Layout(NamedTuple):
    height: int = -1
    width: int = -1
    channels: int = 3
    channel_axis: int = -1


def image_layout(port: Port) -> Layout | None:
    match port.tensor.dimensions:
        case (_, height, width, channels) | (height, width, channels) if channels in _MODES:
            return Layout(height, width, channels, -1)
        case (_, channels, height, width) | (channels, height, width) if channels in _MODES:
            return Layout(height, width, channels, -3)
        case (-1, height, width):
            return Layout(height, width, 1, -3)
    return None


@dataclass(frozen=True)
class Decoded:
    """An upright image with the channels last."""

    pixels: Array  # uint8, unless the file has more bits.
    white: float | None  # None if the file does not say.
    is_truncated: bool = False  # Pillow keeps only the upper byte of 16-bit colour.

    @property
    def bounds(self) -> tuple[float, float]:
        finite = self.pixels[np.isfinite(self.pixels)]
        return (float(finite.min()), float(finite.max())) if finite.size else (0, 0)


def decode_image(path: Path, channels: int) -> Decoded:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(path) as image:
            return _decoded(image, channels)
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        unknown = "it is not a valid image, or of a kind that Pillow does not read, such as float colour TIFF"
        cause = unknown if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"it cannot be decoded: {cause}") from error


def _decoded(opened: "Image", channels: int) -> Decoded:
    from PIL import ImageOps

    tags = dict(getattr(opened, "tag_v2", {}))
    stated_white = _stored_white(opened, tags)  # Loading discards the description of the pixels.
    image = ImageOps.exif_transpose(opened) or opened
    if image.mode.startswith(("I", "F")):  # Converting would clip these at 255.
        values = np.asarray(image)[..., None]
        if tags.get(_PHOTOMETRIC) == 0 and values.dtype.kind == "u":  # White is zero.
            values = (stated_white or 65535) - values
        return Decoded(values, stated_white)
    if channels == 4 and len(image.getbands()) < 4 <= tags.get(_SAMPLES_PER_PIXEL, 0):
        raise DataError("Pillow drops the fourth channel of this TIFF file: save the images as .npy")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        *colours, alpha = (np.ptp(np.asarray(band)) for band in image.split())
        if channels < 4 and alpha and not any(colours):
            raise DataError("its picture is in the alpha channel alone: save it on a background")
    pixels = np.atleast_3d(np.asarray(image.convert(_MODES[channels])))
    return Decoded(pixels, 255) if stated_white else Decoded(pixels * np.uint16(257), None, is_truncated=True)


def _stored_white(image: Any, tags: dict[int, Any]) -> int | None:
    """The white of the values that Pillow gives. None for 16 or 32 bits, which often hold fewer."""
    if image.format == "TIFF":
        bits = max(tags.get(_BITS_PER_SAMPLE, (1,)))
        return 255 if bits <= 8 else 4095 if bits == 12 else None
    is_deep = image.mode.startswith(("I", "F"))
    if image.format == "PPM" and isinstance(maximum := image.tile[0].args[-1], int) and maximum > 255:
        return None if maximum == 65535 else 65535 if is_deep else 255  # Pillow scales by the maximum.
    return None if is_deep or (image.format == "PNG" and ";16" in image.tile[0].args) else 255


def resize_pixels(pixels: Array, layout: Layout, method: str) -> Array:
    """Whole numbers from 0 to 255 give what an image file of them gives."""
    from PIL import Image

    pixels = np.atleast_3d(pixels)
    if pixels.dtype == np.uint8 or np.array_equal(pixels, np.clip(pixels, 0, 255).round()):
        image = Image.fromarray((pixels[..., 0] if pixels.shape[-1] == 1 else pixels).astype(np.uint8))
        image = image.convert(_MODES[layout.channels])
        # Resized as a whole, the colours would be multiplied by the fourth channel.
        planes = image.split() if image.mode == "RGBA" else (image,)
    else:
        planes = tuple(Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(pixels, -1, 0))
    return np.concatenate([_resized(plane, layout, method) for plane in planes], axis=-1)


def _resized(image: "Image", layout: Layout, method: str) -> Array:
    from PIL import Image, ImageOps

    size = (
        layout.width if layout.width > 0 else image.width,
        layout.height if layout.height > 0 else image.height,
    )
    if method == "stretch":
        image = image.resize(size, Image.Resampling.BILINEAR)
    elif method == "crop":
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    elif method == "letterbox":
        scale = min(size[0] / image.width, size[1] / image.height)
        width, height = (max(round(side * scale), 1) for side in image.size)
        inner, image = image.resize((width, height), Image.Resampling.BILINEAR), Image.new(image.mode, size)
        image.paste(inner, ((size[0] - width) // 2, (size[1] - height) // 2))
    return np.atleast_3d(np.asarray(image))
