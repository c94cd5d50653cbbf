"""How much each value of each tensor matters to the outputs.

An estimate is the gradient of a sum of the outputs with random signs. For a small error `e` in a tensor,
`sum(gradient * e) ** 2` is then, on average, the noise that it adds to the outputs, as a share of
their energy. One pass back serves all tensors, where trying each would take a pass for each.

An error in a state matters through later steps. The gradient that one sample leaves at the state's input
stands in for those steps, at the state's output in the next sample.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantizer._algorithms.analysis.boxes import detector_arrays, detector_tensors
from quantizer._algorithms.analysis.derivatives import Derivatives
from quantizer._algorithms.analysis.objective import scored_tensors
from quantizer._algorithms.context import Context
from quantizer._data import Sample
from quantizer._graph import EntryPoint, Graph, Model, Tensor, entry_points
from quantizer._interpreter.floats import Values, blanks, entry_of, is_activation, trace
from quantizer._interpreter.recomputing import Recomputing, worth_recomputing
from quantizer._numerics import Array


class Sensitivity(NamedTuple):
    """Of one tensor in one sample. To save memory, it only holds until the next one is asked for."""

    tensor: Tensor
    gradient: Array | None  # None if the tensor reaches no output.
    values: Values  # Those of this tensor, and of all that are computed before it.


def sensitivities(model: Model, samples: Sequence[Sample], context: Context) -> Iterator[Sensitivity]:
    """For the graphs of the entry points, from the outputs back. An operator with bodies counts as one."""
    graphs = dict.fromkeys(entry.graph for entry in entry_points(model))
    computed = [t for graph in graphs for t in graph.tensors if t.producer or t in graph.inputs]
    left_out = worth_recomputing(computed := [tensor for tensor in computed if tensor.dtype.has_numpy])
    derivatives, generator = Derivatives(keeps_kernels=not left_out), np.random.default_rng(0)
    later: dict[str, Array] = {}
    traces = trace(model, samples, (tensor for tensor in computed if tensor not in left_out))
    for sample, traced in zip(samples, traces, strict=True):
        entry = entry_of(model, sample)
        graph, pairs = entry.graph, model.states.get(entry.key, ())
        values, gradients = Recomputing(traced | blanks(graph), left_out), Values()
        traced.clear()
        for name, out, _ in pairs:
            if out is not None and name in later and later[name].shape == values[graph.outputs[out]].shape:
                gradients[graph.outputs[out]] = later[name]
        for tensor, direction in _random_directions(entry, sample, values, context, generator):
            gradients[tensor] = gradients.get(tensor, 0) + direction
        yield from _carried_back(graph, values, gradients, derivatives)
        for name, _, at in pairs:
            if at is not None and graph.inputs[at] in gradients:
                later[name] = gradients[graph.inputs[at]]


@np.errstate(all="ignore")
def _random_directions(
    entry: EntryPoint, sample: Sample, values: Values, context: Context, generator: np.random.Generator
) -> list[tuple[Tensor, Array]]:
    boxes, directions = context.boxes, []
    for tensor, head in zip(scored_tensors(entry), context.heads[entry.key], strict=True):
        if head.energy and is_activation(tensor) and not (boxes and boxes.dense and head.holds_boxes):
            direction = head.random_direction(values[tensor], generator)
            directions.append((tensor, direction / np.float32(head.energy**0.5)))
    if boxes:
        tensors = detector_tensors(entry.graph)
        found = boxes.random_directions(sample, detector_arrays(entry.graph, values), generator)
        directions += [(tensors[position], direction) for position, direction in found.items()]
    return directions


def _carried_back(
    graph: Graph, values: Values, gradients: Values, derivatives: Derivatives
) -> Iterator[Sensitivity]:
    """Leaves only the gradients of the graph's inputs."""
    for node in reversed(graph.nodes):
        yield from (Sensitivity(t, gradients.get(t), values) for t in node.outputs if t in values)
        with np.errstate(all="ignore"):
            for tensor, gradient in derivatives.back(node, values, gradients):
                if not np.isfinite(gradient.sum()):
                    gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
                gradients[tensor] = gradients[tensor] + gradient if tensor in gradients else gradient
        for tensor in node.outputs:
            values.pop(tensor, None)
            gradients.pop(tensor, None)
    yield from (Sensitivity(t, gradients.get(t), values) for t in graph.inputs if t in values)
