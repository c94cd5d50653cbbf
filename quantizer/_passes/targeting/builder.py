"""Operators that could stand in for another one. They join the graph only if they are chosen."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType, Shape
from quantizer._ops import OPERATORS
from quantizer._passes.editing import integer_constant

_MOST_JOINED = 10  # In tflite-micro.


class NotApplicableError(Exception):
    """A rewrite does not fit this node."""


class RewriteBuilder:
    def __init__(self, node: Node, dimensions: Callable[[Tensor], Shape | None]) -> None:
        self.node = node
        self.nodes: list[Node] = []
        self._dimensions, self._numbers = dimensions, count()

    def dimensions(self, tensor: Tensor, first_static: int | None = 1) -> Shape:
        """With -1 for open sizes, of which there must be none from `first_static` on."""
        dimensions = self._dimensions(tensor)
        if (
            dimensions is None
            or 0 in dimensions
            or (first_static is not None and -1 in dimensions[first_static:])
        ):
            raise NotApplicableError
        return dimensions

    def add(self, op: str, *inputs: Tensor | None, like: Tensor | Shape, **options: Any) -> Tensor:
        """An operator with a new result, which has the dimensions of `like`."""
        dimensions = like.dimensions if isinstance(like, Tensor) else like
        shape, signature = tuple(map(abs, dimensions)), dimensions if -1 in dimensions else None
        result = Tensor(self._name(op.lower()), DType.FLOAT32, shape, signature)
        self.write(result, op, *inputs, **options)
        return result

    def add_several(self, op: str, *inputs: Tensor, like: Shape, count: int, **options: Any) -> list[Tensor]:
        """An operator with that many results of one static shape."""
        results = [Tensor(self._name(op.lower()), DType.FLOAT32, like) for _ in range(count)]
        self.write(results[0], op, *inputs, **options)
        self.nodes[-1].outputs = tuple(results)
        return results

    def end(self, op: str, *inputs: Tensor | None, **options: Any) -> None:
        """The operator that gives the replaced one's result."""
        self.write(self.node.output, op, *inputs, **options)

    def write(self, result: Tensor, op: str, *inputs: Tensor | None, **options: Any) -> None:
        extras = {"options_table": OPERATORS[op].options_table}
        own = dict(self.node.extras) if op == self.node.op else {}
        self.nodes.append(Node(op, inputs, (result,), options, extras=extras | own))

    def reshaped(self, source: Tensor, dimensions: Shape) -> Tensor:
        return self.add("RESHAPE", source, self._sizes(dimensions), like=dimensions)

    def end_reshaped(self, source: Tensor, into: Tensor | None = None) -> None:
        into = into or self.node.output
        self.write(into, "RESHAPE", source, self._sizes(self.dimensions(into, None)))

    def end_joined(self, parts: list[Tensor], axis: int) -> None:
        self.write(self.node.output, "CONCATENATION", *self.few(parts, axis), axis=axis)

    def few(self, parts: list[Tensor], axis: int) -> list[Tensor]:
        """The same parts, with some joined beforehand if one CONCATENATION could not take them all."""
        while len(parts) > _MOST_JOINED:
            count = min(_MOST_JOINED, len(parts) - _MOST_JOINED + 1)
            dimensions = list(parts[0].dimensions)
            require(all(part.dimensions[axis] > 0 for part in parts))
            dimensions[axis] = sum(part.dimensions[axis] for part in parts[:count])
            parts = [
                self.add("CONCATENATION", *parts[:count], like=tuple(dimensions), axis=axis),
                *parts[count:],
            ]
        return parts

    def floats(self, values: ArrayLike) -> Tensor:
        return Tensor.constant(self._name("constant"), np.asarray(values), DType.FLOAT32)

    def integers(self, values: Any) -> Tensor:
        return integer_constant(self._name("indices"), values)

    def _sizes(self, dimensions: Shape) -> Tensor:
        require(dimensions.count(-1) <= 1)
        return self.integers(dimensions)

    def _name(self, role: str) -> str:
        return f"{self.node.name}/{role}_{next(self._numbers)}"


def require(holds: object) -> None:
    if not holds:
        raise NotApplicableError


Rewrite = Callable[[RewriteBuilder, Node], None]
