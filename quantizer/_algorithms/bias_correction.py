"""Bias correction (Nagel et al., 2019): gives each channel the mean that it has in the float model."""

from collections import defaultdict

import numpy as np

from quantizer._algorithms.algorithm import Algorithm
from quantizer._algorithms.analysis.moments import draw
from quantizer._algorithms.candidate import Candidate, set_constant
from quantizer._algorithms.layerwise import NOT_FINITE, Fit, Layer
from quantizer._interpreter.interpreter import Frame
from quantizer._interpreter.lockstep import Runs
from quantizer._numerics import Array, Shape
from quantizer._ops import definition_of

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
    """For each channel, without bias and activation. The layer is linear, so the mean patch tells it."""
    as_matmul, by_shape = definition_of(layer.node).as_matmul, defaultdict[Shape, list[Frame]](list)
    assert as_matmul
    for frame in runs.frames:
        by_shape[frame[layer.source].shape].append(frame)
    total, count = np.zeros(()), 0
    for shape, frames in by_shape.items():
        view = as_matmul(layer.node, shape)
        if positions := view.positions(shape):
            summed = runs.interpreter.read_sum(layer.node, layer.source, frames)
            total = total + view.products(view.patch_sum(summed), view.matrices(weights))
            count += positions * len(frames)
    return np.ravel(total / count) if count else np.zeros(view.groups * view.matrices(weights).shape[2])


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


def lacks_biases(candidate: Candidate) -> bool:
    layers = ((node, definition_of(node).weights) for node in candidate.model.nodes())
    return any(roles and not node.optional_input(roles.bias_position) for node, roles in layers)


BIAS_CORRECTION = Algorithm("bias correction", Fit(biases=correct_bias))
NEW_BIASES = Algorithm("new biases", Fit(biases=correct_bias, adds_biases=True))
