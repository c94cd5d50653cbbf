"""The methods for a language model's weights. It is too large to try each, so they get one trial."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from quantizer._algorithms.activation_aware_scaling import ACTIVATION_AWARE_SCALING
from quantizer._algorithms.algorithm import Algorithm
from quantizer._algorithms.analysis.objective import Scored, scored_heads
from quantizer._algorithms.candidate import Built, Candidate, build
from quantizer._algorithms.context import Caution, Context
from quantizer._algorithms.gptq import round_weights, search_scales
from quantizer._algorithms.hadamard_rotation import HADAMARD_ROTATION
from quantizer._algorithms.layerwise import Fit
from quantizer._algorithms.least_squares import reconstruct
from quantizer._algorithms.mixed_weights import MixedRounding, channel_costs
from quantizer._data import Sample
from quantizer._data.text_inputs import text_inputs
from quantizer._evaluation import Runner
from quantizer._evaluation.judge import judge
from quantizer._evaluation.own_text import own_text
from quantizer._graph import Buffer, EntryPoint, Model, Node, entry_points
from quantizer._numerics import DType
from quantizer._passes.editing import is_plain_float
from quantizer._passes.norm_gains import is_dense_layer
from quantizer._planning.language import HYBRID_INT8, head_weights, int4_layout, is_left_to_us
from quantizer._planning.weight_formats import choose_weight_formats
from quantizer._tuning.holdout import Split
from quantizer._tuning.prices import Budget, Market
from quantizer._tuning.tuner import Trial, Tuned

_log = logging.getLogger(__name__)
_REWRITES = (ACTIVATION_AWARE_SCALING, HADAMARD_ROTATION)
_CAUTION = Caution(damping=1.0)  # Tokens differ more than neighbouring pixels do, so fewer are needed.
_LARGEST_SHARE = 1 / 5  # Of the weights in float32. No layer gets 8 bits beyond it.
_ROOM_FOR_REWRITES = 0.995
_TRIAL_TOKENS, _TRIAL_STEPS = 512, 96
_OWN_TOKENS = {"w4": 6144, "dynamic": 1024}


def is_for_language(candidate: Candidate) -> bool:
    plan = candidate.plan
    is_weight_only = not plan.needs_data and plan.settings.scheme.weights.is_integer
    return is_weight_only and bool(head_weights(candidate.model))


def laid_out(candidate: Candidate, budget: Budget) -> Candidate:
    """For `w4`, at every effort. The head gets 8 bits unless the file then breaks a limit."""
    if candidate.plan.settings.scheme.name != "w4" or not is_for_language(candidate):
        return candidate
    for widens_head in (True, False):
        result = Candidate(candidate.model, candidate.plan.fresh())
        result.plan.requested_weights |= int4_layout(candidate.model, candidate.plan, widens_head=widens_head)
        if not budget.flash or len(build(result).content) <= budget.flash:
            break
    return result


def tune_on_own_text(start: Candidate, open_reference: Callable[[], Runner], market: Market) -> Tuned:
    """Where no samples were given. `w8` rounds no inputs, and loses next to nothing as it is."""
    tokens = _OWN_TOKENS.get(start.plan.settings.scheme.name)
    if tokens and (samples := own_text(start.model, open_reference(), tokens)):
        held_out = _first_tokens(samples)[: len(samples) // 4]
        parts = Split(samples, samples[len(held_out) :], held_out, [], [], saw_more=False)
        tuned = tune_language(start, parts, open_reference, market)
        trials = tuple(replace(each, method=f"{each.method}, on its own text") for each in tuned.trials)
        return replace(tuned, trials=trials)
    return Tuned(start, Fit(), start)


def tune_language(
    start: Candidate, parts: Split, open_reference: Callable[[], Runner], market: Market
) -> Tuned:
    tokens = {entry.key: _tokens_of(entry) for entry in entry_points(start.model)}
    longest_first = sorted(parts.fitted, key=lambda sample: -tokens[sample.entry.key])
    context = Context(longest_first, _heads(start.model), len(parts.unusual), caution=_CAUTION)
    samples = _first_tokens(parts.held_out)
    _log.info("Measuring plain rounding")
    size, before = _size_and_divergence(build(start), open_reference, samples)

    candidate, steps = start, list[Algorithm]()
    for step in _REWRITES:
        _log.info("Applying %s", step.name)
        if rewritten := step.apply(candidate, context).candidate:
            candidate, steps = rewritten, [*steps, step]
    names = [step.name for step in steps]
    skipped: Mapping[Node, str] = {}
    fit, fitted = Fit(), candidate
    if start.plan.settings.scheme.weights is DType.INT4:  # With 8 bits the inputs bring most of the error.
        spares = _not_worth_fitting(candidate)
        fit = Fit((reconstruct, search_scales, round_weights), spares=spares, trusts_first_signature=True)
        most = min(_float32_bytes(start.model) * _LARGEST_SHARE, market.budget.flash or math.inf)
        rounding = MixedRounding(
            channel_costs(candidate.model, context, _may_widen(candidate)),
            size,
            int(most * _ROOM_FOR_REWRITES),
        )
        result, skipped = replace(fit, weights=(reconstruct, rounding))(candidate, context)
        fitted, names = result or candidate, [*names, "least-squares reconstruction", "GPTQ"]
        candidate = _with_widened_layers(candidate, fitted)
    if not names:
        return Tuned(start, Fit(), start)

    _log.info("Measuring the methods")
    new_size, after = _size_and_divergence(build(fitted), open_reference, samples)
    gain = 10 * math.log10((before + 1e-9) / (after + 1e-9))
    name = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
    is_too_large = size <= (market.budget.flash or 0) < new_size
    objection = "not worth its time or memory" if is_too_large else None
    trial = Trial(name, gain, gain > 0 and not is_too_large, skipped, objection)
    if not trial.is_kept:
        return Tuned(start, Fit(), start, trials=(trial,))
    return Tuned(candidate, fit, fitted, tuple(steps), _CAUTION, (trial,))


def _float32_bytes(model: Model) -> int:
    """The file's size would not do, since it may hold float16 or a second copy of the table."""
    constants = {t.buffer: t for node in model.nodes() for t in node.present_inputs if is_plain_float(t)}
    return sum(4 * math.prod(tensor.shape) for tensor in constants.values())


def _heads(model: Model) -> dict[str | None, list[Scored]]:
    heads = {}
    for entry in entry_points(model):
        logits = inputs.logits if (inputs := text_inputs(entry)) else None
        heads[entry.key] = [
            Scored(head.name, energy=1.0, are_logits=True) if head.position == logits else Scored(head.name)
            for head in scored_heads(entry)
        ]
    return heads


def _tokens_of(entry: EntryPoint) -> int:
    inputs = text_inputs(entry)
    return math.prod(entry.inputs[inputs.tokens].tensor.shape) if inputs else 0


def _first_tokens(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Each step of a sequence takes a run for one token."""
    if samples[0].moment:
        return samples[:_TRIAL_STEPS]
    return samples[: math.ceil(_TRIAL_TOKENS / samples[0].arrays[0].size)]


def _size_and_divergence(
    file: Built, open_reference: Callable[[], Runner], samples: Sequence[Sample]
) -> tuple[int, float]:
    found = judge(open_reference(), file.runner(), samples)
    return len(file.content), sum(each.errors.kl or 0 for each in found)


def _not_worth_fitting(candidate: Candidate) -> frozenset[Buffer | None]:
    """The head, whose problem is larger than all the others together, and the exact Hadamard matrices."""
    formats = candidate.plan.requested_weights
    exact = (node.input(1) for node, each in formats.items() if each.dtype is DType.FLOAT16)
    return frozenset(weights.buffer for weights in (*head_weights(candidate.model), *exact))


def _may_widen(candidate: Candidate) -> set[Buffer | None]:
    plan = candidate.plan.fresh()
    choose_weight_formats(candidate.model, plan)
    if "dynamic" not in plan.settings.target.schemes:
        return set()
    layers = (node for node in plan.weights if is_dense_layer(node) and is_left_to_us(node, plan))
    return {node.input(1).buffer for node in layers if plan.weights[node].dtype is DType.INT4}


def _with_widened_layers(candidate: Candidate, fitted: Candidate) -> Candidate:
    """Asks for the types that the fit has chosen, in `fitted` itself and in a copy of its origin."""
    plan, formats = candidate.plan.fresh(), fitted.plan
    for origin, node in zip(candidate.model.nodes(), fitted.model.nodes(), strict=True):
        params = formats.weight_params.get(node)
        if params and params.dtype is DType.INT8 and is_dense_layer(node) and is_left_to_us(node, formats):
            plan.requested_weights[origin] = formats.requested_weights[node] = HYBRID_INT8
    return Candidate(candidate.model, plan)
