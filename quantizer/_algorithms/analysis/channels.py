"""Finds the channels that can be scaled without changing what a graph computes.

Each output channel of a layer gets a number. The numbers follow the values through the operators
that commute with a positive factor, until layers take them in that can undo it. Channels that meet,
as in an ADD, must share their factor. Those that reach anything else are fixed.
"""

from collections.abc import Container

import numpy as np

from quantizer._algorithms.analysis.visibility import gate_of
from quantizer._graph import Graph, Node, Tensor
from quantizer._interpreter.floats import Values, is_activation, step_of, variables
from quantizer._numerics import Array
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._ops.integer import fused_activation
from quantizer._ops.reductions import reduced_axes
from quantizer._passes.editing import is_plain_float
from quantizer._runtime.constants import expands_constant

PADDING, FIXED = 0, 1  # Zeros suit any factor.


class Channels:
    """`values` are those of any one sample. The constants of the `absorbing` operators may be scaled."""

    def __init__(
        self, graph: Graph, values: Values, absorbing: Container[Node], pinned: Container[Tensor]
    ) -> None:
        self._values, self._parents = values, [PADDING, FIXED]
        self.numbers: dict[Tensor, Array] = {}  # They broadcast against their tensor.
        self.taken_in: dict[Node, Array] = {}  # By input channel, for each layer.
        self.offsets: list[Node] = []  # ADDs of a constant, which has to be scaled along.
        self.capped: set[Tensor] = set()  # Behind a RELU6, which does not move with the factor.
        for node in graph.nodes:
            if not expands_constant(node):
                self._visit(node, node in absorbing)
        for tensor, numbers in self.numbers.items():
            if tensor in graph.outputs or tensor in pinned:
                self._join(numbers, np.array(FIXED))

        roots = np.array([self._root(number) for number in range(len(self._parents))])
        self.count = len(roots)
        self.numbers = {tensor: roots[numbers] for tensor, numbers in self.numbers.items()}
        self.taken_in = {node: roots[numbers] for node, numbers in self.taken_in.items()}

    def _visit(self, node: Node, absorbs: bool) -> None:
        activation = fused_activation(node)
        is_homogeneous = activation is not None and activation.bounds.low in (0, -np.inf)
        is_known = all(tensor in self._values and self._values[tensor].size for tensor in variables(node))
        if not (is_known and node.outputs and self._values.get(node.output, np.empty(0)).size):
            self._fix(*node.present_inputs)
        elif absorbs:
            self._absorb(node, is_homogeneous)
        elif not (is_homogeneous and self._pass_on(node)):
            self._fix(*node.present_inputs)
        is_capped = has_trait(node, Trait.HOMOGENEOUS) and definition_of(node).bounds.high < np.inf
        if node.outputs and (is_capped or (activation and activation.bounds.high < np.inf)):
            self.capped.add(node.output)

    def _absorb(self, node: Node, is_homogeneous: bool) -> None:
        (source,) = variables(node)
        shape = self._values[source].shape
        numbers = self._of(source)
        if node.op == "FULLY_CONNECTED" and shape[-1:] != node.input(1).shape[1:]:
            shape = (-1, node.input(1).shape[1])
            numbers = np.broadcast_to(numbers, self._values[source].shape).reshape(shape)
        merged = self._merged(numbers, tuple(range(numbers.ndim - 1)))
        self.taken_in[node] = np.broadcast_to(merged.reshape(-1), shape[-1:])
        if is_homogeneous:
            shape, first = self._values[node.output].shape, len(self._parents)
            self._parents += range(first, first + shape[-1])
            self.numbers[node.output] = np.arange(first, first + shape[-1]).reshape(
                (1,) * (len(shape) - 1) + (-1,)
            )

    def _pass_on(self, node: Node) -> bool:
        data = [tensor for tensor in variables(node) if is_activation(tensor)]
        if has_trait(node, Trait.READS_SHAPE) or not any(tensor in self.numbers for tensor in data):
            return True
        commutes = has_trait(node, Trait.HOMOGENEOUS)
        combines = has_trait(node, Trait.SPATIAL | Trait.REDUCES | Trait.BINARY)
        if commutes and not combines and has_trait(node, Trait.MOVES_DATA):
            return self._move(node, data)
        if commutes and not combines and data == [node.input(0)]:
            numbers = self._of(data[0])
        elif commutes and has_trait(node, Trait.SPATIAL):
            numbers = self._merged(self._of(data[0]), (1, 2))
        elif commutes and has_trait(node, Trait.REDUCES) and node.input(1).is_constant:
            axes = reduced_axes(node.input(1).value, self._values[data[0]].ndim)
            numbers = self._merged(self._of(data[0]), axes)
            numbers = numbers if node.options.get("keep_dims") else numbers.squeeze(axes)
        elif commutes and has_trait(node, Trait.BINARY) and set(node.inputs) == set(data):
            numbers = self._join(self._of(node.input(0)), self._of(node.input(1)))
        elif node.op in ("ADD", "SUB") and any(map(is_plain_float, node.present_inputs)):
            numbers = self._of(data[0])
            numbers = self._merged(numbers, tuple(range(numbers.ndim - 1)))
            numbers = np.maximum(numbers, FIXED)  # Padding is no longer zero.
            self.offsets.append(node)
        elif node.op == "MUL" and node.input(0) is not node.input(1):
            carrier = max(
                data, key=lambda t: (self._values[t].size, bool(gate_of(node, t)), t in self.numbers)
            )
            self._fix(*(tensor for tensor in data if tensor is not carrier))
            numbers = self._of(carrier)
        elif node.op == "BATCH_MATMUL" and node.input(1) in data and node.input(0) is not node.input(1):
            self._fix(node.input(0))
            numbers = self._of(node.input(1))
            numbers = numbers.swapaxes(-1, -2) if node.options.get("adj_y") else numbers
            numbers = self._merged(numbers, (numbers.ndim - 2,))
        else:
            return False
        self.numbers[node.output] = numbers.reshape(
            (1,) * (self._values[node.output].ndim - numbers.ndim) + numbers.shape
        )
        return True

    def _move(self, node: Node, data: list[Tensor]) -> bool:
        """The operator itself shows where the numbers go."""
        inputs = list(node.inputs)
        for position in definition_of(node).data_positions(node):
            if (tensor := node.input(position)) not in data:
                inputs[position] = Tensor.constant("", np.full(tensor.shape, FIXED), tensor.dtype)
        arrays = [
            np.broadcast_to(self._of(t), self._values[t].shape).astype(np.float32, "C")
            if t in data
            else self._values[t]
            for t in variables(node)
        ]
        for tensor, moved in zip(
            node.outputs, step_of(node.clone(inputs=tuple(inputs)))(arrays), strict=True
        ):
            numbers = moved.astype(np.intp)
            for axis in range(numbers.ndim):
                highest = numbers.max(axis, keepdims=True, initial=PADDING)
                if ((numbers == highest) | (numbers == PADDING)).all():
                    numbers = highest
            self.numbers[tensor] = numbers
        return True

    def _of(self, tensor: Tensor) -> Array:
        return self.numbers.get(tensor, np.full((1,) * self._values[tensor].ndim, FIXED))

    def _fix(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if tensor in self.numbers:
                self._join(self.numbers[tensor], np.array(FIXED))

    def _merged(self, numbers: Array, axes: tuple[int, ...]) -> Array:
        """One number for all along these axes."""
        highest = numbers.max(axes, keepdims=True)
        self._join(numbers, highest)
        return np.asarray(highest)

    def _join(self, one: Array, other: Array) -> Array:
        size = len(self._parents)
        for pair in np.unique(one * size + other).tolist():
            if PADDING not in (numbers := divmod(pair, size)):
                low, high = sorted(map(self._root, numbers))
                self._parents[high] = low
        return np.asarray(np.maximum(one, other))

    def _root(self, number: int) -> int:
        while (parent := self._parents[number]) != number:
            self._parents[number] = self._parents[parent]
            number = parent
        return number


def absorbs_factors(node: Node, private: Container[Tensor], is_wide: bool) -> bool:
    """A layer with weights of its own, or a float or int16 MUL by one constant for each channel."""
    definition = definition_of(node)
    if definition.weights and definition.data == (0,):
        bias = node.optional_input(definition.weights.bias_position)
        return (
            node.input(1) in private and is_activation(node.input(0)) and (not bias or is_plain_float(bias))
        )
    return (
        node.op == "MUL"
        and is_wide
        and is_activation(node.input(0))
        and is_plain_float(node.input(1))
        and node.input(1).shape == node.input(0).dimensions[-1:] != ()
    )
