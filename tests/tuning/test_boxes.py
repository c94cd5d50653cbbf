"""The methods go by a detector's boxes, and need little memory for it."""

from dataclasses import replace

import numpy as np
import pytest

import quantizer
from quantizer._algorithms.analysis.attention import Attention
from quantizer._algorithms.analysis.sensitivity import sensitivities
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.mse_clipping import clip_ranges
from quantizer._data import Sample
from quantizer._evaluation.detection.boxes import iou
from quantizer._evaluation.detection.recognition import recognize
from quantizer._formats import read_model
from quantizer._graph import entry_points
from quantizer._interpreter import floats, recomputing
from quantizer._numerics import Range
from quantizer._tuning.holdout import split
from quantizer._tuning.scorer import HoldoutScorer
from tests.support import detectors
from tests.support.judges import LiteRT, Parsed
from tests.support.planning import calibrated

HEADS = {
    "yolov5": detectors.yolov5,
    "yolov8": detectors.yolov8,
    "DFL in pixels": detectors.yolov8_with_dfl,
    "yolox": detectors.yolox,
    "ssd": detectors.raw_ssd,
}


def detector_of(content, count=20):
    samples = [[image[None]] for image in detectors.scenes(count)[0]]
    model, plan = calibrated(content, samples)
    parts = split([Sample("", entry_points(model)[0], arrays) for arrays in samples])
    return Candidate(model, plan), HoldoutScorer(model, parts, recognize(model)).context()


@pytest.mark.parametrize("build", HEADS.values(), ids=HEADS)
def test_gradients_predict_what_a_change_of_the_image_costs_the_boxes(build):
    candidate, context = detector_of(content := build())
    sample, image = context.samples[0], candidate.model.graphs[0].inputs[0]
    change = np.float32(np.random.default_rng(0).normal(0, 0.01, sample.arrays[0].shape))
    found = sensitivities(candidate.model, [sample] * 24, context)
    predicted = np.mean([np.sum(gradient * change) ** 2 for tensor, gradient, _ in found if tensor is image])
    before, after = (LiteRT(content).raw([sample.arrays[0] + step]) for step in (0, change))
    measured = context.boxes.noise(sample, before, after)
    assert 0.5 < predicted / measured < 2


def test_layers_are_fitted_where_the_objects_are():
    candidate, context = detector_of(detectors.yolov8())
    shares = Attention(candidate.model, context.samples[:1], context.boxes.detector).shares(0, (1, 64, 64, 8))
    is_object = context.samples[0].arrays[0].max(-1).ravel() > 0.5
    assert shares.sum() == pytest.approx(1)
    assert shares[is_object].mean() > 3 * shares[~is_object].mean()
    assert shares.min() > 0


@pytest.mark.parametrize("head", ["yolov5", "DFL in pixels"])
def test_a_detector_keeps_its_boxes_with_all_its_layers_in_int8(head):
    content, images = HEADS[head](), detectors.scenes(26)[0]
    result = quantizer.quantize(content, images[:20]).to_bytes()
    assert "CONV_2D" not in Parsed(result).reading("float32")
    detector = recognize(read_model(content))
    exact, ours = LiteRT(content), LiteRT(result)
    overlaps = []
    for image in images[20:, None]:
        wanted, got = (detector.boxes(each.raw([image])) for each in (exact, ours))
        overlaps += iou(wanted.confident().corners[:, None], got.corners).max(1).tolist()
    assert np.mean(overlaps) > 0.97


def test_the_sizes_of_boxes_that_cannot_be_get_no_range():
    candidate, context = detector_of(detectors.raw_ssd())
    for tensor, seen in candidate.plan.observed.items():
        candidate.plan.observed[tensor] = replace(seen, chosen=Range(-500.0, seen.chosen.high))
    clipped = clip_ranges(candidate, replace(context, saw_more=True)).candidate
    boxes, logits = map(clipped.plan.range_of, clipped.model.graphs[0].outputs)
    assert (boxes.low, logits.low) == (-15, -500)


def test_a_model_that_is_too_large_to_hold_gets_the_same_gradients(monkeypatch):
    candidate, context = detector_of(detectors.yolov8())

    def gradients():
        found = sensitivities(candidate.model, context.samples[:2], context)
        return [gradient for _, gradient, _ in found if gradient is not None]

    whole = gradients()
    monkeypatch.setattr(recomputing, "MOST_TRACED_BYTES", 1000)
    for expected, actual in zip(whole, gradients(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-3 * np.abs(expected).max())


def test_tensors_that_do_not_fit_together_are_traced_in_several_passes(monkeypatch):
    candidate, context = detector_of(detectors.yolox())
    watched = [node.output for node in candidate.model.nodes()]
    (whole,) = floats.trace(candidate.model, context.samples[:1], watched)
    monkeypatch.setattr(floats, "MOST_TRACED_BYTES", 2000)
    parts = dict(floats.trace_each(candidate.model, context.samples[:1], watched))
    assert parts.keys() == whole.keys()
    for tensor, values in parts.items():
        np.testing.assert_allclose(values, whole[tensor], atol=1e-5)
