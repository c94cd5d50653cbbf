from unittest import mock

import numpy as np
import pytest

import quantizer
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from tests.support.judges import REFERENCE, LiteRT
from tests.support.net import VALID, Net
from tests.support.planning import best_result
from tests.support.single import Single
from tests.support.vela import compile_with_vela


def blocked(pads, crops, size=12):
    net = Net()
    blocks = net.op("SPACE_TO_BATCH_ND", net.input(1, size, size, 4), [2, 2], [pads] * 2)
    last = net.op("BATCH_TO_SPACE_ND", net.conv(blocks, 8, padding=VALID), [2, 2], [crops] * 2)
    return net.build(last), net.samples(4)


def quantized_with_blocks(model, samples):
    """As other tools write it."""
    with mock.patch("quantizer._passes.dilation.dilate_convolutions", return_value=False):
        return best_result(model, samples, io_type="int8", effort="fast").to_bytes()


def assert_runs_as_in_litert(content, codes):
    actual = quantizer.Runtime(content, "ethos-u55", rounding="reference").run([codes])
    np.testing.assert_array_equal(*actual.values(), *LiteRT(content, REFERENCE).raw([codes]), strict=True)


def random_codes(*shape):
    return np.random.default_rng(0).integers(-128, 128, shape, np.int8)


@pytest.mark.parametrize(
    ("pads", "crops", "size", "is_merged"),
    [
        ([2, 2], [0, 0], 12, True),
        ([0, 1], [0, 1], 11, True),
        ([4, 0], [0, 0], 12, True),
        ([0, 0], [1, 1], 12, False),
    ],
)
def test_blocks_around_a_convolution_become_its_dilation(pads, crops, size, is_merged):
    model, samples = blocked(pads, crops, size)
    content = quantized_with_blocks(model, samples)
    placements = [each.placement for each in simulate(ModelFile(content), "ethos-u55").operators]
    assert placements == (["accelerator"] * 3 if is_merged else ["cpu", "accelerator", "cpu"])
    assert_runs_as_in_litert(content, codes := random_codes(1, size, size, 4))
    made_for_it = best_result(model, samples, target="edgetpu", effort="fast").to_bytes()
    assert (not simulate(ModelFile(made_for_it), "edgetpu").fallbacks) == is_merged
    before, after = (LiteRT(each, REFERENCE).raw([codes])[0] for each in (content, made_for_it))
    np.testing.assert_array_equal(after, before, strict=True)


@pytest.mark.parametrize("pads", [[2, 2], [4, 0]])
def test_vela_merges_the_blocks_too(pads):
    content = quantized_with_blocks(*blocked(pads, [0, 0]))
    ours, judged = simulate(ModelFile(content), "ethos-u55"), compile_with_vela(content)
    assert not judged.on_cpu
    assert sum(each.cycles for each in ours.operators) == ours.cycles == pytest.approx(judged.cycles, rel=0.3)


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_size_is_not_computed_if_only_a_reshape_needs_it(is_returned):
    single, counts = Single(), {"dtype": "int32"}
    x = single.unary("RELU", -1, 4, 4, 8)
    sizes = single.op("SHAPE", x, shape=(4,), outType=2, **counts)
    batch = single.op("STRIDED_SLICE", sizes, [0], [1], [1], shape=(), shrinkAxisMask=1, **counts)
    flat = single.op("PACK", batch, 128, shape=(2,), valuesCount=2, **counts)
    result = single.op("RESHAPE", x, flat, shape=(-1, 128))
    content = single.build([result, sizes] if is_returned else result)
    ours = simulate(ModelFile(content), "ethos-u55")
    assert len(ours.operators) == 5
    assert {each.output for each in ours.fallbacks} == compile_with_vela(content).on_cpu
    if not is_returned:
        assert not ours.fallbacks
        assert_runs_as_in_litert(content, random_codes(3, 4, 4, 8))
