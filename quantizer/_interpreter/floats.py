"""The runtime at work on a float model: on one operator, or on whole samples."""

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
    executor = Executor(
        model, [LiteRTBackend(forgetful=True)], {t: partial(values.__setitem__, t) for t in watched}
    )

    def run(sample: Sample) -> Values:
        values.clear()
        executor.call(entry_of(model, sample).graph, sample.arrays)
        return dict(values)

    with ThreadPoolExecutor(1) as helper:  # It runs the next sample while the caller looks at this one.
        upcoming = None
        for sample in samples:
            current, upcoming = upcoming, helper.submit(run, sample)
            if current:
                yield current.result()
        if upcoming:
            yield upcoming.result()
