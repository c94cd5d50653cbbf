"""The runtime at work on a float model: on one operator, or on whole samples."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from quantizer._data import Sample
from quantizer._graph import EntryPoint, Graph, Model, Node, Tensor, entry_points
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, has_trait
from quantizer._runtime import Executor, LiteRTBackend
from quantizer._runtime.constants import is_static
from quantizer._runtime.partition import Region, Step
from quantizer._runtime.reference import ReferenceBackend

Values = dict[Tensor, Array]

MOST_TRACED_BYTES = 200_000_000  # Of one sample. They are held twice, as LiteRT keeps its own.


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
    """Each watched tensor in each sample. If they do not fit in memory together, it takes several passes."""
    parts: list[list[Tensor]] = []
    room = 0
    for tensor in watched:
        if not parts or bytes_of(tensor) > room:
            parts.append([])
            room = MOST_TRACED_BYTES
        parts[-1].append(tensor)
        room -= bytes_of(tensor)
    for values in (values for part in parts for values in trace(model, samples, part)):
        while values:
            yield values.popitem()


def bytes_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.bits // 8
