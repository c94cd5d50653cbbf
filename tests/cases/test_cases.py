"""The models beside this file: each meets its floors with no option set, and does what its `expect` says."""

import io
import json
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import quantizer
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, Parsed, sqnr, subgraphs
from tests.support.net import unpack
from tests.support.planning import built

FOLDER = Path(__file__).parent
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/case.json"))
LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")
IN_FLOAT = {
    "argmax_coordinates": "MUL FLOOR MUL SUB",
    "deep_log_softmax": "LOG_SOFTMAX",
    "detector_head_concat": "CONCATENATION",
    "exp_box_decode": "ADD EXP MUL",
    "log_mel_front_end": "MUL RESHAPE RFFT2D RESHAPE FULLY_CONNECTED LOG",
    "output_units": "MUL",
    "raw_feature_units": "SUB MUL",
    "wide_softmax": "SOFTMAX",
}


@cache
def quantized(name, **options):
    return quantizer.quantize(FOLDER / name / "model.tflite", FOLDER / name / "calib.npz", **options)


def original(name):
    return (FOLDER / name / "model.tflite").read_bytes()


def parsed(name):
    return Parsed(quantized(name).to_bytes())


def evaluate(content, arrays, resolver):
    """Every output of every signature by name, over all samples in order."""
    judge, outputs = LiteRT(content, resolver), {}
    interpreter = judge.interpreter
    if not interpreter.get_signature_list():
        (source,), (target,) = interpreter.get_input_details(), interpreter.get_output_details()
        return {target["name"]: np.concatenate([judge.raw([x[None]])[0] for x in arrays[source["name"]]])}
    for key, sides in interpreter.get_signature_list().items():
        runner, names = interpreter.get_signature_runner(key), sides["inputs"]
        rows = [
            runner(**{name: arrays[name][at : at + 1] for name in names})
            for at in range(len(arrays[names[0]]))
        ]
        outputs |= {name: np.concatenate([row[name] for row in rows]) for name in sides["outputs"]}
    return outputs


def test_all_cases_are_there():
    assert len(NAMES) == 25


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("name", NAMES)
def test_it_meets_its_floors_with_no_more_float_than_it_needs(name, effort):
    case, arrays = (
        json.loads((FOLDER / name / "case.json").read_text()),
        dict(np.load(FOLDER / name / "eval.npz")),
    )
    if (name, effort) == ("output_units", "fast"):  # Only a measurement finds it, and only a repair mends it.
        with pytest.raises(quantizer.AccuracyError, match=r"slice 2:6 on axis 1.*--effort default"):
            quantized(name, effort=effort)
        return
    result = quantized(name) if effort == "default" else quantized(name, effort=effort)
    content = result.to_bytes()

    def part(outputs, key):
        cut = case.get("slices", {}).get(key)
        return (
            outputs[cut["output"]].take(range(cut["start"], cut["stop"]), cut["axis"])
            if cut
            else outputs[key]
        )

    expected = evaluate(original(name), arrays, BUILTIN)
    for resolver in (REFERENCE, BUILTIN, XNNPACK):
        actual = evaluate(content, arrays, resolver)
        for key, floor in case["min_sqnr_db"].items():
            assert sqnr(part(expected, key), part(actual, key)) >= floor

    in_float = [operator for graph in subgraphs(content) for operator in graph.reading("float32")]
    assert in_float == IN_FLOAT.get(name, "").split()
    assert sum(operator in LAYERS for operator in in_float) <= case.get("float_layers", 0)
    assert not [operator for graph in subgraphs(content) for operator in graph.reading("int16")]
    assert set(in_float) <= {each.operator for each in result.report.fallbacks}
    before, after = Parsed(original(name)), Parsed(content)
    for side in ("inputs", "outputs"):
        assert [t.name for t in getattr(after, side)] == [t.name for t in getattr(before, side)]


def test_argmax_coordinates():
    arrays = dict(np.load(FOLDER / "argmax_coordinates" / "eval.npz"))
    outputs = evaluate(quantized("argmax_coordinates").to_bytes(), arrays, XNNPACK)
    assert all(set(values.ravel()) <= set(range(32)) for values in outputs.values())


def test_attention_additive_mask():
    name = "attention_additive_mask"
    scores = parsed(name).one("SOFTMAX").inputs[0]
    assert scores.scales[0] * 255 < 50
    (repair,) = quantized(name).report.repairs
    assert "mask constant" in repair and "-1e+09" in repair


def test_bias_overflow():
    result = quantized("bias_overflow", granularity="channel")
    bias = Parsed(result.to_bytes()).one("CONV_2D").inputs[2]
    expected = Parsed(original("bias_overflow")).one("CONV_2D").inputs[2].value
    assert np.abs(bias.value).max() <= 2**30
    np.testing.assert_allclose((bias.value * np.array(bias.scales))[:2], expected[:2], rtol=1e-5)
    assert "2 channels" in result.report.repairs[0]


def test_detector_head_concat():
    assert parsed("detector_head_concat").one("CONCATENATION").output.type == "float32"
    with pytest.raises(quantizer.AccuracyError, match=r"slice 4:8 on axis 2.*--output-type float32"):
        quantized("detector_head_concat", output_type="int8")


def test_dynamic_length():
    assert [t.signature for t in parsed("dynamic_length").one("CONV_2D").outputs] == [(1, -1, 4, 6)]
    assert parsed("dynamic_length").inputs[0].signature == (1, -1, 4, 2)
    (logits,) = LiteRT(quantized("dynamic_length").to_bytes()).raw([np.zeros((1, 33, 4, 2), np.float32)])
    assert logits.shape == (1, 33, 5)


def test_exp_box_decode():
    (images,) = dict(np.load(FOLDER / "exp_box_decode" / "calib.npz")).values()
    _, plan = built(original("exp_box_decode"), [[image[None]] for image in images], output_type="int8")
    (warning,) = plan.warnings
    assert "small sizes in the output 'main/mul_16'; --output-type float32" in warning


def test_fake_quant_graph():
    graph = parsed("fake_quant_graph")
    assert graph.names == ["QUANTIZE", "CONV_2D", "CONV_2D", "CONV_2D", "DEQUANTIZE"]
    trained = [(1 / 255, -128), *[(2 / 255, -128)] * 3]
    assert [operator.output.params for operator in graph.operators[:4]] == list(map(pytest.approx, trained))


def test_float_islands():
    names = parsed("float_islands").names
    assert {"LEAKY_RELU", "PRELU", "ABS"} <= set(names)
    assert not [name for name in names[1:-1] if "QUANTIZE" in name]


def test_input_order():
    arrays = dict(np.load(FOLDER / "input_order" / "calib.npz"))
    for order in (sorted(arrays), sorted(arrays, reverse=True)):
        result = quantizer.quantize(original("input_order"), {name: arrays[name] for name in order})
        assert result.to_bytes() == quantized("input_order").to_bytes()
    small, large = sorted(operator.output.scales[0] for operator in parsed("input_order").all("QUANTIZE"))
    assert large / small > 1000


def test_maxpool_pad_lowest():
    pad = parsed("maxpool_pad_lowest").one("PADV2")
    assert (pad.inputs[2].value.item(), pad.output.params) == (-128, pad.inputs[0].params)
    assert pad.output.scales[0] < 1


def test_metadata_and_labels():
    def kept(content):
        model = unpack(content)
        entries = {entry.name: model.buffers[entry.buffer].data.tobytes() for entry in model.metadata}
        return entries[b"app_config"], zipfile.ZipFile(io.BytesIO(content)).read("labels.txt")

    assert kept(quantized("metadata_and_labels").to_bytes()) == kept(original("metadata_and_labels"))


def test_no_signature_fp16_weights():
    assert "float16" not in {tensor.type for tensor in parsed("no_signature_fp16_weights").tensors}
    assert parsed("no_signature_fp16_weights").names.count("DEQUANTIZE") == 1


def test_nonfinite_calibration():
    (warning,) = quantized("nonfinite_calibration").report.warnings
    assert all(words in warning for words in ("'features'", "sample 7 of", "sample 21 of", "calib.npz"))


def test_raw_feature_units():
    (readings,) = dict(np.load(FOLDER / "raw_feature_units" / "calib.npz")).values()
    _, plan = built(original("raw_feature_units"), [[row[None]] for row in readings], input_type="int8")
    (warning,) = plan.warnings
    assert "columns 0, 1, 2, 3, 4, 5 of the input 'main/readings_0'; --input-type float32" in warning


def test_shared_weights_and_bias():
    layers = parsed("shared_weights_and_bias").all("FULLY_CONNECTED")
    assert [len({layer.inputs[position].buffer for layer in layers}) for position in (1, 2)] == [1, 2]
    for source, weights, bias in (layer.inputs for layer in layers):
        np.testing.assert_allclose(bias.scales, source.scales[0] * np.array(weights.scales), rtol=1e-6)


def test_sorted_calibration():
    (samples,) = dict(np.load(FOLDER / "sorted_calibration" / "calib.npz")).values()
    shuffled = quantizer.quantize(
        original("sorted_calibration"), np.random.default_rng(0).permutation(samples)
    )
    assert shuffled.to_bytes() == quantized("sorted_calibration").to_bytes()
    assert shuffled.report.outputs[0].sqnr_db == quantized("sorted_calibration").report.outputs[0].sqnr_db
    assert parsed("sorted_calibration").operators[0].output.scales[0] * 255 == pytest.approx(np.ptp(samples))


def test_streaming_state():
    main, start = subgraphs(quantized("streaming_state").to_bytes())
    ends = [
        main.one("READ_VARIABLE").output,
        *(graph.one("ASSIGN_VARIABLE").inputs[1] for graph in (main, start)),
    ]
    assert len({(tensor.type, tensor.params) for tensor in ends}) == 1


def test_two_signatures():
    content = quantized("two_signatures").to_bytes()
    assert len({graph.one("FULLY_CONNECTED").inputs[1].buffer for graph in subgraphs(content)}) == 1
    signatures = [
        LiteRT(each).interpreter.get_signature_list() for each in (original("two_signatures"), content)
    ]
    assert signatures[0] == signatures[1]


def test_while_rnn():
    main, condition, body = subgraphs(quantized("while_rnn").to_bytes())
    call = main.one("WHILE")
    for ends in zip(call.inputs, call.outputs, condition.inputs, body.inputs, body.outputs, strict=True):
        assert len({(tensor.type, tensor.params) for tensor in ends}) == 1


def test_zero_range():
    assert all(0 < scale < np.inf for tensor in parsed("zero_range").tensors for scale in tensor.scales)
    assert any("'main/conv_2d_3'" in warning for warning in quantized("zero_range").report.warnings)
