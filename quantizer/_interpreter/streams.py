"""All samples going through a graph together, one operator at a time: in float, and as if quantized."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from quantizer._graph import Graph, Node, Tensor, Use
from quantizer._interpreter.floats import step_of, variables
from quantizer._numerics import Array, QParams
from quantizer._passes.families import MOVEMENT
from quantizer._planning import Plan


def codes_of(values: Array, params: QParams) -> Array:
    """Quicker than `QParams.quantize`, from which it differs only on ties."""
    lowest, highest = params.code_limits
    with np.errstate(all="ignore"):
        steps = np.asarray(values / np.float32(params.scale))
        np.rint(steps, out=steps)
        np.clip(steps, lowest - params.zero_point, highest - params.zero_point, out=steps)
        steps += params.zero_point
        return steps.astype(params.dtype.numpy)


def values_of(codes: Array, params: QParams) -> Array:
    values = np.array(codes, np.float32)
    values -= params.zero_point
    values *= np.float32(params.scale)
    return values


def rounded(values: Array, params: QParams) -> Array:
    return values_of(codes_of(values, params), params)


def rounding_params(tensor: Tensor, plan: Plan) -> QParams | None:
    """What a tensor's values are rounded to. None if they stay float, or are codes that were only moved."""
    if stored := plan.stored.get(tensor):
        return None if tensor.producer and tensor.producer.op in MOVEMENT else stored.params
    reads = [plan.reads[use].params for use in tensor.uses if use in plan.reads]
    return max(reads, key=lambda params: params.scale, default=None)


class Stream:
    """Holds a tensor from when it is computed until its last reader has run. Without a plan, it is exact."""

    def __init__(self, graph: Graph, plan: Plan | None = None) -> None:
        self._stored = {tensor: choice.params for tensor, choice in plan.stored.items()} if plan else {}
        self._reads = plan.reads if plan else {}
        self._readers = Counter(tensor for node in graph.nodes for tensor in variables(node))
        self._held: dict[Tensor, list[Array]] = {}

    def put(self, tensor: Tensor, arrays: Sequence[Array]) -> None:
        self._held[tensor] = [self._packed(tensor, array) for array in arrays]

    def shapes(self, tensor: Tensor) -> list[tuple[int, ...]]:
        return [array.shape for array in self._held[tensor]]

    def read(self, node: Node, tensor: Tensor, sample: int) -> Array:
        array, stored = self._held[tensor][sample], self._stored.get(tensor)
        values = values_of(array, stored) if stored else array
        read = self._reads.get(Use(node, node.inputs.index(tensor)))
        return rounded(values, read.params) if read and read.params != stored else values

    def run(self, node: Node, samples: int) -> None:
        step, sources = step_of(self._with_rounded_constants(node)), variables(node)
        self._readers.subtract(sources)
        spent = [tensor for tensor in sources if not self._readers[tensor]]
        results: list[list[Array]] = [[] for _ in node.outputs]
        for sample in range(samples):
            arrays = step([self.read(node, tensor, sample) for tensor in sources])
            for tensor, array, held in zip(node.outputs, arrays, results, strict=True):
                held.append(self._packed(tensor, array))
            for tensor in spent:
                self._held[tensor][sample] = np.empty(0)
        self._held.update(zip(node.outputs, results, strict=True))

    def _packed(self, tensor: Tensor, values: Array) -> Array:
        return codes_of(values, self._stored[tensor]) if tensor in self._stored else values

    def _with_rounded_constants(self, node: Node) -> Node:
        inputs = list(node.inputs)
        for position, tensor in enumerate(inputs):
            read = self._reads.get(Use(node, position))
            if tensor and tensor.is_constant and read and read.params.dtype.bits <= 16:  # Biases are finer.
                values = read.params.dequantize(read.params.quantize(tensor.value))
                inputs[position] = Tensor.constant(tensor.name, values, tensor.dtype)
        return node.clone(inputs=tuple(inputs))
