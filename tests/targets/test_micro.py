"""What the profile lets through runs in tflite-micro, and gives our runtime's values."""

import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model
from tests.ops.test_operators import NOT_IN_MICRO, ROWS, build
from tests.support.judges import REFERENCE, LiteRT
from tests.support.layers import Micro
from tests.support.net import Net
from tests.support.planning import best_result, built

micro = pytest.importorskip("tflite_micro").runtime

MISSING = [name for name, row in ROWS.items() if NOT_IN_MICRO in row]
# LiteRT has int16 kernels for these, and tflite-micro has not.
NARROW = ("EXP", "RESIZE_BILINEAR", "REDUCE_MAX", "MIRROR_PAD", "FILL", "BATCH_TO_SPACE_ND", "GATHER")
CASES = [(name, "int8") for name in ROWS if name not in MISSING]
CASES += [(name, "int16x8") for name in (*NARROW, "FULLY_CONNECTED", "SOFTMAX", "HARD_SWISH")]


@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_an_operator_runs_as_in_our_runtime(name, scheme):
    model, samples = build(name)
    content = best_result(model, samples[:4], target="micro", scheme=scheme, effort="fast").to_bytes()
    inputs = [LiteRT(content).encoded(position, value) for position, value in enumerate(samples[0])]
    judge = micro.Interpreter.from_bytes(content, arena_size=1 << 20)
    for position, value in enumerate(inputs):
        judge.set_input(value, position)
    judge.invoke()
    for position, ours in enumerate(
        quantizer.Runtime(content, "reference", rounding="micro").run(inputs).values()
    ):
        np.testing.assert_array_equal(ours, judge.get_output(position))


@pytest.mark.parametrize("name", MISSING)
def test_an_operator_without_a_kernel_is_refused(name):
    model, samples = build(name)
    with pytest.raises(quantizer.ModelError, match=f"micro has no {name}"):
        best_result(model, samples[:4], target="micro", effort="fast")


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_padding_is_taken_out_of_space_to_batch(scheme):
    """Its kernel pads with whatever the arena held, so a run may be right by chance."""
    model, samples = build("SPACE_TO_BATCH_ND")
    content = best_result(model, samples[:4], target="micro", scheme=scheme, effort="fast").to_bytes()
    (node,) = (node for node in read_model(content).nodes() if node.op == "SPACE_TO_BATCH_ND")
    assert not node.input(2).value.any()


def test_a_depth_multiplier_that_the_file_left_out_is_stated():
    net = Net()
    operands = net.input(1, 4, 4, 3), net.random(1, 2, 2, 6), net.random(6)
    model = net.build(net.op("DEPTHWISE_CONV_2D", *operands, strideW=1, strideH=1))
    content, _ = built(model, samples := net.samples(2), target="micro")
    judge = LiteRT(content, REFERENCE)
    codes = [judge.encoded(0, samples[0][0])]
    np.testing.assert_array_equal(Micro(content).raw(codes)[0], judge.raw(codes)[0])
