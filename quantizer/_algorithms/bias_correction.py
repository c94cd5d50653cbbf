"""Bias correction (Nagel et al., 2019): gives each channel the mean that it has in the float model."""

from collections.abc import Iterable

import numpy as np

from quantizer._algorithms.algorithm import Algorithm
from quantizer._algorithms.candidate import set_constant
from quantizer._algorithms.layerwise import NOT_FINITE, Fit, Layer
from quantizer._graph import Node, Tensor
from quantizer._interpreter.floats import step_of
from quantizer._interpreter.lockstep import Runs
from quantizer._numerics import Array, DType, Shape
from quantizer._ops import Weights, definition_of
from quantizer._passes.editing import is_plain_float
from quantizer._runtime.partition import Step


def correct_bias(layer: Layer, rounded_weights: Array) -> str | None:
    node, roles = layer.node, definition_of(layer.node).weights
    assert roles
    if (bias := node.optional_input(roles.bias_position)) and not is_plain_float(bias):
        return "its bias is not a plain constant"

    def mean_in(runs: Runs, weights: Array) -> Array:
        inputs = (runs.read(node, layer.source, at) for at in range(len(runs.frames)))
        return _mean_result(node, roles, weights, inputs)

    wanted = layer.helper.submit(mean_in, layer.exact, layer.weights.value)
    correction = -mean_in(layer.quantized, rounded_weights) + wanted.result()
    if not np.isfinite(correction).all():
        return NOT_FINITE
    set_constant(layer.graph, node, roles.bias_position, correction + (bias.value.ravel() if bias else 0))
    node.version = node.version if bias else None
    return None


def _mean_result(node: Node, roles: Weights, weights: Array, inputs: Iterable[Array]) -> Array:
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


BIAS_CORRECTION = Algorithm("bias correction", Fit(biases=correct_bias))
