import numpy as np
import pytest

import quantizer
from quantizer._evaluation.detection.recognition import recognize
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.optimize import split_outputs
from tests.support import detectors
from tests.support.judges import LiteRT, Parsed

HEADS = {
    "yolov5": (detectors.yolov5, 2),
    "yolov8": (lambda: detectors.yolov8(more="keypoints"), 1),
    "yolox": (detectors.yolox, 2),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_parts_join_to_the_old_output_and_give_the_same_boxes(name):
    build, axis = HEADS[name]
    whole, image = ModelFile(build()), detectors.scenes(1)[0]
    split, _ = split_outputs(whole)
    wanted, got = (LiteRT(bytes(each.content)).raw([image]) for each in (whole, split))
    np.testing.assert_allclose(np.concatenate(got, axis), wanted[0], atol=1e-6)
    before, after = recognize(whole.module).boxes(wanted), recognize(split.module).boxes(got)
    assert recognize(split.module).name == name
    np.testing.assert_allclose(
        np.c_[after.corners, after.scores], np.c_[before.corners, before.scores], atol=1e-5
    )


def test_boxes_in_pixels_need_the_split_for_integer_outputs():
    whole, images = ModelFile(detectors.yolov8(unit=0.1)), detectors.scenes(16)[0]
    with pytest.raises(quantizer.AccuracyError, match="--split-outputs"):
        quantizer.quantize(whole.content, images, target="edgetpu", effort="fast")
    split = bytes(split_outputs(whole)[0].content)
    result = quantizer.quantize(split, images, target="edgetpu", effort="fast").to_bytes()
    assert [(each.type, each.scales[0] < 0.01) for each in Parsed(result).outputs] == [
        ("int8", False),
        ("int8", True),
    ]


def test_a_model_without_such_an_output_is_refused():
    with pytest.raises(quantizer.ModelError, match="found no output"):
        split_outputs(ModelFile(detectors.raw_ssd()))
