"""How much noise each rounding in a plan adds to the outputs."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from quantizer._algorithms.analysis.derivatives import before_activation
from quantizer._algorithms.analysis.sensitivity import sensitivities
from quantizer._algorithms.analysis.visibility import visible_bounds
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import BACKWARD_WORK, Context
from quantizer._graph import Node, Tensor, Use
from quantizer._interpreter.floats import step_of, variables
from quantizer._interpreter.rounding import rounded, rounding_params
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._passes.editing import is_plain_float
from quantizer._planning import Plan
from quantizer._planning.weight_formats import float_constants
from quantizer._runtime.partition import Step


@dataclass(frozen=True)
class Effects:
    """Each as a share of the outputs' energy."""

    activations: dict[Tensor, float]
    in_int16: dict[Tensor, float]  # What would be left of those.
    weights: dict[Node, float]
    sizes: dict[Tensor, int]  # In a real sample, as the stored shapes may be placeholders.


def measure_effects(candidate: Candidate, plan: Plan, context: Context, *, corrects_biases: bool) -> Effects:
    """`plan` is the candidate's, solved."""
    weight_errors = {node: step for node in candidate.model.nodes() if (step := _weight_error(node, plan))}
    activations: dict[Tensor, _Noise] = defaultdict(_Noise)
    weights: dict[Node, _Noise] = defaultdict(_Noise)
    in_int16: dict[Tensor, float] = defaultdict(float)
    sizes: dict[Tensor, int] = {}
    saturating = {
        tensor: span
        for graph in candidate.model.graphs
        for tensor in graph.tensors
        if context.boxes and np.isfinite((span := visible_bounds(graph, tensor))[1])
    }
    samples = context.samples[: 2 * min(context.backward_passes, context.affordable(BACKWARD_WORK))]
    for tensor, gradient, known in sensitivities(candidate.model, samples, context):
        values, node = known[tensor], tensor.producer
        sizes[tensor] = values.size
        if gradient is None or not values.size:
            continue
        if params := rounding_params(tensor, plan):
            # What saturates a curve is no error, and would pass for a channel's mean error.
            seen = np.clip(values, *bounds) if (bounds := saturating.get(tensor)) else values
            activations[tensor].add(rounded(seen, params) - seen, gradient)
            fine = 2 * params.span.magnitude / DType.INT16.limits[1]
            in_int16[tensor] += float(np.square(gradient).sum()) * fine**2 / 12 / len(samples)
        if node and node in weight_errors:
            (errors,) = weight_errors[node]([known[source] for source in variables(node)])
            weights[node].add(errors, before_activation(node, values, gradient))
    return Effects(
        {tensor: noise.total(corrects_biases) / len(samples) for tensor, noise in activations.items()},
        in_int16,
        {node: noise.total(corrects_biases) / len(samples) for node, noise in weights.items()},
        sizes,
    )


def _weight_error(node: Node, plan: Plan) -> Step | None:
    """From a layer's input to what the rounding of its weights adds to its output."""
    at = _position_of_weights(node, plan)
    if at is None or not (read := plan.reads.get(Use(node, at))):
        return None
    if not is_plain_float(node.input(at)) or len(variables(node)) != 1:
        return None
    weights = node.input(at).value
    return _products_of(node, at, read.params.dequantize(read.params.quantize(weights)) - weights)


def _position_of_weights(node: Node, plan: Plan) -> int | None:
    """The result of a float operator is also linear in its table or its constant matrix."""
    if roles := definition_of(node).weights:
        return roles.position
    if node in plan.types or has_trait(node, Trait.RECURRENT):
        return None
    return next((each.use.position for each in float_constants(node) if each.axis is not None), None)


def _products_of(node: Node, position: int, weights: Array) -> Step:
    """The layer with other weights, and without its bias and activation."""
    operands = list(node.inputs)
    operands[position] = Tensor.constant("weights", weights, DType.FLOAT32)
    if roles := definition_of(node).weights:
        zeros = np.zeros(weights.shape[roles.channel_axis])
        operands[roles.bias_position :] = [Tensor.constant("bias", zeros, DType.FLOAT32)]
    options = {key: value for key, value in node.options.items() if key != "fused_activation_function"}
    return step_of(node.clone(inputs=tuple(operands), options=options, version=None))


class _Noise:
    """What one source of errors does to the outputs, over several sensitivities."""

    def __init__(self) -> None:
        self._rows: dict[int, list[tuple[float, Array, Array]]] = defaultdict(list)  # By number of channels.

    def add(self, errors: Array, gradient: Array) -> None:
        errors = np.nan_to_num(errors, posinf=0, neginf=0).reshape(-1, *errors.shape[-1:] or (1,))
        gradient = gradient.reshape(errors.shape)
        change = float((errors * gradient).sum(dtype=np.float64))
        self._rows[errors.shape[1]].append((change, errors.mean(0), gradient.sum(0)))

    def total(self, corrects_biases: bool) -> float:
        """Bias correction takes away what each channel's errors have in common."""
        total = 0.0
        for rows in self._rows.values():
            changes, means, slopes = map(np.array, zip(*rows, strict=True))
            common = slopes @ means.mean(0) if corrects_biases and len(rows) > 1 else 0
            total += float(np.square(changes - common).sum())
        return total
