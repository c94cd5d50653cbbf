"""Builds the plain operators of an unrolled cell, and keeps its state."""

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import DType, Shape
from quantizer._ops.integer import FUSED_TANH, fused_activation
from quantizer._ops.recurrent import operands as at
from quantizer._passes.editing import replace_node
from quantizer._passes.targeting.builder import RewriteBuilder, require


class StepBuilder(RewriteBuilder):
    """With a `setup` graph, a state lasts in a resource variable, which that graph sets to zero."""

    def __init__(self, graph: Graph, node: Node, setup: Graph | None) -> None:
        super().__init__(node, lambda tensor: tensor.shape)
        self._graph, self._setup = graph, setup
        self._first_values: list[Node] = []
        self._handles: dict[Tensor, Tensor] = {}
        self._given: list[Tensor] = []

    def commit(self) -> None:
        replace_node(self._graph, self.node, *self.nodes)
        for tensor in self._given:
            tensor.is_variable = False
        for node in self._first_values:
            assert self._setup
            self._setup.add(node)

    def read(self, state: Tensor, shape: Shape | None = None) -> Tensor | None:
        """Its value at the start of a call. None stands for zeros. A variable can get another shape."""
        require(len(state.uses) == 1 or state.producer)
        if state.producer or state in self._graph.inputs:  # Keras passes an initial state this way.
            require(shape is None)
            self._given.append(state)
            return state
        require(state.buffer is None and state not in self._graph.outputs)
        if self._setup is None:
            return None
        # Variables go by name, and the names of tensors may repeat or have been stripped.
        name = f"{self._setup.name}/{(len(self._setup.nodes) + len(self._first_values)) // 2}"
        shape = shape or state.shape
        first, handle = _handle(self._graph, name), _handle(self._graph, name)
        zeros = self.floats(np.zeros(shape))
        self._first_values += [first, Node("ASSIGN_VARIABLE", (first.output, zeros), ())]
        self.nodes.append(handle)
        self._handles[state] = handle.output
        return self.add("READ_VARIABLE", handle.output, like=shape)

    def keep(self, state: Tensor, value: Tensor) -> None:
        """Its value at the end of a call."""
        if state in self._handles:
            self.nodes.append(Node("ASSIGN_VARIABLE", (self._handles[state], value), ()))

    def elementwise(self, op: str, source: Tensor, other: Tensor | None = None) -> Tensor:
        return self.add(op, *filter(None, (source, other)), like=source.shape)

    def total(self, source: Tensor, other: Tensor | None) -> Tensor:
        return self.elementwise("ADD", source, other) if other else source

    def activated(self, source: Tensor) -> Tensor:
        """By the fused activation of the operator that is replaced."""
        if self.node.options.get("fused_activation_function") == FUSED_TANH:
            return self.elementwise("TANH", source)
        clamp = fused_activation(self.node)
        require(clamp is not None)
        return self.elementwise(clamp.name, source) if clamp else source

    def clipped(self, source: Tensor, limit: float) -> Tensor:
        if limit <= 0:
            return source
        below = self.elementwise("MINIMUM", source, self.floats([limit]))
        return self.elementwise("MAXIMUM", below, self.floats([-limit]))

    def dense(self, source: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.add("FULLY_CONNECTED", source, weights, bias, like=(source.shape[0], weights.shape[0]))

    def parts(self, source: Tensor, count: int) -> list[Tensor]:
        """Equal runs of its columns."""
        shape = source.shape[0], source.shape[1] // count
        return self.add_several("SPLIT", self.integers(1), source, like=shape, count=count, num_splits=count)

    def dense_by_step(self, weights: Tensor, bias: Tensor | None) -> list[Tensor]:
        """The input's share of each step. It does not wait for the state, so one operator computes all."""
        source, axis = self.node.input(0), at.time_axis(self.node)
        if axis is None:
            return [self.dense(source, weights, bias)]
        steps, batch = source.shape[axis], source.shape[1 - axis]
        rows = self.dense(self.reshaped(source, (steps * batch, source.shape[2])), weights, bias)
        if steps == 1:
            return [rows]
        stacked = self.reshaped(rows, (*source.shape[:2], rows.shape[1]))
        return self.add_several(
            "UNPACK", stacked, like=(batch, rows.shape[1]), count=steps, num=steps, axis=axis
        )

    def end_with_steps(self, outputs: list[Tensor]) -> None:
        if len(outputs) == 1:
            shape = (*self.node.input(0).shape[:-1], outputs[0].shape[-1])
            self.end("RESHAPE", outputs[0], self.integers(shape))
        else:
            self.end("PACK", *outputs, values_count=len(outputs), axis=at.time_axis(self.node))


def _handle(graph: Graph, name: str) -> Node:
    """tflite-micro crashes if some variables have a container and others none, so it follows the graph's."""
    containers = (node.options.get("container") for node in graph.nodes if node.op == "VAR_HANDLE")
    options = {"container": next(containers, b""), "shared_name": name.encode()}
    result = Tensor(name, DType.RESOURCE, ())
    return Node("VAR_HANDLE", (), (result,), options, extras={"options_table": "VarHandleOptions"})
