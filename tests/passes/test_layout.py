import math

import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model, write_model
from quantizer._passes import layout
from quantizer._passes.driver import run_passes
from tests.support.channels_first import TO_NCHW, TO_NHWC, channels_first_graph, conv, silu
from tests.support.judges import Parsed
from tests.support.net import VALID, Net
from tests.support.planning import quantize_fast
from tests.support.rewriting import assert_same_results, optimized


def costs(parsed):
    transposes = parsed.all("TRANSPOSE")
    return len(transposes), sum(math.prod(each.output.shape) for each in transposes)


@pytest.mark.parametrize("seed", range(15))
def test_only_the_transposes_of_the_interface_stay(seed):
    net, outputs = channels_first_graph(seed, with_obstacles=False)
    assert optimized(net, *outputs, samples=net.samples(1)).names.count("TRANSPOSE") <= 2


@pytest.mark.parametrize("seed", range(15))
def test_no_graph_gets_worse(seed):
    net, outputs = channels_first_graph(seed, with_obstacles=True)
    model = read_model(content := net.build(*outputs))
    run_passes(model, [layout.push_transposes])
    result = write_model(model)
    assert_same_results(content, result, net.samples(1))
    assert np.less_equal(costs(Parsed(result)), costs(Parsed(content))).all()
    assert not run_passes(read_model(result), [layout.push_transposes])


def test_one_transpose_is_not_traded_for_several():
    net = Net()
    x = net.op("TRANSPOSE", net.input(1, 4, 5, 3), TO_NCHW)
    sums = [net.op("ADD", x, net.input(1, 3, 4, 5)) for _ in range(2)]
    assert optimized(net, *sums).names == ["TRANSPOSE", "ADD", "ADD"]


def test_a_region_is_cut_where_that_is_cheapest():
    net = Net()
    x = silu(net, net.op("TRANSPOSE", net.input(1, 4, 5, 3), TO_NCHW))
    mean = net.op("MEAN", x, [3], keepDims=True)
    sums = [net.op("ADD", mean, net.input(1, 3, 4, 1)) for _ in range(2)]
    assert costs(optimized(net, net.op("TRANSPOSE", x, TO_NHWC), *sums)) == (1, 12)


def test_an_open_batch_stays_open():
    net = Net()
    x = net.op("TRANSPOSE", net.input(-1, 4, 5, 3), TO_NCHW, shape=(-1, 3, 4, 5))
    rows = net.op("RESHAPE", net.op("TANH", x, shape=(-1, 3, 4, 5)), [-1, 3, 20], shape=(-1, 3, 20))
    result = net.op("TRANSPOSE", rows, [0, 2, 1], shape=(-1, 20, 3))
    parsed = optimized(net, result, samples=[[np.float32(net.rng.normal(size=(2, 4, 5, 3)))]])
    assert parsed.names == ["TANH", "RESHAPE"]


def test_the_convolutions_of_a_sequence_need_no_transposes_between_them():
    net = Net()
    x = net.input(1, 3, 8)
    for _ in range(3):
        image = conv(net, net.op("EXPAND_DIMS", x, 2), 4)
        x = net.op("TANH", net.op("SQUEEZE", image, squeezeDims=[2]))
    assert optimized(net, x).names.count("TRANSPOSE") == 2


@pytest.mark.parametrize(
    ("side", "size", "stride", "widths", "is_folded"),
    [
        (8, 3, 1, [1, 1], True),
        (8, 3, 2, [0, 1], True),
        (7, 3, 2, [1, 1], True),
        (8, 6, 2, [2, 2], True),
        (8, 3, 2, [1, 1], False),
        (8, 3, 1, [1, 2], False),
        (8, 3, 1, [2, 0], False),
    ],
)
def test_only_same_padding_is_folded(side, size, stride, widths, is_folded):
    net = Net()
    x = net.op("PAD", net.input(1, side, side, 2), [[0, 0], widths, widths, [0, 0]])
    result = net.conv(x, 3, size, padding=VALID, strideW=stride, strideH=stride)
    assert ("PAD" not in optimized(net, result).names) == is_folded


@pytest.mark.parametrize(("fill", "is_folded"), [(-np.inf, True), (0.0, False)])
def test_a_maximum_takes_in_only_padding_that_never_wins(fill, is_folded):
    net = Net()
    x = net.op("PADV2", net.input(1, 6, 6, 2), [[0, 0], [1, 1], [1, 1], [0, 0]], fill)
    assert ("PADV2" not in optimized(net, net.pool("MAX_POOL_2D", x, 3, 1)).names) == is_folded


def test_a_dense_layer_takes_in_the_transpose_before_its_flattening():
    net = Net()
    x = silu(net, net.op("TRANSPOSE", net.conv(net.input(2, 4, 5, 3), 6), TO_NCHW))
    assert "TRANSPOSE" not in optimized(net, net.dense(net.op("RESHAPE", x, [2, -1]), 3)).names


@pytest.mark.parametrize("is_channels_first", [True, False])
@pytest.mark.parametrize(("corners", "is_merged"), [("00 10 01 11", True), ("00 10 01 01", False)])
def test_a_focus_layer_becomes_the_stride_of_its_convolution(is_channels_first, corners, is_merged):
    net, order = Net(), TO_NCHW if is_channels_first else [0, 1, 2, 3]
    x = net.input(*np.take([1, 8, 6, 3], order))
    begins = (np.take([0, int(y), int(x), 0], order) for y, x in corners.split())
    parts = [
        net.op("STRIDED_SLICE", x, at, x.shape, np.take([1, 2, 2, 1], order), beginMask=0) for at in begins
    ]
    joined = net.concat(*parts, axis=order.index(3))
    result = conv(net, joined, 4, 3) if is_channels_first else net.conv(joined, 4)
    assert ("STRIDED_SLICE" not in optimized(net, result).names) == is_merged


def test_layers_are_compared_across_layouts():
    net = Net()
    x = conv(net, silu(net, conv(net, net.input(1, 3, 4, 4), 4)), 2)
    content, samples = net.build(x), net.samples(8)
    result = quantize_fast(content, samples).to_bytes()
    layers = quantizer.compare(content, result, samples).models[0].layers
    assert {"LOGISTIC", "MUL"} <= {layer.operator for layer in layers}
    assert min(layer.accumulated_sqnr_db for layer in layers) > 25
    assert min(layer.effect_db for layer in layers if layer.effect_db) > 25
