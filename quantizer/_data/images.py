"""Decoding an image for one input of a model."""

from pathlib import Path

import numpy as np

from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._numerics import Array

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def _layout(port: Port) -> tuple[int, int, int, bool]:
    """Height, width, channels, and whether the channels come first."""
    match port.tensor.dimensions:
        case (_, height, width, channels) | (height, width, channels) if channels in _MODES:
            return height, width, channels, False
        case (_, channels, height, width) | (channels, height, width) if channels in _MODES:
            return height, width, channels, True
        case (-1, height, width):
            return height, width, 1, True
    raise DataError(
        f"input {port.name!r} has shape {list(port.tensor.dimensions)}, which is not that of an image"
    )


def load_image(path: Path, port: Port) -> tuple[Array, int]:
    """Pixels from 0 to 255, stretched to the input's size, and the axis of their channels."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    height, width, channels, channels_first = _layout(port)
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened) or opened
            if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
                image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
            if image.mode == "P":  # Only by this route does Pillow drop a palette's alpha without a warning.
                image = image.convert("RGBA")
            size = (width if width > 0 else image.width, height if height > 0 else image.height)
            image = image.convert(_MODES[channels]).resize(size, Image.Resampling.BILINEAR)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "it is not a valid image" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(f"it cannot be decoded: {cause}") from error
    pixels = np.atleast_3d(np.asarray(image))
    return (pixels.transpose(2, 0, 1), -3) if channels_first else (pixels, -1)
