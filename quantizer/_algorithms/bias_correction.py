"""The bias that gives each channel of a quantized layer the mean that it has in the float model."""

from collections.abc import Iterable

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._interpreter.floats import step_of
from quantizer._numerics import Array, DType, Shape
from quantizer._ops import Weights
from quantizer._runtime.partition import Step


def mean_result(node: Node, roles: Weights, weights: Array, inputs: Iterable[Array]) -> Array:
    """For each channel, without bias and activation. The layer is linear, so it runs on the inputs' sum."""
    sums: dict[Shape, Array] = {}
    counts: dict[Shape, int] = {}
    for values in inputs:
        if values.shape in sums:
            sums[values.shape] += values
        else:
            sums[values.shape] = values.copy()
        counts[values.shape] = counts.get(values.shape, 0) + 1

    channels = weights.shape[roles.channel_axis]
    step = products_of(node, roles, weights)
    results = {shape: step([values])[0].reshape(-1, channels) for shape, values in sums.items()}
    total = sum(rows.sum(0, np.float64) for rows in results.values())
    return np.asarray(total / max(sum(len(results[shape]) * count for shape, count in counts.items()), 1))


def products_of(node: Node, roles: Weights, weights: Array) -> Step:
    """The layer with other weights, and without its bias and activation."""
    operands = [*node.inputs, None][: roles.bias_position + 1]
    operands[roles.position] = Tensor.constant("weights", weights, DType.FLOAT32)
    zeros = np.zeros(weights.shape[roles.channel_axis])
    operands[roles.bias_position] = Tensor.constant("bias", zeros, DType.FLOAT32)
    options = {key: value for key, value in node.options.items() if key != "fused_activation_function"}
    return step_of(node.clone(inputs=tuple(operands), options=options, version=None))
