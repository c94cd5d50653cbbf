"""Gives the largest layers int4 weights, for a file that must shrink. They have the most bits to spare."""

import math
from functools import partial

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._graph import Buffer, Node
from quantizer._numerics import DType
from quantizer._ops import definition_of
from quantizer._planning import Plan
from quantizer._planning.plan import WeightFormat
from quantizer._planning.weight_formats import takes_int4


def int4_layers(excess: int) -> Algorithm:
    """As many as it takes to save `excess` bytes."""
    return Algorithm("int4 weights for the largest layers", partial(_halve, excess=excess))


def _halve(candidate: Candidate, context: Context, *, excess: int) -> Applied:
    solved, readers = candidate.solved(), dict[Buffer, list[Node]]()
    for node in solved.types:
        if (roles := definition_of(node).weights) and (buffer := node.input(roles.position).buffer):
            readers.setdefault(buffer, []).append(node)
    plan = candidate.plan.fresh()
    for nodes in sorted(readers.values(), key=lambda nodes: -_weights(nodes[0])):
        if excess > 0 and all(_can_shrink(node, solved) for node in nodes):
            for node in nodes:
                plan.requested_weights[node] = WeightFormat(DType.INT4, solved.weights[node].granularity)
            excess -= _weights(nodes[0]) // 2
    is_new = plan.requested_weights != candidate.plan.requested_weights
    return Applied(Candidate(candidate.model, plan) if is_new else None)


def _weights(layer: Node) -> int:
    return math.prod(layer.input(1).shape)


def _can_shrink(node: Node, plan: Plan) -> bool:
    return takes_int4(node, plan) and plan.weights[node].dtype is DType.INT8 and not plan.is_pinned(node)
