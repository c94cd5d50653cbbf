"""Values that 8 bits cannot hold: indices, decoded sizes, spectra and raw readings."""

import numpy as np
import pytest

from quantizer import ModelError
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, Parsed, outputs_of, worst_sqnr
from tests.support.net import RELU, VALID, Net
from tests.support.planning import built

EVERY_KERNEL = (REFERENCE, BUILTIN, XNNPACK)
LAYERS = ("CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL")


def by_name(*functions):
    return pytest.mark.parametrize("pattern", functions, ids=lambda function: function.__name__)


def float_layers(content):
    return sum(name in LAYERS for name in Parsed(content).reading("float32"))


def as_float(net, x):
    return net.op("CAST", x, dtype="float32")


def best_cell(net, scores, op="ARG_MAX"):
    return net.op(op, scores, 1, dtype="int32", outputType=2)


def divided(net, scores):
    cell = as_float(net, best_cell(net, scores, "ARG_MIN"))
    return net.op("SUB", cell, net.op("MUL", net.op("FLOOR", net.op("DIV", cell, 40.0)), 40.0))


def from_top_k(net, scores):
    _, cells = net.op("TOPK_V2", scores, 3, dtype=["float32", "int32"])
    return net.op("ADD", net.op("MUL", as_float(net, cells), 4.0), 2.0)


def divided_as_integers(net, scores):
    cell = best_cell(net, scores)
    parts = (as_float(net, net.op(op, cell, 3)) for op in ("FLOOR_DIV", "FLOOR_MOD"))
    return net.op("PACK", *(net.op("MUL", part, 8.0) for part in parts), valuesCount=2, axis=1)


def with_an_offset(net, scores):
    offset = net.op("LOGISTIC", net.op("REDUCE_MAX", scores, [1], keepDims=False))
    return net.op("MUL", net.op("ADD", as_float(net, best_cell(net, scores)), offset), 2.0)


@by_name(divided, from_top_k, divided_as_integers, with_an_offset)
def test_coordinates_from_indices_are_exact(pattern):
    net = Net()
    model = net.build(pattern(net, net.op("FULLY_CONNECTED", net.input(1, 1200), np.eye(1200), None)))
    samples = []
    for cells in np.random.default_rng(0).permutation(1200)[:64].reshape(16, 4):
        samples.append([np.zeros((1, 1200), np.float32)])
        samples[-1][0][0, cells] = 3, 2, 1, -1
    content, _ = built(model, samples)
    assert float_layers(content) == 0
    np.testing.assert_allclose(outputs_of(content, samples)[0], outputs_of(model, samples)[0], atol=0.02)


ANCHORS = np.geomspace(1, 500, 12)


def exponential(net, x):
    return net.op("MUL", net.op("EXP", x), ANCHORS)


def divided_exponential(net, x):
    return net.op("RESHAPE", net.op("DIV", net.op("EXP", net.op("MUL", x, 0.5)), 1 / ANCHORS), [3, 4])


def bare_exponential(net, x):
    return net.op("EXP", net.op("ADD", x, np.log(ANCHORS)))


def power_of_two(net, x):
    return net.op("MUL", net.op("POW", 2.0, x), ANCHORS)


def squared_gate(net, x):
    gate = net.op("MUL", net.op("LOGISTIC", x), 2.0)
    return net.op("MUL", net.op("MUL", gate, gate), ANCHORS)


def powered_gate(net, x):
    return net.op("MUL", net.op("POW", net.op("LOGISTIC", x), 2.0), ANCHORS)


def joined_square(net, x):
    sizes = net.op("MUL", net.op("SQUARE", net.op("LOGISTIC", x)), ANCHORS)
    return net.concat(sizes, net.op("MUL", sizes, 0.5))


@pytest.mark.parametrize("fallback", ["float", "int16"])
@by_name(
    exponential,
    divided_exponential,
    bare_exponential,
    power_of_two,
    squared_gate,
    powered_gate,
    joined_square,
)
def test_small_sizes_survive_beside_large_ones(pattern, fallback):
    net = Net()
    model, samples = net.build(pattern(net, net.dense(net.input(1, 8), 12, scale=0.5))), net.samples()
    if (pattern, fallback) == (power_of_two, "int16"):
        with pytest.raises(ModelError, match="POW"):
            built(model, samples, fallback=fallback)
        return
    content, _ = built(model, samples, fallback=fallback)
    assert float_layers(content) == 0
    ratios = outputs_of(content, samples)[0] / outputs_of(model, samples)[0]
    assert np.abs(ratios - 1).mean() < 0.05


def test_an_exponential_in_front_of_a_layer_stays_int8():
    net = Net()
    model = net.build(net.dense(net.op("EXP", net.dense(net.input(1, 8), 12)), 4))
    assert Parsed(built(model, net.samples())[0]).reading("float32") == []


def test_the_logarithm_of_a_softmax_is_finite():
    net = Net()
    model = net.build(net.op("LOG", net.softmax(net.dense(net.input(1, 8), 12, scale=4))))
    assert worst_sqnr(model, built(model, net.samples())[0], net.samples(), EVERY_KERNEL) > 30


WAVES = np.exp(2j * np.pi * np.outer(np.arange(17), np.arange(32)) / 32)
BANK = np.maximum(1 - np.abs(np.arange(17) - np.linspace(1, 15, 8)[:, None]) / 2, 0)


def product(net, x, matrix, **options):
    return net.op("FULLY_CONNECTED", x, matrix, None, keepNumDims=True, **options)


def power_by_matrices(net, frames):
    real, imaginary = (product(net, frames, part) for part in (WAVES.real, WAVES.imag))
    return net.op("ADD", net.op("MUL", real, real), net.op("SQUARE", imaginary))


def matrix_transform(net, frames):
    bands = product(net, net.op("SQRT", power_by_matrices(net, frames)), BANK)
    return net.op("LOG", net.op("ADD", bands, 1e-6))


def decibels(net, frames):
    bands = net.op("BATCH_MATMUL", power_by_matrices(net, frames), BANK.T, adjX=False)
    return net.op("MUL", net.op("LOG", net.op("MAXIMUM", bands, 1e-10)), 0.4343)


def guarded_bank(net, frames):
    bands = product(net, power_by_matrices(net, frames), BANK, fusedActivationFunction=RELU)
    return net.op("LOG", net.op("ADD", bands, 1e-9))


def convolved_bank(net, frames):
    filters = net.const(WAVES.real[1:9].reshape(8, 1, 32, 1))
    image = net.op("RESHAPE", frames, [1, 1, 128, 1])
    bands = net.op("CONV_2D", image, filters, np.zeros(8), padding=VALID, strideW=8, strideH=1)
    energies = net.op("MEAN", net.op("ABS", bands), [1, 2], keepDims=False)
    return net.op("LOG", net.op("ADD", energies, 1e-6))


def spectrum_without_a_bank(net, frames):
    windowed = net.op("RESHAPE", net.op("MUL", frames, np.hanning(32)), [1, 4, 1, 32])
    spectrum = net.op("RFFT2D", windowed, [1, 32], dtype="complex64")
    return net.op("LOG", net.op("ADD", net.op("COMPLEX_ABS", spectrum, dtype="float32"), 1e-5))


def compressed_by_a_root(net, frames):
    return net.op("POW", product(net, power_by_matrices(net, frames), BANK), 0.1)


@by_name(
    matrix_transform, decibels, guarded_bank, convolved_bank, spectrum_without_a_bank, compressed_by_a_root
)
def test_a_front_end_is_float_up_to_its_logarithm_and_the_classifier_is_not(pattern):
    net = Net()
    features = pattern(net, net.input(1, 4, 32))
    model = net.build(net.dense(net.dense(features, 16, fusedActivationFunction=RELU), 4))
    samples = [
        [x * np.float32(level)] for (x,), level in zip(net.samples(), np.geomspace(1e-3, 1, 24), strict=True)
    ]
    content, _ = built(model, samples)
    assert Parsed(content).reading("int8")[-2:] == ["FULLY_CONNECTED"] * 2
    assert worst_sqnr(model, content, samples, EVERY_KERNEL) > 28


MEANS, DEVIATIONS = np.array([1e5, 20, 2e-3, -40]), np.array([800, 5, 5e-4, 1])


def divided_by_deviations(net, x):
    return net.op("DIV", net.op("SUB", x, MEANS), DEVIATIONS)


def scaled_first(net, x):
    return net.op("ADD", net.op("MUL", 1 / DEVIATIONS, x), -MEANS / DEVIATIONS)


def reshaped_and_clipped(net, x):
    scaled = net.op("MUL", net.op("SUB", MEANS, net.op("RESHAPE", x, [5, 1, 4])), 1 / DEVIATIONS)
    return net.op("MINIMUM", net.op("MAXIMUM", scaled, -3.0), 3.0)


def column_by_column(net, x):
    columns = net.op("SPLIT", 2, x, count=4, numSplits=4)
    parts = zip(columns, MEANS, DEVIATIONS, strict=True)
    return net.concat(*(net.op("DIV", net.op("SUB", part, mean), each) for part, mean, each in parts))


def one_large_offset(net, x):
    return net.op("MUL", net.op("SUB", net.op("SLICE", x, [0, 0, 0], [1, 5, 1]), 1e5), 1 / 800)


def readings(pattern):
    net = Net()
    model = net.build(net.dense(pattern(net, net.input(1, 5, 4)), 6))
    return model, [[np.float32(x * DEVIATIONS + MEANS)] for (x,) in net.samples()]


@pytest.mark.parametrize("target", ["litert", "micro", "ethos-u55"])
@by_name(divided_by_deviations, scaled_first, reshaped_and_clipped, column_by_column, one_large_offset)
def test_raw_readings_are_scaled_in_float(pattern, target):
    model, samples = readings(pattern)
    content, _ = built(model, samples, target=target, input_type="float32")
    assert float_layers(content) == 0
    assert worst_sqnr(model, content, samples, EVERY_KERNEL) > 33


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"fallback": "int16"},
            "one int16 scale destroys the columns 2, 3 of the input 't0_0'; --fallback float",
        ),
        ({"target": "ethos-u55"}, "columns 0, 1, 2, 3 of the input 't0_0'; --input-type float32 would"),
        ({"target": "edgetpu"}, "--input-type float32 with --fallback float"),
    ],
)
def test_lost_columns_are_named_with_the_flag_that_keeps_them(options, words):
    content, plan = built(*readings(scaled_first), **options)
    assert Parsed(content).reading("float32") == []
    assert any(words in warning for warning in plan.warnings)


def test_the_normalization_of_an_image_stays_int8():
    net = Net()
    scaled = net.op("MUL", net.op("SUB", net.input(1, 4, 4, 3), [124.0, 116, 104]), [0.0171, 0.0175, 0.0174])
    pixels = np.random.default_rng(0).uniform(0, 255, (8, 1, 1, 4, 4, 3)).astype(np.float32)
    assert Parsed(built(net.build(net.conv(scaled, 4)), list(map(list, pixels)))[0]).reading("float32") == []
