"""SmoothQuant (Xiao et al., 2023): moves outliers into the weights of layers that border on wider operators.

The factors go on the float or int16 side, where a channel's magnitude costs nothing. Equalization chooses
them, and folds them into a normalization's scale or the layer before. Where there is none, this adds a MUL
of ones for it.

    norm -> QUANTIZE -> DENSE          =>    norm -> MUL(1 / s) -> QUANTIZE -> DENSE(W * s)
    DENSE -> DEQUANTIZE -> ADD         =>    DENSE(W / s) -> DEQUANTIZE -> MUL(s) -> ADD
"""

import numpy as np

from quantizer._algorithms.algorithm import WORTH_AN_OPERATOR_DB, Algorithm, Applied
from quantizer._algorithms.analysis.channels import absorbs_factors
from quantizer._algorithms.analysis.visibility import keeps_channels
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._algorithms.cross_layer_equalization import CROSS_LAYER_EQUALIZATION
from quantizer._algorithms.residual_streams import raise_residuals
from quantizer._graph import Graph, Node, Tensor, Use
from quantizer._graph.interface import entry_graphs
from quantizer._interpreter.floats import is_activation, variables
from quantizer._numerics import DType
from quantizer._ops import Trait, operators_with
from quantizer._planning import Plan, precisions_for
from quantizer._reasons import Cause

_WIDE_NEIGHBOURS = operators_with(Trait.MOVES_DATA) | {"ADD", "SUB", "MUL", "DIV"}
_REASON = "it moves outliers into the weights"


def open_borders(candidate: Candidate, context: Context) -> Applied:
    settings = candidate.plan.settings
    if settings.widest is settings.scheme.activations:
        return Applied(None)
    # A wide residual stream may only pay once the layers that write to it have lost their outliers.
    candidate = raise_residuals(candidate, context).candidate or candidate.copy()
    changed = _widen_scales(candidate)
    plan, private = candidate.solved(), candidate.private_constants()

    def type_of(node: Node) -> DType:
        return plan.types.get(node, DType.FLOAT32)

    def is_wide(node: Node | None) -> bool:
        return node is not None and node.op in _WIDE_NEIGHBOURS and type_of(node) is settings.widest

    def is_layer(node: Node | None) -> bool:
        return (
            node is not None
            and type_of(node) is not settings.widest
            and absorbs_factors(node, private, False)
        )

    for graph in entry_graphs(candidate.model):
        for tensor in filter(is_activation, graph.tensors):
            if (
                tensor not in plan.observed
                or plan.is_pinned(tensor)
                or min(tensor.dimensions[-1:] or [0]) < 2
            ):
                continue
            if is_wide(tensor.producer):
                uses = [use for use in tensor.uses if all(map(is_layer, _readers(use.node)))]
                uses = [] if len(uses) == len(tensor.uses) and _has_own_scale(graph, tensor) else uses
            else:
                uses = list(tensor.uses) if is_layer(tensor.producer) and tensor not in graph.outputs else []
                uses = uses if all(is_wide(use.node) for use in uses) else []
            if uses:
                _insert_scaling(graph, tensor, uses, candidate.plan)
                changed = True
    return Applied(candidate if changed else None)


def _widen_scales(candidate: Candidate) -> bool:
    """The `* gamma + beta` of a normalization, since only a wide constant can hold the factors."""
    plan, widest, chosen = candidate.solved(), candidate.plan.settings.widest, []
    for node in candidate.model.nodes():
        before = node.input(0).producer if node.op == "MUL" and absorbs_factors(node, (), True) else None
        if before and (reason := plan.reasons.get(before)) and reason.cause is Cause.NORMALIZATION:
            shifts = [
                each for each in node.output.consumers if each.op == "ADD" and len(variables(each)) == 1
            ]
            chosen += [node, *shifts]
    chosen = [node for node in chosen if plan.types.get(node, widest) is not widest]
    chosen = [node for node in chosen if widest in precisions_for(node, plan)]
    candidate.plan.requested |= dict.fromkeys(chosen, (widest, _REASON))
    return bool(chosen)


def _readers(node: Node) -> list[Node]:
    return node.output.consumers or [node] if keeps_channels(node) else [node]


def _has_own_scale(graph: Graph, tensor: Tensor) -> bool:
    """Whether it alone comes from `x * gamma + beta`."""
    node = tensor.producer
    if node is None or tensor in graph.outputs or len(sources := variables(node)) != 1:
        return False
    if node.op == "ADD" or keeps_channels(node):
        return graph.consumer_count(sources[0]) == 1 and _has_own_scale(graph, sources[0])
    return node.op == "MUL" and absorbs_factors(node, (), True)


def _insert_scaling(graph: Graph, tensor: Tensor, uses: list[Use], plan: Plan) -> None:
    scaled = tensor.clone(name=f"{tensor.name}/scaled")
    ones = Tensor.constant(f"{tensor.name}/factors", np.ones(tensor.shape[-1]), DType.FLOAT32)
    for node, position in uses:
        graph.set_input(node, position, scaled)
    scaling = graph.add_after(Node("MUL", (tensor, ones), (scaled,)), tensor.producer)
    plan.observed[scaled] = plan.observed[tensor]
    plan.requested[scaling] = plan.settings.widest, _REASON


SMOOTHQUANT = Algorithm("SmoothQuant", open_borders, WORTH_AN_OPERATOR_DB, prepares=CROSS_LAYER_EQUALIZATION)
