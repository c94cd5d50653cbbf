"""Each operator's gradient rule, against finite differences."""

import numpy as np
import pytest

from quantizer._algorithms.analysis.derivatives import Derivatives
from quantizer._data import Sample
from quantizer._formats import read_model
from quantizer._graph import entry_points
from quantizer._interpreter.floats import trace
from quantizer._numerics import DType
from quantizer._ops import OPERATORS
from quantizer._ops.gradients import Backward
from tests.ops.test_operators import ROWS
from tests.support.circle import normalized
from tests.support.judges import outputs_of
from tests.support.net import VALID, Net

# The rows of the first two have no float input, and VALID padding can leave the output a row to spare.
FORMS = {name: row[1] for name, row in ROWS.items()} | {
    "EMBEDDING_LOOKUP": lambda net: net.op("EMBEDDING_LOOKUP", [4, 0, 4], net.input(5, 8)),
    "ONE_HOT": lambda net: net.op("ONE_HOT", [0, 2, 2], 3, net.input(), net.input(), axis=-1),
    "TRANSPOSE_CONV, valid": lambda net: net.op(
        "TRANSPOSE_CONV",
        [1, 8, 9, 2],
        net.random(2, 3, 3, 4),
        net.input(1, 3, 4, 4),
        padding=VALID,
        strideW=2,
        strideH=2,
    ),
    "AVERAGE_POOL_2D, with a rest": lambda net: net.pool(
        "AVERAGE_POOL_2D", net.input(1, 5, 5, 2), 3, 3, padding=VALID
    ),
    "RESIZE_BILINEAR, smaller": lambda net: net.op(
        "RESIZE_BILINEAR", net.input(1, 7, 9, 2), [3, 4], alignCorners=True
    ),
}


def assert_predicts(gradients, function, arrays, rng):
    """`function` takes the inputs to one number. `gradients` holds its gradient at each float input."""
    measured, predicted = [], []
    for _ in range(8):
        changes = {at: np.float32(rng.normal(0, 3e-4, arrays[at].shape)) for at in gradients}
        above, below = (
            function([x + sign * changes[at] if at in changes else x for at, x in enumerate(arrays)])
            for sign in (1, -1)
        )
        measured.append((above - below) / 2)
        predicted.append(sum(np.vdot(changes[at], gradient) for at, gradient in gradients.items()))
    assert np.linalg.norm(np.subtract(predicted, measured)) < 0.03 * np.linalg.norm(measured)


@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_predicts_what_litert_makes_of_a_small_change(form, monkeypatch):
    monkeypatch.delattr(Derivatives, "_estimate_from_magnitudes")
    net = Net()
    results = FORMS[form](net)
    content = net.build(*results if isinstance(results, list) else [results])
    model, arrays = read_model(content), [np.asarray(x) for x in net.samples(1)[0]]
    (entry,), graph = entry_points(model), model.graphs[0]
    if graph.outputs[0].dtype is not DType.FLOAT32:
        assert OPERATORS[form].gradient_rule is None  # A decision, a position or a size has none.
        return
    (values,) = trace(model, [Sample("", entry, arrays)], graph.tensors)
    directions = [np.float32(net.rng.normal(size=values[t].shape)) for t in graph.outputs]
    gradients, derivatives = dict(zip(graph.outputs, directions, strict=True)), Derivatives()
    for node in reversed(graph.nodes):
        for tensor, gradient in derivatives.back(node, values, gradients):
            gradients[tensor] = gradients.get(tensor, 0) + gradient

    def in_litert(inputs):
        return sum(map(np.vdot, map(np.float64, outputs_of(content, [inputs])), directions))

    at_inputs = {at: gradients[t] for at, t in enumerate(graph.inputs) if t.dtype is DType.FLOAT32}
    assert_predicts(at_inputs, in_litert, arrays, net.rng)


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [("INSTANCE_NORM", (2, 5, 6, 4), 3), ("INSTANCE_NORM", (2, 4, 9), 1), ("RMS_NORM", (2, 3, 8), 2)],
)
def test_the_gradients_of_circles_normalizations(name, shape, axis):
    """LiteRT has neither, so the differences are those of our kernel, which test_circle.py judges."""
    rng = np.random.default_rng(0)
    (node,) = (node for node in read_model(normalized(name, shape, axis)).nodes() if node.op == name)
    arrays = [np.float32(rng.normal(size=tensor.shape)) for tensor in node.inputs]
    direction, kernel = rng.normal(size=shape), OPERATORS[name].kernel(node)
    step = Backward(node, node.output, direction, dict(zip(node.inputs, arrays, strict=True)).get, None)
    for at in range(len(arrays)):
        gradients = {at: OPERATORS[name].gradient_rule(step, at)}
        assert_predicts(gradients, lambda inputs: np.vdot(kernel(*inputs), direction), arrays, rng)
