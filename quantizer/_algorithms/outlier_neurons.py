"""Mixed-precision decomposition (Dettmers et al., 2022): a few loud neurons get a branch of their own.

No factor passes through a GELU, so equalization cannot keep them from setting the range of the others.

    DENSE(W) -> GELU -> DENSE(V)    =>    DENSE(W quiet) -> GELU -> DENSE(V quiet) --.
                                          DENSE(W loud)  -> GELU -> DENSE(V loud) -- ADD
"""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantizer._algorithms.algorithm import WORTH_AN_OPERATOR_DB, Algorithm, Applied
from quantizer._algorithms.analysis.new_ranges import measure_ranges
from quantizer._algorithms.analysis.survey import Profile, survey
from quantizer._algorithms.analysis.visibility import keeps_channels
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._graph import Graph, Node, Tensor
from quantizer._interpreter.floats import by_graph, variables
from quantizer._numerics import Array, DType, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops import Trait, has_trait
from quantizer._passes.editing import integer_constant, is_plain_float
from quantizer._planning import Plan, precisions_for

_STEP = 16  # Neurons. Kernels and accelerators take about this many at a time.
_MOST_SHARE = 1 / 16  # Of the neurons, for the branch.
_WORTH_A_BRANCH = 1e-4  # The noise that it saves, as a share of the output's energy.


class _Block(NamedTuple):
    """A feed-forward block. A gated one has two first layers."""

    hidden: list[Node]  # The first layers and the elementwise operators behind them, in graph order.
    last: Node

    @property
    def width(self) -> int:
        return self.last.input(1).shape[1]


def split_outliers(candidate: Candidate, context: Context) -> Applied:
    if not candidate.has("FULLY_CONNECTED"):
        return Applied(None)
    candidate, changed = candidate.copy(), False
    plan, private = candidate.solved(), candidate.private_constants()
    for graph, samples in by_graph(candidate.model, context.samples).items():
        blocks = [block for node in graph.nodes if (block := _block_before(graph, node, plan, private))]
        tensors = [node.output for block in blocks for node in block.hidden]
        shapes = {tensor: (*[1] * (len(tensor.shape) - 1), tensor.shape[-1]) for tensor in tensors}
        profiles = survey(candidate.model, shapes, replace(context, samples=samples)) if blocks else {}
        parts = []
        for block in blocks:
            if (is_loud := _loud_neurons(profiles[block.last.input(0)])).any():
                wide = precisions_for(block.last, plan)[-1]
                parts += _split(graph, block, is_loud, profiles, candidate.plan, context.margin)
                if wide.bits > 8:
                    reason = wide, "it carries a few neurons that are far louder than the rest"
                    candidate.plan.requested |= dict.fromkeys((parts[-1], block.last), reason)
        measure_ranges(candidate, graph, (part.output for part in parts), replace(context, samples=samples))
        changed |= bool(parts)
    return Applied(candidate if changed else None)


def _block_before(graph: Graph, last: Node, plan: Plan, private: Container[Tensor]) -> _Block | None:
    def is_layer(node: Node) -> bool:
        if node.op != "FULLY_CONNECTED" or plan.types.get(node, DType.FLOAT32).bits > 8:
            return False
        weights, *bias = node.present_inputs[1:]
        is_own = weights in private and len(weights.shape) == 2
        return is_own and all(is_plain_float(each) and each.shape == weights.shape[:1] for each in bias)

    if not is_layer(last) or last.options.get("fused_activation_function"):
        return None
    width, found, pending = last.input(1).shape[1], set[Node](), [last.input(0)]
    while pending:
        node = (tensor := pending.pop()).producer
        if node is None or tensor.dimensions[-1:] != (width,) or tensor not in plan.observed:
            return None
        if not is_layer(node):
            if not _treats_neurons_alike(node):
                return None
            pending += variables(node) if node not in found else []
        found.add(node)
    is_closed = all(
        node.output not in graph.outputs and set(node.output.consumers) <= found | {last} for node in found
    )
    is_pinned = any(plan.is_pinned(node) or plan.is_pinned(node.output) for node in (*found, last))
    has_curve = any(has_trait(n, Trait.ELEMENTWISE) and not has_trait(n, Trait.HOMOGENEOUS) for n in found)
    if not is_closed or is_pinned or not has_curve or width * _MOST_SHARE < _STEP:
        return None
    return _Block([node for node in graph.nodes if node in found], last)


def _treats_neurons_alike(node: Node) -> bool:
    if keeps_channels(node):
        return node.op == "RESHAPE" and node.output.dimensions.count(-1) <= 1
    constants = (tensor for tensor in node.present_inputs if tensor.is_constant)
    return has_trait(node, Trait.ELEMENTWISE) and all(tensor.value.size == 1 for tensor in constants)


def _loud_neurons(profile: Profile) -> Array:
    """Those whose branch saves the most noise. A branch that is twice as wide must save a tenth more."""
    low, high, weight = (each.ravel() for each in (profile.low, profile.high, profile.weight))
    order = np.argsort(low - high, kind="stable")
    is_loud, needed = np.zeros(len(order), bool), _WORTH_A_BRANCH
    count = _STEP
    while count <= len(order) * _MOST_SHARE:
        quiet = order[count:]
        before, after = (((high[at].max() - low[at].min()) / 255) ** 2 / 12 for at in (order, quiet))
        if after < before / 2 and (saved := (before - after) * weight[quiet].sum()) > needed:
            is_loud[order[:count]], needed = True, saved * 1.1
        count *= 2
    return is_loud


def _split(
    graph: Graph, block: _Block, is_loud: Array, profiles: dict[Tensor, Profile], plan: Plan, margin: float
) -> list[Node]:
    """Gives the last layers of the two branches. The old one becomes the ADD."""
    last, parts = block.last, []
    for role, chosen in (("quiet", ~is_loud), ("loud", is_loud)):
        copies: dict[Tensor, Tensor] = {}
        for node in block.hidden:
            copies[node.output] = result = _narrowed(node.output, role, int(chosen.sum()))
            inputs = _operands(node, copies, result, chosen)
            graph.add(node.clone(inputs=inputs, outputs=(result,)), before=last)
            profile, whole = profiles[node.output], plan.range_of(node.output)
            low, high = (
                profile.low.ravel()[chosen].min() * margin,
                profile.high.ravel()[chosen].max() * margin,
            )
            span = (
                whole if role == "loud" else Range(max(float(low), whole.low), min(float(high), whole.high))
            )
            plan.observed[result] = Observed.spanning(span)
        part = last.output.clone(name=f"{last.name}/{role}")
        weights = Tensor.constant(f"{part.name}/weights", last.input(1).value[:, chosen], DType.FLOAT32)
        bias = last.inputs[2:] if role == "quiet" else (_zeros(part),)
        parts.append(
            graph.add(
                last.clone(inputs=(copies[last.input(0)], weights, *bias), outputs=(part,)), before=last
            )
        )
    for node in block.hidden:
        graph.remove(node)
    last.op, last.options, last.extras, last.version = "ADD", {"fused_activation_function": 0}, {}, None
    graph.rewire(last, inputs=[part.output for part in parts])
    return parts


def _narrowed(tensor: Tensor, role: str, width: int) -> Tensor:
    signature = tensor.signature and (*tensor.signature[:-1], width)
    return tensor.clone(name=f"{tensor.name}/{role}", shape=(*tensor.shape[:-1], width), signature=signature)


def _operands(
    node: Node, copies: dict[Tensor, Tensor], result: Tensor, chosen: Array
) -> tuple[Tensor | None, ...]:
    if node.op == "RESHAPE":
        return copies[node.input(0)], integer_constant(f"{result.name}/shape", result.dimensions)
    if node.op != "FULLY_CONNECTED":
        return tuple(tensor and copies.get(tensor, tensor) for tensor in node.inputs)
    rows = (
        tensor and Tensor.constant(f"{result.name}/{role}", tensor.value[chosen], DType.FLOAT32)
        for role, tensor in zip(("weights", "bias"), node.inputs[1:], strict=False)
    )
    return node.input(0), *rows


def _zeros(result: Tensor) -> Tensor:
    return Tensor.constant(f"{result.name}/bias", np.zeros(result.shape[-1]), DType.FLOAT32)


OUTLIER_NEURONS = Algorithm("outlier neurons", split_outliers, WORTH_AN_OPERATOR_DB)
