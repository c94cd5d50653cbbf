"""Ranges for tensors whose values a method has changed, so that calibration no longer speaks for them."""

from collections.abc import Iterable

import numpy as np

from quantizer._algorithms.analysis.visibility import softmax_behind
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._graph import Graph, Tensor
from quantizer._interpreter.floats import trace_each
from quantizer._numerics import Range
from quantizer._numerics.statistics import Observed

_MASKED = 16.0  # A score this far below the best of its row gives zero, so a mask may saturate there.


def measure_ranges(candidate: Candidate, graph: Graph, tensors: Iterable[Tensor], context: Context) -> None:
    """Edits the plan. The samples may be fewer than calibration had, so each range gets a margin."""
    spans = dict.fromkeys(tensors, Range(0, 0))
    softmaxes = {tensor: softmax_behind(graph, tensor) for tensor in spans}
    for tensor, values in trace_each(candidate.model, context.samples, spans):
        if (softmax := softmaxes[tensor]) and softmax.options.get("beta", 0) > 0 and values.size:
            values = np.maximum(values, values.max(-1, keepdims=True) - _MASKED / softmax.options["beta"])
        spans[tensor] = spans[tensor].union(Range.of(values))
    for tensor, span in spans.items():
        candidate.plan.observed[tensor] = Observed.spanning(Range(*(end * context.margin for end in span)))
