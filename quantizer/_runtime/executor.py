"""Runs graphs region by region, and can show every tensor to an observer on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import EntryPoint, Graph, Model, Tensor, entry_points
from quantizer._numerics import Array
from quantizer._runtime.control import ControlBackend, obstacle_to_stepping
from quantizer._runtime.partition import Backend, Placement, Region, Step, choose_backend, group_regions

Observer = Callable[[Array], None]


@dataclass(frozen=True)
class _Program:
    constants: dict[Tensor, Array]
    steps: list[tuple[Region, Step]]


class Executor:
    """The last of `backends` must be LiteRT's, which takes what the others refuse."""

    def __init__(
        self, model: Model, backends: Sequence[Backend], observers: dict[Tensor, Observer] | None = None
    ) -> None:
        self._control = ControlBackend(self.call)
        self._backends = [self._control, *backends]
        self._observers = observers or {}
        self._obstacle = obstacle_to_stepping(model)
        self._programs: dict[Graph, _Program] = {}
        self.placements: list[Placement] = []
        for entry in entry_points(model):
            self._prepare(entry.graph)

    def run(self, entry: EntryPoint, inputs: Sequence[Array]) -> list[Array]:
        # Copies, since a result can be a view of an input, of a constant or of the state.
        return [np.array(value, order="C") for value in self.call(entry.graph, inputs)]

    def call(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        program = self._programs[graph]
        values = dict(program.constants)
        self._record(values, graph.inputs, inputs)
        for region, step in program.steps:
            self._record(values, region.outputs, step([values[tensor] for tensor in region.inputs]))
        return [values[tensor] for tensor in graph.outputs]

    def _record(self, values: dict[Tensor, Array], tensors: list[Tensor], arrays: Sequence[Array]) -> None:
        for tensor, array in zip(tensors, arrays, strict=True):
            values[tensor] = array
            if observer := self._observers.get(tensor):
                observer(array)

    def _prepare(self, graph: Graph) -> None:
        if graph in self._programs:
            return
        litert = self._backends[-1]
        choices = {
            node: (litert, self._obstacle) if self._obstacle else choose_backend(node, self._backends)
            for node in graph.nodes
        }
        chosen = {node: backend for node, (backend, _) in choices.items()}
        regions = group_regions(graph, chosen, litert, self._observers.__contains__)
        for node, (backend, reason) in choices.items():
            if backend is not chosen[node]:
                reason = "it expands weights for an operator that LiteRT runs"
            self.placements.append(Placement(node, chosen[node].name, reason))

        needed = [*graph.outputs, *(tensor for _, region in regions for tensor in region.inputs)]
        self._programs[graph] = _Program(
            {t: _initial_value(t) for t in needed if t.producer is None and t not in graph.inputs},
            [(region, backend.compile(region)) for backend, region in regions],
        )
        for node in graph.nodes:
            if chosen[node] is self._control:
                for body in node.called_graphs():
                    self._prepare(body)


def _initial_value(tensor: Tensor) -> Array:
    """For a tensor that no operator computes and no caller passes."""
    if tensor.buffer is not None:
        return tensor.value
    if 0 in tensor.shape:
        return np.zeros(tensor.shape, tensor.dtype.numpy)
    cause = "its values are in another file" if tensor.is_external else "nothing computes it"
    raise ModelError(f"tensor {tensor.name!r} is read, but {cause}")
