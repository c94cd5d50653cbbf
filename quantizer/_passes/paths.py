"""Follows values through a graph, along the operators that a caller lets them pass."""

from collections.abc import Callable, Iterable

from quantizer._graph import Node, Tensor
from quantizer._ops import Trait, has_trait
from quantizer._ops.conversions import CONVERSIONS

Passes = Callable[[Node], bool]


def moves_values(node: Node) -> bool:
    return has_trait(node, Trait.MOVES_DATA) or node.op in CONVERSIONS


def blends(node: Node) -> bool:
    """It keeps a value in sight: no curve and no matrix product."""
    return moves_values(node) or node.op in ("ADD", "SUB", "MUL")


def is_pointwise(node: Node) -> bool:
    return moves_values(node) or has_trait(node, Trait.ELEMENTWISE)


def anything(node: Node) -> bool:
    return not has_trait(node, Trait.READS_SHAPE)


def downstream(sources: Iterable[Tensor], passes: Passes) -> set[Tensor]:
    """With the sources. A WHILE that does not pass as a whole still keeps each value in its place."""
    found = set(sources)
    pending = list(found)
    while pending:
        for node, at in pending.pop().uses:
            reached = node.outputs if passes(node) else node.outputs[at : at + 1] * (node.op == "WHILE")
            pending += set(reached) - found
            found.update(reached)
    return found


def upstream(targets: Iterable[Tensor], passes: Passes) -> list[Node]:
    found: dict[Node, None] = {}
    pending = list(targets)
    while pending:
        if (node := pending.pop().producer) and node not in found and passes(node):
            found[node] = None
            pending += node.present_inputs
    return list(found)


def between(sources: Iterable[Tensor], targets: Iterable[Tensor], passes: Passes) -> list[Node]:
    reached = downstream(sources, passes)
    return upstream(targets, lambda node: passes(node) and not reached.isdisjoint(node.present_inputs))


def unreshaped(tensor: Tensor) -> Tensor:
    """The first tensor that holds the same values in the same order."""
    while (node := tensor.producer) and (has_trait(node, Trait.RESHAPES) or node.op in CONVERSIONS):
        tensor = node.input(0)
    return tensor
