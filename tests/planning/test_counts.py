"""Masks and mean pooling without a float operator."""

import numpy as np
import pytest

from quantizer import ModelError
from tests.support.encoders import mean_of_tokens
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, Parsed, worst_sqnr
from tests.support.net import Net
from tests.support.planning import quantize_fast

ENGINES = BUILTIN, REFERENCE, XNNPACK


def texts(lengths, dtype, seed):
    rng = np.random.default_rng(seed)
    return [
        [np.float32(rng.normal(1, 1, (1, 64, 8))), (np.arange(64)[None] < n).astype(dtype)] for n in lengths
    ]


@pytest.mark.parametrize(
    "dtype, form",
    [("int32", {}), ("int64", {"counts_integers": True}), ("int64", {"floor": 1.0}), ("float32", {})],
)
def test_pooling_holds_for_texts_far_longer_than_calibration_saw(dtype, form):
    net = Net()
    model = net.build(mean_of_tokens(net, net.input(1, 64, 8), net.input(1, 64, dtype=dtype), **form))
    content = quantize_fast(model, texts([3, 5, 6, 8] * 4, dtype, 0), fallback="int16").to_bytes()
    assert Parsed(content).reading("float32") == []
    for length in (3, 20, 64):
        assert worst_sqnr(model, content, texts([length] * 4, dtype, 1), ENGINES) > 33


def scaled_by_integers(largest):
    net = Net()
    x, factor = net.input(1, 8), net.input(1, 8, dtype="int32")
    model = net.build(net.op("MUL", x, net.op("CAST", factor, dtype="float32")))
    return model, [[x, np.int32(net.rng.integers(largest + 1, size=(1, 8)))] for x, _ in net.samples()]


@pytest.mark.parametrize("largest, fallback", [(1, "none"), (1000, "int16")])
def test_whole_numbers_are_their_own_codes(largest, fallback):
    model, samples = scaled_by_integers(largest)
    content = quantize_fast(model, samples, fallback=fallback).to_bytes()
    assert Parsed(content).reading("float32") == []
    assert worst_sqnr(model, content, samples, ENGINES) > 30


def test_numbers_that_would_wrap_around_are_refused():
    with pytest.raises(ModelError, match=r"CAST .* can only run in float"):
        quantize_fast(*scaled_by_integers(50_000), fallback="int16")
