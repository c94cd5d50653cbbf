import numpy as np
import pytest

import quantizer
from tests.support.judges import SHARED, XNNPACK, Parsed, needs_shared, outputs_of, sqnr
from tests.support.net import Net, pack, unpack
from tests.support.planning import best_result

LAYERS = ["first", "left", "right", "last"]


@pytest.fixture(scope="module")
def case():
    net = Net()
    first = net.op("RELU", net.conv(net.input(1, 6, 6, 3), 8), name="first")
    left, right = (net.conv(first, 8, name=name) for name in ("left", "right"))
    pooled = net.pool("MAX_POOL_2D", net.op("SUB", left, right, name="difference"), name="pooled")
    model = net.build(net.dense(net.op("RESHAPE", pooled, [1, -1], name="flat"), 20, name="last"))
    return model, best_result(model, net.samples(), effort="fast").to_bytes(), net.samples(12)


def edited(content, name, change):
    """`change(weights, output, model)` gets the tables of the layer that computes this tensor."""
    parsed, model = Parsed(content), unpack(content)
    layer = next(op for op in parsed.operators if op.output.name in (name, f"{name}_int8"))
    tensors = model.subgraphs[0].tensors
    change(tensors[parsed.tensors.index(layer.inputs[1])], tensors[parsed.tensors.index(layer.output)], model)
    return pack(model)


def coarse_weights(weights, output, model):
    buffer = model.buffers[weights.buffer]
    buffer.data = (buffer.data.view(np.int8) // 64 * 64 + 32).astype(np.int8).view(np.uint8)


def scaled_range(factor):
    def change(weights, output, model):
        output.quantization.scale = output.quantization.scale * np.float32(factor)

    return change


@pytest.mark.parametrize(
    ("damage", "cause", "words"),
    [
        (coarse_weights, "weights", "its weights"),
        (scaled_range(0.15), "activation", "clips"),
        (scaled_range(40), "activation", "so wide"),
    ],
)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_was_ruined_ranks_first_with_its_cause(case, name, damage, cause, words):
    model, content, samples = case
    figures = quantizer.compare(model, edited(content, name, damage), samples, device="litert").models[0]
    assert (figures.layers[0].float_name, figures.layers[0].cause) == (name, cause)
    assert figures.layers[0].effect_db < figures.layers[1].effect_db - 5
    assert name in figures.advice[-1] and words in figures.advice[-1]


def test_a_large_local_error_that_hardly_reaches_the_output_ranks_low():
    net = Net()
    x = net.input(1, 16)
    faint = net.op("TANH", net.dense(x, 16, name="faint"))
    model = net.build(net.op("ADD", net.dense(x, 16, name="loud"), net.op("MUL", faint, 1e-3)))
    content = edited(best_result(model, net.samples(), effort="fast").to_bytes(), "faint", coarse_weights)
    layers = quantizer.compare(model, content, net.samples(), device="litert").models[0].layers
    by_name = {layer.float_name: layer for layer in layers}
    assert by_name["faint"].own_sqnr_db == min(layer.own_sqnr_db for layer in layers)
    assert by_name["faint"].effect_db > by_name["loud"].effect_db + 10


def test_the_figures_of_the_last_layer_follow_from_litert(case):
    model, content, samples = case
    layers = quantizer.compare(model, content, samples, device="litert").models[0].layers
    last = next(layer for layer in layers if layer.float_name == "last")
    (wanted,), (got,) = outputs_of(model, samples), outputs_of(content, samples, XNNPACK)
    scale, zero_point = Parsed(content).one("FULLY_CONNECTED").output.params
    rounded = (np.clip(np.round(wanted / scale) + zero_point, -128, 127) - zero_point) * scale
    assert last.activation_effect_db == pytest.approx(sqnr(wanted, rounded), abs=0.05)
    assert last.accumulated_sqnr_db == pytest.approx(sqnr(wanted, got), abs=0.5)
    assert last.codes_used == pytest.approx(100 * len(set(got.tolist())) / 256, abs=2)
    assert (last.clipped, sum(last.histogram.counts)) == (0, wanted.size)


def test_without_names_the_structure_gives_the_same_matches(case):
    model, content, samples = case
    renamed = unpack(content)
    for index, tensor in enumerate(renamed.subgraphs[0].tensors):
        tensor.name = f"n{index}"
    named, unnamed = quantizer.compare(model, [content, pack(renamed)], samples, device="litert").models
    assert [(each.float_name, each.effect_db) for each in unnamed.layers] == [
        (each.float_name, each.effect_db) for each in named.layers
    ]
    assert (len(named.layers), named.unmatched, unnamed.unmatched) == (8, [], [])


def test_what_has_no_counterpart_is_listed():
    net, other = Net(), Net()
    model = net.build(net.op("ABS", net.input(1, 8)))
    content = other.build(other.op("ABS", other.op("TANH", other.input(1, 8), name="extra")))
    assert quantizer.compare(model, content, net.samples(2)).models[0].unmatched == ["extra"]


def test_one_scale_for_uneven_channels_is_traced_to_its_flag():
    net = Net()
    sizes = np.geomspace(1, 1e-2, 8)
    uneven = net.op("FULLY_CONNECTED", net.input(1, 30), net.rng.normal(size=(8, 30)) * sizes[:, None], None)
    model = net.build(net.op("FULLY_CONNECTED", net.op("TANH", uneven), np.diag(1 / sizes), None))
    samples = [[x * np.float32(0.05)] for (x,) in net.samples()]
    content = best_result(model, samples, granularity="layer", effort="fast").to_bytes()
    assert any(
        "--granularity channel" in each
        for each in quantizer.compare(model, content, samples).models[0].advice
    )


@needs_shared
def test_the_first_convolution_of_mobilenet_v3_is_among_the_worst():
    corpus, name = SHARED / "corpus", "mobilenet_v3_small_cifar10"
    files = corpus / "models" / f"{name}.tflite", corpus / "int8" / f"{name}.tfconv.tflite"
    figures = quantizer.compare(
        *files, corpus / "data/cifar10/eval", std=255, samples=4, device="litert"
    ).models[0]
    first = min(
        (layer for layer in figures.layers if layer.operator == "CONV_2D"), key=lambda layer: layer.depth
    )
    assert (first in figures.layers[:5], first.cause, figures.unmatched) == (True, "activation", [])


def test_a_float_model_with_an_empty_constant_or_a_quantized_part():
    net = Net()
    codes = net.op("QUANTIZE", net.input(1, 8), dtype="int8", q=(0.05, 0))
    x = net.dense(net.op("DEQUANTIZE", codes, dtype="float32"), 1, name="dense")
    model = net.build(net.op("RESHAPE", x, net.tensor([0], "int32"), shape=()))
    content = best_result(model, net.samples(), effort="fast").to_bytes()
    layers = quantizer.compare(model, content, net.samples(), device="litert").models[0].layers
    # Conversions are looked through, so this figure includes the rounding of the input.
    assert next(layer for layer in layers if layer.float_name == "dense").weights_effect_db > 25
