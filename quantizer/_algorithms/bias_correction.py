"""Bias correction (Nagel et al., 2019): gives each channel the mean that it has in the float model."""

from collections import Counter

import numpy as np

from quantizer._algorithms.algorithm import Algorithm
from quantizer._algorithms.analysis.moments import draw
from quantizer._algorithms.candidate import Candidate, set_constant
from quantizer._algorithms.layerwise import NOT_FINITE, Fit, Layer
from quantizer._graph import Node, Tensor
from quantizer._interpreter.floats import step_of, variables
from quantizer._interpreter.lockstep import Runs
from quantizer._numerics import Array, DType
from quantizer._ops import definition_of
from quantizer._runtime.partition import Step

_PATCHES = 8192


def correct_bias(layer: Layer, rounded_weights: Array) -> str | None:
    if layer.bias is None:
        return "it has no constant bias"
    mean = _mean_result if layer.shares(0) is None else _mean_result_at_objects
    wanted = layer.helper.submit(mean, layer, layer.exact, layer.node.input(layer.position).value)
    correction = -mean(layer, layer.quantized, rounded_weights) + wanted.result()
    if not np.isfinite(correction).all():
        return NOT_FINITE
    node, position = layer.bias
    bias = node.optional_input(position)
    set_constant(layer.graph, node, position, correction + (bias.value.ravel() if bias else 0))
    node.version = node.version if bias else None
    return None


def _mean_result(layer: Layer, runs: Runs, weights: Array) -> Array:
    """For each channel, without bias and activation. The layer is linear, so it runs on the inputs' sum."""
    sources = variables(layer.node)
    at = sources.index(layer.source)
    sums: dict[object, list[Array]] = {}  # By the input's shape, and by the output's if that is an operand.
    counts = Counter[object]()
    for run in range(len(runs.frames)):
        operands = [runs.read(layer.node, tensor, run) for tensor in sources]
        key = operands[at].shape, *(each.tobytes() for each in operands[:at])
        if key in sums:
            sums[key][at] += operands[at]
        else:
            sums[key] = [each.copy() for each in operands]
        counts[key] += 1

    step = products_of(layer.node, layer.position, weights)
    results = {key: step(operands)[0] for key, operands in sums.items()}
    rows = {key: result.reshape(-1, result.shape[-1]) for key, result in results.items()}
    total = sum(each.sum(0, np.float64) for each in rows.values())
    return np.asarray(total / max(sum(len(rows[key]) * count for key, count in counts.items()), 1))


def _mean_result_at_objects(layer: Layer, runs: Runs, weights: Array) -> Array:
    """The same over patches that are drawn by their shares. Both models get the same draw."""
    as_matmul, generator, means = definition_of(layer.node).as_matmul, np.random.default_rng(0), []
    assert as_matmul
    for run in range(len(runs.frames)):
        values = runs.read(layer.node, layer.source, run)
        view = as_matmul(layer.node, values.shape)
        count = view.positions(values.shape)
        positions = draw(count, min(_PATCHES // len(runs.frames) + 1, count), layer.shares(run), generator)
        means.append(view.by_group(view.patches([values], positions)[0].mean(0, np.float64, keepdims=True)))
    return np.ravel(np.mean(means, 0) @ view.matrices(weights))


def products_of(node: Node, position: int, weights: Array) -> Step:
    """The layer with other weights, and without its bias and activation."""
    operands = list(node.inputs)
    operands[position] = Tensor.constant("weights", weights, DType.FLOAT32)
    if roles := definition_of(node).weights:
        zeros = np.zeros(weights.shape[roles.channel_axis])
        operands[roles.bias_position :] = [Tensor.constant("bias", zeros, DType.FLOAT32)]
    options = {key: value for key, value in node.options.items() if key != "fused_activation_function"}
    return step_of(node.clone(inputs=tuple(operands), options=options, version=None))


def lacks_biases(candidate: Candidate) -> bool:
    layers = ((node, definition_of(node).weights) for node in candidate.model.nodes())
    return any(roles and not node.optional_input(roles.bias_position) for node, roles in layers)


BIAS_CORRECTION = Algorithm("bias correction", Fit(biases=correct_bias))
NEW_BIASES = Algorithm("new biases", Fit(biases=correct_bias, adds_biases=True))
