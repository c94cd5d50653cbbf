"""Cross-layer equalization (Nagel et al., 2019), with factors that come from the activations.

It stretches the narrow channels of an activation, so that each gets its share of the quantized values.

CONV(W) -> RELU -> CONV(V)    =>    CONV(W / s) -> RELU -> CONV(V * s)        s: one for each channel
"""

from dataclasses import replace

import numpy as np

from quantizer._algorithms.algorithm import Algorithm, Applied, layers_in_bodies
from quantizer._algorithms.analysis.channels import FIXED, Channels, absorbs_factors
from quantizer._algorithms.analysis.survey import Profile, survey
from quantizer._algorithms.analysis.visibility import is_channel_scaling, visible_bounds
from quantizer._algorithms.candidate import Candidate, set_constant
from quantizer._algorithms.context import Context
from quantizer._graph import Graph, Node, Tensor, Use
from quantizer._interpreter.floats import by_graph, is_activation, sketch
from quantizer._interpreter.rounding import rounding_params
from quantizer._numerics import Array, DType, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops import definition_of
from quantizer._planning import Plan

DIVISOR_STEPS = 127  # So that int8 weights with one scale can hold all divisors exactly.
_FEWEST_STEPS, _LEAST_DIVISOR, _SIDES = 4, 2**-10, 16
_TINY = 1e-200  # So that a channel on which nothing depends divides nothing by zero.


def equalize(candidate: Candidate, context: Context) -> Applied:
    candidate, changed = candidate.copy(), False
    plan, private = candidate.solved(), candidate.private_constants()
    skipped = layers_in_bodies(candidate.model, plan)
    # With `dynamic`, it is SmoothQuant: the factors go into the scales of normalizations.
    is_dynamic = not plan.needs_data and plan.settings.scheme.is_hybrid and candidate.has("RSQRT", "SQRT")
    for graph, samples in by_graph(
        candidate.model, context.samples if plan.stored or is_dynamic else []
    ).items():
        values = sketch(candidate.model, graph, samples[0])
        pinned = {t for t in graph.tensors if plan.is_pinned(t) or not (is_dynamic or t in plan.observed)}
        wide = {node for node in graph.nodes if plan.types.get(node, DType.FLOAT32).bits > 8}
        absorbing = {node for node in graph.nodes if absorbs_factors(node, private, node in wide)}
        for node in graph.nodes:
            if node in plan.types and node not in absorbing and (roles := definition_of(node).weights):
                is_own = node.input(roles.position) in private
                skipped[node] = (
                    "it cannot take in channel factors" if is_own else "its weights are not its own"
                )
        channels = Channels(graph, values, absorbing, pinned)
        free = {tensor: numbers for tensor, numbers in channels.numbers.items() if (numbers > FIXED).any()}
        if not any(_bits(tensor, plan) for tensor in free):
            continue
        own = replace(context, samples=samples)
        profiles = survey(candidate.model, {tensor: numbers.shape for tensor, numbers in free.items()}, own)
        unexplained: dict[Tensor, float] = {}
        for tensor, profile in profiles.items():
            # A sample that is not among these went far beyond them, in channels that nobody knows.
            reach = float(max(-profile.low.min(), profile.high.max()))
            calibrated = 0 if is_dynamic else plan.range_of(tensor).magnitude
            unexplained[tensor] = max(calibrated / context.room - context.far_beyond * reach, 0)
            low, high = visible_bounds(graph, tensor)
            if np.shape(low) in ((), profile.low.shape[-1:]):
                profile.low, profile.high = np.maximum(profile.low, low), np.minimum(profile.high, high)
        divisors = _choose_divisors(channels, profiles, unexplained, plan, own)
        divisors = _storable(divisors, channels, plan, candidate.plan)
        _rescale(graph, channels, divisors, values)
        for tensor, profile in () if is_dynamic else profiles.items():
            candidate.plan.observed[tensor] = _moved(plan.observed[tensor], profile, divisors[free[tensor]])
        changed = True
    return Applied(candidate if changed else None, skipped)


def _bits(tensor: Tensor, plan: Plan) -> int:
    """What it is rounded to, by the plan or by a hybrid kernel as that runs. 0 if it stays float."""
    if params := rounding_params(tensor, plan):
        return params.dtype.bits
    weights = (
        Use(node, 1) for node in tensor.consumers if node.op == "FULLY_CONNECTED" and node not in plan.types
    )
    return 8 * any(use in plan.reads and use not in plan.dequantized for use in weights)


def _choose_divisors(
    channels: Channels,
    profiles: dict[Tensor, Profile],
    unexplained: dict[Tensor, float],
    plan: Plan,
    context: Context,
) -> Array:
    """One for each channel's number, and never above 1.

    A tensor's noise is its step squared times the sum of `weight * divisor ** 2`, and the least comes
    with every channel filling the range. But new data would then be clipped in every channel, and the
    next layer's weights would lose what the activation gains. So each channel also gets as much
    headroom as costs a set share of the mean noise: little for those that matter, and much for the rest.
    """
    fills, votes, costs, budgets, least = np.zeros((5, channels.count))
    for tensor, profile in profiles.items():
        numbers, reach = channels.numbers[tensor].ravel(), np.maximum(-profile.low, profile.high).ravel()
        reach = reach + unexplained[tensor]
        if tensor in channels.capped:
            np.maximum.at(least, numbers, reach / 6)
        if (bits := _bits(tensor, plan)) and reach.any():
            fill = _fills(profile, unexplained[tensor])
            step = (profile.high.max() - profile.low.min()) / 2**bits
            cost = profile.weight.ravel() * float(step) ** 2 + _TINY
            # Of the tensors that share a channel, the noisiest have the most say in how full it is.
            np.add.at(fills, numbers, cost.sum() * fill**4)
            np.add.at(votes, numbers, cost.sum())
            np.add.at(costs, numbers, cost)
            np.add.at(budgets, numbers, np.mean(cost * fill**2))

    divisors, seen = np.ones(channels.count), fills > 0
    squares = np.sqrt(fills[seen] / votes[seen]) + context.caution.headroom * budgets[seen] / costs[seen]
    divisors[seen] = context.margin * np.maximum(np.sqrt(squares), least[seen])
    divisors[: FIXED + 1] = 1
    return np.minimum(divisors, 1)


def _fills(profile: Profile, unexplained: float) -> Array:
    """The share of the tensor's range that each channel takes, at the end that it comes nearer to.

    Channels that are stretched can widen the shorter side of the range, as far as that lowers the noise.
    """
    below, above = (
        np.abs(end, dtype=np.float64).ravel() + unexplained * end.any() for end in (profile.low, profile.high)
    )
    shorter, longer = sorted((below, above), key=np.max)
    if not shorter.any():
        return np.asarray(longer / (longer.max() or 1))
    sides = np.geomspace(shorter.max(), longer.max(), _SIDES)[:, None]
    fills = np.maximum(longer / longer.max(), shorter / sides)
    noise = np.square((sides + longer.max()) * fills) @ (profile.weight.ravel() + _TINY)
    return np.asarray(fills[noise.argmin()])


def _storable(divisors: Array, channels: Channels, solved: Plan, plan: Plan) -> Array:
    """A gate whose weights have one scale holds only multiples of a step. Those of very narrow channels
    are worth a scale for each channel, if the layer in front has that.
    """
    stepped = np.maximum(np.ceil(divisors * DIVISOR_STEPS), 2) / DIVISOR_STEPS
    gates = {node: numbers for node, numbers in channels.taken_in.items() if is_channel_scaling(node)}
    is_free = np.zeros(len(divisors), bool)
    for gate, numbers in gates.items():
        layer = gate.input(0).producer
        read = solved.reads.get(Use(layer, 1)) if layer else None
        if read and read.params.is_per_axis and divisors[numbers].min() < _FEWEST_STEPS / DIVISOR_STEPS:
            is_free[numbers] = True
    for gate, numbers in gates.items():
        if is_free[numbers].any() and gate in plan.weight_params:
            del plan.weight_params[gate]
            plan.choices.granularities.pop(gate, None)
    return np.where(is_free, np.maximum(divisors, _LEAST_DIVISOR), stepped)


def _rescale(graph: Graph, channels: Channels, divisors: Array, values: dict[Tensor, Array]) -> None:
    def of_output(node: Node) -> Array:
        return np.asarray(divisors[channels.numbers.get(node.output, np.array(FIXED))].reshape(-1))

    for node, numbers in channels.taken_in.items():
        before, after, weights = divisors[numbers], of_output(node), node.input(1).value
        if (before == 1).all() and (after == 1).all():
            continue
        if (as_matmul := definition_of(node).as_matmul) is None:
            set_constant(graph, node, 1, weights * before / after)
            continue
        layer = as_matmul(node, values[node.input(0)].shape)
        matrices = layer.matrices(weights)
        groups, features, count = matrices.shape
        rows = np.tile(before.reshape(groups, -1), features * groups // len(before))[:, :, None]
        columns = np.broadcast_to(after, groups * count).reshape(groups, 1, count)
        set_constant(graph, node, 1, layer.weights(matrices * (rows / columns).astype(np.float32)))
        if bias := node.optional_input(2):
            set_constant(graph, node, 2, bias.value / after)
    for node in channels.offsets:
        if ((after := of_output(node)) != 1).any():
            position = int(is_activation(node.input(0)))
            set_constant(graph, node, position, node.input(position).value / after)


def _moved(seen: Observed, profile: Profile, divisors: Array) -> Observed:
    """Calibration may have seen more samples than the survey, so each end keeps its lead."""
    old = float(profile.low.min()), float(profile.high.max())
    new = float((profile.low / divisors).min()), float((profile.high / divisors).max())

    def moved(span: Range) -> Range:
        return Range(*(end + after - before for end, before, after in zip(span, old, new, strict=True)))

    return replace(
        seen, chosen=moved(seen.chosen), extremes=moved(seen.extremes), with_fills=moved(seen.with_fills)
    )


CROSS_LAYER_EQUALIZATION = Algorithm(
    "cross-layer equalization", equalize, strengths={"headroom": (0.25, 4.0)}
)
