import numpy as np
import pytest
from PIL import Image

from quantizer import DataError
from quantizer._formats import read_model
from quantizer._pipeline.samples import open_samples
from tests.data.test_images import with_normalization
from tests.support.feeding import fed, model_taking, peak_bytes
from tests.support.judges import ROOT

RANDOM = np.random.default_rng(0)
COARSE = RANDOM.integers(256, size=(12, 4, 4, 3), dtype=np.uint8)
PHOTOS = np.float32([Image.fromarray(each).resize((16, 16), Image.Resampling.BICUBIC) for each in COARSE])
PLANAR = PHOTOS.transpose(0, 3, 1, 2)
SHAPE = (1, 16, 16, 3)


def warnings(source, net=None, **options):
    return list(fed(net or model_taking(SHAPE), source, **options)[1].warnings())


def changed(index, value):
    photos = PHOTOS / 255
    photos[index] = value
    return photos


FINDINGS = {
    "1 sample with one value throughout: sample 3 of": changed(3, 0),
    "2 samples with one value throughout: sample 3 of the data, sample 4 of": changed([3, 4], [0.1, 0.5, 1]),
    "sample 7 of the data repeats sample 2 of": changed(7, PHOTOS[2] / 255),
    "only 3 samples": PHOTOS[:3],
    "different scales: sample 5 of the data reaches 1000": changed(5, PHOTOS[5] / 0.255),
}
FAULTS = {
    "pixels from 0 to 255 in sample 5 of the data, and normalized ones in sample 0": changed(5, PHOTOS[5]),
    "normalized ones in sample 0 of the data. Bring": np.concatenate([PHOTOS[:1] / 255, PHOTOS[1:]]),
    "channels first that were reshaped and not transposed: sample 0 of": PLANAR.reshape(PHOTOS.shape),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_fault_gets_one_warning_that_names_the_sample(finding):
    (warning,) = warnings(FINDINGS[finding])
    assert finding in warning


@pytest.mark.parametrize("fault", FAULTS)
def test_a_sure_fault_stops_calibration_and_is_a_warning_elsewhere(fault):
    with pytest.raises(DataError, match=fault):
        warnings(FAULTS[fault])
    stream = open_samples(read_model(model_taking(SHAPE).build()), FAULTS[fault])
    assert list(stream) and fault in next(stream.warnings())


def test_scrambled_images_can_be_insisted_on():
    (warning,) = warnings(PLANAR.reshape(PHOTOS.shape), resize="none")
    assert "reshaped and not transposed" in warning


def test_much_silence_beside_a_few_words_is_ordinary():
    loudness = np.repeat([1e-4, 0.2], [1000, 10])[:, None]
    assert warnings(RANDOM.normal(size=(1010, 64)) * loudness, model_taking((1, 64))) == []


@pytest.mark.parametrize(
    ("stated", "made_with", "remedy"),
    [
        ((127.5, 127.5), (0, 255), (0.5, 0.5)),
        ((0, 255), (127.5, 127.5), (-1, 2)),
        ((0, 1), (0, 255), (0, 0.00392157)),
    ],
)
def test_arrays_against_the_metadata_are_refused_with_flags_that_mend_them(stated, made_with, remedy):
    net = with_normalization(model_taking(SHAPE), stated[:1], stated[1:])
    arrays = (PHOTOS - made_with[0]) / made_with[1]
    with pytest.raises(DataError, match=f"give --mean {remedy[0]} --std {remedy[1]}\\. "):
        warnings(arrays, net)
    samples, stream = fed(net, arrays, *remedy)
    np.testing.assert_allclose(np.concatenate(samples)[:, 0], (PHOTOS - stated[0]) / stated[1], atol=1e-3)
    assert list(stream.warnings()) == []


def test_bright_photos_within_the_range_of_the_metadata_are_not_refused():
    net = with_normalization(model_taking(SHAPE), [127.5], [127.5])
    assert len(fed(net, 0.6 + PHOTOS / 255 * 0.4)[0]) == len(PHOTOS)


def test_a_channels_first_model_notices_reshaped_images_too():
    net = model_taking((1, 3, 16, 16))
    assert warnings(PLANAR, net) == []
    with pytest.raises(DataError, match="with the channels last that were reshaped"):
        warnings(PHOTOS.reshape(PLANAR.shape), net)


@pytest.mark.parametrize(
    ("values", "remedy"),
    [
        (PLANAR, "its channels come first"),
        (PHOTOS[:, :8], "--resize"),
        (PHOTOS.reshape(12, -1), "reshape or transpose"),
    ],
)
def test_a_wrong_shape_is_refused_with_its_remedy(values, remedy):
    with pytest.raises(DataError, match=f"item 1: .*{remedy}"):
        warnings([PHOTOS[0], values[0]])


@pytest.mark.parametrize(
    ("stated", "given"),
    [((127.5, 127.5), (0, 1)), ((127.5, 127.5), (0, 255)), ((0, 255), (127.5, 127.5)), ((0, 1), (0, 255))],
)
def test_a_scale_that_does_not_fit_the_metadata(stated, given):
    net = with_normalization(model_taking(SHAPE), stated[:1], stated[1:])
    assert warnings(PHOTOS, net, mean=stated[0], std=stated[1]) == []
    (warning,) = warnings(PHOTOS, net, mean=given[0], std=given[1])
    assert "sample 0 of" in warning and f"--mean {stated[0]} --std {stated[1]}" in warning


def test_a_rare_repeat_is_ordinary_in_evaluation():
    def found(rows):
        stream = open_samples(read_model(model_taking((1, 16)).build()), rows, with_labels=True)
        return list(stream) and list(stream.warnings())

    rows = RANDOM.normal(size=(50, 16))[[0, *range(50)]]
    assert (found(rows), len(found(rows[:5]))) == ([], 1)


def test_small_samples_may_be_equal_unless_all_are():
    net = model_taking((1, 2))
    assert warnings(RANDOM.integers(2, size=(50, 2)), net) == []
    assert warnings(np.ones((50, 2)), net) == ["all 50 samples are the same as sample 0 of the data"]


def test_noise_grey_pictures_and_a_faint_sample_are_ordinary():
    noise = RANDOM.normal(size=PHOTOS.shape)
    assert warnings(noise) == warnings(noise[..., [0, 0, 0]]) == warnings(changed(0, noise[0] / 1e4)) == []


@pytest.mark.parametrize("case", sorted(ROOT.glob("tests/cases/*/model.tflite")), ids=lambda p: p.parent.name)
def test_the_cases_raise_no_alarm(case):
    stream = open_samples(read_model(case.read_bytes()), case.with_name("calib.npz"), skip_nonfinite=True)
    assert list(stream) and [each for each in stream.warnings() if not each.startswith("skipped")] == []


def test_memory_does_not_grow_with_the_data(monkeypatch):
    monkeypatch.setattr("quantizer._data.suspicion._REMEMBERED", 100)
    net, rows = model_taking((1, 16)), RANDOM.normal(size=(3000, 16))
    # Python's lists of freed objects can fill up by 110 kB. Remembering every sample takes over 300.
    assert peak_bytes(net, iter(rows)) < peak_bytes(net, iter(rows[:150])) + 150_000
