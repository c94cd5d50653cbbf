"""Recognizing a detector's head, and judging it by its boxes."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

import quantizer
from quantizer._evaluation.detection.boxes import iou
from quantizer._evaluation.detection.recognition import recognize
from quantizer._formats import read_model
from tests.support import detectors
from tests.support.detectors import SIDE, invoker, scenes
from tests.support.net import Net, pack, unpack

HEADS = [
    ("yolov8", detectors.yolov8),
    ("yolov8", lambda: detectors.yolov8(unit=1)),
    ("yolov8", lambda: detectors.yolov8(more="keypoints")),
    ("yolov8", lambda: detectors.yolov8(more="masks")),
    ("yolov5", detectors.yolov5),
    ("yolov5", lambda: detectors.yolox(is_decoded=True)),
    ("yolox", detectors.yolox),
    ("yolov10", detectors.yolov10),
    ("yolo-nas", detectors.yolo_nas),
    ("ssd", detectors.raw_ssd),
]


@pytest.mark.parametrize(("name", "build"), HEADS)
def test_each_head_is_recognized_and_its_boxes_lie_on_the_objects(name, build):
    content = build()
    detector = recognize(read_model(content))
    assert detector.name == name and detector.classes in (3, None)
    for image, truth in zip(*scenes(3), strict=True):
        outputs = invoker(content)(image)
        found = detector.boxes(outputs).confident()
        overlaps = iou(truth[:, None, 1:] / SIDE, found.corners) * (truth[:, :1] == found.classes)
        assert detector.fits(outputs) and overlaps.max(1).min() > 0.75


def _flatbuffer(root, identifier):
    """A dictionary is a table by slot, and a list a vector of tables."""
    builder = flatbuffers.Builder()

    def written(value):
        if isinstance(value, bytes):
            return builder.CreateByteVector(value)
        if isinstance(value, list):
            offsets = list(map(written, value))
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
        children = {slot: written(each) for slot, each in value.items() if not isinstance(each, float | bool)}
        builder.StartObject(12)
        for slot, each in value.items():
            kind = {float: "Float32", bool: "Bool"}.get(type(each), "UOffsetTRelative")
            getattr(builder, f"Prepend{kind}Slot")(slot, children.get(slot, each), 0)
        return builder.EndObject()

    builder.Finish(written(root), identifier)
    return bytes(builder.Output())


def test_anchors_come_from_mediapipes_metadata():
    anchors = [{0: 0.25, 1: 0.5, 2: 0.125, 3: 0.75}] * 160
    options = _flatbuffer({1: {0: {0: anchors}}, 2: {6: 1.0, 7: 2.0, 8: 1.0, 9: 1.0, 10: True}}, b"V001")
    metadata = _flatbuffer({3: [{9: [{0: b"DETECTOR_METADATA", 1: options}]}]}, b"M001")
    model = unpack(detectors.raw_ssd())
    model.buffers.append(fb.BufferT(np.frombuffer(metadata, np.uint8)))
    model.metadata = [fb.MetadataT("TFLITE_METADATA", len(model.buffers) - 1)]
    detector = recognize(read_model(pack(model)))
    corners = detector.corners([np.tile([0.4, 0, 0, np.log(2)], (1, 160, 1))])  # y, x, height and width.
    np.testing.assert_allclose(corners[0], [0.125, 0.275, 0.375, 1.025])
    assert detector.fits_labels and not recognize(read_model(detectors.raw_ssd())).fits_labels


def _rows(net, x, width):
    return net.op("RESHAPE", x, [1, -1, width])


def _scales(net, x, width):
    maps = (net.conv(x, width, strideW=stride, strideH=stride) for stride in (2, 4))
    return net.concat(*(_rows(net, each, width) for each in maps), axis=1)


@pytest.mark.parametrize(
    "head",
    [
        lambda net, x: [net.op("LOGISTIC", net.dense(net.op("RESHAPE", x, [1, -1]), 85))],
        lambda net, x: [net.dense(_rows(net, x, 3), 85)],  # Tokens.
        lambda net, x: [net.op("LOGISTIC", _rows(net, net.conv(x, 21), 21))],  # A flattened mask.
        lambda net, x: [_scales(net, x, 85)],  # Features of two scales.
        lambda net, x: [net.op("LOGISTIC", _scales(net, x, 85))],
        lambda net, x: [_scales(net, x, 4), _scales(net, x, 10)],
        lambda net, x: [_rows(net, net.concat(net.conv(x, 4), net.op("LOGISTIC", net.conv(x, 3))), 7)],
    ],
)
def test_other_models_are_no_detectors(head):
    net = Net()
    assert recognize(read_model(net.build(*head(net, net.input(1, 16, 16, 3))))) is None


@pytest.mark.parametrize("head", ["yolox", "yolov10"])
def test_the_judge_scores_a_detector_by_its_boxes(head):
    report = quantizer.quantize(getattr(detectors, head)(), scenes(32)[0], effort="fast").report
    (boxes,) = {output.boxes for output in report.outputs}
    assert boxes.head == head and boxes.map50 > 95 and boxes.sqnr_db > 20
    assert f"read as {head}" in str(report)


def test_a_detector_that_keeps_its_boxes_gets_no_advice():
    content, images = detectors.raw_ssd(), scenes(8)[0]
    file = quantizer.quantize(content, images, effort="fast").to_bytes()
    darker = images - (images < 0.2) / 10  # The file clips the background.
    by_boxes, by_values = (
        quantizer.compare(content, file, darker, device="litert", task=task).models[0]
        for task in (None, "none")
    )
    assert by_boxes.map50 >= 95 and by_boxes.advice == [] and by_values.advice


def test_scores_that_share_an_int8_output_with_pixels_ruin_the_boxes():
    content = detectors.yolov8(unit=1 / 8)  # As large as the pixels of a real input.
    with pytest.raises(quantizer.AccuracyError, match=r"mAP50 of only .* --output-type float32"):
        quantizer.quantize(content, scenes(32)[0], effort="fast", io_type="int8")


def test_the_smooth_figure_grows_with_the_error_and_ignores_empty_anchors():
    content = detectors.yolox()
    detector, (wanted,) = recognize(read_model(content)), invoker(content)(scenes(1)[0][0])
    is_empty = (wanted[..., 4] * wanted[..., 5:].max(-1) < 0.01)[..., None]
    shift = np.float32([1, 1, 0, 0, 0, 0, 0, 0])
    assert detector.energy([wanted], [wanted + 3 * shift * is_empty])[1] < 1e-9
    noises = [detector.energy([wanted], [wanted + step * shift])[1] for step in (0.01, 0.02, 0.04)]
    np.testing.assert_allclose(np.divide(noises[1:], noises[:-1]), 4, rtol=0.15)
