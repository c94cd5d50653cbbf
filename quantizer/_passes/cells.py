"""Finds recurrent cells by their arithmetic, which is the same unrolled, in a loop and as a single step.

    LSTM   c' = f * c + i * tanh(g)         h' = o * tanh(c')
    GRU    h' = z * h + (1 - z) * tanh(g)   or   h' = n + z * (h - n), with n = tanh(g)

Each of f, i, o and z is a LOGISTIC of a matrix product. c and h are the cell's memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from quantizer._graph import Graph, Node, Tensor
from quantizer._ops import Trait, has_trait
from quantizer._passes.paths import is_pointwise, unreshaped, upstream


@dataclass(frozen=True)
class Cell:
    old: Tensor  # Its memory before the step,
    new: Tensor  # and after it.
    update: list[Node]  # From the one to the other.

    @property
    def gates(self) -> list[Node]:
        """All else that it computes value by value: from the matrix products to its result."""
        curves = [node for node in self.new.consumers if node.op == "TANH"]
        results = [node for curve in curves for node in curve.output.consumers if node.op == "MUL"]
        memory = {self.old, self.new}
        sources = (tensor for node in (*self.update, *results) for tensor in node.present_inputs)
        return [*results, *upstream(sources, lambda n: is_pointwise(n) and memory.isdisjoint(n.outputs))]

    @property
    def products(self) -> list[Node]:
        makers = (tensor.producer for node in self.gates for tensor in node.present_inputs)
        return [node for node in makers if node and has_trait(node, Trait.MULTIPLIES_MATRICES)]


def find_cells(graph: Graph) -> Iterator[Cell]:
    for node in graph.nodes:
        if node.op == "ADD" and len(terms := node.present_inputs) == 2:
            cells = (_cell(node, *order) for order in (terms, terms[::-1]))
            yield from list(filter(None, cells))[:1]


def _cell(total: Node, kept: Tensor, fresh: Tensor) -> Cell | None:
    """If `kept` is the memory times a gate, and `fresh` what is added to it."""
    product, added = _maker(kept), _maker(fresh)
    if not (product and added and product.op == "MUL"):
        return None
    factors = [tensor for tensor in product.present_inputs if not _is_gate(tensor)]
    if len(factors) != 1 or factors[0].is_constant or _is_candidate(old := factors[0]):
        return None
    if added.op == "MUL" and any(map(_is_candidate, added.present_inputs)):
        return Cell(old, total.output, [product, total])
    difference = _maker(old)
    if difference and difference.op == "SUB":
        first, second = map(unreshaped, difference.present_inputs)
        if second is unreshaped(fresh) and _is_candidate(second):  # n + z * (h - n)
            return Cell(first, total.output, [difference, product, total])
        if second is unreshaped(fresh) and _is_candidate(first):  # h + z * (n - h)
            return Cell(second, total.output, [difference, product, total])
    return None


def _is_gate(tensor: Tensor) -> bool:
    node = _maker(tensor)
    if node and node.op == "SUB" and node.input(0).is_constant:  # 1 - z
        return _is_gate(node.input(1))
    while node and has_trait(node, Trait.TAKES_PARTS):  # One LOGISTIC may serve several gates.
        node = _maker(node.input(-1 if node.op == "SPLIT" else 0))
    return node is not None and node.op == "LOGISTIC"


def _is_candidate(tensor: Tensor) -> bool:
    return (node := _maker(tensor)) is not None and node.op == "TANH"


def _maker(tensor: Tensor) -> Node | None:
    return unreshaped(tensor).producer
