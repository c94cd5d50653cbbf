import pytest

from tests.support.net import RELU, VALID, Net
from tests.support.rewriting import optimized


def conv1d(net, pads, crops, axis=1, taps=3):
    """As TensorFlow writes it, with a dilation of 3."""
    blocks = net.op("SPACE_TO_BATCH_ND", net.input(1, 15, 4), [3], [pads])
    weights = net.random(*((5, 1, taps, 4) if axis == 1 else (5, taps, 1, 4)))
    plane = net.op("EXPAND_DIMS", blocks, axis)
    layer = net.op("CONV_2D", plane, weights, net.random(5), padding=VALID, strideW=1, strideH=1)
    line = net.op("BATCH_TO_SPACE_ND", net.op("RESHAPE", layer, [3, -1, 5]), [3], [crops])
    return net.op("ADD", line, net.random(5), fusedActivationFunction=RELU)


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize(
    ("pads", "crops", "taps", "needs_pad"),
    [
        ([3, 3], [0, 0], 3, False),
        ([0, 3], [0, 3], 3, False),
        ([1, 5], [0, 3], 2, False),
        ([6, 0], [0, 0], 3, True),
    ],
)
def test_a_conv1d_gets_its_dilation_and_its_bias(pads, crops, taps, needs_pad, axis):
    net = Net()
    result = optimized(net, conv1d(net, pads, crops, axis, taps))
    assert result.names == ["RESHAPE", *["PAD"] * needs_pad, "CONV_2D", "RESHAPE"]


def test_a_depthwise_convolution_gets_two_dilations():
    net = Net()
    blocks = net.op("SPACE_TO_BATCH_ND", net.input(2, 8, 9, 4), [2, 3], [[2, 2], [3, 3]])
    options = {"padding": VALID, "strideW": 1, "strideH": 1, "depthMultiplier": 1}
    layer = net.op("DEPTHWISE_CONV_2D", blocks, net.random(1, 3, 3, 4), net.random(4), **options)
    result = optimized(net, net.op("BATCH_TO_SPACE_ND", layer, [2, 3], [[0, 0], [0, 0]]))
    assert [(each.name, each.version) for each in result.operators] == [("DEPTHWISE_CONV_2D", 2)]


def test_blocks_that_crop_more_than_they_pad_stay():
    net = Net()
    assert "SPACE_TO_BATCH_ND" in optimized(net, conv1d(net, [0, 0], [1, 0])).names
