"""Keeps a detector's decoding above int8: the joins and the arithmetic behind its last layers.

There one scale would serve the coordinates of the whole image, or boxes together with scores, or the
logits of all feature maps. These operators take next to no time.

    CONV ------------> CONCAT -> ADD(grid) -.                   CONV -> DEQUANTIZE -> CONCAT -> ...
                                             CONCAT     =>
    CONV -> LOGISTIC -----------------------'                   CONV -> LOGISTIC -> DEQUANTIZE -> ...
"""

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.analysis.boxes import detector_tensors
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._graph import Graph, Node, entry_points
from quantizer._interpreter.floats import variables
from quantizer._ops import Trait, has_trait
from quantizer._planning import precisions_for
from quantizer._planning.support import target_refusal

_WORTH_IT_DB = 0.1


def raise_decoding(candidate: Candidate, context: Context) -> Applied:
    if context.boxes is None:
        return Applied(None)
    candidate = candidate.copy()
    plan, raised = candidate.solved(), {}
    for node in _decoding(entry_points(candidate.model)[0].graph):
        if node in plan.types and plan.types[node].bits == 8 and not plan.keeps_its_type(node):
            # An accelerator keeps the operator if it has any wider type for it.
            wider = [dtype for dtype in precisions_for(node, plan) if dtype.bits > 8]
            if wider := [dtype for dtype in wider if not target_refusal(node, dtype, plan)] or wider:
                raised[node] = wider[-1], "it decodes boxes"
    candidate.plan.requested |= raised
    return Applied(candidate if raised else None)


def _decoding(graph: Graph) -> list[Node]:
    """The operators with no layer behind them, from the first on each path that would round values anew."""
    ends, behind_layers = set(detector_tensors(graph)), set[Node]()
    for node in reversed(graph.nodes):
        is_cheap = has_trait(node, Trait.MOVES_DATA | Trait.ELEMENTWISE)
        if is_cheap and all(t in ends or behind_layers.issuperset(t.consumers) for t in node.outputs):
            behind_layers.add(node)
    decoding: dict[Node, None] = {}
    for node in filter(behind_layers.__contains__, graph.nodes):
        sources = variables(node)
        # Behind a layer, a LOGISTIC's fixed steps of 1/256 are fine enough.
        keeps_steps = len(sources) == 1 and (has_trait(node, Trait.MOVES_DATA) or node.op == "LOGISTIC")
        if not keeps_steps or sources[0].producer in decoding:
            decoding[node] = None
    return list(decoding)


BOX_DECODING = Algorithm("box decoding", raise_decoding, _WORTH_IT_DB)
