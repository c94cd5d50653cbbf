"""Finds the tensors that hold masked values, and the range of their other values.

It goes by the graph, so that a mask counts even if no sample had anything masked. Where samples did,
they have the last word: masked values lie far apart from all the others.
"""

import math
from typing import NamedTuple

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import DType, Range
from quantizer._numerics.statistics import MASK_MAGNITUDE
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._passes.editing import is_plain_float
from quantizer._planning.plan import Plan

_ZERO, _ONE = Range(0.0, 0.0), Range(1.0, 1.0)
_FAR_APART = 4


class Masked(NamedTuple):
    sign: int  # Of the masked values. Where it is +1, a subtraction has yet to turn them round.
    others: Range | None


class Switch(NamedTuple):
    """flags * huge, where a flag is zero or at least `on`."""

    position: int  # Of the constant.
    on: float


def scaled(span: Range, factors: Range) -> Range:
    products = np.outer(span, factors)
    return Range(float(products.min()), float(products.max()))


class MaskedTensors:
    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._plan, self._seen = plan, dict(plan.observed)  # As calibrated. The plan's will be cut.
        self.nodes = [node for node in graph.nodes if self._is_calibrated(node)]
        self.tensors: dict[Tensor, Masked] = {}
        self.sources: set[Tensor] = set()  # Masks that come ready made from a float operator.
        for tensor in graph.tensors:
            if tensor.producer is None and (found := self._given(tensor)):
                self.tensors[tensor] = found
        for node in (node for node in self.nodes if not node.bodies):
            if found := self._follow(node):
                self.tensors.update((t, found) for t in node.outputs if t.dtype is DType.FLOAT32)
            elif not definition_of(node).constraint and (found := self._given(node.output)):
                self.tensors[node.output] = found
                self.sources.add(node.output)

    def _is_calibrated(self, node: Node) -> bool:
        floats = [t for t in (*node.present_inputs, *node.outputs) if t.dtype is DType.FLOAT32]
        return bool(floats and node.outputs) and all(t.is_constant or t in self._seen for t in floats)

    def _given(self, tensor: Tensor) -> Masked | None:
        if is_plain_float(tensor) and tensor.value.min(initial=0) <= -MASK_MAGNITUDE:
            return Masked(-1, Range.of(tensor.value[tensor.value > -MASK_MAGNITUDE]))
        seen = self._seen.get(tensor)
        return Masked(-1, seen.ordinary) if seen and seen.ordinary and seen.mask_sign < 0 else None

    def others(self, tensor: Tensor) -> Range | None:
        if tensor in self.tensors:
            return self.tensors[tensor].others
        return self._plan.range_of(tensor) if tensor.is_constant else self._seen[tensor].extremes

    def union(self, node: Node) -> Range | None:
        """Of the other values of all data inputs."""
        union = _ZERO if node.op == "PAD" else None
        for span in filter(
            None, (self.others(node.input(at)) for at in definition_of(node).data_positions(node))
        ):
            union = span.union(union)
        return union

    def switch(self, node: Node) -> Switch | None:
        for position in (0, 1) if node.op == "MUL" else ():
            constant, seen = node.input(position), self._seen.get(node.output)
            if not is_plain_float(constant) or node.input(1 - position).is_constant or seen is None:
                continue
            factors = constant.value[constant.value != 0]
            if not factors.size or np.abs(factors).min() < MASK_MAGNITUDE or np.ptp(np.sign(factors)):
                continue
            weakest = float(factors[np.abs(factors).argmin()])
            if seen.mask_sign and seen.ordinary in (None, _ZERO):
                flags = self._seen[node.input(1 - position)].extremes.magnitude
                return Switch(
                    position,
                    math.copysign(min(seen.least_huge / abs(weakest), flags), seen.mask_sign * weakest),
                )
            if seen.with_fills == _ZERO:  # No sample had anything masked. Later ones will.
                is_subtracted = all(use.node.op == "SUB" and use.position == 1 for use in node.output.uses)
                return Switch(position, 1.0 if (weakest > 0) == is_subtracted else -1.0)
        return None

    def terms(self, node: Node) -> list[tuple[int, Range]]:
        """The output as a sum of inputs, each with the range of its factor. Empty if it is no such sum."""
        if node.options.get("fused_activation_function"):
            return []
        if node.op in ("ADD", "SUB"):
            return [(0, _ONE), (1, _ONE if node.op == "ADD" else Range(-1.0, -1.0))]
        for position in {"MUL": (0, 1), "DIV": (1,)}.get(node.op, ()):
            factors = None if node.input(position) in self.tensors else self.others(node.input(position))
            if factors and factors.low * factors.high > 0 and factors.magnitude < MASK_MAGNITUDE:
                return [
                    (1 - position, factors if node.op == "MUL" else Range(1 / factors.high, 1 / factors.low))
                ]
        return []

    def _follow(self, node: Node) -> Masked | None:
        seen = self._seen.get(node.output)
        if seen is None:
            return None
        if switch := self.switch(node):
            sign = int(np.sign(switch.on * np.sign(node.input(switch.position).value).sum()))
            return Masked(sign, None if seen.mask_sign and seen.ordinary is None else _ZERO)
        held = [tensor for tensor in node.present_inputs if tensor in self.tensors]
        if not held:
            return None
        if terms := self.terms(node):
            spans = [scaled(span, factors) for at, factors in terms if (span := self.others(node.input(at)))]
            signs = {
                self.tensors[t].sign * int(np.sign(f.low)) for at, f in terms if (t := node.input(at)) in held
            }
            # An offset that cancels against the data is no mask.
            was_masked = any(t.is_constant or self._seen[t].mask_sign for t in held)
            if len(signs) == 1 and len(spans) == len(terms):
                others = Range(*np.sum(spans, axis=0).tolist())
                # Scores may be huge themselves, as in e5, and then only the other term tells them apart.
                stands_apart = seen.with_fills.magnitude > _FAR_APART * max(others.magnitude, MASK_MAGNITUDE)
                if seen.mask_sign or stands_apart or not was_masked:
                    return Masked(signs.pop(), others)
        elif has_trait(node, Trait.MOVES_DATA) and node.op not in ("REDUCE_MIN", "TOPK_V2"):
            signs = {self.tensors[tensor].sign for tensor in held}
            if len(signs) == 1 and (seen.mask_sign or not has_trait(node, Trait.TAKES_LARGEST)):
                return Masked(signs.pop(), self.union(node))
        return None
