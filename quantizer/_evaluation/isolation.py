"""One layer of a quantized graph, run in float on inputs of our choice."""

from collections.abc import Container, Mapping, Sequence
from functools import cached_property

from quantizer._evaluation.matching import real_constant, variables
from quantizer._graph import Node, Tensor
from quantizer._graph.node import tensors_of
from quantizer._interpreter.floats import bytes_of
from quantizer._interpreter.interpreter import Interpreter
from quantizer._numerics import Array, DType
from quantizer._ops import definition_of
from quantizer._ops.conversions import CONVERSIONS
from quantizer._runtime.constants import is_static

_LARGE_BYTES = 2**18
_MOST_PARTS = 8


def unconverted(tensor: Tensor) -> Tensor:
    """The tensor that first held these values."""
    while tensor.producer and tensor.producer.op in CONVERSIONS:
        tensor = tensor.producer.input(0)
    return tensor


class IsolatedLayer:
    """The operator, and those before it that have no counterpart in the float model.

    Quantized and compressed constants have the values that they stand for, and no activation is rounded.
    """

    def __init__(self, parts: Sequence[Node]) -> None:
        self.node = parts[-1]
        read = dict.fromkeys(unconverted(tensor) for part in parts for tensor in variables(part))
        self.sources = [tensor for tensor in read if tensor.producer not in parts]
        constants = [tensor for part in parts for tensor in part.present_inputs if is_static(tensor)]
        self.has_lossy_constants = any(map(_is_lossy, constants))
        self.has_real_constants = self.has_lossy_constants or any(t.dtype is DType.FLOAT32 for t in constants)
        self._is_large = sum(map(bytes_of, constants)) > _LARGE_BYTES
        self._parts, self._interpreter = parts, Interpreter()

    @classmethod
    def of(cls, node: Node, matched: Container[Tensor]) -> "IsolatedLayer | None":
        parts, pending = [], [node]
        while pending:
            part = pending.pop(0)
            if part.bodies or part.op in CONVERSIONS or definition_of(part).constraint is None:
                return None
            parts.append(part)
            for tensor in map(unconverted, variables(part)):
                if tensor not in matched:
                    if tensor.producer is None or len(parts) >= _MOST_PARTS:
                        return None
                    pending.append(tensor.producer)
        return cls(list(dict.fromkeys(reversed(parts))))

    def __call__(self, inputs: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        nodes, twins = self._in_float
        frame = {twins[tensor]: values for tensor, values in inputs.items()}
        self._interpreter.run(nodes, frame)
        return {tensor: frame[twins[tensor]] for tensor in self.node.outputs}

    def release(self) -> None:
        """Frees its copies of large weights, which the next call makes anew."""
        if self._is_large:
            self._interpreter = Interpreter()
            vars(self).pop("_in_float", None)

    @cached_property
    def _in_float(self) -> tuple[list[Node], dict[Tensor, Tensor]]:
        origins = {t: t if is_static(t) else unconverted(t) for t in tensors_of(self._parts)}
        twins = {tensor: _twin(tensor) for tensor in origins.values()}
        nodes = [
            part.clone(
                inputs=tuple(tensor and twins[origins[tensor]] for tensor in part.inputs),
                outputs=tuple(twins[tensor] for tensor in part.outputs),
                options={key: value for key, value in part.options.items() if key != "quantized_bias_type"},
                version=None,
            )
            for part in self._parts
        ]
        return nodes, twins


def _is_lossy(tensor: Tensor) -> bool:
    return is_static(tensor) and (tensor.producer is not None or tensor.is_quantized)


def _twin(tensor: Tensor) -> Tensor:
    if _is_lossy(tensor):
        values = real_constant(tensor)
        return Tensor.constant(
            tensor.name, values, DType.FLOAT32 if values.dtype.kind == "f" else tensor.dtype
        )
    return tensor.clone(dtype=DType.FLOAT32, qparams=None) if tensor.is_quantized else tensor.clone()
