"""One encoding for each state that a caller hands on, so that firmware can copy its bytes.

    prefill:  cache[p] -> DYNAMIC_UPDATE_SLICE -> cache'[p]
    decode:   cache[p] -> DYNAMIC_UPDATE_SLICE -> cache'[p]

A tensor that stacks states of different ranges is put together and taken apart above 8 bits:

    state[int16] -> SLICE -> QUANTIZE -> h[int8] ... h'[int8] -> QUANTIZE -> PACK -> state'[int16]
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce

from quantizer._errors import ModelError
from quantizer._graph import Graph, Model, Node, Tensor, entry_points
from quantizer._numerics import DType, QParams, Range
from quantizer._ops import Constraint, Trait, has_trait
from quantizer._passes.paths import between, downstream, upstream
from quantizer._planning.plan import Choice, Plan, dequantized_from, quantized_to
from quantizer._planning.support import fixed_params, terms_of
from quantizer._reasons import Cause

_REASON = "the same at every end of the state"
_FEWEST_STEPS = 32  # Of the 256, for the narrowest part of a stack.


@dataclass
class State:
    """Its ends in all signatures."""

    inputs: list[Tensor] = field(default_factory=list)
    returns: list[tuple[Graph, int]] = field(default_factory=list)

    @property
    def outputs(self) -> list[Tensor]:
        return [graph.outputs[at] for graph, at in self.returns]

    @property
    def ends(self) -> list[Tensor]:
        return [*self.inputs, *self.outputs]


def float_states(model: Model) -> list[State]:
    states: dict[str, State] = defaultdict(State)
    for entry in entry_points(model) if model.states else ():
        for name, out, at in model.states.get(entry.key, ()):
            states[name].inputs += [] if at is None else [entry.graph.inputs[at]]
            states[name].returns += [] if out is None else [(entry.graph, out)]
    return [state for state in states.values() if all(end.dtype is DType.FLOAT32 for end in state.ends)]


def _only_moves(node: Node) -> bool:
    return has_trait(node, Trait.MOVES_DATA)


def uneven_stacks(model: Model, plan: Plan) -> list[Node]:
    """The operators that take such a state apart, and those that put it together."""
    found: list[Node] = []
    for state in float_states(model):
        parts = downstream(state.inputs, lambda node: has_trait(node, Trait.TAKES_PARTS | Trait.LAYOUT))
        joins = upstream(state.outputs, _only_moves)
        seen = [plan.range_of(t) for t in parts if t in plan.observed and t.dtype is DType.FLOAT32]
        widths = [span.width for span in seen if span.width]
        if widths and min(widths) * 256 < max(widths) * _FEWEST_STEPS:
            found += [*(t.producer for t in parts if t.producer and _only_moves(t.producer)), *joins]
    return [node for node in found if node in plan.types]


def tie_states(model: Model, plan: Plan) -> None:
    """Once the types are chosen, and before any parameters are."""
    plan.tied = {}
    for state in float_states(model):
        if (dtype := _type_of(state, plan)) and any(end in plan.observed for end in state.ends):
            movers = between(state.inputs, state.outputs, _only_moves)
            members = [*state.inputs, *(tensor for node in movers for tensor in node.outputs)]
            members += [t for end in state.outputs if end.producer for t in _made_with(end, plan)]
            choice = Choice(_params_of(state, members, dtype, plan), _REASON)
            plan.tied |= dict.fromkeys(members, choice)


def _has_integer_ends(plan: Plan) -> bool:
    return DType.FLOAT32 not in (plan.settings.input_type, plan.settings.output_type)


def _type_of(state: State, plan: Plan) -> DType | None:
    """That of the interface, or more if the operators at its ends were given more and no end is pinned."""
    for end in state.ends:
        if end in plan.choices.pins and (dtype := plan.interface_type(end)):
            return dtype
    nodes = [node for end in state.inputs for node in end.consumers]
    nodes += [end.producer for end in state.outputs if end.producer]
    types = [plan.types[node] for node in nodes if node in plan.types]
    if _has_integer_ends(plan):
        causes = {plan.reasons[node].cause for node in nodes if node in plan.reasons}
        is_raised = Cause.REQUESTED in causes and "int16x8" in plan.settings.target.schemes
        types += [DType.INT16 if is_raised else plan.settings.input_type]
    return max(types, key=lambda dtype: dtype.bits, default=None)


def _made_with(output: Tensor, plan: Plan) -> list[Tensor]:
    """The tensors that its producer can write in the state's encoding. An average would clip its input."""
    node = output.producer
    if node is None or node not in plan.types:
        return []
    terms = terms_of(node, plan)
    return [] if terms.constraint is Constraint.TIED and terms.mixes_values else list(node.outputs)


def _params_of(state: State, members: list[Tensor], dtype: DType, plan: Plan) -> QParams:
    pins = {pin.params for end in state.ends if (pin := plan.pinned(end, dtype))}
    if len(pins) > 1:
        raise ModelError(
            f"the recipe pins the ends of the state {state.ends[0].name!r} to different parameters"
        )
    if pins:
        return pins.pop()
    tensors = [tensor for tensor in (*state.ends, *members) if tensor in plan.observed]
    span = reduce(Range.union, map(plan.range_of, tensors))
    floor = max(plan.min_scales.get(tensor, 0.0) for tensor in tensors)
    makers = (end.producer for end in state.outputs if end.producer and end.producer in plan.types)
    given = [
        *(fixed_params(node, plan) for node in makers),
        *(dequantized_from(t, dtype) for t in state.outputs),
    ]
    for params in filter(None, [*given, *(quantized_to(tensor, dtype, plan) for tensor in state.inputs)]):
        low, high = params.span
        if (
            params.dtype is dtype
            and params.scale >= floor
            and low <= span.low <= span.high <= high + params.scale
        ):
            return params
    return QParams.covering(span, dtype, symmetric=not plan.symmetric.isdisjoint(tensors), min_scale=floor)


def set_state_interface(model: Model, plan: Plan) -> None:
    """After the rest of the interface. Where either side of that is float, so is every state."""
    for state in float_states(model):
        for tensor in state.inputs:
            plan.stored.pop(tensor, None)
        for end in state.returns:
            plan.returns.pop(end, None)
        tied = next((plan.tied[end] for end in state.ends if end in plan.tied), None)
        if tied and _has_integer_ends(plan):
            asked = plan.settings.input_type
            choice = (
                Choice(tied.params.as_type(asked), _REASON) if asked.bits == tied.params.dtype.bits else tied
            )
            plan.stored |= dict.fromkeys(state.inputs, choice)
            plan.returns |= dict.fromkeys(state.returns, choice)
