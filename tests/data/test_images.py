import numpy as np
import pytest
from PIL import Image

from quantizer import DataError, OptionError
from tests.support.feeding import fed, model_taking
from tests.support.metadata import with_normalization

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "photo.PNG")
    return tmp_path


def test_images_are_resized_and_go_to_the_unit_interval(photo):
    ((sample,),), stream = fed(model_taking((1, 3, 4, 3)), photo)
    expected = np.asarray(Image.fromarray(PIXELS).resize((4, 3), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(sample, expected[None] / 255, rtol=1e-6)
    assert "0..1" in stream.normalizer.used[0]


def test_the_metadata_outranks_the_default_and_the_flags_outrank_both(photo):
    net = with_normalization(model_taking((1, 6, 10, 3)), [100, 110, 120], [50])
    ((sample,),), stream = fed(net, photo)
    np.testing.assert_allclose(sample[0], (PIXELS - np.float32([100, 110, 120])) / 50)
    assert stream.normalizer.used == ["mean 100,110,120, std 50 (from the model's metadata)"]
    np.testing.assert_allclose(fed(net, photo, std=2)[0][0][0][0], PIXELS / 2)
    np.testing.assert_array_equal(fed(net, PIXELS)[0][0][0], sample)


def test_other_layouts(photo):
    def first(shape, **options):
        return fed(model_taking(shape), photo, **{"std": 1} | options)[0][0][0]

    np.testing.assert_array_equal(first((1, -1, -1, 3))[0], PIXELS)
    np.testing.assert_array_equal(
        first((1, 3, 6, 10), mean=[0, 1, 2])[0], (PIXELS - [0.0, 1, 2]).transpose(2, 0, 1)
    )
    grey = np.asarray(Image.fromarray(PIXELS).convert("L"))
    np.testing.assert_array_equal(first((1, 6, 10, 1))[0, ..., 0], grey)
    np.testing.assert_array_equal(first((1, 6, 10))[0], grey)


@pytest.mark.parametrize("form", ["alpha", "palette", "16-bit", "16-bit pgm", "cmyk", "rotated"])
def test_the_same_picture_gives_the_same_sample_however_it_is_saved(form, tmp_path):
    grey, exif = Image.fromarray(PIXELS[..., 0]), Image.Exif()
    if form == "rotated":
        exif[0x0112] = 6
    image = {
        "alpha": grey.convert("RGBA"),
        "palette": grey.convert("P"),
        "16-bit": Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257),
        "16-bit pgm": Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257),
        "cmyk": grey.convert("CMYK"),
        "rotated": grey.rotate(90, expand=True),
    }[form]
    image.save(tmp_path / f"é 1.{ {'16-bit pgm': 'pgm', 'cmyk': 'tif'}.get(form, 'png') }", exif=exif)
    np.testing.assert_array_equal(
        fed(model_taking((1, 6, 10, 3)), tmp_path, std=1)[0][0][0][0], PIXELS[..., [0] * 3]
    )


def test_litter_is_counted_and_a_limit_draws_from_every_class(tmp_path):
    for label in (10, 20):
        (tmp_path / str(label)).mkdir()
        for name in ("a.png", "b.bmp", "c.png"):
            Image.new("L", (1, 1), label).save(tmp_path / str(label) / name)
    for name in (".DS_Store", "._a.png", "README.md", "Thumbs.db", "notes.csv"):
        (tmp_path / name).write_text("litter")
    samples, stream = fed(model_taking((1, 1, 1, 1)), tmp_path, std=1, limit=3)
    assert ([sample.item() for (sample,) in samples], stream.ignored_files) == ([10, 10, 20], 5)


def test_a_broken_image_and_a_model_that_takes_none_are_refused(photo):
    with pytest.raises(DataError, match="not that of an image"):
        fed(model_taking((1, 640)), photo)
    (photo / "z.jpg").write_text("not an image")
    with pytest.raises(DataError, match=r"z\.jpg: it cannot be decoded"):
        fed(model_taking((1, 6, 10, 3)), photo)


def test_a_cmyk_jpeg_keeps_its_colour(tmp_path):
    Image.new("RGB", (8, 8), (200, 100, 30)).convert("CMYK").save(tmp_path / "a.JPG", quality=100)
    np.testing.assert_allclose(
        fed(model_taking((1, 1, 1, 3)), tmp_path, std=1)[0][0][0].ravel(), [200, 100, 30], atol=2
    )


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("channels_first", [False, True])
def test_ways_to_resize(photo, as_array, channels_first):
    def resized(height, width, method):
        net = model_taking((1, 3, height, width) if channels_first else (1, height, width, 3))
        ((sample,),), _ = fed(net, PIXELS[None] if as_array else photo, std=1, resize=method)
        return np.moveaxis(sample[0], 0, -1) if channels_first else sample[0]

    np.testing.assert_array_equal(resized(6, 6, "crop"), PIXELS[:, 2:8])
    np.testing.assert_array_equal(resized(10, 10, "letterbox"), np.pad(PIXELS, [(2, 2), (0, 0), (0, 0)]))
    stretched = Image.fromarray(PIXELS).resize((5, 7), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(resized(7, 5, "stretch"), np.asarray(stretched))
    with pytest.raises(DataError, match=r"shape \[6, 10, 3\] does not fit"):
        resized(6, 6, "none")


def test_an_array_of_fractions_is_resized_without_rounding():
    ((sample,),), _ = fed(model_taking((1, 6, 6, 3)), PIXELS / 255, resize="crop")
    np.testing.assert_allclose(sample[0], PIXELS[:, 2:8] / 255, rtol=1e-6)


def test_bgr_comes_after_the_mean_which_is_in_rgb_order(photo):
    expected = (PIXELS - [1.0, 2, 3])[..., ::-1]
    for source in (photo, PIXELS):
        ((sample,),), _ = fed(model_taking((1, 6, 10, 3)), source, mean=[1, 2, 3], bgr=True)
        np.testing.assert_array_equal(sample[0], expected)
    ((sample,),), _ = fed(model_taking((1, 3, 6, 10)), photo, mean=[1, 2, 3], bgr=True)
    np.testing.assert_array_equal(sample[0], expected.transpose(2, 0, 1))
    with pytest.raises(OptionError, match="colour images"):
        fed(model_taking((1, 6, 10, 1)), photo, bgr=True)


@pytest.mark.parametrize("name", ["a.jfif", "a.avif", "a.jp2"])
def test_other_suffixes(name, tmp_path):
    Image.new("RGB", (8, 8), (200, 100, 30)).save(tmp_path / name, quality=100)
    ((sample,),), _ = fed(model_taking((1, 1, 1, 3)), tmp_path, std=1)
    np.testing.assert_allclose(sample.ravel(), [200, 100, 30], atol=3)


@pytest.mark.parametrize("method", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("as_array", [False, True])
def test_the_fourth_channel_leaves_the_colours_alone(method, as_array, tmp_path):
    pixels = np.dstack([PIXELS, PIXELS[..., 0] % 2])
    Image.fromarray(pixels).save(tmp_path / "a.png")
    ((four,),), _ = fed(model_taking((1, 4, 5, 4)), pixels if as_array else tmp_path, std=1, resize=method)
    ((three,),), _ = fed(model_taking((1, 4, 5, 3)), PIXELS, std=1, resize=method)
    np.testing.assert_array_equal(four[..., :3], three)


def test_channels_that_would_be_lost_are_refused(tmp_path):
    Image.fromarray(np.dstack([0 * PIXELS, PIXELS[..., 0]])).save(tmp_path / "drawing.png")
    with pytest.raises(DataError, match="alpha channel alone"):
        fed(model_taking((1, 6, 10, 1)), tmp_path)
    Image.fromarray(PIXELS).convert("RGBX").save(tmp_path / "infrared.tif")
    with pytest.raises(DataError, match="drops the fourth channel"):
        fed(model_taking((1, 6, 10, 4)), tmp_path / "infrared.tif")
