"""Keeps a transformer's residual stream as precise as the normalizations that read it.

A few of its channels are far larger than the rest, and each ADD would round all of them again.

    DENSE -> ADD -> DEQUANTIZE -> norm    =>    DENSE -> DEQUANTIZE -> ADD -> norm
"""

from quantizer._algorithms.algorithm import WORTH_AN_OPERATOR_DB, Algorithm, Applied
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._algorithms.range_headroom import add_headroom
from quantizer._graph import Node
from quantizer._interpreter.floats import is_activation, variables
from quantizer._numerics import DType
from quantizer._ops import Trait, has_trait
from quantizer._passes.legalization import is_square
from quantizer._planning import precisions_for

_CHEAP = Trait.MOVES_DATA | Trait.BLENDS


def raise_residuals(candidate: Candidate, context: Context) -> Applied:
    if not any(map(_squares, candidate.model.nodes())):
        return Applied(None)
    candidate = candidate.copy()
    plan = candidate.solved()

    def type_of(node: Node) -> DType:
        return plan.types.get(node, DType.FLOAT32)

    raised = [node for node in candidate.model.nodes() if node in plan.reasons and type_of(node).bits > 8]
    raised = [node for node in raised if not plan.is_float_for_speed(node)]
    of_norms = {plan.reasons[node] for node in raised if _squares(node) and not plan.is_pinned(node)}
    stream: dict[Node, DType] = {}
    passed: set[Node] = set()
    for reader in (node for node in raised if plan.reasons[node] in of_norms):
        pending, dtype = variables(reader), type_of(reader)
        while pending:
            node = pending.pop().producer
            # A table that is looked up stays small.
            if node is None or node in passed or not any(map(is_activation, node.present_inputs)):
                continue
            passed.add(node)
            if has_trait(node, _CHEAP) and type_of(node).bits == 8 and dtype in precisions_for(node, plan):
                stream[node] = dtype
            if node in stream or (has_trait(node, _CHEAP | Trait.SUMS) and type_of(node) is DType.INT16):
                pending += variables(node)
    if not any(node.op == "ADD" for node in stream):
        return Applied(None)
    candidate.plan.requested |= {
        node: (dtype, "it carries the residual stream") for node, dtype in stream.items()
    }
    if DType.INT16 in stream.values() and (wider := add_headroom(candidate, context).candidate):
        results = {tensor for node in stream for tensor in node.outputs}
        candidate.plan.observed |= {t: seen for t, seen in wider.plan.observed.items() if t in results}
    return Applied(candidate)


def _squares(node: Node) -> bool:
    """Every normalization does, on the way to a variance."""
    return node.op == "SQUARED_DIFFERENCE" or is_square(node)


RESIDUAL_STREAMS = Algorithm("residual streams", raise_residuals, WORTH_AN_OPERATOR_DB)
