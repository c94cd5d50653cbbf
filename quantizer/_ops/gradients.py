"""What a gradient rule is given, and the rules that serve whole families of operators."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType


@dataclass(frozen=True)
class Backward:
    """One float operator in one sample, with the gradient at one of its outputs."""

    node: Node
    output: Tensor
    gradient: Array  # In front of a fused activation.
    value_of: Callable[[Tensor], Array]
    rerun: Callable[[dict[Tensor, Array]], list[Array]]  # The outputs, with other values for these inputs.

    def operand(self, position: int) -> Array:
        return self.value_of(self.node.input(position))

    @property
    def result(self) -> Array:
        return self.value_of(self.output)


# Gives the gradient at the input in this position. The caller sums it over the axes that were broadcast.
Gradient = Callable[[Backward, int], Array]

MOST_NUMBERED = 2**24  # A float32 counts exactly up to here.


def by_differences(step: Backward, position: int) -> Array:
    """For an elementwise operator, one more run gives every slope."""
    tensor, values = step.node.input(position), step.operand(position)
    magnitudes = np.abs(values)
    change = (magnitudes + (0.1 * magnitudes.mean() + 1e-12)) * np.float32(2**-8)
    slope = (step.rerun({tensor: values + change})[0] - step.result) / change
    # A tensor in both positions was changed in both.
    return np.asarray(step.gradient * slope / step.node.inputs.count(tensor))


def by_numbering(step: Backward, position: int) -> Array:
    """An operator that only moves values shows where each came from when it is given their numbers."""
    node, tensor, values = step.node, step.node.input(position), step.operand(position)
    computed = (t for t in node.present_inputs if t.dtype is DType.FLOAT32 and not t.is_constant)
    blanks = {t: np.zeros_like(step.value_of(t)) for t in computed if not t.is_variable}
    numbers = np.arange(1, values.size + 1, dtype=np.float32).reshape(values.shape)
    at = node.outputs.index(step.output)
    moved = step.rerun(blanks | {tensor: numbers})[at]
    sources = np.where(moved == step.rerun(blanks)[at], 0, moved).astype(np.intp)
    sums = np.bincount(sources.ravel(), step.gradient.ravel(), values.size + 1)[1:]
    return sums.astype(np.float32).reshape(values.shape) / node.inputs.count(tensor)
