import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from quantizer import DataError
from tests.support.feeding import fed, model_taking

GREY = np.linspace(0, 1, 24).reshape(4, 6)


def saved(path, values, dtype):
    Image.fromarray((values if dtype == "f4" else values.round()).astype(dtype)).save(path)
    return path


def seen(source, channels=1, **options):
    samples, _ = fed(model_taking((1, 4, 6, channels)), source, std=255, **options)
    return np.array(samples)[:, 0, 0]


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        *(("tif", "f4", white) for white in (1, 255)),
        *(("tif", "i4", white) for white in (255, 4095, 65535)),
        *(("png", "u2", white) for white in (255, 1023, 4095, 16383, 65535)),
        ("tif", ">u2", 4095),
        ("pgm", "u2", 4095),
    ],
)
def test_a_dark_image_and_a_bright_one_share_their_white(name, dtype, white, tmp_path):
    (
        saved(tmp_path / f"a.{name}", GREY * white / 16, dtype),
        saved(tmp_path / f"b.{name}", GREY * white, dtype),
    )
    tolerance = 1e-6 if dtype == "f4" else 0.51 / white
    np.testing.assert_allclose(seen(tmp_path)[..., 0], [GREY / 16, GREY], atol=tolerance)
    np.testing.assert_allclose(seen(tmp_path, limit=1)[..., 0], [GREY / 16], atol=tolerance)


def test_grey_becomes_opaque_colour_and_the_summary_tells_the_white(tmp_path):
    path = saved(tmp_path / "a.tif", GREY, "f4")
    np.testing.assert_allclose(seen(path, 4)[0], np.dstack([GREY, GREY, GREY, np.ones((4, 6))]), atol=1e-6)
    _, stream = fed(model_taking((1, 2, 3, 3)), path, std=255)
    assert "images: 0..1 brought to 0..255 before normalization" in stream.preparation


@pytest.mark.parametrize(
    ("dtype", "values"), [("u2", GREY * 3000), ("f4", GREY * 80), ("f4", GREY - 0.5), ("i4", GREY * 1e6)]
)
def test_values_that_leave_a_doubt_need_the_white_level(dtype, values, tmp_path):
    path = saved(tmp_path / "a.tif", values, dtype)
    with pytest.raises(DataError, match="give --white-level"):
        seen(path)
    np.testing.assert_allclose(seen(path, white_level=4095)[0, ..., 0] * 4095, Image.open(path), rtol=1e-5)


def test_a_file_that_states_its_white_is_believed(tmp_path):
    values = (GREY * 500).round()
    (tmp_path / "a.pgm").write_bytes(b"P5 6 4 4095\n" + values.astype(">u2").tobytes())
    for options in ({}, {"white_level": 4095}):
        np.testing.assert_allclose(seen(tmp_path, **options)[0, ..., 0], values / 4095, atol=1e-4)


def test_a_tiff_file_of_packed_12_bit_values(tmp_path):
    values = (GREY * 500).astype(int)
    pixels = bytes.fromhex("".join(f"{value:03x}" for value in values.ravel()))
    tags = {256: 6, 257: 4, 258: 12, 259: 1, 262: 1, 273: 8, 278: 4, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = struct.pack("<2sHI", b"II", 42, 8 + len(pixels))
    (tmp_path / "a.tif").write_bytes(header + pixels + struct.pack("<H", len(tags)) + entries + bytes(4))
    np.testing.assert_allclose(seen(tmp_path)[0, ..., 0], values / 4095, atol=1e-6)


def colour_png(path, values):
    """Pillow does not write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in np.dstack([values] * 3))
    chunks = (b"IHDR" + struct.pack(">IIB4B", 6, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    parts = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    return path


def test_16_bit_colour_is_read_only_if_it_uses_the_upper_bits(tmp_path):
    full = seen(colour_png(tmp_path / "a.png", GREY * 65535), 3)
    np.testing.assert_allclose(full[0], np.dstack([GREY] * 3), atol=1 / 255)
    for options in ({}, {"white_level": 4095}):
        with pytest.raises(DataError, match="does not use the upper bits"):
            seen(colour_png(tmp_path / "a.png", GREY * 4095), 3, **options)
