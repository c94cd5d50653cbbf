"""Runs operators one at a time in float, so that a caller can look at or change what lies between them."""

from collections.abc import Iterable, MutableMapping

from quantizer._graph import Node, Tensor, Use
from quantizer._interpreter.floats import step_of, variables
from quantizer._interpreter.rounding import codes_of, rounded, values_of
from quantizer._numerics import Array
from quantizer._planning import Plan
from quantizer._runtime.partition import Step

Frame = MutableMapping[Tensor, Array]  # One run of a graph. Quantized tensors are held as integers.


class Interpreter:
    """With a solved plan, it rounds every tensor as the quantized model would. Without, it is exact."""

    def __init__(self, plan: Plan | None = None) -> None:
        self._stored, self._reads = (plan.stored, plan.reads) if plan else ({}, {})
        self._steps: dict[Node, tuple[list[Tensor], Step]] = {}

    def run(self, nodes: Iterable[Node], frame: Frame) -> None:
        for node in nodes:
            if node not in self._steps:
                self._steps[node] = variables(node), step_of(self._with_rounded_constants(node))
            sources, step = self._steps[node]
            results = step([self.read(node, tensor, frame) for tensor in sources])
            for tensor, values in zip(node.outputs, results, strict=True):
                self.write(tensor, values, frame)

    def read(self, node: Node, tensor: Tensor, frame: Frame) -> Array:
        stored = choice.params if (choice := self._stored.get(tensor)) else None
        values = values_of(frame[tensor], stored) if stored else frame[tensor]
        read = self._reads.get(Use(node, node.inputs.index(tensor)))
        return rounded(values, read.params) if read and read.params != stored else values

    def write(self, tensor: Tensor, values: Array, frame: Frame) -> None:
        frame[tensor] = codes_of(values, stored.params) if (stored := self._stored.get(tensor)) else values

    def release(self, node: Node) -> None:
        """Frees the kernel of an operator that will not run again, and its copy of the weights."""
        del self._steps[node]

    def _with_rounded_constants(self, node: Node) -> Node:
        inputs = list(node.inputs)
        for position, tensor in enumerate(inputs):
            read = self._reads.get(Use(node, position))
            if tensor and tensor.is_constant and read and read.params.dtype.bits <= 16:  # Biases are finer.
                values = read.params.dequantize(read.params.quantize(tensor.value))
                inputs[position] = Tensor.constant(tensor.name, values, tensor.dtype)
        return node.clone(inputs=tuple(inputs))
