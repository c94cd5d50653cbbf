"""Choosing a backend for each node, and grouping neighbours that share one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol, runtime_checkable

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Array
from quantizer._runtime.constants import is_static

# From the values of a region's inputs to those of its outputs.
Step = Callable[[Sequence[Array]], Sequence[Array]]


@dataclass(frozen=True)
class StepByShape:
    """A step with code for each set of input shapes. A caller that knows them can keep that code."""

    for_shapes: Callable[..., Step]

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return self.for_shapes(*[value.shape for value in inputs])(inputs)


@dataclass(frozen=True)
class Region:
    nodes: list[Node]
    inputs: list[Tensor]  # Static and variable tensors are not among these.
    outputs: list[Tensor]
    is_streaming: bool = False  # Its model carries state from call to call, so no backend may forget any.


class Backend(Protocol):
    name: str
    returns_copies: bool  # Its results share no memory with anything.

    def refusal(self, node: Node) -> str | None:
        """Why this backend cannot run the node, or None if it can."""

    def compile(self, region: Region) -> Step: ...


@runtime_checkable
class InliningBackend(Backend, Protocol):
    def compile_with_calls(self, region: Region, stepping: Step) -> Step:
        """For its own nodes, and for loops, branches and composites whose bodies hold no others.

        `stepping` gives the same results, and serves the shapes for which it finds no better way.
        """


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


def group_regions(
    graph: Graph, chosen: Mapping[Node, Backend], is_watched: Callable[[Tensor], bool]
) -> list[tuple[Backend, Region]]:
    """Runs of consecutive nodes. They cannot form a cycle, and they keep the order of side effects."""
    regions = []
    for backend, run in groupby(chosen, chosen.__getitem__):
        region = region_of(graph, list(run), is_watched)
        regions.append((backend, in_order_of(graph, region) if len(region.nodes) == len(chosen) else region))
    return regions


def in_order_of(graph: Graph, region: Region) -> Region:
    """For a region that is the whole graph. The executor then has nothing to rearrange."""
    return Region(
        region.nodes, _ordered(region.inputs, graph.inputs), _ordered(region.outputs, graph.outputs)
    )


def region_of(graph: Graph, nodes: list[Node], is_watched: Callable[[Tensor], bool] | None = None) -> Region:
    own = set(nodes)
    read = dict.fromkeys(tensor for node in nodes for tensor in node.present_inputs)
    inputs = [t for t in read if t.producer not in own and not is_static(t) and not t.is_variable]
    outputs = [
        tensor
        for node in nodes
        for tensor in node.outputs
        if (is_watched and is_watched(tensor))
        or tensor in graph.outputs
        or not own.issuperset(tensor.consumers)
    ]
    return Region(nodes, inputs, outputs)


def _ordered(tensors: list[Tensor], order: list[Tensor]) -> list[Tensor]:
    return order if set(tensors) == set(order) and len(tensors) == len(order) else tensors
