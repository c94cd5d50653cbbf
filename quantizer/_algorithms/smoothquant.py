"""SmoothQuant (Xiao et al., 2023): moves outliers into the weights of layers that border on float operators.

The MUL starts as ones, and equalization then chooses its factors.
It is on the float side, where a channel's magnitude costs nothing.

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
from quantizer._interpreter.floats import is_activation
from quantizer._numerics import DType
from quantizer._ops import Trait, operators_with
from quantizer._planning import Plan

_FLOAT_NEIGHBOURS = operators_with(Trait.MOVES_DATA) | {"ADD", "SUB", "MUL", "DIV"}


def open_borders(candidate: Candidate, context: Context) -> Applied:
    if candidate.plan.settings.widest is not DType.FLOAT32:
        return Applied(None)
    # A float residual stream may only pay once the layers that write to it have lost their outliers.
    candidate, changed = raise_residuals(candidate, context).candidate or candidate.copy(), False
    plan, private = candidate.solved(), candidate.private_constants()

    def is_float(node: Node | None) -> bool:
        return node is not None and node.op in _FLOAT_NEIGHBOURS and node not in plan.types

    def is_layer(node: Node | None) -> bool:
        return node is not None and node in plan.types and absorbs_factors(node, private, False)

    for graph in entry_graphs(candidate.model):
        for tensor in filter(is_activation, graph.tensors):
            if (
                tensor not in plan.observed
                or plan.is_pinned(tensor)
                or min(tensor.dimensions[-1:] or [0]) < 2
            ):
                continue
            if is_float(tensor.producer):
                uses = [use for use in tensor.uses if all(map(is_layer, _readers(use.node)))]
            else:
                uses = list(tensor.uses) if is_layer(tensor.producer) and tensor not in graph.outputs else []
                uses = uses if all(is_float(use.node) for use in uses) else []
            if uses:
                _insert_scaling(graph, tensor, uses, candidate.plan)
                changed = True
    return Applied(candidate if changed else None)


def _readers(node: Node) -> list[Node]:
    return node.output.consumers or [node] if keeps_channels(node) else [node]


def _insert_scaling(graph: Graph, tensor: Tensor, uses: list[Use], plan: Plan) -> None:
    scaled = tensor.clone(name=f"{tensor.name}/scaled")
    ones = Tensor.constant(f"{tensor.name}/factors", np.ones(tensor.shape[-1]), DType.FLOAT32)
    for node, position in uses:
        graph.set_input(node, position, scaled)
    scaling = graph.add_after(Node("MUL", (tensor, ones), (scaled,)), tensor.producer)
    plan.observed[scaled] = plan.observed[tensor]
    plan.requested[scaling] = DType.FLOAT32, "it moves outliers into the weights"


SMOOTHQUANT = Algorithm("SmoothQuant", open_borders, WORTH_AN_OPERATOR_DB, prepares=CROSS_LAYER_EQUALIZATION)
