"""A whole file: its subgraphs, signatures, metadata and appended archive."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from quantizer._graph.graph import Graph
from quantizer._graph.node import Node
from quantizer._graph.tensor import Buffer, Tensor


@dataclass(frozen=True)
class Signature:
    """Names map to positions in the graph's inputs and outputs, so no rewrite has to update them."""

    key: str
    graph: Graph
    inputs: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[str, int], ...]


@dataclass(eq=False)
class Model:
    graphs: list[Graph]  # Custom operators may hold indices into this list: only ever append to it.
    signatures: list[Signature] = field(default_factory=list)
    metadata: list[tuple[str, Buffer]] = field(default_factory=list)
    archive: bytes = b""  # The appended ZIP of labels and vocabularies.
    extras: dict[str, Any] = field(default_factory=dict)  # Fields that only the file format reads.

    def nodes(self) -> Iterator[Node]:
        for graph in self.graphs:
            yield from graph.nodes

    def find_metadata(self, name: str) -> bytes | None:
        return next((buffer.bytes.tobytes() for key, buffer in self.metadata if key == name), None)

    def copy(self) -> Model:
        """A model that can be edited without touching this one. The constant bytes are shared."""
        copies = {graph: copy_graph(graph) for graph in self.graphs}
        for node in (node for copy in copies.values() for node in copy.nodes):
            node.bodies = {key: tuple(map(copies.__getitem__, old)) for key, old in node.bodies.items()}
        signatures = [replace(signature, graph=copies[signature.graph]) for signature in self.signatures]
        return Model(list(copies.values()), signatures, list(self.metadata), self.archive, dict(self.extras))


def copy_graph(graph: Graph) -> Graph:
    """The copy calls the same bodies."""
    tensors = {tensor: tensor.clone() for tensor in graph.tensors}
    for tensor in tensors.values():
        if held := tensor.scale_tensors:
            zero_points = held.zero_points and tensors[held.zero_points]
            tensor.scale_tensors = replace(held, scales=tensors[held.scales], zero_points=zero_points)
    copy = Graph(
        (tensors[tensor] for tensor in graph.inputs),
        (tensors[tensor] for tensor in graph.outputs),
        (copy_node(node, tensors) for node in graph.nodes),
        graph.name,
    )
    copy.declared, copy.extras = list(tensors.values()), dict(graph.extras)
    return copy


def copy_node(node: Node, tensors: dict[Tensor, Tensor]) -> Node:
    """The same operator on other tensors."""
    return node.clone(
        inputs=tuple(tensor and tensors[tensor] for tensor in node.inputs),
        outputs=tuple(tensors[tensor] for tensor in node.outputs),
        intermediates=tuple(tensors[tensor] for tensor in node.intermediates),
    )
