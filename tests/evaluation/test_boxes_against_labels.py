"""mAP against pycocotools, with labels as people store them."""

import json
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import quantizer
from quantizer._cli.compare import command
from quantizer._data.coco import CocoFile
from quantizer._data.images import Layout, resize_pixels
from quantizer._data.photos import Placement
from quantizer._evaluation.detection.average_precision import match_boxes, mean_average_precision
from quantizer._evaluation.detection.boxes import Boxes
from tests.support import detectors
from tests.support.coco import coco_figures, document_of, entry, yolox_figures
from tests.support.detectors import SIDE, scenes
from tests.support.judges import SHARED, needs_shared

IDS = (1, 5, 9)  # Of the categories, with gaps as in COCO.


def test_map_equals_that_of_pycocotools_with_crowds_ties_and_too_many_boxes():
    rng, objects, results, matches = np.random.default_rng(0), [], [], []
    for image, count in enumerate([0, 3, 300, *[30] * 9]):
        starts = rng.uniform(0, 60, (8, 2))
        truth = Boxes(
            np.c_[starts, starts + rng.uniform(15, 40, (8, 2))], rng.integers(2, size=8), np.ones(8)
        )
        near, is_crowd = truth[rng.integers(8, size=count)], rng.random(8) < 0.2
        classes = np.where(rng.random(count) < 0.1, 2, near.classes)
        found = Boxes(near.corners + rng.normal(0, 2.5, (count, 4)), classes, rng.random(count).round(1))
        matches.append(match_boxes(found, truth, is_crowd))
        objects += [
            entry(image, k, c, iscrowd=int(i))
            for k, c, i in zip(truth.classes, truth.corners, is_crowd, strict=True)
        ]
        results += [
            entry(image, k, c, score=s) for k, c, s in zip(classes, found.corners, found.scores, strict=True)
        ]
    ours = mean_average_precision(matches, np.ones((1, 12)))
    theirs = coco_figures(document_of([(100, 100)] * 12, objects, range(3)), results)
    assert (ours[0, 0], ours.mean()) == pytest.approx(theirs, abs=1e-6) and 5 < theirs[1] < 60


@pytest.mark.parametrize("method", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize("size", [(301, 200), (150, 233)])
def test_a_box_follows_its_pixels_through_each_resize(method, size):
    pixels = np.zeros((size[1], size[0], 1), np.uint8)
    pixels[80:130, 70:120] = 255
    rows, columns, _ = np.nonzero(resize_pixels(pixels, Layout(90, 120, 1), method) > 127)
    placed = Placement.of(size, (120, 90), method).to_input(np.divide([70, 80, 120, 130], size * 2))
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(placed * [120, 90, 120, 90], seen, atol=0.6)


@pytest.fixture(scope="module")
def models():
    content = detectors.yolov8()
    return content, quantizer.quantize(content, scenes(16, 1)[0], effort="fast").to_bytes()


def write_photos(folder, count=8):
    """Twice as wide as the input, so that a centred crop is the scene. The last has no objects."""
    images, truths = scenes(count)
    images[-1], truths[-1] = 0.05, truths[-1][:0]
    folder.mkdir(parents=True)
    for at, image in enumerate(images):
        Image.fromarray(np.uint8(255 * np.pad(image, ((0, 0), (32, 32), (0, 0))))).save(
            folder / f"{at:03}.png"
        )
    return [np.add(each, [0, 32, 0, 32, 0]) for each in truths]


def write_yolo(folder, truths, form="{} {} {} {} {}\n", encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    for at, rows in enumerate(truths[:-1]):
        scaled = [(k, *np.divide(c, [2 * SIDE, SIDE] * 2)) for k, *c in rows]
        lines = [
            form.format(k, (a + c) / 2, (b + d) / 2, c - a, d - b, a=a, b=b, c=c, d=d)
            for k, a, b, c, d in scaled
        ]
        (folder / f"{at:03}.txt").write_text("".join(lines), encoding, newline="")


def write_coco(path, truths, ids=IDS, categories=IDS):
    objects = [entry(at, ids[k], c) for at, rows in enumerate(truths) for k, *c in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document_of([(2 * SIDE, SIDE)] * len(truths), objects, categories)))


def compared(models, data, **options):
    options = {"resize": "crop", "std": 255, "layers": False, "device": "litert"} | options
    return quantizer.compare(*models, data, **options)


POLYGON = "{0} {a} {b} {c} {b} {c} {d} {a} {d}\n"
LAYOUTS = [  # Of the photos, what writes the labels, and what is given as data.
    ("images", lambda at, t: write_yolo(at / "labels", t), ""),
    ("images/val", lambda at, t: write_yolo(at / "labels/val", t, POLYGON), "images/val"),
    (
        "valid/images",
        lambda at, t: write_yolo(at / "valid/labels", t, "{}\t{} {} {} {} \r\n\r\n", "utf-8-sig"),
        "",
    ),
    ("obj", lambda at, t: write_yolo(at / "obj", t), "obj"),
    ("val2017", lambda at, t: write_coco(at / "annotations/instances_val2017.json", t), "val2017"),
    (
        "val2017",
        lambda at, t: write_coco(at / "annotations/instances_val2017.json", t),
        "annotations/instances_val2017.json",
    ),
    ("test", lambda at, t: write_coco(at / "test/_annotations.coco.json", t, (1, 2, 3), range(4)), "test"),
    ("data", lambda at, t: write_coco(at / "labels.json", t), ""),
]


@pytest.mark.parametrize(("photos", "write", "data"), LAYOUTS)
def test_each_usual_layout_of_labels_is_read(models, tmp_path, photos, write, data):
    write(tmp_path, write_photos(tmp_path / photos))
    result = compared(models, tmp_path / data)
    assert (result.task, result.truth, result.samples) == ("detection", "labels", 8)
    assert result.float_model.map50 > 95 and result.models[0].map50 > 95


def test_the_models_own_names_decide_which_class_a_category_is(models, tmp_path):
    write_coco(tmp_path / "labels.json", write_photos(tmp_path / "images"), ids=IDS[::-1])
    (tmp_path / "model.tflite").write_bytes(models[0])
    with zipfile.ZipFile(tmp_path / "model.tflite", "a") as archive:
        names = {at: f"Kind {each}" for at, each in enumerate(IDS[::-1])}
        archive.writestr("metadata.json", json.dumps({"task": "detect", "names": names}))
    result = compared((tmp_path / "model.tflite", models[1]), tmp_path / "labels.json")
    assert result.float_model.map50 > 95
    assert {box.name for box in result.models[0].worst_samples[0].views[1].boxes} <= set(names.values())


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("{} 40 20 8 8\n", "not pixels"),
        ("cat {1} {2} {3} {4}\n", "not a class number"),
        ("{} {}\n", "form is"),
    ],
)
def test_a_faulty_label_is_refused_with_its_place(models, tmp_path, form, message):
    write_yolo(tmp_path / "labels", write_photos(tmp_path / "images"), form)
    with pytest.raises(quantizer.DataError, match=rf"000\.txt, line 1: .*{message}"):
        compared(models, tmp_path)


def test_labels_that_cannot_be_used_give_way_to_the_float_models_boxes(models, tmp_path):
    write_yolo(tmp_path / "labels", write_photos(tmp_path / "images"))
    own_crop = {"resize": "none", "preprocess": lambda pixels: pixels[:, 32:96]}
    for options, cause in (
        ({"label_offset": 5}, "has 3 classes"),
        (own_crop, "only the preprocess function"),
    ):
        result = compared(models, tmp_path, **options)
        assert (result.truth, result.float_model.map50) == ("float", 100) and result.models[0].map50 > 90
        assert cause in result.warnings[result.warning_codes.index("labels-not-used")]
    assert "float-model-looks-wrong" in compared(models, tmp_path, resize="stretch", bgr=True).warning_codes


def test_labels_of_other_photos_or_for_a_metric_stop_nothing(models, tmp_path):
    write_coco(tmp_path / "annotations/other.json", write_photos(tmp_path / "photos"))
    for path in list((tmp_path / "photos").iterdir()):
        path.rename(path.with_name(f"new_{path.name}"))
    assert compared(models, tmp_path / "photos").truth == "float"
    pairs = list(zip(*scenes(2), strict=True))  # With corners in pixels.
    result = compared(models, pairs, std=None, metric=lambda _, labels: len(labels[0]))
    assert (result.truth, result.float_model.metric) == ("float", 3)


def test_each_photo_of_a_fixed_batch_meets_its_own_labels(tmp_path):
    write_yolo(tmp_path / "labels", write_photos(tmp_path / "images"))
    result = compared([detectors.yolov8(batch=3)] * 2, tmp_path)
    assert (result.samples, result.truth, result.float_model.map50) == (8, "labels", 100)


def test_max_drop_holds_the_map50(models, tmp_path):
    write_yolo(tmp_path / "labels", write_photos(tmp_path / "images"))
    blind = quantizer.quantize(models[0], scenes(16)[0] / 4, effort="fast", min_sqnr=0).to_bytes()
    for name, content in zip(("float", "good", "blind"), (*models, blind), strict=True):
        (tmp_path / f"{name}.tflite").write_bytes(content)
    flags = f"--data {tmp_path} --resize crop --std 255 --no-layers --device litert --max-drop 3".split()
    good, bad = (
        CliRunner().invoke(command, [str(tmp_path / f"{each}.tflite") for each in ("float", name)] + flags)
        for name in ("good", "blind")
    )
    assert (good.exit_code, bad.exit_code) == (0, 3) and "mAP50 drops by" in bad.output
    options = {"effort": "fast", "resize": "crop", "std": 255, "max_drop": 3, "eval": tmp_path}
    goal = quantizer.quantize(models[0], tmp_path, **options).report.goal
    assert goal.is_met and goal.metric == "map50" and goal.interval[0] < goal.reached < goal.interval[1]


@needs_shared
def test_yolox_on_coco_gets_the_figures_of_pycocotools():
    """The photos are prepared, and the outputs decoded, without our code."""
    path, data = SHARED / "tasks/models/yolox_nano.tflite", SHARED / "tasks/coco/eval"
    contents = path.read_bytes(), quantizer.quantize(path, scheme="w8").to_bytes()
    options = {"resize": "letterbox", "bgr": True, "std": 1, "samples": 6}
    result = compared(contents, data, **options)
    for content, figures in zip(contents, (result.float_model, *result.models), strict=True):
        wanted = yolox_figures(content, sorted((data / "images").iterdir())[:6])
        assert (figures.map50, figures.map) == pytest.approx(wanted, abs=0.1) and figures.map50 > 30


def test_photos_of_one_id_are_refused_as_after_joining_two_files(tmp_path):
    document = document_of([(64, 64)] * 2, [entry(0, 1, np.array([0, 0, 8, 8]))], IDS)
    document["images"][1]["id"] = document["images"][0]["id"]
    (tmp_path / "joined.json").write_text(json.dumps(document))
    with pytest.raises(quantizer.DataError, match="have the same id"):
        CocoFile.read(tmp_path / "joined.json")
