import numpy as np
import pytest

from quantizer._algorithms.analysis.derivatives import Derivatives
from quantizer._graph import entry_points
from quantizer._interpreter.floats import trace
from tests.support.judges import outputs_of
from tests.support.net import RELU, RELU6, VALID, Net
from tests.support.tuning import candidate_of, depthwise


def attention(net, x, **options):
    rows = net.op("RESHAPE", x, [1, 6, 20])
    other = net.op("TANH", rows if options else net.op("TRANSPOSE", rows, [0, 2, 1]))
    return net.op("BATCH_MATMUL", rows, other, **options or {"adjX": False})


OPERATORS = {
    "convolution": lambda net, x: net.conv(x, 3, strideH=2, fusedActivationFunction=RELU),
    "dilated": lambda net, x: net.conv(x, 3, padding=VALID, dilationHFactor=2),
    "pointwise": lambda net, x: net.conv(x, 3, size=1, scale=8, fusedActivationFunction=RELU6),
    "depthwise": lambda net, x: depthwise(net, x, multiplier=2, strideW=2, strideH=2),
    "depthwise, dense steps": lambda net, x: depthwise(net, x, size=2, multiplier=2, dilationHFactor=3),
    "depthwise, unpadded": lambda net, x: depthwise(net, x, padding=VALID, dilationWFactor=2),
    "dense": lambda net, x: net.dense(x, 3),
    "matmul": attention,
    "matmul of a transposed left": lambda net, x: attention(net, x, adjX=True),
    "matmul of a transposed right": lambda net, x: attention(net, x, adjY=True),
    "average": lambda net, x: net.pool("AVERAGE_POOL_2D", x, 3, 1),
    "maximum": lambda net, x: net.pool("MAX_POOL_2D", x),
    "normalization": lambda net, x: net.layer_norm(x),
    "reduction": lambda net, x: net.op(
        "SUM", net.op("REDUCE_MAX", x, [1], keepDims=False), [-1], keepDims=True
    ),
    "softmax": lambda net, x: net.op("MUL", net.softmax(x), x),
    "square": lambda net, x: net.op("MUL", x, x),
    "curves": lambda net, x: net.op("DIV", net.op("HARD_SWISH", x), net.op("EXP", x)),
    "padding": lambda net, x: net.op(
        "MIRROR_PAD",
        net.op("PAD", x, [[0, 0], [1, 0], [0, 0], [0, 2]]),
        [[0, 0], [0, 0], [2, 2], [0, 0]],
        mode=0,
    ),
    "joins": lambda net, x: net.concat(
        x, net.random(1, 6, 5, 1), x, *net.op("SPLIT", 3, x, count=2, numSplits=2)
    ),
    "gather": lambda net, x: net.op("GATHER", x, [2, 2, 0], axis=1),
}


@pytest.mark.parametrize("build", OPERATORS.values(), ids=OPERATORS)
def test_a_gradient_predicts_what_litert_makes_of_a_small_change(build):
    net = Net()
    model = net.build(build(net, net.input(1, 6, 5, 4)))
    candidate, context = candidate_of(model, net.samples(5))
    graph, sample = entry_points(candidate.model)[0].graph, context.samples[0]
    (values,) = trace(candidate.model, [sample], graph.tensors)
    direction = np.float32(net.rng.normal(size=values[graph.outputs[0]].shape))
    gradients, derivatives = {graph.outputs[0]: direction}, Derivatives()
    for node in reversed(graph.nodes):
        for tensor, gradient in derivatives.back(node, values, gradients):
            gradients[tensor] = gradients.get(tensor, 0) + gradient

    changes = np.float32(net.rng.normal(0, 3e-4, (8, 1, 6, 5, 4)))
    above, below = (
        outputs_of(model, [[sample.arrays[0] + sign * change] for change in changes])[0] for sign in (1, -1)
    )
    measured = (above - below).reshape(8, -1) @ direction.ravel() / 2
    predicted = changes.reshape(8, -1) @ gradients[graph.inputs[0]].ravel()
    assert np.linalg.norm(predicted - measured) < 0.05 * np.linalg.norm(measured)
