"""Opens gated activations to equalization, which cannot pass through a curve.

The gate gets a layer of its own that undoes each channel's factor, and the product keeps the factor.

    CONV -> HARD_SWISH          =>    CONV / 6 -+-> DEPTHWISE(6 x + 3, RELU6) -> MUL
                                                '--------------------------------'
    CONV -+-> LOGISTIC -> MUL   =>    CONV -+-> DEPTHWISE(x) -> LOGISTIC -> MUL
          '---------------'                 '-------------------------------'
"""

import math
from dataclasses import replace

import numpy as np

from quantizer._algorithms.algorithm import WORTH_AN_OPERATOR_DB, Algorithm, Applied
from quantizer._algorithms.analysis.channels import absorbs_factors
from quantizer._algorithms.analysis.visibility import GATE_SHUT, gate_of
from quantizer._algorithms.candidate import Candidate, depthwise_node, set_constant
from quantizer._algorithms.context import Context
from quantizer._algorithms.cross_layer_equalization import CROSS_LAYER_EQUALIZATION, DIVISOR_STEPS
from quantizer._graph import Graph, Node
from quantizer._graph.interface import entry_graphs
from quantizer._numerics import DType, QParams, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops import definition_of
from quantizer._ops.integer import Activation
from quantizer._passes.editing import replace_node
from quantizer._planning import Plan
from quantizer._planning.support import target_refusal


def open_gates(candidate: Candidate, context: Context) -> Applied:
    if not candidate.has("HARD_SWISH", "LOGISTIC"):
        return Applied(None)
    candidate, changed, skipped = candidate.copy(), False, {}
    plan, private = candidate.solved(), candidate.private_constants()
    for graph in entry_graphs(candidate.model):
        for layer in graph.nodes:
            is_layer = plan.types.get(layer, DType.FLOAT32).bits == 8 and absorbs_factors(
                layer, private, is_wide=False
            )
            if is_layer and (activation := _gated_activation(graph, layer, plan)):
                if _open(graph, layer, activation, candidate.plan):
                    changed = True
                else:
                    skipped[activation] = "the target refuses the operators that would take its place"
    return Applied(candidate if changed else None, skipped)


def _gated_activation(graph: Graph, layer: Node, plan: Plan) -> Node | None:
    """The HARD_SWISH, or the LOGISTIC of a swish."""
    tensor, readers = layer.output, layer.output.consumers
    if len(tensor.shape) != 4 or layer.options.get("fused_activation_function") or tensor in graph.outputs:
        return None
    is_like_layer = (plan.types.get(n) is plan.types[layer] or plan.is_float_for_speed(n) for n in readers)
    if not all(is_like_layer) or any(map(plan.is_pinned, readers)):
        return None
    if any(map(plan.is_pinned, (tensor, *(node.output for node in readers)))):
        return None
    if [node.op for node in readers] == ["HARD_SWISH"]:
        return readers[0]
    path = (gate_of(readers[0], tensor) or gate_of(readers[1], tensor)) if len(readers) == 2 else []
    return path[0] if [node.op for node in path] == ["LOGISTIC"] else None


def _open(graph: Graph, layer: Node, activation: Node, plan: Plan) -> bool:
    source, is_hard = layer.output, activation.op == "HARD_SWISH"
    reach = definition_of(activation).flat_outside
    gate = source.clone(name=f"{activation.name}/gate")
    plan.observed[gate] = Observed.spanning(Range(0, 6)) if is_hard else _within(plan.observed[source], reach)
    weight, bias, clamp = (6, 3, Activation.RELU6) if is_hard else (1, 0, Activation.NONE)
    weights = np.full((1, 1, 1, source.shape[3]), weight)
    scaling = depthwise_node(source, gate, weights, bias, fused_activation_function=int(clamp))
    product = Node("MUL", (source, gate), activation.outputs)
    if any(target_refusal(node, plan.settings.scheme.activations, plan) for node in (scaling, product)):
        return False
    # One scale for the layer is exact here, and takes a sixth of the room of one for each channel.
    plan.choices.granularities[scaling] = "layer"
    weight_type = max(plan.settings.scheme.weights, DType.INT8, key=lambda dtype: dtype.bits)
    plan.weight_params[scaling] = QParams.of(weight_type, weight / DIVISOR_STEPS)
    if is_hard:
        for position in range(1, len(layer.present_inputs)):
            set_constant(graph, layer, position, layer.input(position).value / 6)
        replace_node(graph, activation, scaling, product)
        plan.observed[source] = Observed.spanning(Range(*(max(end, -3) / 6 for end in plan.range_of(source))))
    else:
        graph.add(scaling, before=activation)
        graph.set_input(activation, 0, gate)
        plan.observed[source] = _within(plan.observed[source], Range(GATE_SHUT, math.inf))
    return True


def _within(seen: Observed, visible: Range) -> Observed:
    """Nothing beyond `visible` is told apart."""
    low, high = (min(max(end, visible.low), visible.high) for end in seen.chosen)
    return replace(seen, chosen=Range(low, high)) if low < high else seen


GATED_ACTIVATIONS = Algorithm(
    "gated activations", open_gates, WORTH_AN_OPERATOR_DB, prepares=CROSS_LAYER_EQUALIZATION
)
