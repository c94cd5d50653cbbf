"""Range headroom: widens ranges for values that calibration did not see, if samples are few or bits many.

Few held-out samples rarely show what that gains, so the other methods must earn back its cost.
"""

import math
from dataclasses import replace

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._algorithms.mse_clipping import adjustable_tensors
from quantizer._graph import Tensor
from quantizer._interpreter.floats import by_graph, variables
from quantizer._numerics import Range
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._ops.integer import fused_activation
from quantizer._planning import Plan

_ROOM_IN_INT16 = 2.0


def add_headroom(candidate: Candidate, context: Context, *, only_int16: bool = False) -> Applied:
    plan, wider = candidate.solved(), Candidate(candidate.model, candidate.plan.fresh())
    for graph in by_graph(candidate.model, context.samples):
        spans = {tensor: plan.range_of(tensor) for tensor in graph.inputs if tensor in plan.observed}
        for tensor, bits in adjustable_tensors(graph, plan).items():
            if tensor.producer is None or (bits == 8 and (only_int16 or context.room == 1)):
                continue
            if bits > 8 and any(
                has_trait(reader, Trait.INTERPOLATES_IN_INT16) for reader in tensor.consumers
            ):
                continue
            seen, limit = plan.observed[tensor], _limit(tensor, spans, plan)
            if bits == 8:
                low, high = (end * context.room for end in seen.chosen)
            else:  # A mask is left as it was cut.
                ends = seen.chosen if seen.mask_sign else seen.extremes
                low, high = seen.chosen.union(Range(*(end * _ROOM_IN_INT16 for end in ends)))
            spans[tensor] = Range(max(low, limit.low), min(high, limit.high))
            wider.plan.observed[tensor] = replace(seen, chosen=spans[tensor])
    return Applied(wider if wider.plan.observed != candidate.plan.observed else None)


def _limit(tensor: Tensor, spans: dict[Tensor, Range], plan: Plan) -> Range:
    """What its producer can give at most."""
    node = tensor.producer
    assert node
    if has_trait(node, Trait.MOVES_DATA) and len(sources := variables(node)) == 1 and sources[0] in spans:
        return spans[sources[0]].union(plan.range_of(tensor))
    activation = fused_activation(node)
    return activation.bounds if activation else definition_of(node).bounds


RANGE_HEADROOM = Algorithm("range headroom", add_headroom, min_gain_db=-math.inf, chooses_ranges=True)
