"""Segmentation, keypoints, embeddings and images. A float model with a known fault stands for each file."""

import numpy as np
import pytest
from PIL import Image

import quantizer
from quantizer._evaluation.uncertainty import SqnrSpread, estimate, resamplings, share_interval
from tests.support import detectors
from tests.support.detectors import scenes
from tests.support.net import Net

RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(0, 1, (12, 16, 16, 3)).astype(np.float32)


def pair(head, fault, shape=(1, 16, 16, 3)):
    """The second model adds `fault` to its input."""
    nets = Net(), Net()
    shifts = np.zeros_like(fault, np.float32), np.float32(fault)
    return [
        net.build(head(net, net.op("ADD", net.input(*shape), shift)))
        for net, shift in zip(nets, shifts, strict=True)
    ]


def compared(models, data, **options):
    return quantizer.compare(*models, data, layers=False, device="litert", **options)


def miou(found, truth, classes=3):
    return 100 * np.mean(
        [np.sum((found == k) & (truth == k)) / np.sum((found == k) | (truth == k)) for k in range(classes)]
    )


@pytest.mark.parametrize(
    ("head", "task"),
    [
        (Net.softmax, None),
        (lambda net, x: net.op("ARG_MAX", x, 3, dtype="int32", outputType=2), None),
        (lambda net, x: net.op("TRANSPOSE", x, [0, 3, 1, 2]), "segmentation"),
    ],
)
def test_a_segmentation_gets_its_miou(head, task):
    fault, masks = [0.1, 0, 0], (IMAGES + RNG.normal(0, 0.1, IMAGES.shape)).argmax(-1)
    wanted, got = IMAGES.argmax(-1), (IMAGES + np.float32(fault)).argmax(-1)
    result = compared(pair(head, fault), (IMAGES, masks), task=task)
    (model,) = result.models
    assert (result.float_model.miou, model.miou) == pytest.approx(
        (miou(wanted, masks), miou(got, masks)), abs=0.01
    )
    assert model.against_float["miou"].value == pytest.approx(miou(got, wanted), abs=0.01)
    assert model.drop == pytest.approx(result.float_model.miou - model.miou, abs=0.02)


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("form", ["palette", "white", "jpeg"])
def test_masks_in_a_folder_follow_their_photos(tmp_path, resize, form):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for at in range(3):
        mask = np.zeros((32, 64), np.uint8)
        mask[8:24, 16 + 8 * at : 32 + 8 * at] = 1
        Image.fromarray(255 * mask).save(tmp_path / "images" / f"{at}.png")
        image = Image.fromarray(mask if form == "palette" else 255 * mask)
        if form == "palette":
            image.putpalette([0, 0, 0, 128, 0, 0])
        image.save(tmp_path / "masks" / f"{at}.{'jpg' if form == 'jpeg' else 'png'}")
    models = pair(lambda net, x: net.op("LOGISTIC", net.op("MEAN", x, [3], keepDims=True)), 0.01)
    result = compared(models, tmp_path, resize=resize, mean=127.5, std=127.5)
    assert (result.samples, result.truth, result.float_model.miou) == (3, "labels", 100)


def test_an_image_gets_its_psnr_against_float_and_against_targets(tmp_path):
    for folder, shift in (("images", 0), ("targets", 5)):
        (tmp_path / folder).mkdir()
        for at, image in enumerate(IMAGES):
            Image.fromarray(np.uint8(200 * image) + np.uint8(shift)).save(tmp_path / folder / f"{at}.png")
    result = compared(pair(lambda net, x: x, -0.02), tmp_path, mean=127.5, std=127.5)
    assert result.float_model.psnr == pytest.approx(20 * np.log10(255 / 5), abs=0.02)
    assert result.models[0].against_float["psnr"].value == pytest.approx(20 * np.log10(2 / 0.02), abs=0.02)
    classifier = pair(lambda net, x: net.op("MEAN", x, [1, 2], keepDims=False), 0)
    assert compared(classifier, tmp_path, std=255).float_model.top1 is None  # The two folders are no classes.
    assert compared(pair(lambda net, x: x, 0.01), IMAGES).models[0].drop is None


def test_an_embedding_gets_its_cosine_and_its_neighbours():
    labels, fault = np.arange(40) % 4, RNG.normal(0, 1, 32)
    vectors = np.float32(RNG.normal(size=(4, 32))[labels] + RNG.normal(0, 1.5, (40, 32)))
    result = compared(pair(lambda net, x: net.op("L2_NORMALIZATION", x), fault, (1, 32)), (vectors, labels))
    ours, theirs = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (vectors, vectors + fault))
    before, after = (np.argsort(-each @ each.T)[:, 1:5] for each in (ours, theirs))
    (model,) = result.models
    assert (result.task, model.top1) == ("embedding", None)
    assert model.cosine == pytest.approx((ours * theirs).sum(1).mean(), abs=1e-4)
    assert model.recall1 == pytest.approx(100 * np.mean(labels[after[:, 0]] == labels))
    kept = [len(set(a) & set(b)) for a, b in zip(before, after, strict=True)]
    assert model.neighbour_recall == pytest.approx(100 * np.mean(kept) / 4, abs=0.01)


def test_keypoints_count_if_they_stay_near():
    points = np.float32(RNG.uniform(0.2, 0.8, (6, 5, 3)) * [1, 1, 0.01]).reshape(6, 15)
    fault = np.zeros((5, 3))
    fault[0, 0], fault[1, 1], fault[2, 2] = 0.2, 0.001, 0.5  # Only the first counts: the last is a depth.
    assert (
        compared(pair(lambda net, x: x, fault.ravel(), (1, 15)), points, task="keypoints").models[0].pck == 80
    )
    peak = np.zeros((16, 16, 3))
    peak[0, 0, 0], maps = 9, IMAGES / 10
    maps[:, [8, 4, 12], [8, 12, 4], [0, 1, 2]] = 1
    assert compared(pair(lambda net, x: x, peak), maps, task="keypoints").models[0].pck == 66.67


def test_a_detector_with_keypoints_gets_both_figures():
    images, truths = scenes(6)
    labels = []
    for rows in truths:
        start, size = rows[:, 1:3] / 64, (rows[:, 3:] - rows[:, 1:3]) / 64
        seen = np.full(len(rows), 2)  # The second keypoint is marked where the model does not have it.
        labels.append(np.c_[rows[:, 0], start + size / 2, size, start + size / 4, seen, start, seen])
    figures = compared(
        [detectors.yolov8(more="keypoints")] * 2, list(zip(images, labels, strict=True))
    ).float_model
    assert figures.map50 > 95 and figures.pck == 50


def test_a_named_head_or_a_decoder_reads_what_the_graph_does_not_tell():
    images, model = scenes(6)[0], detectors.yolov8(is_disguised=True)
    assert compared([model] * 2, images).task is None
    assert compared([model] * 2, images, task="yolov8").models[0].map50 == 100

    def decoder(outputs):
        rows = next(iter(outputs.values()))[0].T
        return (
            np.c_[rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2],
            rows[:, 4:].argmax(1),
            rows[:, 4:].max(1),
        )

    (output,) = quantizer.quantize(model, scenes(32)[0], effort="fast", decoder=decoder).report.outputs
    assert output.boxes.head == "decoder" and output.boxes.map50 > 90
    assert compared([detectors.yolov8()] * 2, images, task="none").task is None
    with pytest.raises(quantizer.OptionError, match=r"corners of shape \[N, 4\]"):
        compared([model] * 2, images, decoder=lambda outputs: decoder(outputs)[::-1])


@pytest.mark.parametrize("task", ["detection", "yolox", "ssd", "segmentation", "image", "pose"])
def test_a_task_that_does_not_fit_is_refused(task):
    net = Net()
    model = net.build(
        net.softmax(net.dense(net.op("MEAN", net.input(1, 16, 16, 3), [1, 2], keepDims=False), 30))
    )
    assert compared([model] * 2, IMAGES).task is None
    with pytest.raises(quantizer.OptionError, match="task"):
        quantizer.quantize(model, IMAGES, effort="fast", task=task)


def test_intervals_hold_the_true_value_about_95_times_in_100():
    rng, held = np.random.default_rng(0), []
    for _ in range(200):
        values, spread = rng.uniform(20, 80, 128), SqnrSpread()
        for signal, noise in rng.exponential([10, 1], (64, 2)):
            spread.add(signal, noise)
        intervals = (
            estimate("miou", resamplings(128) @ values / 128, 128).interval,
            share_interval(rng.binomial(128, 0.9), 128),
            spread.interval(),
        )
        held.append([low <= true <= high for (low, high), true in zip(intervals, (50, 90, 10), strict=True)])
    np.testing.assert_allclose(np.mean(held, 0), 0.95, atol=0.04)
