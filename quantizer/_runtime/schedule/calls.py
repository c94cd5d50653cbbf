"""Loops, branches and composites, as the nodes of their bodies in one list with jumps.

    WHILE(x)    =>    state = x;  top: condition(state);  JUMP to the end unless it holds;
                      body(state);  state = results;  JUMP to the top;  end:

A tensor that ASSIGN writes is the only kind that gets a value more than once.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import DType
from quantizer._ops.control import CALLS
from quantizer._runtime.constants import expands_constant, is_static
from quantizer._runtime.partition import Region
from quantizer._runtime.reference import blamed_on
from quantizer._runtime.schedule.support import Kind, kind_of


def inline_calls(region: Region) -> Region:
    inliner = _Inliner()
    for node in region.nodes:
        inliner.add(node, counter=None)
    return replace(region, nodes=inliner.nodes)


def _like(tensor: Tensor) -> Tensor:
    return tensor.clone(buffer=None)


class _Inliner:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._computed: set[Tensor] = set()  # These are no views of other tensors.

    def add(self, node: Node, counter: Tensor | None) -> None:
        """`counter` counts the iterations of the outermost loop, with those of the loops within it."""
        if node.op not in CALLS:
            self.nodes.append(node)
            if kind_of(node) not in (Kind.MOVEMENT, Kind.RESHAPE):
                self._computed.update(node.outputs)
            return
        with blamed_on(node):
            if node.op == "IF":
                self._branch(node, counter)
                return
            if node.op == "WHILE":
                results = self._loop(node, counter)
            else:
                results = self._call(node, "decomposition_subgraph_index", node.present_inputs, counter)
            for result, output in zip(results, node.outputs, strict=True):
                self._copy("ALIAS", node, result, output)

    def _marker(
        self, op: str, call: Node, inputs: Sequence[Tensor] = (), *outputs: Tensor, **options: Any
    ) -> Node:
        return Node(op, tuple(inputs), outputs, options, extras={"origin": call})

    def _copy(self, op: str, call: Node, source: Tensor, target: Tensor) -> Tensor:
        if source.dtype is not target.dtype:
            raise ValueError(f"it passes {source.dtype} as {target.dtype}")
        self.nodes.append(self._marker(op, call, [source], target, function=lambda values: values))
        return target

    def _jump(self, call: Node, label: Node, unless: Tensor | None = None) -> None:
        if unless and unless.dtype is not DType.BOOL:
            raise ValueError("its condition is not a bool")
        if unless and is_static(unless):
            unless = self._copy("ALIAS", call, unless, _like(unless))
        self.nodes.append(self._marker("JUMP", call, [unless] if unless else [], label=label))

    def _call(
        self, call: Node, body: str, arguments: Sequence[Tensor], counter: Tensor | None
    ) -> list[Tensor]:
        """Adds a copy of the body's nodes, and gives its results."""
        graph: Graph = call.body(body)
        names = {}
        for parameter, argument in zip(graph.inputs, arguments, strict=True):
            # The body's kernels were chosen for its own tensors, of which none is a constant.
            fits = (argument.dtype, argument.qparams) == (parameter.dtype, parameter.qparams)
            is_usable = fits and not is_static(argument)
            names[parameter] = (
                argument if is_usable else self._copy("ALIAS", call, argument, _like(parameter))
            )

        def named(tensor: Tensor) -> Tensor:
            if tensor not in names and not is_static(tensor):
                raise ValueError(f"nothing computes {tensor.label}")
            return names.get(tensor, tensor)

        for node in graph.nodes:
            if not expands_constant(node):
                inputs = tuple(tensor and named(tensor) for tensor in node.inputs)
                names.update((tensor, _like(tensor)) for tensor in node.outputs)
                self.add(node.clone(inputs=inputs, outputs=tuple(map(named, node.outputs))), counter)
        return list(map(named, graph.outputs))

    def _branch(self, node: Node, counter: Tensor | None) -> None:
        condition, *arguments = node.present_inputs
        otherwise, end = self._marker("LABEL", node), self._marker("LABEL", node)
        self._jump(node, otherwise, unless=condition)
        for body, following in (("then_subgraph_index", otherwise), ("else_subgraph_index", end)):
            for result, output in zip(self._call(node, body, arguments, counter), node.outputs, strict=True):
                self._copy("ASSIGN", node, result, output)
            if following is not end:
                self._jump(node, end)
            self.nodes.append(following)

    def _loop(self, node: Node, counter: Tensor | None) -> list[Tensor]:
        body = node.body("body_subgraph_index")
        changes = [
            result is not parameter for parameter, result in zip(body.inputs, body.outputs, strict=True)
        ]
        states = [
            self._copy("ASSIGN" if is_changed else "ALIAS", node, start, _like(parameter))
            for start, parameter, is_changed in zip(node.present_inputs, body.inputs, changes, strict=True)
        ]
        if counter is None:
            zero = Tensor.constant("", 0, DType.INT32)
            counter = self._copy("ASSIGN", node, zero, _like(zero))
        top, end, goes_on = (
            self._marker("LABEL", node),
            self._marker("LABEL", node),
            Tensor("", DType.BOOL, ()),
        )
        self.nodes.append(top)
        (condition,) = self._call(node, "cond_subgraph_index", states, counter)
        if condition.dtype is not DType.BOOL:
            raise ValueError("its condition is not a bool")
        self.nodes.append(self._marker("COUNT", node, [condition, counter], goes_on))
        self._jump(node, end, unless=goes_on)

        results = self._call(node, "body_subgraph_index", states, counter)
        # A result that is a view of a state is set aside before any state changes.
        updates = [
            (result if result in self._computed else self._copy("ASSIGN", node, result, _like(result)), state)
            for result, state, is_changed in zip(results, states, changes, strict=True)
            if is_changed
        ]
        for result, state in updates:
            self._copy("ASSIGN", node, result, state)
        self._jump(node, top)
        self.nodes.append(end)
        return states
