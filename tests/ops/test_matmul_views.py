"""A view's patches times its matrices are what LiteRT computes for the layer."""

import numpy as np
import pytest

from quantizer._formats import read_model
from quantizer._ops import definition_of
from quantizer._ops.matmul_views import BlockView
from tests.support.judges import LiteRT
from tests.support.net import SAME, VALID, Net
from tests.support.tuning import depthwise


def transposed(size, stride, padding, side):
    def layer(net):
        shape, options = (2, side, side, 3), {"padding": padding, "strideW": stride, "strideH": stride}
        weights = net.random(3, size, size, 4)
        return net.op("TRANSPOSE_CONV", list(shape), weights, net.input(2, 5, 5, 4), shape=shape, **options)

    return layer


def matmul(left, right, constant, **options):
    def layer(net):
        operands = [(net.random if at == constant else net.input)(*s) for at, s in enumerate((left, right))]
        return net.op("BATCH_MATMUL", *operands, **{"adjX": False} | options)

    return layer


LAYERS = {
    "dense": lambda net: net.op("FULLY_CONNECTED", net.input(3, 7), net.random(5, 7), None),
    "grouped": lambda net: net.op(
        "CONV_2D",
        net.input(2, 5, 6, 4),
        net.random(6, 3, 2, 2),
        np.zeros(6),
        padding=SAME,
        strideW=2,
        strideH=1,
    ),
    "depthwise": lambda net: depthwise(net, net.input(2, 5, 6, 4), multiplier=2, dilationWFactor=2),
    "transposed": transposed(3, 2, SAME, 10),
    "transposed, wide": transposed(5, 2, SAME, 10),
    "transposed, unpadded": transposed(4, 3, VALID, 16),
    "right": matmul((2, 3, 7), (7, 5), 1),
    "right, adjoint": matmul((2, 7, 3), (5, 7), 1, adjX=True, adjY=True),
    "left": matmul((5, 7), (2, 7, 3), 0),
    "left, adjoint": matmul((7, 5), (2, 7, 3), 0, adjX=True),
    "batches": matmul((2, 4, 3, 7), (2, 1, 7, 5), 1),
    "broadcast input": matmul((3, 7), (2, 4, 7, 5), 1),
}


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_view_computes_what_litert_does(layer, in_blocks):
    net = Net()
    model, (inputs,) = net.build(layer(net)), net.samples(1)
    (node,) = read_model(model).nodes()
    weights = max((t.value for t in node.present_inputs if t.is_constant), key=np.size)
    view = definition_of(node).as_matmul(node, inputs[0].shape)
    groups, features, channels = view.matrices(weights).shape
    view = BlockView(view, features, 4) if in_blocks else view

    (patches,) = view.patches(inputs, np.arange(view.positions(inputs[0].shape)))
    products = view.products(patches, view.matrices(weights))
    np.testing.assert_allclose(products, view.by_group(patches) @ view.matrices(weights), atol=1e-4)
    np.testing.assert_allclose(view.patch_sum(inputs[0]), patches.sum(0, keepdims=True), atol=1e-4)
    sums = products.reshape(groups, -1, len(patches), channels).sum(1)
    (wanted,) = LiteRT(model).raw(inputs)
    np.testing.assert_allclose(np.sort(sums, None), np.sort(wanted, None), atol=1e-4)
    np.testing.assert_array_equal(view.weights(view.matrices(weights)), weights)
