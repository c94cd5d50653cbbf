"""Runs graphs region by region, and can show every tensor to an observer on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import EntryPoint, Graph, Model, Node, Tensor, entry_points
from quantizer._numerics import Array
from quantizer._ops.control import CALLS
from quantizer._passes import mark_dequantization
from quantizer._runtime.constants import expands_constant, is_static, static_value
from quantizer._runtime.control import ControlBackend, has_state, obstacle_to_stepping
from quantizer._runtime.partition import (
    Backend,
    InliningBackend,
    Placement,
    Region,
    Step,
    choose_backend,
    group_regions,
    in_order_of,
    region_of,
)

Observer = Callable[[Array], None]


@dataclass(frozen=True)
class GraphProgram:
    constants: dict[Tensor, Array]
    steps: list[tuple[Backend, Region, Step]]


class Executor:
    """The last of `backends` must be LiteRT's, which takes what the others refuse."""

    def __init__(
        self, model: Model, backends: Sequence[Backend], observers: dict[Tensor, Observer] | None = None
    ) -> None:
        mark_dequantization(model)
        self._control = ControlBackend(self.call)
        self._backends = [self._control, *backends]
        self._observers = observers or {}
        self._obstacle, self._is_streaming = obstacle_to_stepping(model), has_state(model)
        self.programs: dict[Graph, GraphProgram] = {}
        self.placements: list[Placement] = []
        for entry in entry_points(model):
            self._prepare(entry.graph)

    def runner(self, entry: EntryPoint) -> Step:
        graph, steps = entry.graph, self.programs[entry.graph].steps
        if len(steps) == 1 and not self._observers:
            backend, region, step = steps[0]
            if backend.returns_copies and (region.inputs, region.outputs) == (graph.inputs, graph.outputs):
                return step  # For a small model, the general way would take as long as the kernels.
        # Copies, since a result can be a view of an input, of a constant or of the state.
        return lambda inputs: [np.array(value, order="C") for value in self.call(graph, inputs)]

    def call(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        return self._run(self.programs[graph], graph, inputs)

    def _run(self, program: GraphProgram, graph: Graph | Region, inputs: Sequence[Array]) -> list[Array]:
        values = dict(program.constants)
        self._record(values, graph.inputs, inputs)
        for _, region, step in program.steps:
            self._record(values, region.outputs, step([values[tensor] for tensor in region.inputs]))
        return [values[tensor] for tensor in graph.outputs]

    def _record(self, values: dict[Tensor, Array], tensors: list[Tensor], arrays: Sequence[Array]) -> None:
        for tensor, array in zip(tensors, arrays, strict=True):
            values[tensor] = array
            if observer := self._observers.get(tensor):
                observer(array)

    def _prepare(self, graph: Graph) -> None:
        if graph in self.programs:
            return
        chosen: dict[Node, Backend] = {}
        for node in graph.nodes:
            if not expands_constant(node):
                fallback = self._backends[-1], self._obstacle
                chosen[node], reason = fallback if self._obstacle else choose_backend(node, self._backends)
                self.placements.append(Placement(node, chosen[node].name, reason))
            elif observer := self._observers.get(node.output):
                observer(static_value(node.output))

        regions = [
            (backend, replace(region, is_streaming=self._is_streaming))
            for backend, region in group_regions(graph, chosen, self._observers.__contains__)
        ]
        needed = [*graph.outputs, *(tensor for _, region in regions for tensor in region.inputs)]
        self.programs[graph] = GraphProgram(
            {t: _initial_value(t) for t in needed if t.producer not in chosen and t not in graph.inputs},
            [(backend, region, backend.compile(region)) for backend, region in regions],
        )
        for node, backend in chosen.items():
            if backend is self._control:
                for body in node.called_graphs():
                    self._prepare(body)
        for backend in self._backends:
            if (
                isinstance(backend, InliningBackend)
                and not self._observers
                and self._control in chosen.values()
            ):
                self._inline_calls(graph, backend)

    def _inline_calls(self, graph: Graph, backend: InliningBackend) -> None:
        """Calls whose bodies the backend runs whole become one region with its nodes around them."""
        program = self.programs[graph]

        def is_native(step: tuple[Backend, Region, Step]) -> bool:
            return step[0] is backend or (step[0] is self._control and all(map(is_inlined, step[1].nodes)))

        def is_inlined(node: Node) -> bool:
            steps = (step for body in node.called_graphs() for step in self.programs[body].steps)
            return node.op in CALLS and all(step[0] is backend for step in steps)

        steps = []
        for are_native, run in groupby(program.steps, is_native):
            parts = list(run)
            if not are_native or all(part[0] is backend for part in parts):
                steps += parts
                continue
            region = region_of(graph, [node for part in parts for node in part[1].nodes])
            region = in_order_of(graph, region) if len(parts) == len(program.steps) else region
            stepping = self._stepping(GraphProgram(program.constants, parts), region)
            steps.append((backend, region, backend.compile_with_calls(region, stepping)))
        self.programs[graph] = GraphProgram(program.constants, steps)

    def _stepping(self, program: GraphProgram, region: Region) -> Step:
        return lambda inputs: [np.array(value, order="C") for value in self._run(program, region, inputs)]


def _initial_value(tensor: Tensor) -> Array:
    """For a tensor that no operator computes and no caller passes."""
    if tensor.buffer is not None or is_static(tensor):
        return static_value(tensor)
    if 0 in tensor.shape:
        return np.zeros(tensor.shape, tensor.dtype.numpy)
    cause = "its values are in another file" if tensor.is_external else "nothing computes it"
    raise ModelError(f"tensor {tensor.name!r} is read, but {cause}")
