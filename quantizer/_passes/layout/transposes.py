"""Changes the layout in which operators compute, so that the TRANSPOSEs around them cancel.

    CONV -> TRANSPOSE -> RELU --.                                    CONV -> RELU --.
                                 CONCAT(1) -> TRANSPOSE -> CONV  =>                  CONCAT(3) -> CONV
    CONV -> TRANSPOSE ----------'                                    CONV ----------'

From each TRANSPOSE, the other layout spreads through all the operators that have a form for it. A minimum
cut then chooses which of them take that form.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterator
from typing import NamedTuple

from quantizer._graph import Graph, Node, Tensor
from quantizer._passes.cleanup import remove_dead_code
from quantizer._passes.editing import bypass, integer_constant, replace_node, reshape_node
from quantizer._passes.layout.forms import Form, Order, form_for, inverse, permuted
from quantizer._passes.layout.min_cut import SINK, SOURCE, Edge, source_side
from quantizer._passes.layout.views import View, Views

_MAX_RANK = 4  # Not every runtime transposes more dimensions.
# The cost of a move by its bytes. The first finds the fewest TRANSPOSEs, and the second the smallest.
_WEIGHTINGS: tuple[Callable[[int], int], ...] = (
    lambda size: (2**48 if size else 2**40) + size,
    lambda size: 1 + size * 2**10,
)


class _Cost(NamedTuple):
    """A change must lower one of these, and may raise none."""

    operators: int
    transposes: int
    of_high_rank: int
    moved_bytes: int


def push_transposes(graph: Graph) -> bool:
    if not any(node.op == "TRANSPOSE" for node in graph.nodes):
        return False
    changed = _share_views(graph, set())
    while chosen := _best_forms(graph, views := Views(graph)):
        added = {mover for node, form in chosen.items() for mover in _take_form(graph, node, form)}
        _share_views(graph, added | _touched_movers(chosen, views))
        changed = True
    return changed


def _touched_movers(chosen: dict[Node, Form], views: Views) -> set[Node]:
    roots = {views.origin(tensor)[0] for form in chosen.values() for tensor in form.orders}
    return {alias.producer for root in roots for alias in views.aliases(root)[1:] if alias.producer}


def _best_forms(graph: Graph, views: Views) -> dict[Node, Form]:
    """For regions that share no tensor, so that the gain of each holds whatever the others do."""
    chosen: dict[Node, Form] = {}
    taken: set[Tensor] = set()
    tried: set[View] = set()
    for mover in (node for node in views.movers if node.op == "TRANSPOSE"):
        for seed in (views.origin(mover.input(0)), views.origin(mover.output)):
            if views.of(*seed) in tried:
                continue
            region = _Region(graph, views, seed)
            tried |= region.reached
            if taken.isdisjoint(region.roots) and (nodes := region.worth_changing()):
                chosen |= {node: form for node, form in region.forms.items() if node in nodes}
                taken |= region.roots.keys()
    return chosen


class _Region:
    """The operators that could do without some TRANSPOSE, if they worked on one view of a tensor."""

    def __init__(self, graph: Graph, views: Views, seed: tuple[Tensor, Order]) -> None:
        self._graph, self._views = graph, views
        self.forms: dict[Node, Form] = {}
        self.roots: dict[Tensor, None] = {}
        self.reached: set[View] = set()
        pending = deque([seed])
        while pending:
            root, order = pending.popleft()
            if (view := views.of(root, order)) in self.reached:
                continue
            self.reached.add(view)
            self.roots[root] = None
            for node, tensor in self._users(root):
                if node is None or node in self.forms or views.of(tensor) == view:
                    continue
                form = form_for(node, tensor, permuted(inverse(views.origin(tensor)[1]), order), views.shapes)
                if form and all(map(views.can_transpose, form.orders)):
                    self.forms[node] = form
                    for each, own in form.orders.items():
                        origin, earlier = views.origin(each)
                        pending.append((origin, permuted(earlier, own)))

    def worth_changing(self) -> set[Node]:
        before = self._cost(()) if self.forms else None
        for weighting in _WEIGHTINGS if before else ():
            side = source_side(edge for root in self.roots for edge in self._edges(root, weighting))
            nodes = {node for node in self.forms if node in side}
            after = self._cost(nodes)
            if before and after != before and all(new <= old for new, old in zip(after, before, strict=True)):
                return nodes
        return set()

    def _users(self, root: Tensor) -> Iterator[tuple[Node | None, Tensor]]:
        """The producer, and then the readers of any view. None stands for the graph's caller."""
        yield root.producer, root
        for alias in self._views.aliases(root):
            yield from ((node, alias) for node in alias.consumers if node not in self._views.movers)
            if alias in self._graph.outputs:
                yield None, alias

    def _view(self, node: Node | None, tensor: Tensor, changed: Container[Node | None]) -> View:
        return self._views.of(
            tensor, self.forms[node].orders.get(tensor) if node and node in changed else None
        )

    def _cost(self, changed: Container[Node | None]) -> _Cost:
        moves: list[tuple[int, int]] = []
        for root in self.roots:
            given, *wanted = (self._view(node, tensor, changed) for node, tensor in self._users(root))
            moves += [
                (self._views.moved_bytes(given, view), len(view.order)) for view in set(wanted) - {given}
            ]
        ranks = [rank for size, rank in moves if size]
        return _Cost(
            len(moves), len(ranks), sum(rank > _MAX_RANK for rank in ranks), sum(n for n, _ in moves)
        )

    def _edges(self, root: Tensor, weighting: Callable[[int], int]) -> Iterator[Edge]:
        """The source's side changes. A view is paid for once, if any reader wants it and it is not given."""
        (producer, _), *readers = self._users(root)
        old, new = self._view(producer, root, ()), self._view(producer, root, self.forms)
        wanted: dict[tuple[View, bool], list[Hashable]] = defaultdict(list)  # By whether they have changed.
        for node, tensor in readers:
            before, after = self._view(node, tensor, ()), self._view(node, tensor, self.forms)
            if before != after:
                wanted[before, False].append(node)
                wanted[after, True].append(node)
            elif old != new and before in (old, new):
                wanted[before, before == new].append(SOURCE if before == new else SINK)
        for (view, is_changed), nodes in wanted.items():
            if view == old == new:
                continue
            hub = view, is_changed
            weight = weighting(self._views.moved_bytes(new if view == old else old, view))
            if is_changed:
                yield from ((node, hub, math.inf) for node in nodes)
                yield hub, producer if view == new else SINK, weight
            else:
                yield from ((hub, node, math.inf) for node in nodes)
                yield producer if view == old else SOURCE, hub, weight


def _take_form(graph: Graph, node: Node, form: Form) -> Iterator[Node]:
    """Gives the TRANSPOSEs that it puts around the node. The operator's results keep their names."""
    inputs, outputs = list(node.inputs), [_transposed(t, form.orders[t]) for t in node.outputs]
    for position, tensor in enumerate(node.inputs):
        if tensor and (constant := form.constants.get(position)):
            inputs[position] = constant
            if conversion := tensor.producer:
                inputs[position] = expanded = tensor.clone(shape=constant.shape, signature=None)
                graph.add(conversion.clone(inputs=(constant,), outputs=(expanded,)), before=node)
        elif tensor in form.orders:
            inputs[position] = moved = _transposed(tensor, form.orders[tensor])
            yield graph.add(_transpose_node(tensor, moved, form.orders[tensor]), before=node)
    results = node.outputs
    graph.rewire(node, inputs=inputs, outputs=outputs)
    node.options |= form.options
    for old, new in zip(results, outputs, strict=True):
        if old not in graph.outputs:
            old.name, new.name = new.name, old.name
        yield graph.add_after(_transpose_node(new, old, inverse(form.orders[old])), node)


def _transposed(tensor: Tensor, order: Order) -> Tensor:
    signature = tensor.signature and permuted(tensor.signature, order)
    name = f"{tensor.name}/transposed_{''.join(map(str, order))}"
    return tensor.clone(name=name, shape=permuted(tensor.shape, order), signature=signature)


def _transpose_node(source: Tensor, target: Tensor, order: Order) -> Node:
    return Node("TRANSPOSE", (source, integer_constant(f"{target.name}/order", order)), (target,))


def _share_views(graph: Graph, stale: Container[Node]) -> bool:
    """Computes each view once. The `stale` operators get to read the root, by a RESHAPE if that does."""
    views, holders, changed = Views(graph), dict[View, Tensor](), False
    repeats: dict[Node, View] = {}
    for node in views.movers:
        root, order = views.origin(node.output)
        own, view = views.of(root), views.of(node.output)
        holders.setdefault(own, root)
        if node in stale or node.input(0) is not root:
            shape = views.shapes.as_reshape_operand(root)
            if shape is not None and not views.moved_bytes(own, view):
                direct = reshape_node(root, node.output, permuted(shape, order))
            else:
                direct = _transpose_node(root, node.output, order)
            replace_node(graph, node, direct)
            node, changed = direct, True
        if holders.setdefault(view, node.output) is not node.output:
            repeats[node] = view
    for node, view in repeats.items():
        if bypass(graph, node, holders[view]):
            holders[view] = node.output if node.output.producer else holders[view]
            changed = True
    return remove_dead_code(graph) | changed
