"""One operator in a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from quantizer._errors import ModelError
from quantizer._graph.marks import Mark
from quantizer._graph.tensor import Tensor
from quantizer._text import shorten

if TYPE_CHECKING:
    from quantizer._graph.graph import Graph


@dataclass(eq=False, repr=False)
class Node:
    """Once a node is in a graph, change its operands through the Graph, which keeps the use lists."""

    op: str  # The schema's name; "CUSTOM:name" for a custom one; "BUILTIN:code" for an unknown one.
    inputs: tuple[Tensor | None, ...]  # None is an omitted optional operand.
    outputs: tuple[Tensor, ...]
    options: dict[str, Any] = field(default_factory=dict)  # The schema's fields, in snake case.
    bodies: dict[str, tuple[Graph, ...]] = field(default_factory=dict)  # By the option that names them.
    intermediates: tuple[Tensor, ...] = ()
    version: int | None = None  # None has the writer work it out from the operands.
    extras: dict[str, Any] = field(default_factory=dict)  # Fields that only the file format reads.
    rounding: str = "reference"  # Whose integer arithmetic a runtime follows: that or "micro".
    marks: set[Mark] = field(default_factory=set, init=False)

    def clone(self, **changes: Any) -> Node:
        own: dict[str, Any] = {
            "options": dict(self.options),
            "bodies": dict(self.bodies),
            "extras": dict(self.extras),
        }
        return replace(self, **(own | changes))

    def input(self, position: int) -> Tensor:
        tensor = self.optional_input(position)
        if tensor is None:
            raise ModelError(f"{self} lacks its input {position}")
        return tensor

    def optional_input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def present_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def output(self) -> Tensor:
        if not self.outputs:
            raise ModelError(f"{self} has no output")
        return self.outputs[0]

    @property
    def name(self) -> str:
        """Files do not name operators, so one goes by its first output."""
        return self.outputs[0].name if self.outputs else ""

    def called_graphs(self) -> Iterator[Graph]:
        for graphs in self.bodies.values():
            yield from graphs

    def body(self, option: str) -> Graph:
        return self.bodies[option][0]

    def __repr__(self) -> str:
        return f"{self.op} '{shorten(self.name, 60)}'" if self.outputs else self.op


def tensors_of(nodes: Iterable[Node]) -> Iterator[Tensor]:
    for node in nodes:
        yield from node.present_inputs
        yield from node.outputs
        yield from node.intermediates
