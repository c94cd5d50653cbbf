"""Runs operators one at a time, so that a caller can look at or change what lies between them."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence

import numpy as np

from quantizer._graph import Node, Tensor, Use
from quantizer._interpreter.floats import step_of, variables
from quantizer._interpreter.integer_nodes import in_int8
from quantizer._interpreter.rounding import codes_of, recoded, rounded, values_of
from quantizer._numerics import Array, QParams
from quantizer._planning import Plan

Frame = MutableMapping[Tensor, Array]  # One run of a graph. Quantized tensors are held as integers.


class Interpreter:
    """With a solved plan, it rounds every tensor as the quantized model would. Without, it is exact."""

    def __init__(self, plan: Plan | None = None) -> None:
        self._plan = plan
        self._stored, self._reads = (plan.stored, plan.reads) if plan else ({}, {})
        self._steps: dict[Node, Callable[[Frame], None]] = {}

    def run(self, nodes: Iterable[Node], frame: Frame) -> None:
        for node in nodes:
            if node not in self._steps:
                self._steps[node] = self._step_of(node)
            self._steps[node](frame)

    def read(self, node: Node, tensor: Tensor, frame: Frame) -> Array:
        stored, converted = self._encodings(node, tensor)
        values = values_of(frame[tensor], stored) if stored else frame[tensor]
        return rounded(values, converted) if converted else values

    def read_sum(self, node: Node, tensor: Tensor, frames: Sequence[Frame]) -> Array:
        """Over runs in which the tensor has the same shape."""
        stored, converted = self._encodings(node, tensor)
        total = np.zeros(frames[0][tensor].shape, np.float32)
        for frame in frames:
            total += self.read(node, tensor, frame) if converted else frame[tensor]
        if stored and not converted:
            total -= len(frames) * stored.zero_point
            total *= np.float32(stored.scale)
        return total

    def write(self, tensor: Tensor, values: Array, frame: Frame) -> None:
        frame[tensor] = codes_of(values, stored.params) if (stored := self._stored.get(tensor)) else values

    def release(self, node: Node) -> None:
        """Frees the kernel of an operator that will not run again, and its copy of the weights."""
        self._steps.pop(node, None)

    def _encodings(self, node: Node, tensor: Tensor) -> tuple[QParams | None, QParams | None]:
        """What a tensor is stored as, and what this node converts it to."""
        stored = choice.params if (choice := self._stored.get(tensor)) else None
        read = self._reads.get(Use(node, node.inputs.index(tensor)))
        return stored, read.params if read and read.params != stored else None

    def _step_of(self, node: Node) -> Callable[[Frame], None]:
        if self._plan and (integer := in_int8(node, self._plan)):
            return self._on_codes(node, integer)
        sources, step = variables(node), step_of(self._with_rounded_constants(node))

        def run(frame: Frame) -> None:
            results = step([self.read(node, tensor, frame) for tensor in sources])
            for tensor, values in zip(node.outputs, results, strict=True):
                self.write(tensor, values, frame)

        return run

    def _on_codes(self, node: Node, integer: Node) -> Callable[[Frame], None]:
        step = step_of(integer)
        sources = [
            (tensor, choice.params if (choice := self._stored.get(tensor)) else None, read.params)
            for tensor, read in zip(node.inputs, integer.present_inputs, strict=False)
            if tensor and not read.is_constant
        ]

        def run(frame: Frame) -> None:
            (frame[node.output],) = step([recoded(frame[t], stored, read) for t, stored, read in sources])

        return run

    def _with_rounded_constants(self, node: Node) -> Node:
        inputs = list(node.inputs)
        for position, tensor in enumerate(inputs):
            read = self._reads.get(Use(node, position))
            if tensor and tensor.is_constant and read and read.params.dtype.bits <= 16:  # Biases are finer.
                values = read.params.round(tensor.value)
                inputs[position] = Tensor.constant(tensor.name, values, tensor.dtype)
        return node.clone(inputs=tuple(inputs))
