"""The runtime at work on a float model: on one operator, or on whole samples."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from quantizer._data import Sample
from quantizer._graph import EntryPoint, Graph, Model, Node, Tensor, entry_points
from quantizer._interpreter.turns import in_turns
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, has_trait
from quantizer._runtime import Executor, LiteRTBackend
from quantizer._runtime.constants import is_static
from quantizer._runtime.control import has_state
from quantizer._runtime.executor import Observer
from quantizer._runtime.litert import lending_backend
from quantizer._runtime.partition import Region, Step
from quantizer._runtime.reference import ReferenceBackend

Values = dict[Tensor, Array]
_Found = TypeVar("_Found")
# Gets a tensor, its values and the number of the sample. The values are only lent, and must not be kept.
Look = Callable[[Tensor, Array, int], _Found]

MOST_TRACED_BYTES = 200_000_000  # Of one sample. They are held twice, as LiteRT keeps its own.
_WORTH_SHARING, _MOST_COPIED_BYTES = 50_000_000, 50_000_000  # The former counts activations in all samples.


def entry_of(model: Model, sample: Sample) -> EntryPoint:
    """A sample refers to the model that it was read for, of which a candidate is a copy."""
    return next(entry for entry in entry_points(model) if entry.key == sample.entry.key)


def by_graph(model: Model, samples: Iterable[Sample]) -> dict[Graph, list[Sample]]:
    groups: dict[Graph, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(entry_of(model, sample).graph, []).append(sample)
    return groups


def variables(node: Node) -> list[Tensor]:
    """The inputs that differ between samples."""
    return [t for t in dict.fromkeys(node.present_inputs) if not is_static(t) and not t.is_variable]


def blanks(graph: Graph) -> Values:
    """Empty constants, such as the shape of a scalar, have no bytes in a file and look like variables."""
    read = {tensor for node in graph.nodes for tensor in variables(node)} - set(graph.inputs)
    return {t: np.zeros(t.shape, t.dtype.numpy) for t in read if t.producer is None and 0 in t.shape}


def is_activation(tensor: Tensor) -> bool:
    return tensor.dtype is DType.FLOAT32 and not is_static(tensor) and not tensor.is_variable


def step_of(node: Node) -> Step:
    """From the values of `variables(node)` to those of its outputs."""
    region, numpy = Region([node], variables(node), list(node.outputs)), ReferenceBackend()
    if has_trait(node, Trait.LAYOUT) and numpy.refusal(node) is None:  # Not worth a LiteRT interpreter.
        step = numpy.compile(region)
        return lambda inputs: [np.asarray(value, order="C") for value in step(inputs)]
    return LiteRTBackend(forgetful=True).compile(region)


def trace(model: Model, samples: Sequence[Sample], watched: Iterable[Tensor]) -> Iterator[Values]:
    """The watched tensors in each sample, in turn."""
    values: Values = {}
    observers = {tensor: partial(values.__setitem__, tensor) for tensor in watched}
    executor = Executor(model, [LiteRTBackend(forgetful=True)], dict(observers))
    values.clear()  # It has shown the constants at once.

    def run(sample: Sample) -> Values:
        executor.call(entry_of(model, sample).graph, sample.arrays)
        found = dict(values)
        values.clear()
        return found

    try:
        if sum(map(bytes_of, observers)) > MOST_TRACED_BYTES / 2:
            yield from map(run, samples)
            return
        with ThreadPoolExecutor(1) as helper:  # It runs the next sample while the caller looks at this one.
            upcoming = None
            for sample in samples:
                current, upcoming = upcoming, helper.submit(run, sample)
                if current:
                    yield current.result()
            if upcoming:
                yield upcoming.result()
    finally:
        executor.programs.clear()  # It hangs in a cycle, and would keep its memory.


def trace_each(
    model: Model, samples: Sequence[Sample], watched: Iterable[Tensor]
) -> Iterator[tuple[Tensor, Array]]:
    """Each watched tensor in each sample."""
    return look_at(model, samples, watched, lambda tensor, values, number: np.array(values))


def sketch(model: Model, graph: Graph, sample: Sample) -> Values:
    """All that a graph computes from one sample. Of an activation, it holds only the shape."""

    def look(tensor: Tensor, values: Array, number: int) -> Array:
        return np.broadcast_to(np.float32(0), values.shape) if is_activation(tensor) else np.array(values)

    return dict(look_at(model, [sample], (t for t in graph.tensors if t.dtype.has_numpy), look))


def look_at(
    model: Model, samples: Sequence[Sample], watched: Iterable[Tensor], look: Look[_Found]
) -> Iterator[tuple[Tensor, _Found]]:
    """What `look` finds in each watched tensor in each sample. It may run in two threads at once.

    If the tensors do not fit in memory together, it takes several passes.
    """
    parts: list[list[Tensor]] = []
    room = 0
    for tensor in watched:
        if not parts or bytes_of(tensor) > room:
            parts.append([])
            room = MOST_TRACED_BYTES
        parts[-1].append(tensor)
        room -= bytes_of(tensor)
    for part in parts:
        lookers = [_Looker(model, part, look) for _ in range(threads_for(model, samples, part))]
        try:
            for found in in_turns(lookers, samples):
                yield from found.items()
        finally:
            for each in lookers:
                each.executor.programs.clear()  # It hangs in a cycle, and would keep its memory.


class _Looker(Generic[_Found]):
    def __init__(self, model: Model, watched: Sequence[Tensor], look: Look[_Found]) -> None:
        self._model, self._look, self._found = model, look, dict[Tensor, _Found]()
        self._number: int | None = None  # The executor shows the constants at once, before any sample.
        observers: dict[Tensor, Observer] = {tensor: partial(self._show, tensor) for tensor in watched}
        self.executor = Executor(model, [lending_backend(model)], observers)

    def __call__(self, number: int, sample: Sample) -> dict[Tensor, _Found]:
        self._number = number
        self.executor.call(entry_of(self._model, sample).graph, sample.arrays)
        found, self._found = self._found, {}  # This object hangs in a cycle, and must hold nothing large.
        return found

    def _show(self, tensor: Tensor, values: Array) -> None:
        if self._number is not None:
            self._found[tensor] = self._look(tensor, values, self._number)


def threads_for(model: Model, samples: Sequence[Sample], watched: Iterable[Tensor]) -> int:
    """A second one needs a copy of the weights and room for the watched tensors, and has to be worth that."""
    tensors = [tensor for graph in model.graphs for tensor in graph.tensors]
    weights = sum(bytes_of(tensor) for tensor in tensors if tensor.is_constant)
    is_worth_it = sum(map(bytes_of, filter(is_activation, tensors))) * (len(samples) - 1) > _WORTH_SHARING
    fits = weights < _MOST_COPIED_BYTES and sum(map(bytes_of, watched)) <= MOST_TRACED_BYTES / 2
    return 2 if is_worth_it and fits and not has_state(model) else 1


def bytes_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.bits // 8
