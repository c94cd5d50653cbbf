"""A whole sentence encoder, with and without float operators."""

import pytest

import quantizer
from quantizer._pipeline import default_scheme
from tests.support.encoders import sentence_encoder, sentences
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, Parsed, decode, sqnr, worst_sqnr
from tests.support.layers import Micro
from tests.support.planning import quantize_fast
from tests.support.vela import compile_with_vela


@pytest.fixture(scope="module")
def model():
    return sentence_encoder()


@pytest.mark.parametrize(
    "options, least", [({"fallback": "int16"}, 25), ({"fallback": "none"}, 15), ({"target": "ethos-u85"}, 25)]
)
def test_no_operator_stays_float(model, options, least):
    content = quantize_fast(model, sentences(40), **options).to_bytes()
    assert Parsed(content).reading("float32") == []
    assert worst_sqnr(model, content, sentences(20, seed=1), (BUILTIN, REFERENCE, XNNPACK)) > least


def test_it_runs_in_tflite_micro(model):
    content = quantize_fast(model, sentences(40), target="micro", fallback="int16").to_bytes()
    (sample,) = sentences(1, seed=1)
    actual = decode(Micro(content).raw(sample)[0], LiteRT(content).interpreter.get_output_details()[0])
    assert sqnr(LiteRT(model).raw(sample)[0], actual) > 20


def test_vela_leaves_only_the_table_and_the_mask_to_the_cpu(model):
    pytest.importorskip("ethosu.vela")
    content = quantize_fast(model, sentences(40), target="ethos-u55").to_bytes()
    on_cpu = compile_with_vela(content).on_cpu
    left = {operator.name for operator in Parsed(content).operators if operator.output.name in on_cpu}
    assert left <= {"EMBEDDING_LOOKUP", "CAST", "LOGICAL_AND", "SELECT_V2", "RESHAPE"}


@pytest.mark.parametrize(
    "options, scheme",
    [
        ({}, "dynamic"),
        ({"scheme": "int8"}, "int8"),
        ({"fallback": "float"}, "int8"),
        ({"output_type": "int8"}, "int8"),
        ({"ranges": "minmax"}, "int8"),
        ({"target": "nnapi-30"}, "int8"),
    ],
)
def test_a_transformer_is_dynamic_unless_an_option_asks_for_static_scales(
    model, options, scheme, monkeypatch
):
    monkeypatch.setattr(default_scheme, "_FEWEST_WEIGHTS", 1000)
    result = quantize_fast(model, sentences(8), **options)
    assert result.report.scheme == scheme
    assert (
        "int8" in {layer.inputs[0].type for layer in Parsed(result.to_bytes()).all("FULLY_CONNECTED")}
    ) == (scheme == "int8")


def test_a_small_transformer_keeps_static_scales(model):
    assert quantizer.quantize(model, sentences(8), effort="fast").report.scheme == "int8"
