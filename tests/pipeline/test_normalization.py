import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

import quantizer
from quantizer import DataError, OptionError
from quantizer._formats import read_model
from quantizer._pipeline.gathering import earlier_conventions
from quantizer._pipeline.samples import open_samples
from tests.data.test_images import with_normalization
from tests.support.feeding import fed, model_taking
from tests.support.judges import ROOT
from tests.support.net import RELU, VALID, Net, pack, unpack

EXAMPLE = ROOT / "calibration"
DIGITS = np.stack([np.asarray(Image.open(path)) for path in sorted(EXAMPLE.glob("data/*/*.png"))])[..., None]
COARSE = np.random.default_rng(0).normal(120, 45, (40, 4, 4, 1)) + np.random.default_rng(1).normal(
    0, 25, (40, 4, 4, 3)
)
PHOTOS = np.stack([Image.fromarray(each).resize((16, 16)) for each in np.uint8(COARSE.clip(0, 255))])
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
FORMS = {
    "0..1": PHOTOS / 255,
    "-1..1": PHOTOS / 127.5 - 1,
    "0..255": PHOTOS / 1,
    "torchvision": (PHOTOS / 255 - IMAGENET_MEAN) / IMAGENET_STD,
    "Caffe": PHOTOS[..., ::-1] - np.array([103.939, 116.779, 123.68]),
}


def saved(images, folder):
    folder.mkdir(exist_ok=True)
    for at, image in enumerate(images):
        Image.fromarray(image.squeeze()).save(folder / f"{at:03}.png")
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return saved(PHOTOS, tmp_path_factory.mktemp("photos"))


def with_batch_norm(values, *, batch=1, channels_first=False):
    """Four convolutions, each with a batch normalization for these values folded in."""
    net = Net()
    x = net.input(batch, 3, 16, 16) if channels_first else net.input(batch, 16, 16, 3)
    x = net.op("TRANSPOSE", x, [0, 2, 3, 1]) if channels_first else x
    for _ in range(4):
        weights = net.rng.normal(size=(16, 3, 3, values.shape[-1]))
        sums = np.einsum("nyxchw,ohwc->nyxo", sliding_window_view(values, (3, 3), (1, 2)), weights)
        factor = net.rng.uniform(0.8, 1.2, 16) / sums.std((0, 1, 2))
        bias = net.rng.normal(0, 0.2, 16) - sums.mean((0, 1, 2)) * factor
        options = {"padding": VALID, "strideW": 1, "strideH": 1, "fusedActivationFunction": RELU}
        x = net.op("CONV_2D", x, weights * factor[:, None, None, None], bias, **options)
        values = np.maximum(sums * factor + bias, 0)
    return net.build(x)


def plain(gain):
    """One random convolution, which tells nothing but the size of its outputs."""
    net = Net()
    return net.build(net.conv(net.input(1, 16, 16, 3), 8, scale=gain))


def digits_model_for_bytes():
    """The example, with a Rescaling layer folded into its first convolution."""
    model = unpack((EXAMPLE / "model.tflite").read_bytes())
    graph = model.subgraphs[0]
    weights = model.buffers[graph.tensors[graph.operators[0].inputs[1]].buffer]
    weights.data = (weights.data.view(np.float32) / 255).view(np.uint8)
    return pack(model)


def read(model, source, **options):
    stream = open_samples(read_model(model), source, **options)
    return np.concatenate([sample.arrays[0] for sample in stream]), stream.normalizer.used


def input_range(content):
    tensors = Interpreter(model_content=content).get_tensor_details()
    source = unpack(content).subgraphs[0].operators[0].outputs[0]  # Of the QUANTIZE behind the float input.
    scale, zero_point = tensors[source]["quantization"]
    return (-128 - zero_point) * scale, (127 - zero_point) * scale


@pytest.mark.parametrize("name", FORMS)
def test_the_convention_of_training_is_found_for_files_and_for_bytes(name, photos):
    model = with_batch_norm(FORMS[name])
    values, (line,) = read(model, photos)
    np.testing.assert_allclose(values, FORMS[name], atol=1e-4)
    assert f"({name}: " in line and "batch normalization" in line
    for source in (PHOTOS, np.float32(PHOTOS), iter(PHOTOS)):
        np.testing.assert_allclose(read(model, source)[0], FORMS[name], atol=1e-4)


def test_channels_first_and_a_fixed_batch(photos):
    values, _ = read(with_batch_norm(FORMS["Caffe"], batch=2, channels_first=True), photos)
    np.testing.assert_allclose(values, FORMS["Caffe"].transpose(0, 3, 1, 2), atol=1e-4)


def test_a_classifier_without_batch_normalization_tells_by_its_scores():
    example = (EXAMPLE / "model.tflite").read_bytes()
    for source in (EXAMPLE / "data", DIGITS):
        np.testing.assert_allclose(read(example, source)[0], DIGITS / 255, rtol=1e-6)
        np.testing.assert_array_equal(read(digits_model_for_bytes(), source)[0], DIGITS)
    for model, top in ((example, 1), (digits_model_for_bytes(), 255)):
        content = quantizer.quantize(model, EXAMPLE / "data", effort="fast").to_bytes()
        assert input_range(content) == pytest.approx((0, top))


def test_normalized_arrays_and_flags_are_never_second_guessed():
    model = with_batch_norm(FORMS["-1..1"])
    np.testing.assert_allclose(read(model, FORMS["0..1"])[0], FORMS["0..1"])
    content = quantizer.quantize(model, PHOTOS, mean=0, std=1, effort="fast").to_bytes()
    assert input_range(content)[1] > 200


def test_bytes_stay_as_they_are_if_the_model_tells_little():
    np.testing.assert_array_equal(read(plain(1), PHOTOS)[0], PHOTOS)


def test_the_order_does_not_change_which_samples_are_tried(tmp_path, monkeypatch):
    tried = []
    monkeypatch.setattr(
        "quantizer._pipeline.samples.choose_normalization",
        lambda model, earlier, question: tried.append(np.array(question.inputs_with(None, slice(None)))),
    )
    for source in (
        PHOTOS,
        list(PHOTOS[::-1]),
        saved(PHOTOS, tmp_path / "a"),
        saved(PHOTOS[::-1], tmp_path / "b"),
    ):
        read(plain(1), source)
    assert len(tried[0]) == len(tried[2]) == 32
    np.testing.assert_array_equal(tried[0], tried[1])
    np.testing.assert_array_equal(tried[2], tried[3])


def test_a_generator_that_reuses_its_buffer_is_read_once_and_no_further_than_asked():
    def items():
        buffer = np.empty_like(PHOTOS[0])
        for photo in PHOTOS[:9]:
            buffer[:] = photo
            yield buffer
        pytest.fail("read too far")

    samples, _ = fed(model_taking((1, 16, 16, 3)), items(), limit=9)
    np.testing.assert_array_equal(np.concatenate(samples)[:, 0], PHOTOS[:9])


def test_close_rivals_are_all_calibrated_for_and_the_file_remembers_the_best(photos):
    result = quantizer.quantize(plain(4), photos, effort="fast")
    (line,) = result.report.normalization
    assert line.startswith("mean 0, std 255 (0..1") and "also for mean 127.5, std 127.5" in line
    assert result.report.samples == len(PHOTOS)
    low, high = input_range(result.to_bytes())
    assert low < -0.95 and high > 0.95
    assert read(result.to_bytes(), photos)[1] == ["mean 0, std 255 (0..1: as in calibration)"]
    statistics = quantizer.calibrate(plain(4), photos)
    assert quantizer.quantize(plain(4), stats=statistics, effort="fast").to_bytes() == result.to_bytes()


def test_a_rival_on_which_activations_explode_is_not_calibrated_for(photos):
    net = Net()
    x = net.input(1, 16, 16, 3)
    calm = net.conv(x, 8, scale=4)
    beyond = net.op("RELU", net.op("SUB", net.op("ABS", x), 1.0))  # Zero on all of -1..1.
    model = net.build(net.conv(net.op("ADD", calm, net.conv(beyond, 8, scale=300)), 8))
    (line,) = quantizer.calibrate(model, photos).normalization
    assert "(0..1" in line and "(-1..1" in line and "torchvision" not in line


def test_rivals_of_another_magnitude_are_refused_with_their_flags(photos):
    with pytest.raises(DataError, match="cannot tell which normalization") as refusal:
        quantizer.quantize(plain(0.1), photos)
    assert "--mean 0 --std 1  (0..255)" in str(refusal.value) and "--mean 127.5 --std 127.5" in str(
        refusal.value
    )


@pytest.mark.parametrize("io_type", ["int8", "uint8", "float32"])
@pytest.mark.parametrize("name", FORMS)
def test_a_quantized_file_tells_by_the_range_of_its_input(name, io_type, photos):
    result = quantizer.quantize(plain(1), FORMS[name], effort="fast", io_type=io_type)
    assert f"({name}: the input is quantized for" in read(result.to_bytes(), photos)[1][0]


def test_a_quantized_input_with_an_unusual_range_is_refused(photos):
    with pytest.raises(DataError, match=r"0 to 20\.4, which fits no usual one"):
        fed(model_taking((1, 16, 16, 3), dtype="int8", q=(0.08, -128)), photos)


def test_further_data_is_read_as_the_calibration_data_was(photos):
    stream = open_samples(read_model(with_batch_norm(FORMS["-1..1"])), photos, skip_nonfinite=True)
    earlier = earlier_conventions([], stream)
    np.testing.assert_allclose(read(plain(0.1), photos, earlier=earlier)[0], FORMS["-1..1"], atol=1e-6)
    assert len(list(stream)) == len(PHOTOS)


@pytest.mark.parametrize(
    ("mean", "std"), [(IMAGENET_MEAN, IMAGENET_STD), (0.5, 0.5), (0.1307, 0.3081), (0.5, 1)]
)
def test_numbers_for_the_unit_interval_mean_the_same_on_every_form(mean, std, photos):
    for source in (photos, PHOTOS, PHOTOS / 255):
        samples, _ = fed(model_taking((1, 16, 16, 3)), source, mean, std)
        np.testing.assert_allclose(np.concatenate(samples)[:, 0], (PHOTOS / 255 - mean) / std, atol=1e-5)


def test_flattened_bytes_are_pixels_too_and_a_table_is_not():
    for size, unit in ((256, 255), (12, 1)):
        rows = PHOTOS.reshape(len(PHOTOS), -1)[:, :size]
        samples, _ = fed(model_taking((1, size)), rows, 0.5, 0.5)
        np.testing.assert_allclose(np.concatenate(samples)[:, 0], rows / unit * 2 - 1, atol=1e-5)


def test_a_factor_in_place_of_a_divisor_is_refused(photos):
    with pytest.raises(OptionError, match=r"give --std 255$"):
        fed(model_taking((1, 16, 16, 3)), photos, std=1 / 255)


def test_statistics_merge_only_if_their_images_were_normalized_alike(photos):
    first = quantizer.calibrate(plain(1), photos, std=255)
    assert quantizer.calibrate(plain(1), FORMS["0..1"], stats=first).warnings == []
    for more in ({"calib": FORMS["-1..1"]}, {"calib": photos, "std": 1}):
        with pytest.raises(DataError, match=r"was normalized with mean 0, std 255 .* only one of them"):
            quantizer.calibrate(plain(1), stats=first, **more)


def test_metadata_with_a_deviation_of_zero_counts_as_none():
    samples, _ = fed(with_normalization(model_taking((1, 16, 16, 3)), [0], [0]), PHOTOS)
    np.testing.assert_array_equal(np.concatenate(samples)[:, 0], PHOTOS)


def test_compare_eval_and_added_data_follow_what_calibration_worked_out():
    model, data, ones = EXAMPLE / "model.tflite", EXAMPLE / "data", EXAMPLE / "data" / "1"
    assert not read(model.read_bytes(), ones)[1][0].startswith(
        "mean 0, std 255"
    )  # On their own they mislead.
    followed = "mean 0, std 255 (0..1: as in calibration)"
    result = quantizer.quantize(model, stats=quantizer.calibrate(model, data), calib=ones, effort="fast")
    assert followed in result.report.normalization
    assert quantizer.compare(model, result.to_bytes(), ones, layers=False).normalization == [followed]

    seen = []

    def metric(outputs, labels):
        seen.append(np.concatenate([each["output_0"] for each in outputs]))
        return 0.0

    for options in ({}, {"std": 255}):
        quantizer.quantize(model, data, eval=ones, max_drop=1, metric=metric, effort="fast", **options)
    np.testing.assert_array_equal(seen[0], seen[len(seen) // 2])
