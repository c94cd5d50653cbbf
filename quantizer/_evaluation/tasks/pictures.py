"""Images as data URLs, for the page."""

import base64
import io

import numpy as np

from quantizer._numerics import Array

_PICTURE_SIZE, _THUMBNAIL_SIZE = 384, 96


def data_url(pixels: Array, size: int = _PICTURE_SIZE, *, is_photo: bool = False) -> str:
    """Of values from 0 to 255 with the channels last. JPEG's own errors would hide a model's."""
    from PIL import Image

    values = np.clip(np.nan_to_num(pixels), 0, 255).astype(np.uint8)
    image = Image.fromarray(values[..., 0] if values.shape[-1] == 1 else values)
    image.thumbnail((size, size))
    content, kind = io.BytesIO(), "jpeg" if is_photo else "png"
    image.save(content, kind)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def thumbnail(pixels: Array | None) -> str | None:
    return None if pixels is None else data_url(visible(pixels), _THUMBNAIL_SIZE)


def visible(pixels: Array) -> Array:
    """Up to three channels, stretched to 0..255 unless they are bytes."""
    values = np.nan_to_num(pixels[..., :3].astype(np.float32))
    if pixels.dtype == np.uint8:
        return values
    return np.asarray((values - values.min()) * (255 / max(float(np.ptp(values)), 1e-30)))


def channels_last(array: Array, is_first: bool) -> Array:
    """One image without its batch, with three axes."""
    image = np.atleast_3d(array[0] if array.ndim > 2 and len(array) == 1 else array)
    return np.moveaxis(image, 0, -1) if is_first else image
