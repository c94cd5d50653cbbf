"""Choosing a backend for each node, and grouping neighbours that share one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Array

# From the values of a region's inputs to those of its outputs.
Step = Callable[[Sequence[Array]], Sequence[Array]]


@dataclass(frozen=True)
class Region:
    nodes: list[Node]
    inputs: list[Tensor]  # Constants and variable tensors are not among these.
    outputs: list[Tensor]


class Backend(Protocol):
    name: str

    def refusal(self, node: Node) -> str | None:
        """Why this backend cannot run the node, or None if it can."""

    def compile(self, region: Region) -> Step: ...


@dataclass(frozen=True)
class Placement:
    node: Node
    backend: str
    reason: str = ""  # Why the backend before this one refused.


def choose_backend(node: Node, backends: Sequence[Backend]) -> tuple[Backend, str]:
    """The last backend takes whatever the others refuse."""
    reason = ""
    for backend in backends[:-1]:
        refusal = backend.refusal(node)
        if refusal is None:
            return backend, reason
        reason = refusal
    return backends[-1], reason


def expands_constant(node: Node | None) -> bool:
    """Whether this is how a file stores weights: sparse or compressed, behind their expansion."""
    if node is None or node.op not in ("DEQUANTIZE", "DENSIFY"):
        return False
    return node.input(0).is_constant or expands_constant(node.input(0).producer)


def group_regions(
    graph: Graph, chosen: dict[Node, Backend], litert: Backend, is_watched: Callable[[Tensor], bool]
) -> list[tuple[Backend, Region]]:
    """Runs of consecutive nodes. They cannot form a cycle, and they keep the order of side effects."""
    nodes = graph.nodes
    # XNNPACK needs weights to be constant, so each LiteRT region gets its own copy of their expansion.
    inlined: set[Node] = set()
    for node in reversed(nodes):
        if expands_constant(node) and node.output not in graph.outputs:
            consumers = node.output.consumers
            if consumers and all(chosen[consumer] is litert for consumer in consumers):
                chosen[node] = litert
                inlined.add(node)

    regions = []
    for backend, run in groupby((node for node in nodes if node not in inlined), chosen.__getitem__):
        members = list(run)
        own = set(members)
        outputs = [
            tensor
            for node in members
            for tensor in node.outputs
            if is_watched(tensor) or tensor in graph.outputs or not own.issuperset(tensor.consumers)
        ]
        if backend is litert:
            expansions = _expansions_for(members, own)
            members = expansions + members
            outputs += [node.output for node in expansions if node in inlined and is_watched(node.output)]
        regions.append((backend, Region(members, _free_inputs(members), outputs)))
    return regions


def _expansions_for(nodes: list[Node], present: set[Node]) -> list[Node]:
    found: list[Node] = []
    for node in nodes:
        for tensor in node.present_inputs:
            if tensor.producer and tensor.producer not in present and expands_constant(tensor.producer):
                present.add(tensor.producer)
                found += [*_expansions_for([tensor.producer], present), tensor.producer]
    return found


def _free_inputs(nodes: list[Node]) -> list[Tensor]:
    own = set(nodes)
    read = dict.fromkeys(tensor for node in nodes for tensor in node.present_inputs)
    return [t for t in read if t.producer not in own and t.buffer is None and not t.is_variable]
