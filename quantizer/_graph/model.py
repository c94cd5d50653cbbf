"""A whole file: its subgraphs, signatures, metadata and appended archive."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from quantizer._graph.graph import Graph
from quantizer._graph.node import Node
from quantizer._graph.state import StatePairs
from quantizer._graph.tensor import Buffer, Tensor

_POSITIONAL_METADATA = ("OfflineMemoryAllocation", "model_control_dependencies", "ONE_op_table")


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
    format: str = "tflite"  # Or "circle": what it was read from, and is written as.
    states: StatePairs = field(default_factory=dict)  # What its caller hands on, once that is known.

    def nodes(self) -> Iterator[Node]:
        for graph in self.graphs:
            yield from graph.nodes

    def find_metadata(self, name: str) -> bytes | None:
        return next((buffer.bytes.tobytes() for key, buffer in self.metadata if key == name), None)

    def forget_positions(self) -> None:
        """After an edit: drop the tensors that nothing uses, and the metadata that went by their order."""
        for graph in self.graphs:
            graph.drop_unused_tensors()
        self.metadata = [entry for entry in self.metadata if entry[0] not in _POSITIONAL_METADATA]

    def copy(self, copies: Copies | None = None) -> Model:
        """A model that can be edited without touching this one. The constant bytes are shared.

        Pass an empty `Copies` to learn what each graph, node and tensor became.
        """
        copies = copies or Copies()
        graphs = [copy_graph(graph, copies) for graph in self.graphs]
        for node in (node for graph in graphs for node in graph.nodes):
            node.bodies = {key: tuple(copies.graphs[g] for g in old) for key, old in node.bodies.items()}
        return replace(
            self,
            graphs=graphs,
            signatures=[replace(each, graph=copies.graphs[each.graph]) for each in self.signatures],
            metadata=list(self.metadata),
            extras=dict(self.extras),
        )


@dataclass
class Copies:
    """From each original to its copy."""

    graphs: dict[Graph, Graph] = field(default_factory=dict)
    nodes: dict[Node, Node] = field(default_factory=dict)
    tensors: dict[Tensor, Tensor] = field(default_factory=dict)


def copy_graph(graph: Graph, copies: Copies | None = None) -> Graph:
    """The copy calls the same bodies."""
    tensors = _clone_tensors(graph.tensors)
    nodes = {node: copy_node(node, tensors) for node in graph.nodes}
    copy = Graph(
        (tensors[tensor] for tensor in graph.inputs),
        (tensors[tensor] for tensor in graph.outputs),
        nodes.values(),
        graph.name,
    )
    copy.declared, copy.extras = list(tensors.values()), dict(graph.extras)
    if copies:
        copies.graphs[graph] = copy
        copies.nodes |= nodes
        copies.tensors |= tensors
    return copy


def _clone_tensors(originals: list[Tensor]) -> dict[Tensor, Tensor]:
    """The tensors that hold their scales must be among them."""
    tensors = {tensor: tensor.clone() for tensor in originals}
    for tensor in tensors.values():
        if held := tensor.scale_tensors:
            zero_points = held.zero_points and tensors[held.zero_points]
            tensor.scale_tensors = replace(held, scales=tensors[held.scales], zero_points=zero_points)
    return tensors


def copy_node(node: Node, tensors: dict[Tensor, Tensor]) -> Node:
    """The same operator on other tensors."""
    return node.clone(
        inputs=tuple(tensor and tensors[tensor] for tensor in node.inputs),
        outputs=tuple(tensors[tensor] for tensor in node.outputs),
        intermediates=tuple(tensors[tensor] for tensor in node.intermediates),
    )
