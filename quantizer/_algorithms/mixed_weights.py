"""Gives a language model's layer 8 bits where 4 would cost more than the bytes that they save."""

from dataclasses import replace

import numpy as np

from quantizer._algorithms.analysis.sensitivity import sensitivities
from quantizer._algorithms.context import Context
from quantizer._algorithms.gptq import round_weights, search_scales
from quantizer._algorithms.layerwise import Problem
from quantizer._graph import Buffer, Model, Node
from quantizer._numerics import Array, DType, QParams
from quantizer._passes.norm_gains import is_dense_layer

_PRICE = 0.5  # In nats for the whole file: 1% more bytes must promise 0.5% less perplexity.
_ADDED_BYTES = 3.5 / 8  # For each weight, since a block's scale is saved.
_ENOUGH_TOKENS, _MOST_PASSES = 384, 16


def channel_costs(model: Model, context: Context, layers: set[Buffer | None]) -> dict[Buffer | None, Array]:
    """For each output channel: the KL divergence that an error of variance 1 in its weights adds.

    It is the Fisher information of the channel, times the energy of the layer's input, for a mean token.
    """
    scored = [s for s in context.samples if any(head.are_logits for head in context.heads[s.entry.key])]
    sums: dict[Buffer | None, Array] = {}
    tokens: dict[Buffer | None, int] = {}
    for tensor, gradient, values in sensitivities(model, scored[:_MOST_PASSES], context):
        layer = tensor.producer
        if layer and gradient is not None and is_dense_layer(layer) and layer.input(1).buffer in layers:
            key, (channels, features) = layer.input(1).buffer, layer.input(1).shape
            if tokens.get(key, 0) >= _ENOUGH_TOKENS:
                break
            energies = np.square(values[layer.input(0)].reshape(-1, features)).sum(1, np.float64)
            sums[key] = sums.get(key, 0) + energies @ np.square(gradient.reshape(-1, channels)) / 2
            tokens[key] = tokens.get(key, 0) + len(energies)
    return {key: sums[key] / max(tokens[key], 1) for key in sums}


class MixedRounding:
    """A step of a `Fit`. It rounds each layer with GPTQ, and sees what that has cost."""

    def __init__(self, costs: dict[Buffer | None, Array], file_bytes: int, most_bytes: int) -> None:
        self._costs, self._price, self._spare = costs, _PRICE / file_bytes, float(most_bytes - file_bytes)

    def __call__(self, problem: Problem) -> Problem:
        rounded, added = round_weights(search_scales(problem)), problem.matrices.size * _ADDED_BYTES
        if added > self._spare or self._loss(problem.view.node, problem, rounded) < added * self._price:
            return rounded
        self._spare -= added
        scales = np.abs(problem.view.weights(problem.matrices)).max(1) / 127
        params = replace(QParams.of(DType.INT8, np.maximum(scales, 1e-30)), is_narrow=True)
        return round_weights(replace(problem, params=params))

    def _loss(self, layer: Node, wanted: Problem, rounded: Problem) -> float:
        if (costs := self._costs.get(layer.input(1).buffer)) is None:
            return 0.0
        errors = rounded.matrices - wanted.matrices
        variances = (errors * (wanted.hessian @ errors)).sum((0, 1)) / np.einsum("gii", wanted.hessian).sum()
        return float(costs @ variances)
