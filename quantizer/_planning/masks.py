"""Cuts huge constants that only feed a softmax or a maximum down to values that do the same.

    scores + (1 - mask) * -1e9 -> SOFTMAX    =>    scores + (1 - mask) * -25 -> SOFTMAX

A forward walk finds the tensors that hold masked values, and the range of their other values.
A backward walk finds how far down a masked value has to be for every reader to ignore it.
"""

import math
from typing import NamedTuple

import numpy as np

from quantizer._graph import Graph, Model, Node, Tensor, Use
from quantizer._numerics import DType, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops import definition_of
from quantizer._passes.editing import is_plain_float
from quantizer._passes.families import MASK_MAGNITUDE, MOVEMENT
from quantizer._planning.plan import Plan

_MAXIMA = ("MAX_POOL_2D", "REDUCE_MAX", "MAXIMUM", "ARG_MAX")
_LOWEST_FLOAT = float(np.finfo(np.float32).min)
_ZERO = Range(0.0, 0.0)
_ASSUMED_LENGTH = 4096  # Of a softmax over an axis whose size varies.


class _Masked(NamedTuple):
    sign: int  # Of the masked values. Where it is +1, a subtraction has yet to turn them round.
    others: Range | None


def cut_masks(model: Model, plan: Plan) -> None:
    """Edits constants of the float model, and the ranges in the plan."""
    for graph in model.graphs:
        _MaskCutter(graph, plan).run()


def _scaled(span: Range, factor: float) -> Range:
    return Range(*sorted((span.low * factor, span.high * factor)))


def _scalar(tensor: Tensor) -> float | None:
    return float(tensor.value.item()) if is_plain_float(tensor) and math.prod(tensor.shape) == 1 else None


class _MaskCutter:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._graph, self._plan = graph, plan
        self._masked: dict[Tensor, _Masked] = {}
        self._limits: dict[Use, float] = {}  # What a masked value must reach, at the least, for one reader.

    def run(self) -> None:
        nodes = [node for node in self._graph.nodes if self._is_calibrated(node)]
        for tensor in self._graph.tensors:
            if tensor.producer is None and (source := self._source(tensor)):
                self._masked[tensor] = source
        for node in nodes:
            if found := self._follow(node):
                self._masked.update((t, found) for t in node.outputs if t.dtype is DType.FLOAT32)
        for node in reversed(nodes):
            self._set_limits(node)
        for tensor in [tensor for tensor in self._masked if tensor.producer is None]:
            self._cut_source(tensor)

    def _is_calibrated(self, node: Node) -> bool:
        floats = [t for t in (*node.present_inputs, *node.outputs) if t.dtype is DType.FLOAT32]
        return bool(floats and node.outputs) and all(
            t.is_constant or t in self._plan.observed for t in floats
        )

    def _source(self, tensor: Tensor) -> _Masked | None:
        if is_plain_float(tensor) and tensor.value.min(initial=0) <= -MASK_MAGNITUDE:
            return _Masked(-1, Range.of(tensor.value[tensor.value > -MASK_MAGNITUDE]))
        seen = self._plan.observed.get(tensor)
        # An additive mask that the caller passes in.
        return (
            _Masked(-1, _ZERO)
            if seen and seen.with_fills.low <= -MASK_MAGNITUDE and seen.extremes.high == 0
            else None
        )

    def _others(self, tensor: Tensor) -> Range | None:
        if tensor in self._masked:
            return self._masked[tensor].others
        return self._plan.range_of(tensor) if tensor.is_constant else self._plan.observed[tensor].extremes

    def _switch(self, node: Node) -> tuple[int, int] | None:
        """For (0 or 1) * huge and (0 or -1) * huge: the position of the constant, and that 1 or -1."""
        for position in (0, 1) if node.op == "MUL" else ():
            factor, seen = _scalar(node.input(position)), self._plan.observed.get(node.input(1 - position))
            if factor is None or abs(factor) < MASK_MAGNITUDE or seen is None:
                continue
            if seen.with_fills in ((0, 1), (-1, 0)):
                return position, int(sum(seen.with_fills))
            if seen.with_fills == (0, 0):  # No sample had anything masked. Later ones will.
                is_subtracted = all(use.node.op == "SUB" and use.position == 1 for use in node.output.uses)
                return position, 1 if (factor > 0) == is_subtracted else -1
        return None

    def _terms(self, node: Node) -> list[tuple[int, float]]:
        """The output as a sum of (input position, factor). Empty if it is no such sum."""
        if node.options.get("fused_activation_function"):
            return []
        if node.op in ("ADD", "SUB"):
            return [(0, 1.0), (1, 1.0 if node.op == "ADD" else -1.0)]
        for position in {"MUL": (0, 1), "DIV": (1,)}.get(node.op, ()):
            if (factor := _scalar(node.input(position))) and abs(factor) < MASK_MAGNITUDE:
                return [(1 - position, factor if node.op == "MUL" else 1 / factor)]
        return []

    def _follow(self, node: Node) -> _Masked | None:
        if switch := self._switch(node):
            return _Masked(switch[1] * int(np.sign(node.input(switch[0]).value.item())), _ZERO)
        if not any(tensor in self._masked for tensor in node.present_inputs):
            return None
        if terms := self._terms(node):
            spans = [
                span and _scaled(span, factor)
                for at, factor in terms
                for span in [self._others(node.input(at))]
            ]
            signs = {
                self._masked[t].sign * int(np.sign(f))
                for at, f in terms
                if (t := node.input(at)) in self._masked
            }
            if len(signs) == 1 and all(spans):
                return _Masked(signs.pop(), Range(*np.sum([span for span in spans if span], axis=0).tolist()))
        elif node.op in MOVEMENT and node.op not in ("MINIMUM", "REDUCE_MIN", "TOPK_V2"):
            sources = [node.input(position) for position in definition_of(node).data_positions(node)]
            signs = {self._masked[tensor].sign for tensor in sources if tensor in self._masked}
            is_absorbed = (
                node.op in _MAXIMA and self._plan.observed[node.output].with_fills.low > -MASK_MAGNITUDE
            )
            if len(signs) == 1 and not is_absorbed:
                return _Masked(signs.pop(), self._union(sources, with_zero=node.op == "PAD"))
        return None

    def _union(self, tensors: list[Tensor], *, with_zero: bool = False) -> Range | None:
        union = _ZERO if with_zero else None
        for span in filter(None, map(self._others, tensors)):
            union = span.union(union)
        return union

    def _limit_of(self, tensor: Tensor) -> float | None:
        """None unless every reader ignores the masked values."""
        limits = [self._limits.get(use) for use in tensor.uses if use.node.op != "SHAPE"]
        if not limits or None in limits or tensor in self._graph.outputs:
            return None
        return self._furthest(tensor, [limit for limit in limits if limit is not None])

    def _furthest(self, tensor: Tensor, limits: list[float]) -> float:
        return min(limits) if self._masked[tensor].sign < 0 else max(limits)

    def _set_limits(self, node: Node) -> None:
        uses = [Use(node, at) for at, tensor in enumerate(node.inputs) if tensor in self._masked]
        if node.output not in self._masked:
            sources = [node.input(position) for position in definition_of(node).data_positions(node)]
            others = (
                self._union([tensor for tensor in sources if tensor.dtype is DType.FLOAT32]) if uses else None
            )
            if others and (margin := _margin(node)) is not None:
                self._limits |= {
                    use: others.low - margin
                    for use in uses
                    if self._masked[node.input(use.position)].sign < 0
                }
            return
        outputs = [tensor for tensor in node.outputs if tensor in self._masked]
        limits = [limit for tensor in outputs if (limit := self._limit_of(tensor)) is not None]
        if len(limits) < len(outputs):
            return
        limit = self._furthest(node.output, limits)
        for tensor in outputs:
            self._set_range(tensor, limit)

        if switch := self._switch(node):
            position, on = switch
            self._plan.observed[node.input(1 - position)] = Observed.spanning(Range(min(on, 0), max(on, 0)))
            self._replace([Use(node, position)], np.full(node.input(position).shape, limit * on), limit)
        elif terms := self._terms(node):
            for position, factor in terms:
                # The other term may pull a masked value back up, by as much as it has to give.
                rest = [
                    _scaled(span, f)
                    for at, f in terms
                    if at != position and (span := self._others(node.input(at)))
                ]
                pull = sum(span.high if self._masked[node.output].sign < 0 else span.low for span in rest)
                self._limits[Use(node, position)] = (limit - pull) / factor
        else:
            self._limits |= dict.fromkeys(uses, limit)

    def _set_range(self, tensor: Tensor, limit: float) -> None:
        """Masked values that go beyond the limit saturate, which does no harm."""
        self._plan.observed[tensor] = Observed.spanning(
            Range(limit, limit).union(self._masked[tensor].others)
        )

    def _cut_source(self, tensor: Tensor) -> None:
        if not tensor.is_constant:
            if (limit := self._limit_of(tensor)) is not None:
                self._set_range(tensor, limit)
                self._plan.repairs.append(
                    f"cut the range of the mask {tensor.name!r} to {limit:.3g}, which masks as well"
                )
            return
        uses = [use for use in tensor.uses if use in self._limits]
        # In front of a maximum, padding only has to be the lowest code, whatever the input's parameters are.
        pads = [
            u
            for u in uses
            if u.node.op == "PADV2" and self._limits[u] >= (self._others(u.node.input(0)) or _ZERO).low
        ]
        if pads:
            self._replace(pads, np.full(tensor.shape, _LOWEST_FLOAT), None)
        if rest := [use for use in uses if use not in pads]:
            limit = min(self._limits[use] for use in rest)
            self._replace(rest, np.where(tensor.value <= -MASK_MAGNITUDE, limit, tensor.value), limit)

    def _replace(self, uses: list[Use], values: np.ndarray, limit: float | None) -> None:
        old = uses[0].node.input(uses[0].position)
        new = Tensor.constant(old.name, values, DType.FLOAT32)
        for node, position in uses:
            self._graph.set_input(node, position, new)
        worst = old.value.reshape(-1)[np.abs(old.value).argmax()]
        result = "the lowest code" if limit is None else f"{math.copysign(limit, worst):.3g}"
        self._plan.repairs.append(
            f"cut the mask constant {old.name!r} from {worst:.3g} to {result}, which masks as well"
        )


def _margin(node: Node) -> float | None:
    """How far below every other value this operator ignores one. None if it never does."""
    if node.op in _MAXIMA:
        return 0.0 if node.op != "ARG_MAX" else 1.0
    beta = node.options.get("beta", 0.0)
    if node.op != "SOFTMAX" or beta <= 0:
        return None
    length = node.input(0).dimensions[-1]
    # Even a whole row of masked values then sums to less than half a step of an int8 softmax.
    return float(math.log(512 * (length if length > 0 else _ASSUMED_LENGTH)) / beta)
