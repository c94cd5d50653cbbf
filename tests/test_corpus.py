"""Real models. Their accuracy figures are in benchmarks/, since they take minutes."""

import runpy

import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model
from quantizer._pipeline.optimize import optimize_model
from quantizer._planning import verify
from tests.support.judges import REFERENCE, SHARED, XNNPACK, LiteRT, Parsed, needs_shared, outputs_of, sqnr
from tests.support.planning import best_result, quantize_fast
from tests.support.structure import structure

pytestmark = needs_shared

CORPUS = SHARED / "corpus"


def each_file(pattern):
    return pytest.mark.parametrize(
        "path", sorted(CORPUS.glob(pattern)) or [None], ids=lambda path: path and path.stem
    )


def random_inputs(path, seed=0):
    rng = np.random.default_rng(seed)
    if path.stem == "single_slice":
        return [np.int32([0, 1, 0]), np.int32([2, 2, 3]), rng.normal(size=(2, 3, 4)).astype(np.float32)]

    def draw(tensor):
        if tensor.type == "float32":
            return rng.uniform(-1, 1, tensor.shape).astype(np.float32)
        return rng.integers(*((-128, 128) if tensor.type == "int8" else (0, 2)), tensor.shape).astype(
            tensor.type
        )

    return [draw(tensor) for tensor in Parsed(path.read_bytes()).inputs]


@each_file("*/*.tflite")
def test_loading_and_saving_keeps_structure_and_outputs(path):
    content, inputs = path.read_bytes(), random_inputs(path)
    saved = quantizer.load(path).to_bytes()
    assert structure(saved) == structure(content)
    assert [t.name for t in Parsed(saved).tensors] == [t.name for t in Parsed(content).tensors]
    for actual, expected in zip(
        *(LiteRT(each, XNNPACK).raw(inputs) for each in (saved, content)), strict=True
    ):
        np.testing.assert_array_equal(actual, expected, strict=True)


@each_file("int8/*.tflite")
def test_our_runtime_equals_the_reference_kernels(path):
    ours, judge = quantizer.Runtime(path, strict=True), LiteRT(path.read_bytes(), REFERENCE)
    for seed in range(2):
        inputs = random_inputs(path, seed)
        for actual, expected in zip(ours.run(inputs).values(), judge.raw(inputs), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@each_file("int8/*.official.tflite")
def test_the_verifier_accepts_the_official_files(path):
    assert verify(read_model(path.read_bytes())) == []


# With plain calibration, the other tools' files of these have collapsed too.
RUINED_BY_FAST = ("mobilenet_v3_small_cifar10", "mobilenet_v3_small_embedder", "selfie_segmentation")


@each_file("models/[!d]*.tflite")  # DINOv2 would take minutes.
def test_a_real_model_is_all_integer_and_as_good_as_the_judge_says(path):
    scorer = runpy.run_path(str(SHARED / "tools" / "score.py"))
    entry = scorer["corpus_entry"](path.stem)
    samples = scorer["load_split"](entry["data"], "calib", **entry["preprocess"])[0].astype(np.float32)
    result = quantize_fast(path, samples[:64])
    content, (figure, *_) = result.to_bytes(), result.report.outputs
    assert not {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"} & set(Parsed(content).reading("float32"))
    assert structure(content)[-1] == structure(path.read_bytes())[-1]

    unseen = [[sample[None]] for sample in samples[64:100]]
    reached = sqnr(*(outputs_of(each, unseen, XNNPACK)[0] for each in (path.read_bytes(), content)))
    assert reached < 10 if path.stem in RUINED_BY_FAST else reached > 6
    if path.stem != "hand_landmark_lite":  # Its last output is on the edge.
        assert bool(result.report.problems) == (path.stem in RUINED_BY_FAST)
    if figure.kind in ("values", "logits"):  # A few samples decide the SQNR of probabilities.
        assert figure.sqnr_db == pytest.approx(reached, abs=4)


@each_file("models/*.tflite")
def test_optimizing_keeps_outputs_and_size(path):
    content, inputs = path.read_bytes(), random_inputs(path)
    result = optimize_model(quantizer.load(path)._file).content[:]
    assert len(result) < 1.03 * len(content)
    for expected, actual in zip(
        *(LiteRT(each, XNNPACK).raw(inputs) for each in (content, result)), strict=True
    ):
        assert sqnr(expected, actual) > 70
    if "dinov2" in path.stem:
        assert Parsed(result).names.count("RESHAPE") < 196


@each_file("small/*.tflite")
def test_a_small_model_quantizes_and_runs(path):
    samples = [random_inputs(path, seed) for seed in range(24)]
    if path.stem == "insert_dequant_test":
        with pytest.raises(quantizer.ModelError, match="already quantized"):
            quantizer.quantize(path, samples)
        return
    content = best_result(path, samples).to_bytes()
    runs = (
        [LiteRT(each, XNNPACK).raw(sample)[0] for sample in samples] for each in (path.read_bytes(), content)
    )
    expected, actual = (np.concatenate([output.ravel() for output in run]).astype(float) for run in runs)
    defined = np.isfinite(expected)
    assert np.mean(np.abs(actual - expected)[defined] <= 0.05 * np.abs(expected[defined]).max()) > 0.97
