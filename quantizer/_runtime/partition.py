"""Choosing a backend for each node, and grouping neighbours that share one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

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


class Backend(Protocol):
    name: str
    returns_copies: bool  # Its results share no memory with anything.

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


def group_regions(
    graph: Graph, chosen: Mapping[Node, Backend], is_watched: Callable[[Tensor], bool]
) -> list[tuple[Backend, Region]]:
    """Runs of consecutive nodes. They cannot form a cycle, and they keep the order of side effects."""
    regions = []
    for backend, run in groupby(chosen, chosen.__getitem__):
        nodes = list(run)
        own = set(nodes)
        read = dict.fromkeys(tensor for node in nodes for tensor in node.present_inputs)
        inputs = [t for t in read if t.producer not in own and not is_static(t) and not t.is_variable]
        outputs = [
            tensor
            for node in nodes
            for tensor in node.outputs
            if is_watched(tensor) or tensor in graph.outputs or not own.issuperset(tensor.consumers)
        ]
        if len(own) == len(chosen):  # In the graph's order, the executor has nothing to rearrange.
            inputs = graph.inputs if set(inputs) == set(graph.inputs) else inputs
            outputs = (
                graph.outputs
                if set(outputs) == set(graph.outputs) and len(outputs) == len(graph.outputs)
                else outputs
            )
        regions.append((backend, Region(nodes, inputs, outputs)))
    return regions
