"""Cuts huge constants that only feed a softmax or a maximum down to values that do the same.

    scores + (1 - mask) * -1e9 -> SOFTMAX    =>    scores + (1 - mask) * -25 -> SOFTMAX

A backward walk finds how far down a masked value has to be for every reader to ignore it.
"""

import math

import numpy as np

from quantizer._graph import Graph, Model, Node, Tensor, Use
from quantizer._graph.check import callees_first
from quantizer._numerics import Array, DType, Range
from quantizer._numerics.statistics import MASK_MAGNITUDE, Observed
from quantizer._ops import Trait, has_trait
from quantizer._ops.control import call_passages
from quantizer._planning.masked import MaskedTensors, Switch, scaled
from quantizer._planning.plan import Plan

_LOWEST_FLOAT = float(np.finfo(np.float32).min)
_ASSUMED_LENGTH = 4096  # Of a softmax over an axis whose size varies.
_LOWEST_LOG = 16.0  # An int8 LOG_SOFTMAX ends at minus this.


def cut_masks(model: Model, plan: Plan) -> None:
    """Edits constants of the float model, and the ranges in the plan."""
    if not plan.needs_data:
        return
    at_entry: dict[Tensor, float] = {}
    results = {model.graphs[0], *(signature.graph for signature in model.signatures)}
    for graph in callees_first(model):
        _MaskCutter(graph, plan, at_entry, is_body=graph not in results).run()
    for node in model.nodes():
        seen = plan.observed.get(node.input(0)) if node.op == "SOFTMAX" else None
        if seen and seen.chosen.width * node.options.get("beta", 0.0) > MASK_MAGNITUDE:
            plan.warn(
                "softmax-input-too-wide",
                f"the input of {node} spans {seen.chosen.width:.3g}, which int8 cannot resolve: "
                "if a mask does that, lower it to about -30 in the model",
            )


class _MaskCutter:
    def __init__(self, graph: Graph, plan: Plan, at_entry: dict[Tensor, float], *, is_body: bool) -> None:
        """`at_entry` collects the limits of the inputs of bodies, for their callers."""
        self._graph, self._plan, self._at_entry, self._is_body = graph, plan, at_entry, is_body
        self._found = MaskedTensors(graph, plan)
        self._masked = self._found.tensors
        self._limits: dict[Use, float] = {}  # What a masked value must reach, at the least, for one reader.

    def run(self) -> None:
        for node in reversed(self._found.nodes):
            if node.bodies:
                self._pass_limits_out_of(node)
            elif node.output in self._masked:
                self._pass_limits_through(node)
            elif (margin := _margin(node)) is not None:
                self._start_limits_at(node, margin)
        for tensor in self._masked:
            if tensor.is_constant:
                self._cut_constant(tensor)
            elif tensor.producer is None:
                self._cut_range(tensor)

    def _limit_of(self, tensor: Tensor) -> float | None:
        """None unless every reader ignores the masked values."""
        limits = [self._limits.get(use) for use in tensor.uses if not has_trait(use.node, Trait.READS_SHAPE)]
        # A loop's body hands such an input back unchanged.
        is_result = tensor in self._graph.outputs and not (self._is_body and tensor.producer is None)
        if not limits or None in limits or is_result:
            return None
        return self._furthest(tensor, [limit for limit in limits if limit is not None])

    def _furthest(self, tensor: Tensor, limits: list[float]) -> float:
        return min(limits) if self._masked[tensor].sign < 0 else max(limits)

    def _start_limits_at(self, node: Node, margin: float) -> None:
        uses = [
            Use(node, at)
            for at, t in enumerate(node.inputs)
            if t in self._masked and self._masked[t].sign < 0
        ]
        if uses and (others := self._found.union(node)):
            self._limits |= dict.fromkeys(uses, others.low - margin)

    def _pass_limits_out_of(self, call: Node) -> None:
        for passage in call_passages(call):
            source = passage.departures[0]
            limits = [self._at_entry[tensor] for tensor in passage.arrivals if tensor in self._at_entry]
            rest = [tensor for tensor in passage.arrivals if tensor not in self._at_entry]
            is_ignored = not any(tensor.uses or tensor in self._graph.outputs for tensor in rest)
            if passage.reads and source in self._masked and limits and is_ignored:
                self._limits[passage.reads[0]] = limit = self._furthest(source, limits)
                self._plan.observed |= dict.fromkeys(rest, Observed.spanning(Range(limit, limit)))

    def _pass_limits_through(self, node: Node) -> None:
        outputs = [tensor for tensor in node.outputs if tensor in self._masked]
        limits = [limit for tensor in outputs if (limit := self._limit_of(tensor)) is not None]
        if len(limits) < len(outputs):
            return
        if node.output in self._found.sources:
            self._cut_range(node.output)
            return
        limit = self._furthest(node.output, limits)
        for tensor in outputs:
            self._set_range(tensor, limit)

        if switch := self._found.switch(node):
            self._cut_switch(node, switch, limit)
        elif terms := self._found.terms(node):
            for position, factors in terms:
                # The other term may pull a masked value back up, by as much as it has to give.
                rest = [
                    scaled(span, f)
                    for at, f in terms
                    if at != position and (span := self._found.others(node.input(at)))
                ]
                pull = sum(span.high if self._masked[node.output].sign < 0 else span.low for span in rest)
                self._limits[Use(node, position)] = (limit - pull) / min(factors, key=abs)
        else:
            self._limits |= {
                Use(node, at): limit for at, tensor in enumerate(node.inputs) if tensor in self._masked
            }

    def _set_range(self, tensor: Tensor, limit: float) -> None:
        """Masked values that go beyond the limit saturate, which does no harm."""
        self._plan.observed[tensor] = Observed.spanning(
            Range(limit, limit).union(self._masked[tensor].others)
        )

    def _cut_range(self, tensor: Tensor) -> None:
        if (limit := self._limit_of(tensor)) is None:
            return
        self._set_range(tensor, limit)
        if self._is_body and tensor in self._graph.inputs:
            self._at_entry[tensor] = limit
        else:
            self._plan.repairs.append(
                f"cut the range of the mask {tensor.name!r} to {limit:.3g}, which masks as well"
            )

    def _cut_switch(self, node: Node, switch: Switch, limit: float) -> None:
        flags, constant = node.input(1 - switch.position), node.input(switch.position)
        seen = self._plan.observed[flags].extremes
        self._plan.observed[flags] = Observed.spanning(Range(switch.on, switch.on).union(seen))
        self._replace([Use(node, switch.position)], np.where(constant.value == 0, 0, limit / switch.on))

    def _cut_constant(self, tensor: Tensor) -> None:
        uses = [use for use in tensor.uses if use in self._limits]
        # In front of a maximum, padding only has to be the lowest code, whatever the input's parameters are.
        pads = [use for use in uses if use.node.op == "PADV2" and self._is_lowest_of_data(use)]
        if pads:
            self._replace(pads, np.full(tensor.shape, _LOWEST_FLOAT))
        if rest := [use for use in uses if use not in pads]:
            limit = min(self._limits[use] for use in rest)
            self._replace(
                rest, np.where(tensor.value <= -MASK_MAGNITUDE, np.maximum(tensor.value, limit), tensor.value)
            )

    def _is_lowest_of_data(self, pad_value: Use) -> bool:
        data = self._found.others(pad_value.node.input(0))
        return data is not None and self._limits[pad_value] >= data.low

    def _replace(self, uses: list[Use], values: Array) -> None:
        old = uses[0].node.input(uses[0].position)
        new = Tensor.constant(old.name, values, DType.FLOAT32)
        for node, position in uses:
            self._graph.set_input(node, position, new)
        before, after = (tensor.value.reshape(-1)[np.abs(old.value).argmax()] for tensor in (old, new))
        result = "the lowest quantized value" if after == _LOWEST_FLOAT else f"{after:.3g}"
        self._plan.repairs.append(
            f"cut the mask constant {old.name!r} from {before:.3g} to {result}, which masks as well"
        )


def _margin(node: Node) -> float | None:
    """How far below every other value this operator ignores one. None if it never does."""
    if has_trait(node, Trait.TAKES_LARGEST):
        return 1.0 if node.op == "ARG_MAX" else 0.0
    beta = 1.0 if node.op == "LOG_SOFTMAX" else node.options.get("beta", 0.0)
    if node.op not in ("SOFTMAX", "LOG_SOFTMAX") or beta <= 0:
        return None
    length = node.input(0).dimensions[-1]
    # Even a whole row of masked values then sums to less than half a step of an int8 softmax.
    margin = float(math.log(512 * (length if length > 0 else _ASSUMED_LENGTH)) / beta)
    return max(margin, _LOWEST_LOG) if node.op == "LOG_SOFTMAX" else margin
