"""Carries gradients back through a float operator, by the rule in its definition."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._interpreter.floats import Values, is_activation, step_of, variables
from quantizer._numerics import Array, Shape
from quantizer._ops import Trait, definition_of
from quantizer._ops.gradients import MOST_NUMBERED, Backward, by_numbering
from quantizer._ops.integer import fused_activation
from quantizer._runtime.constants import is_static, static_value


class Derivatives:
    def __init__(self, *, keeps_kernels: bool = True) -> None:
        """A kernel holds memory for its operands."""
        self._step_of = cache(step_of) if keeps_kernels else step_of
        self._generator = np.random.default_rng(0)

    def back(self, node: Node, values: Values, gradients: Values) -> Iterator[tuple[Tensor, Array]]:
        """`gradients` holds those of the node's outputs that matter."""

        def value_of(tensor: Tensor) -> Array:
            return static_value(tensor) if is_static(tensor) else values[tensor]

        def rerun(changed: Values) -> list[Array]:
            return list(self._step_of(node)([changed.get(t, values[t]) for t in variables(node)]))

        steps = [
            Backward(
                node, output, before_activation(node, values[output], gradients[output]), value_of, rerun
            )
            for output in node.outputs
            if output in gradients
        ]
        for position, tensor in enumerate(node.inputs if steps else ()):
            if tensor and is_activation(tensor) and tensor in values and values[tensor].size:
                for step in steps:
                    yield tensor, _summed_to(self._through(step, position), values[tensor].shape)

    def _through(self, step: Backward, position: int) -> Array:
        operator = definition_of(step.node)
        rule, is_data = operator.gradient_rule, position in operator.data_positions(step.node)
        is_too_large = rule is by_numbering and step.operand(position).size >= MOST_NUMBERED
        if rule and (is_data or operator.has(Trait.ELEMENTWISE)) and not is_too_large:
            return rule(step, position)
        return self._estimate_from_magnitudes(step, position)

    def _estimate_from_magnitudes(self, step: Backward, position: int) -> Array:
        """Takes the operator to pass on the relative size of an error, in a direction that is unknown.

        This is for operators that we never quantize, such as custom ones and those with bodies, for weights
        that are computed, and for moves of more values than can be numbered.
        """
        values = step.operand(position)
        energy = np.square(step.gradient).sum() * np.square(step.result).mean()
        size = np.sqrt(energy / (np.square(values).sum() + 1e-30))
        return np.asarray(size * self._generator.standard_normal(values.shape, np.float32))


def before_activation(node: Node, result: Array, gradient: Array) -> Array:
    activation = fused_activation(node)
    if not activation:
        return gradient
    return np.asarray(gradient * ((result > activation.bounds.low) & (result < activation.bounds.high)))


def _summed_to(gradient: Array, shape: Shape) -> Array:
    """Undoes broadcasting."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return np.asarray(gradient.sum(axes) if axes else gradient).reshape(shape)
