"""The ranges that quantization-aware training left in a graph. A model that has them all needs no data."""

import math
from functools import reduce

from quantizer._calibration.calibrate import watched_tensors
from quantizer._graph import Model, Node, Tensor
from quantizer._numerics import Range
from quantizer._numerics.statistics import Observed
from quantizer._ops import Constraint, Trait, definition_of


def trained_ranges(model: Model) -> tuple[dict[Tensor, Observed], list[Tensor]]:
    """For a prepared model. Also gives the tensors that are left without one."""
    spans: dict[Tensor, Range] = {}
    for node in model.nodes():
        if node.op == "DEQUANTIZE" and (span := _span_of(node.input(0))):
            spans[node.output] = span
    tensors = watched_tensors(model)
    outputs = {tensor for graph in model.graphs for tensor in graph.outputs}
    for tensor in reversed(tensors):
        wanted = [_wanted_by(reader, spans) for reader in tensor.consumers]
        if tensor not in spans and tensor not in outputs and (span := _union(wanted)):
            spans[tensor] = span
    for tensor in tensors:
        if tensor not in spans and tensor.producer and (span := _given_by(tensor.producer, spans)):
            spans[tensor] = span
    observed = {tensor: Observed.spanning(span) for tensor, span in spans.items()}
    return observed, [tensor for tensor in tensors if tensor not in spans]


def _span_of(tensor: Tensor) -> Range | None:
    return tensor.qparams.span if tensor.qparams and not tensor.qparams.is_per_axis else None


def _wanted_by(reader: Node, spans: dict[Tensor, Range]) -> Range | None:
    """What is cut off behind an operator that only moves or clamps values may be cut off in front of it."""
    if reader.op == "QUANTIZE":
        return _span_of(reader.output)
    if definition_of(reader).has(Trait.MOVES_DATA | Trait.CLAMPS):
        return _union([spans.get(tensor) for tensor in reader.outputs])
    return None


def _given_by(node: Node, spans: dict[Tensor, Range]) -> Range | None:
    definition = definition_of(node)
    if definition.constraint is Constraint.TIED or node.op == "MEAN" or definition.has(Trait.CLAMPS):
        sources = map(node.input, definition.data_positions(node))
        span = _union([Range.of(each.value) if each.is_constant else spans.get(each) for each in sources])
        low, high = definition.bounds
        return span and Range(*(min(max(end, low), high) for end in span))
    return definition.bounds if math.isfinite(definition.bounds.width) else None


def _union(spans: list[Range | None]) -> Range | None:
    """Only if all are known."""
    known = [span for span in spans if span]
    return reduce(Range.union, known) if known and len(known) == len(spans) else None
