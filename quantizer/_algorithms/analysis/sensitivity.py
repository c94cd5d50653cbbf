"""How much each value of each tensor matters to the outputs.

An estimate is the gradient of a sum of the outputs with random signs. For a small error `e` in a tensor,
`sum(gradient * e) ** 2` is then, on average, the noise that it adds to the outputs, as a share of
their energy. One pass back serves all tensors, where trying each would take a pass for each.

An error in a state matters through later steps. The gradient that one sample leaves at the state's input
stands in for those steps, at the state's output in the next sample.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._algorithms.analysis.derivatives import Derivatives
from quantizer._algorithms.analysis.objective import scored_tensors
from quantizer._algorithms.context import Context
from quantizer._data import Sample
from quantizer._graph import Model, entry_points
from quantizer._interpreter.floats import Values, blanks, entry_of, is_activation, trace
from quantizer._numerics import Array


@dataclass(frozen=True)
class Sensitivity:
    values: Values
    gradients: Values  # Only of the tensors that reach an output.


def sensitivities(model: Model, samples: Sequence[Sample], context: Context) -> Iterator[Sensitivity]:
    """For the graphs of the entry points. An operator with bodies counts as one."""
    watched = [
        tensor
        for entry in entry_points(model)
        for tensor in entry.graph.tensors
        if (tensor.producer or tensor in entry.graph.inputs) and tensor.dtype.has_numpy
    ]
    derivatives, generator = Derivatives(), np.random.default_rng(0)
    later: dict[str, Array] = {}
    for sample, values in zip(samples, trace(model, samples, watched), strict=True):
        entry, gradients = entry_of(model, sample), Values()
        graph = entry.graph
        values |= blanks(graph)
        pairs = model.states.get(entry.key, ())
        for name, out, _ in pairs:
            if out is not None and name in later and later[name].shape == values[graph.outputs[out]].shape:
                gradients[graph.outputs[out]] = later[name]
        with np.errstate(all="ignore"):
            for tensor, head in zip(scored_tensors(entry), context.heads[entry.key], strict=True):
                if head.energy and is_activation(tensor):
                    direction = head.random_direction(values[tensor], generator)
                    gradients[tensor] = gradients.get(tensor, 0) + direction / np.float32(head.energy**0.5)
            for node in reversed(graph.nodes):
                for tensor, gradient in derivatives.back(node, values, gradients):
                    if not np.isfinite(gradient.sum()):
                        gradient = np.nan_to_num(gradient, posinf=0, neginf=0)
                    gradients[tensor] = gradients[tensor] + gradient if tensor in gradients else gradient
        for name, _, at in pairs:
            if at is not None and graph.inputs[at] in gradients:
                later[name] = gradients[graph.inputs[at]]
        yield Sensitivity(values, gradients)
