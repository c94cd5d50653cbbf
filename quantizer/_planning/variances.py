"""Normalizes twice where the rows differ so much in variance that int16 cannot hold their squares.

A few tokens of a transformer have huge values. Beside their squares, those of the other rows round to zero,
and fall into the first segments of RSQRT's table. A normalization ignores the scale of its row, so a rough
one in front evens the rows out, and its own errors do not count.

    d * RSQRT(MEAN(d * d) + e)    =>    u = d * RSQRT(MEAN(d * d) + c);  u * RSQRT(MEAN(u * u) + e / c)
"""

from typing import NamedTuple

from quantizer._graph import Graph, Model, Node, Tensor
from quantizer._numerics import DType, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops import Trait, has_trait
from quantizer._passes.editing import is_plain_float
from quantizer._passes.legalization import is_square
from quantizer._planning.plan import Plan
from quantizer._planning.support import refusal, were_seen

# Within these, a row's gain is right to about half a percent.
_WIDEST_RATIO = 64  # Of the variances.
_COARSEST_STEP = 1 / 4  # Of the squares, as a share of the least variance.
_LEAST_FLOOR = 1 / 128  # Of the largest variance: two segments of the table.
_NEGLIGIBLE = 1e-3  # The second form differs from the first by half of e / c.
_ROOM = 1.5  # For rows that the rough normalization leaves too large.
_FAINTEST = 2**-19  # Of the largest variance. A row below it, such as one of padding, is zero in int16.
_MOST_ROUNDS = 3


class _Normalization(NamedTuple):
    squaring: list[Node]
    averaging: list[Node]
    guard: Node  # It adds e.
    rooting: list[Node]
    product: Node

    @property
    def nodes(self) -> list[Node]:
        return [*self.squaring, *self.averaging, self.guard, *self.rooting, self.product]


def even_out_variances(model: Model, plan: Plan) -> None:
    """Edits the float model, and the ranges in the plan."""
    if plan.settings.widest is not DType.INT16:
        return
    for graph in model.graphs:
        for _ in range(_MOST_ROUNDS):
            roots = [node for node in graph.nodes if node.op == "RSQRT"]
            for found in filter(None, (_around(graph, root) for root in roots)):
                if floor := _floor_for(found, plan):
                    _normalize_twice(graph, found, floor, plan)


def _around(graph: Graph, root: Node) -> _Normalization | None:
    """A target's rewrites may have put RESHAPEs around the MEAN."""
    before, after = [root], [root]
    while (node := before[0].input(0).producer) and not is_square(before[0]):
        if not (has_trait(node, Trait.RESHAPES) or node.op in ("ADD", "MEAN") or is_square(node)):
            return None
        before.insert(0, node)
    while after[-1].op != "MUL" and after[-1].output.consumers:
        after.append(after[-1].output.consumers[0])
        if not (has_trait(after[-1], Trait.RESHAPES) or after[-1].op == "MUL"):
            return None
    nodes = [*before, *after[1:]]
    if [n.op for n in nodes if not has_trait(n, Trait.RESHAPES)] != ["MUL", "MEAN", "ADD", "RSQRT", "MUL"]:
        return None
    mean, guard = next(at for at, node in enumerate(before) if node.op == "MEAN"), before[-2]
    is_private = all(graph.consumer_count(node.output) == 1 for node in nodes[:-1])
    is_plain = not any(node.options.get("fused_activation_function") for node in nodes)
    has_epsilon = guard.op == "ADD" and is_plain_float(guard.input(1)) and guard.input(1).value.size == 1
    if not (is_private and is_plain and has_epsilon and before[0].input(0) in after[-1].inputs):
        return None
    return _Normalization(before[:mean], before[mean:-2], guard, after[:-1], after[-1])


def _variances(found: _Normalization, plan: Plan) -> Range:
    low, high = plan.observed[found.guard.output].extremes
    return Range(max(low, high * _FAINTEST), high)


def _floor_for(found: _Normalization, plan: Plan) -> float | None:
    """The c of the rough normalization. None if there is no need for one."""
    nodes = found.nodes
    if not were_seen((node.output for node in nodes), plan) or refusal(found.rooting[0], DType.INT16, plan):
        return None
    if any(plan.is_pinned(node) or plan.is_pinned(node.output) for node in nodes):
        return None
    low, high = _variances(found, plan)
    step = plan.range_of(nodes[0].output).high / DType.INT16.limits[1]
    if low <= 0 or (high < _WIDEST_RATIO * low and step < _COARSEST_STEP * low):
        return None
    floor = max(low, high * _LEAST_FLOOR, found.guard.input(1).value.item() / _NEGLIGIBLE)
    return floor if floor < high / 4 else None


def _normalize_twice(graph: Graph, rough: _Normalization, floor: float, plan: Plan) -> None:
    epsilon, result = rough.guard.input(1), rough.product.output
    low, high = _variances(rough, plan)
    evened = result.clone(name=f"{result.name}/evened")
    copies = {node.output: node.output.clone(name=f"{node.name}/again") for node in rough.nodes[:-1]}
    copies[rough.squaring[0].input(0)] = evened
    copies[epsilon] = Tensor.constant(f"{rough.guard.name}/epsilon", epsilon.value / floor, DType.FLOAT32)
    again = [
        node.clone(
            inputs=tuple(t and copies.get(t, t) for t in node.inputs),
            outputs=(copies.get(node.output, result),),
        )
        for node in rough.nodes
    ]
    graph.rewire(rough.product, outputs=[evened])
    for node in reversed(again):
        graph.add_after(node, rough.product)
    floors = Tensor.constant(f"{rough.guard.name}/floor", epsilon.value + floor, DType.FLOAT32)
    graph.set_input(rough.guard, 1, floors)

    least, reach = low / (low + floor), plan.observed[result].extremes
    spans = {evened: reach, rough.guard.output: Range(low + floor, _ROOM * high + floor)}
    spans |= {node.output: Range((high + floor) ** -0.5, floor**-0.5) for node in rough.rooting}
    spans |= {copies[node.output]: Range(0, reach.magnitude**2) for node in rough.squaring}
    spans |= {copies[node.output]: Range(least, _ROOM) for node in (*rough.averaging, rough.guard)}
    spans |= {copies[node.output]: Range(_ROOM**-0.5, _ROOM * least**-0.5) for node in rough.rooting}
    plan.observed |= {tensor: Observed.spanning(span) for tensor, span in spans.items()}
