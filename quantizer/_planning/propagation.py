"""Propagation of parameters, so that data moves without being requantized.

Backward, a joining operator hands its parameters up each path that it has to itself:

    CONV -> MAX_POOL --.                    CONV[p] -> MAX_POOL[p] --.
                        CONCAT[p]    =>                               CONCAT[p]
    LOGISTIC ----------'                    LOGISTIC -> QUANTIZE[p] -'

Forward, each same-scale operator that is left takes the parameters of its input.
"""

from dataclasses import dataclass, field

import numpy as np

from quantizer._graph import Graph, Model, Node, Tensor, Use
from quantizer._numerics import DType, QParams, Range
from quantizer._numerics.qparams import FILL_MAGNITUDE
from quantizer._ops import Constraint, Trait, definition_of
from quantizer._ops.control import ACCESSES, CALLS, Passage
from quantizer._passes.paths import between, moves_values
from quantizer._planning.plan import Choice, Plan, dequantized_from, float_outputs, quantized_to
from quantizer._planning.support import fixed_params, terms_of
from quantizer._reasons import Cause


@dataclass(eq=False)
class _Tie:
    """Tensors and edges that get one set of parameters."""

    dtype: DType
    reason: str
    span: Range
    symmetric: bool = False
    preferred: QParams | None = None
    forced: QParams | None = None
    is_pinned: bool = False  # A recipe is what forces it.
    feeder: Tensor | None = None  # All its values are this one's, whose parameters it cannot change.
    members: list[Tensor] = field(default_factory=list)
    reads: list[Use] = field(default_factory=list)
    returns: list[tuple[Graph, int]] = field(default_factory=list)


def propagate_backward(model: Model, plan: Plan) -> bool:
    before = dict(plan.stored), dict(plan.reads), dict(plan.returns)
    walk = _BackwardWalk(model, plan)
    for passage, dtype in plan.passages.items():
        walk.start_at_passage(passage, dtype)
    for graph in model.graphs:
        for node in reversed(graph.nodes):
            if node in plan.types and terms_of(node, plan).constraint is Constraint.TIED:
                walk.visit(node)
    for tie in sorted(walk.ties, key=lambda tie: tie.feeder is not None):
        _settle(tie, plan)
    return before != (plan.stored, plan.reads, plan.returns)


def propagate_forward(model: Model, plan: Plan) -> bool:
    changed = False
    for node in model.nodes():
        if node not in plan.types or terms_of(node, plan).constraint is not Constraint.TIED:
            continue
        reads = [Use(node, position) for position in definition_of(node).data_positions(node)]
        if reads[0] not in plan.reads:
            source = node.input(reads[0].position)
            choice = Choice(plan.offered(source, plan.types[node]).params, f"the same as {source.name!r}")
            plan.reads.update(dict.fromkeys(reads, choice))
            plan.stored.update(dict.fromkeys(float_outputs(node), choice))
            changed = True
    return changed


def dictated_params(node: Node, plan: Plan) -> QParams | None:
    """What the kernel demands of its output, or what a recipe or a QUANTIZE of the original model does."""
    dtype = plan.types[node]
    if fixed := fixed_params(node, plan):
        return fixed
    if pinned := plan.pinned(node.output, dtype):
        return pinned.params
    return None if node.output in plan.min_scales else quantized_to(node.output, dtype, plan)


def _pads_with_fill(node: Node) -> bool:
    """A pad value of -inf or the lowest float is meant to saturate, and has no say in the range."""
    value = node.optional_input(2) if node.op == "PADV2" else None
    return bool(value and value.is_constant and np.all(np.abs(value.value) >= FILL_MAGNITUDE))


def _sources(node: Node) -> list[Tensor]:
    positions = (0,) if _pads_with_fill(node) else definition_of(node).data_positions(node)
    return [node.input(position) for position in positions]


def _is_join(node: Node) -> bool:
    """A join cannot just follow its input, so a mismatch has to be requantized on the way into it."""
    return len(_sources(node)) > 1 or definition_of(node).needs_zero_offset


class _BackwardWalk:
    def __init__(self, model: Model, plan: Plan) -> None:
        self._plan = plan
        self.ties: list[_Tie] = []
        self._tie_of: dict[Tensor, _Tie] = {}
        self._arrivals = {
            tensor: dtype for passage, dtype in plan.passages.items() for tensor in passage.arrivals
        }
        self._shared = {t for graph in model.graphs for t in graph.tensors if graph.consumer_count(t) > 1}
        self._fixed: dict[Tensor, QParams] = {}
        self._blocked: set[Tensor] = set()  # Their producers cannot take other parameters.
        for node in model.nodes():
            if node in plan.types and float_outputs(node):
                self._classify(node)

    def _classify(self, node: Node) -> None:
        definition, dtype = terms_of(node, self._plan), self._plan.types[node]
        if definition.constraint is Constraint.TIED:
            inherited = {self._fixed_params(source, dtype) for source in _sources(node)}
            fixed = inherited.pop() if len(inherited) == 1 and not definition.needs_zero_offset else None
            fixed = self._pin_on(node) or self._trained_params(node) or fixed
            is_blocked = definition.needs_zero_offset or not (
                _is_join(node) or self._yields(_sources(node)[0], dtype)
            )
        else:
            fixed, is_blocked = dictated_params(node, self._plan), False
        if fixed:
            self._fixed.update(dict.fromkeys(node.outputs, fixed))
        if fixed or is_blocked or len(node.outputs) > 1:
            self._blocked.update(node.outputs)

    def _pin_on(self, node: Node) -> QParams | None:
        pins = (self._plan.pinned(tensor, self._plan.types[node]) for tensor in node.outputs)
        return next((pin.params for pin in pins if pin), None)

    def _trained_params(self, node: Node) -> QParams | None:
        """What a QUANTIZE behind an operator that only moves values may as well do in front of it."""
        definition = terms_of(node, self._plan)
        if definition.mixes_values or definition.needs_zero_offset or len(node.outputs) > 1:
            return None
        return quantized_to(node.output, self._plan.types[node], self._plan)

    def _fixed_params(self, tensor: Tensor, dtype: DType) -> QParams | None:
        pinned = self._plan.pinned(tensor, dtype)
        params = self._fixed.get(tensor) or (pinned.params if pinned else dequantized_from(tensor, dtype))
        return params if params and params.dtype is dtype else None

    def _is_made_as(self, tensor: Tensor, dtype: DType) -> bool:
        return tensor.producer is not None and self._plan.types.get(tensor.producer) is dtype

    def _yields(self, tensor: Tensor, dtype: DType) -> bool:
        """Whether a reader can have this tensor on its own terms without an extra requantization."""
        if tensor.is_constant:
            return True  # It gets a copy of its own, quantized from float.
        if tensor in self._shared or self._arrivals.get(tensor) is dtype or self._fixed_params(tensor, dtype):
            return False
        return not (self._is_made_as(tensor, dtype) and tensor in self._blocked)

    def start_at_passage(self, passage: Passage, dtype: DType) -> None:
        departures = passage.departures
        span = self._plan.range_of(departures[0])
        for tensor in (*departures, *passage.arrivals):
            span = span.union(self._plan.range_of(tensor))
        if loop := self._call_that_fills(passage, dtype):
            loop.span = loop.span.union(span)
            loop.members += passage.arrivals
            loop.reads += passage.reads
            return
        tie = _Tie(dtype, f"shared by all ends of {passage.nodes[0]}", span)
        tie.members, tie.reads, tie.returns = (
            list(passage.arrivals),
            list(passage.reads),
            list(passage.returns),
        )
        tie.preferred = next(filter(None, (self._fixed_params(t, dtype) for t in reversed(departures))), None)
        self.ties.append(tie)
        # A buffer that is only shifted keeps its encoding, although a layer reads it on the way.
        shifts = (
            between(passage.arrivals, departures, moves_values) if passage.nodes[0].op in ACCESSES else []
        )
        for tensor in (t for node in shifts for t in node.outputs if self._is_made_as(t, dtype)):
            if tensor not in self._tie_of and not self._fixed_params(tensor, dtype):
                tie.span = tie.span.union(self._plan.range_of(tensor))
                self._tie_of[tensor] = tie
                tie.members.append(tensor)
        for tensor in departures:
            self._claim(tensor, tie)
        if passage.nodes[0].op in ACCESSES:
            tie.feeder = self._only_feeder(passage, [n for n in shifts if n in self._plan.types], dtype)

    def _only_feeder(self, variable: Passage, shifts: list[Node], dtype: DType) -> Tensor | None:
        """What a variable is filled from, if that has other readers or dictated parameters."""
        inside = {*variable.arrivals, *(tensor for node in shifts for tensor in node.outputs)}
        given = [*variable.departures, *(tensor for node in shifts for tensor in _sources(node))]
        feeders = {
            t for t in given if t not in inside and self._plan.range_of(t).width
        }  # Zeros fit anywhere.
        if len(feeders) != 1:
            return None
        (feeder,) = feeders
        return None if self._yields(feeder, dtype) else feeder

    def _call_that_fills(self, variable: Passage, dtype: DType) -> _Tie | None:
        """The tie of a call's result that is assigned as it is."""
        if variable.nodes[0].op not in ACCESSES:
            return None
        results = {t for t in variable.departures if t.producer and t.producer.op in CALLS}
        return next(
            (tie for tie in self.ties if tie.dtype is dtype and results.intersection(tie.members)), None
        )

    def visit(self, node: Node) -> None:
        definition = terms_of(node, self._plan)
        tie = self._tie_of.get(node.output) or self._start_at(node)
        if tie is None:
            return
        tie.reads += [Use(node, position) for position in definition.data_positions(node)]
        for source in _sources(node):
            # Clipping early is harmless where values are only moved or compared. It is not where they
            # are averaged, nor for a table of which calibration saw only some rows.
            if definition.mixes_values or (source.is_constant and not definition.has(Trait.BINARY)):
                tie.span = tie.span.union(self._plan.range_of(source))
            self._claim(source, tie)

    def _start_at(self, node: Node) -> _Tie | None:
        definition, dtype = terms_of(node, self._plan), self._plan.types[node]
        if pinned := self._pin_on(node):
            tied = self._plan.tied.get(node.output)
            self.ties.append(
                _Tie(
                    dtype,
                    tied.reason if tied else Cause.RECIPE.value,
                    pinned.span,
                    forced=pinned,
                    is_pinned=True,
                    members=float_outputs(node),
                )
            )
            return self.ties[-1]
        if trained := self._trained_params(node):
            reason = "the model quantizes it so"
            self.ties.append(_Tie(dtype, reason, trained.span, forced=trained, members=[node.output]))
            return self.ties[-1]
        if not definition.propagates_backward or _pads_with_fill(node) or node.output in self._fixed:
            return None
        if not _is_join(node) and node.output in self._blocked:
            return None
        span = self._plan.range_of(node.output)
        self.ties.append(
            _Tie(dtype, f"from {node}", span, definition.needs_zero_offset, members=[node.output])
        )
        return self.ties[-1]

    def _claim(self, tensor: Tensor, tie: _Tie) -> None:
        if not (tensor.producer and self._is_made_as(tensor, tie.dtype)) or tensor in self._tie_of:
            return
        # Forced parameters cannot widen for what an average reads, and would clip it.
        terms = terms_of(tensor.producer, self._plan)
        would_clip = tie.forced and terms.constraint is Constraint.TIED and terms.mixes_values
        if self._yields(tensor, tie.dtype) and not would_clip:
            self._tie_of[tensor] = tie
            tie.members.append(tensor)


def _origin(tensor: Tensor, plan: Plan) -> Tensor:
    """The tensor whose parameters forward propagation will hand on to this one."""
    while (node := tensor.producer) in plan.types and node and tensor not in plan.stored:
        tensor = _sources(node)[0]
    return tensor


def _settle(tie: _Tie, plan: Plan) -> None:
    floor = max((plan.min_scales.get(tensor, 0.0) for tensor in tie.members), default=0.0)
    symmetric = tie.symmetric or not plan.symmetric.isdisjoint(tie.members)
    params = QParams.covering(tie.span, tie.dtype, symmetric=symmetric, min_scale=floor)
    if (preferred := tie.preferred) and preferred.scale >= floor:
        # One step is allowed for: no code stands for the 1.0 that TANH can reach in float.
        low, high = preferred.span
        params = preferred if low <= tie.span.low and tie.span.high <= high + preferred.scale else params
    # A recipe's pin that is too fine is reported. The model's own parameters give way.
    forced = tie.forced if tie.forced and (tie.is_pinned or tie.forced.scale >= floor) else None
    if tie.feeder and not floor:
        params = plan.offered(_origin(tie.feeder, plan), tie.dtype).params
    choice = Choice(forced or params, tie.reason)
    plan.stored.update(dict.fromkeys(tie.members, choice))
    plan.reads.update(dict.fromkeys(tie.reads, choice))
    plan.returns.update(dict.fromkeys(tie.returns, choice))
