"""Collapses nodes into groups, each of which runs as one kernel.

    PAD -> CONV_2D -> HARD_SWISH -> ADD                       one group: a head, then a loop
    TRANSPOSE -> BATCH_MATMUL -> MUL -> SOFTMAX -> BATCH_MATMUL -> TRANSPOSE       an attention

A node joins and merges the groups of its inputs. Where it may not, the group keeps the reason.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from graphlib import TopologicalSorter
from heapq import heappop, heappush

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Shape
from quantizer._ops import Trait, has_trait
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.schedule.group import Group
from quantizer._runtime.schedule.moves import Matrices, element_numbers, plan_copies
from quantizer._runtime.schedule.rows import reduces_rows
from quantizer._runtime.schedule.support import Kind, kind_of

POINTER_BUDGET = 10  # Tensors that one loop reads or writes. More would not stay in registers.
_VIEWS = ("SLICE", "STRIDED_SLICE", "BROADCAST_TO")
_LONGEST_LOOP = 64  # Beyond this, LLVM takes more than twice as long for twice the operators.
_TOLERATED_REPEATS = 20_000  # Elements. A kernel of its own costs about as much.


def fuse_nodes(
    nodes: list[Node], shapes: dict[Tensor, Shape], outputs: list[Tensor], *, enabled: bool
) -> list[Group]:
    """In an order in which they can run."""
    return _Fuser(nodes, shapes, outputs, enabled).run()


def _repeated_work(group: Group, shape: Shape) -> int:
    """A loop computes every member at each of its positions. One value for a row is computed once."""
    is_row_scalar = group.shape[-1:] in ((), (1,))
    return (math.prod(shape[:-1] if is_row_scalar else shape) - math.prod(group.shape)) * len(group.loop)


class _Fuser:
    def __init__(
        self, nodes: list[Node], shapes: dict[Tensor, Shape], outputs: list[Tensor], enabled: bool
    ) -> None:
        self._shapes, self._outputs, self._enabled = shapes, set(outputs), enabled
        self._order = {node: position for position, node in enumerate(nodes)}
        self._producers = {tensor: node for node in nodes for tensor in node.outputs}
        self._readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in nodes:
            for tensor in node.present_inputs:
                self._readers[tensor].append(node)
        self._groups: dict[Node, Group] = {}

    def run(self) -> list[Group]:
        for node in self._order:
            if node not in self._groups:
                self._place(node)
        groups = self._sorted()
        for group in groups:
            group.outputs = self._needed_outside(group.nodes)
            group.ended_because = group.ended_because or self._plain_ending(group)
        return groups

    def _place(self, node: Node) -> None:
        kind = kind_of(node)
        if kind in (Kind.ELEMENTWISE, Kind.SOFTMAX) or (kind is Kind.REDUCTION and self._reduces_rows(node)):
            group = self._own(Group([node], loop=[node], shape=self._span(node)))
            for other in (
                sorted(self._groups_behind([node]), key=self._position, reverse=True) if self._enabled else ()
            ):
                if other.loop or other.result:
                    group = self._merge(group, other, node)
        elif not (self._enabled and self._extends_product(node)):
            group = self._own(Group([node], head=node))
            if kind in (Kind.LAYER, Kind.MATMUL):
                group.result, group.shape = node.output, self._shapes[node.output]
            if kind is Kind.MOVEMENT:
                group.copies = plan_copies(node, self._shapes)
            elif kind is Kind.MATMUL:
                self._read_matrices(group, node, (0, 1))
            elif self._enabled and node.op in ("CONV_2D", "DEPTHWISE_CONV_2D"):
                self._fold_pad(group, node)

    def _own(self, group: Group, *more: Node) -> Group:
        group.nodes = sorted([*group.nodes, *more], key=self._order.__getitem__)
        self._groups.update(dict.fromkeys(group.nodes, group))
        return group

    def _position(self, group: Group) -> int:
        return self._order[group.nodes[-1]]

    def _groups_behind(self, nodes: Iterable[Node]) -> list[Group]:
        producers = (self._producers.get(tensor) for node in nodes for tensor in node.present_inputs)
        return list(dict.fromkeys(self._groups[producer] for producer in producers if producer))

    def _needed_outside(self, nodes: list[Node]) -> list[Tensor]:
        own = set(nodes)
        return [
            t
            for node in nodes
            for t in node.outputs
            if t in self._outputs or not own.issuperset(self._readers[t])
        ]

    def _sole_reader(self, tensor: Tensor) -> Node | None:
        readers = self._readers[tensor]
        return readers[0] if len(readers) == 1 and tensor not in self._outputs else None

    # Loops.

    def _span(self, node: Node) -> Shape:
        """The shape that a loop must run over to compute the node."""
        return self._shapes[node.output if kind_of(node) is Kind.ELEMENTWISE else node.input(0)]

    def _reduces_rows(self, node: Node) -> bool:
        shape = self._shapes[node.input(0)]
        return reduces_rows(node, self._shapes) and self._shapes[node.output] == (*shape[:-1], 1)

    def _merge(self, group: Group, other: Group, joiner: Node) -> Group:
        headed = other if other.head else group
        merged = Group([*group.nodes, *other.nodes], headed.head, [*group.loop, *other.loop], headed.result)
        merged.loop.sort(key=self._order.__getitem__)
        merged.pad, merged.matrices = headed.pad, headed.matrices
        if obstacle := self._obstacle(group, other, merged):
            other.ended_because = other.ended_because or f"{joiner} {obstacle}"
            return group
        return self._own(merged)

    def _obstacle(self, group: Group, other: Group, merged: Group) -> str | None:
        """Also sets the merged group's shape."""
        if other.tail:
            return "follows a whole attention"
        if group.head and other.head:
            return "already follows another layer"
        try:
            merged.shape = np.broadcast_shapes(group.shape, other.shape)
        except ValueError:
            return "would leave outputs that cannot broadcast together"
        if merged.result and math.prod(merged.shape) != math.prod(self._shapes[merged.result]):
            return "has another shape than the layer"
        if any(
            kind_of(node) is not Kind.ELEMENTWISE and self._span(node)[-1] != merged.shape[-1]
            for node in merged.loop
        ):
            return "has rows of another length"
        if len(merged.loop) > _LONGEST_LOOP:
            return f"would make a loop of more than {_LONGEST_LOOP} operators"
        if _repeated_work(group, merged.shape) + _repeated_work(other, merged.shape) > _TOLERATED_REPEATS:
            return "would have a small result computed over and over"
        looped = {tensor for node in merged.loop for tensor in node.outputs}
        feeds_head = any(
            not looped.isdisjoint(node.present_inputs) for node in merged.nodes if node not in merged.loop
        )
        if feeds_head or self._has_detour(merged.nodes):
            return "would make a cycle"
        if self._pointer_count(merged) > POINTER_BUDGET:
            return f"would exceed the budget of {POINTER_BUDGET} data pointers"
        return None

    def _pointer_count(self, group: Group) -> int:
        made = {tensor for node in group.loop for tensor in node.outputs}
        read = {
            t
            for node in group.loop
            for t in node.present_inputs[: None if kind_of(node) is Kind.ELEMENTWISE else 1]
        }
        loaded = [t for t in read - made if not (is_static(t) and math.prod(self._shapes[t]) == 1)]
        return len(loaded) + len(made.intersection(self._needed_outside(group.nodes)))

    def _has_detour(self, nodes: list[Node]) -> bool:
        """Whether a path leaves these nodes, passes other groups, and comes back."""
        own, seen = set(nodes), set[Group]()
        pending = [
            reader
            for node in nodes
            for tensor in node.outputs
            for reader in self._readers[tensor]
            if reader not in own
        ]
        while pending:
            reader = pending.pop()
            if reader in own:
                return True
            if (group := self._groups.get(reader)) and group not in seen:
                seen.add(group)
                pending += [
                    r for node in group.nodes for tensor in node.outputs for r in self._readers[tensor]
                ]
        return False

    # Convolutions and matrix products.

    def _fold_pad(self, group: Group, node: Node) -> None:
        pad = self._producers.get(node.input(0))
        if not pad or pad.op != "PAD" or pad.optional_input(2) or not self._sole_reader(pad.output):
            return
        if pad.input(0).qparams == pad.output.qparams and not static_value(pad.input(1))[[0, 3]].any():
            group.pad = pad
            self._own(group, pad)

    def _layout_before(self, tensor: Tensor) -> list[Node]:
        chain: list[Node] = []
        while (
            self._enabled
            and (node := self._producers.get(tensor))
            and (has_trait(node, Trait.LAYOUT) or (node.op in _VIEWS and kind_of(node) is Kind.MOVEMENT))
            and self._sole_reader(tensor)
        ):
            if self._groups[node].head is not node:
                break
            chain.insert(0, node)
            tensor = node.input(0)
        return chain

    def _read_matrices(self, group: Group, node: Node, positions: tuple[int, ...]) -> None:
        """An operand is read from in front of its transposes and slices, if it has constant steps there."""
        batch = self._shapes[node.output][:-2]
        for position in positions:
            chain = self._layout_before(node.input(position))
            for skipped in (chain[first:] for first in range(len(chain) + 1)):
                source = skipped[0].input(0) if skipped else node.input(position)
                offsets = element_numbers(self._shapes[source], skipped)
                offsets = (
                    offsets.swapaxes(-1, -2) if node.options.get(("adj_x", "adj_y")[position]) else offsets
                )
                if found := Matrices.within(source, np.broadcast_to(offsets, (*batch, *offsets.shape[-2:]))):
                    group.matrices[node, position] = found
                    self._own(group, *skipped)
                    break

    def _extends_product(self, node: Node) -> bool:
        """A reshape that keeps a layer's rows, or the second product of an attention."""
        if kind_of(node) not in (Kind.RESHAPE, Kind.MATMUL):
            return False
        between = self._layout_before(node.input(0))[-1:] if kind_of(node) is Kind.MATMUL else []
        between = [each for each in between if kind_of(each) is Kind.RESHAPE]
        source = (between[0] if between else node).input(0)
        group = self._groups[self._producers[source]] if source in self._producers else None
        if not group or not group.head or group.tail or not self._sole_reader(source):
            return False
        shape = self._shapes[node.output]
        if kind_of(node) is Kind.RESHAPE:
            reader = self._sole_reader(node.output)
            leads_to_loop = reader is not None and kind_of(reader) in (Kind.ELEMENTWISE, Kind.SOFTMAX)
            if (
                source is not group.result
                or group.loop
                or not leads_to_loop
                or shape[-1:] != group.shape[-1:]
            ):
                return False
            group.result, group.shape = node.output, shape
            self._own(group, node)
            return True

        scores, weights = self._shapes[group.head.output], self._shapes[node.input(0)]
        is_attention = (
            group.head.op == "BATCH_MATMUL"
            and any(member.op == "SOFTMAX" for member in group.loop)
            and self._needed_outside(group.nodes) == [source]
            and self._shapes[source] == group.shape
            and weights[-2:] == scores[-2:]
            and math.prod(shape[:-2]) == math.prod(scores[:-2])
            and not node.options.get("adj_x")
        )
        if is_attention:
            group.tail, group.tail_source = node, source
            self._own(group, *between, node)
            self._read_matrices(group, node, (1,))
            self._write_matrices(group, node)
        return is_attention

    def _write_matrices(self, group: Group, node: Node) -> None:
        """The result is written straight to behind its transposes, if its rows stay whole there."""
        chain: list[Node] = []
        while (reader := self._sole_reader(chain[-1].output if chain else node.output)) and has_trait(
            reader, Trait.LAYOUT
        ):
            chain.append(reader)
        shape = self._shapes[node.output]
        for skipped in (chain, []):
            places = np.argsort(element_numbers(shape, skipped).reshape(-1)).reshape(shape)
            found = Matrices.within(skipped[-1].output if skipped else node.output, places)
            if found and found.column_step == 1:
                group.tail_target = found
                self._own(group, *skipped)
                return

    # The result.

    def _sorted(self) -> list[Group]:
        """As close to the file's order as can be, since converters choose it to save memory."""
        groups = dict.fromkeys(self._groups.values())
        sorter = TopologicalSorter(
            {g: [other for other in self._groups_behind(g.nodes) if other is not g] for g in groups}
        )
        sorter.prepare()
        ready: list[tuple[int, Group]] = []
        result = []
        while sorter.is_active():
            for group in sorter.get_ready():
                heappush(ready, (self._position(group), group))
            result.append(heappop(ready)[1])
            sorter.done(result[-1])
        return result

    def _plain_ending(self, group: Group) -> str:
        if not group.loop and not group.result:
            return "nothing is fused into this kind of operator"
        readers = [
            reader
            for tensor in group.outputs
            for reader in self._readers[tensor]
            if reader not in group.nodes
        ]
        return (
            f"{readers[0].op} has a kernel of its own" if readers else "its result leaves the generated code"
        )
