"""Language models at the default effort, judged by their KL divergence in LiteRT."""

import numpy as np
import pytest

import quantizer
from tests.support.decoders import WIDTH, decoder, divergence, windows
from tests.support.judges import Parsed
from tests.support.net import Net
from tests.support.planning import best_result, quantize_fast

TEXT = windows(64)


def weights_of(content):
    """The type of each layer's weights, and whether they have blocks."""
    return {
        layer.output.name.removesuffix("/rotated"): (layer.inputs[1].type, not len(layer.inputs[1].scales))
        for layer in Parsed(content).all("FULLY_CONNECTED")
    }


def test_w4_gives_the_layers_blocks_and_the_head_8_bits():
    content = quantize_fast(decoder(is_tied=True), scheme="w4").to_bytes()
    layout = weights_of(content)
    assert layout.pop("logits") == ("int8", False) and set(layout.values()) == {("int4", True)}
    assert Parsed(content).one("EMBEDDING_LOOKUP").inputs[1].type == "int8"
    assert len(content) < 0.22 * len(decoder(is_tied=True))  # The table is stored once.


AFTER_THE_HEAD = {
    "cap": lambda net, x: net.op("MUL", net.op("TANH", x), 30.0),
    "last token": lambda net, x: net.op("SLICE", x, [0, 15, 0], [1, 1, 512]),
    "logarithms": lambda net, x: net.op("LOG_SOFTMAX", x),
}


@pytest.mark.parametrize("ending", AFTER_THE_HEAD)
def test_the_head_is_found_behind_other_operators(ending):
    net = Net()
    x = net.op("GATHER", net.random(512, WIDTH), net.input(1, 16, dtype="int32"))
    model = net.build(AFTER_THE_HEAD[ending](net, net.dense(x, 512, name="logits")))
    assert weights_of(quantize_fast(model, scheme="w4").to_bytes())["logits"][0] == "int8"


def test_the_users_choices_stand():
    assert weights_of(quantize_fast(decoder(), scheme="w4", granularity="channel").to_bytes())["down"] == (
        "int4",
        False,
    )
    recipe = {"rule": [{"name": "logits", "type": "w4"}]}
    assert weights_of(quantize_fast(decoder(), scheme="w4", recipe=recipe).to_bytes())["logits"][0] == "int4"


def test_a_limit_on_the_size_takes_the_heads_8_bits():
    usual = len(quantize_fast(decoder(), scheme="w4").to_bytes())
    assert len(quantize_fast(decoder(), scheme="w4", max_flash=usual - 25_000).to_bytes()) <= usual - 25_000


@pytest.mark.parametrize(
    ("norm", "calib"), [("rms", TEXT), ("layer", TEXT), ("composite", TEXT), ("rms", None)]
)
def test_the_methods_remove_most_of_the_loss_of_4_bits(norm, calib):
    model = decoder(norm, is_tied=True)
    plain, tuned = quantize_fast(model, scheme="w4"), quantizer.quantize(model, calib, scheme="w4")
    assert divergence(model, tuned.to_bytes()) < divergence(model, plain.to_bytes()) / 3
    (method,) = tuned.report.methods
    assert ("its own text" in method.name) == (calib is None)
    assert method.is_kept and "rotation" in method.name and "GPTQ" in method.name


@pytest.mark.parametrize("calib", [TEXT, None], ids=["samples", "its own text"])
def test_dynamic_survives_a_loud_channel_in_front_of_a_tied_head(calib):
    model = decoder("layer", is_tied=True, loudness=300)
    plain, tuned = quantize_fast(model, scheme="dynamic"), quantizer.quantize(model, calib, scheme="dynamic")
    assert divergence(model, tuned.to_bytes()) < divergence(model, plain.to_bytes()) / 5
    assert len(tuned.to_bytes()) < 1.05 * len(plain.to_bytes())


def test_8_bits_go_to_the_layer_that_matters_and_only_within_a_limit(monkeypatch):
    monkeypatch.setattr("quantizer._algorithms.mixed_weights._PRICE", 0.008)  # So small a model loses little.
    model, text = decoder(words=40, loud_layer=30), windows(64, 40)
    usual = len(quantize_fast(model, scheme="w4").to_bytes())
    layout = weights_of(best_result(model, text, scheme="w4").to_bytes())
    assert layout["attended"][0] == "int4" and layout["up"] == ("int8", False)
    halved = quantize_fast(model, scheme="fp16").to_bytes()
    assert weights_of(best_result(halved, text, scheme="w4").to_bytes())["up"] == ("int8", False)
    limited = best_result(model, text, scheme="w4", max_flash=usual + 4000).to_bytes()
    assert len(limited) <= usual + 4000 and weights_of(limited)["up"][0] == "int4"


def test_a_goal_widens_a_table_before_any_layer_becomes_float():
    net = Net()
    x = net.op("GATHER", net.random(512, WIDTH), net.input(1, 16, dtype="int32"))
    model = net.build(net.dense(net.op("TANH", net.dense(x, WIDTH)), 512))
    result = quantizer.quantize(model, TEXT[:16], scheme="w4", min_sqnr=30, effort="fast")
    assert result.report.goal.is_met
    assert {kind for kind, _ in weights_of(result.to_bytes()).values()} == {"int8"}


def test_a_goal_is_reached_with_more_bits():
    model = decoder()
    usual = quantizer.quantize(model, TEXT, scheme="w4")
    wanted = np.ceil(usual.report.outputs[0].sqnr_db) + 4
    result = quantizer.quantize(model, TEXT, scheme="w4", min_sqnr=wanted)
    assert result.report.goal.is_met
    assert divergence(model, result.to_bytes()) < divergence(model, usual.to_bytes()) / 2
