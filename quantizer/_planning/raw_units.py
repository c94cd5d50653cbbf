"""Finds the arithmetic that brings raw inputs to one scale, where quantizing in front of it would lose them.

    pressure near 1e5, current near 2e-3 -> SUB(means) -> MUL(1 / deviations) -> layers

The constants tell how much each step magnifies the rounding before it, so no range of a column is needed.
"""

import numpy as np

from quantizer._graph import Graph, Model, Node, Tensor
from quantizer._graph.interface import entry_graphs
from quantizer._notices import Notice
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, has_trait
from quantizer._passes.editing import is_plain_float
from quantizer._planning.plan import Plan, Settings
from quantizer._planning.support import refusal
from quantizer._reasons import Cause, Reason

_MOST_MAGNIFIED = 4  # Two of the eight bits.
_FEWEST_STEPS = 16  # With fewer across the range of the scaled values, a column is lost.
_COLUMNS_NAMED = 12


def find_raw_units(model: Model, plan: Plan) -> dict[Node, Reason]:
    """The operators to keep above int8. Warns where the type of the input or the fallback loses columns."""
    reasons: dict[Node, Reason] = {}
    for graph in entry_graphs(model):
        prefix = _Prefix(graph, plan)
        region = prefix.sensitive_nodes()
        if not region:
            continue
        settings = plan.settings
        widest = DType.FLOAT32 if _allows_float(settings) else settings.widest
        narrowest = min(settings.input_type, widest, key=lambda dtype: dtype.bits)
        if narrowest.bits > 8:
            reasons |= dict.fromkeys(region, Reason(Cause.RAW_UNITS))
        if narrowest is not DType.FLOAT32:
            flags = ["--input-type float32"] * (settings.input_type is not DType.FLOAT32)
            flags += ["--fallback float"] * (widest is not DType.FLOAT32)
            remedy = " with ".join(flags)
            plan.warnings += [
                Notice("raw-inputs-lost", f"one {narrowest} scale destroys {loss}; {remedy} would keep them")
                for loss in prefix.losses(region, narrowest)
            ]
    return reasons


def may_scale_in_float(node: Node, plan: Plan) -> bool:
    is_wanted = plan.settings.input_type is DType.FLOAT32 and _allows_float(plan.settings)
    return is_wanted and not refusal(node, DType.FLOAT32, plan)


def _allows_float(settings: Settings) -> bool:
    """An int16 fallback keeps operators on an accelerator, but a float input starts on the CPU anyway."""
    is_exception = settings.target.is_accelerator and settings.fallback is DType.INT16
    return settings.widest is DType.FLOAT32 or is_exception


class _Prefix:
    """The operators between the inputs and the first layers that move values, or shift and scale them."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self._plan = plan
        # For each tensor, the widest range before it, in its own units: a step there is 1/255 of this.
        self._coarsest = {t: self._width(t) for t in graph.inputs if t in plan.observed}
        self._nodes: list[Node] = []
        self._scalings: set[Node] = set()
        for node in graph.nodes:
            sources, results = _variables(node), [t for t in node.outputs if t in plan.observed]
            gains = _gains(node)
            if gains is not None or has_trait(node, Trait.MOVES_DATA):
                if not sources or not all(tensor in self._coarsest for tensor in sources):
                    continue
                before = max(map(self._coarsest.__getitem__, sources))
                if gains is not None:
                    before *= float(gains.max(initial=0))
                    self._scalings.add(node)
                self._coarsest |= {tensor: max(before, self._width(tensor)) for tensor in results}
                self._nodes.append(node)
            elif node.op == "CAST" and node.input(0) in graph.inputs:
                self._coarsest |= {tensor: self._width(tensor) for tensor in results}

    def _width(self, tensor: Tensor) -> float:
        return self._plan.observed[tensor].extremes.width

    def sensitive_nodes(self) -> list[Node]:
        """Each scaling whose result is coarse, with all that leads to it."""
        region: set[Node] = set()
        for node in reversed(self._nodes):
            is_coarse = (
                node in self._scalings
                and node.output in self._coarsest
                and (0 < _MOST_MAGNIFIED * self._width(node.output) < self._coarsest[node.output])
            )
            if is_coarse or any(reader in region for tensor in node.outputs for reader in tensor.consumers):
                region.add(node)
        return [node for node in self._nodes if node in region]

    def losses(self, region: list[Node], dtype: DType) -> list[str]:
        """For each input, the columns whose scaled values are left with only a few steps."""
        losses = []
        for last in region:
            if any(reader in region for tensor in last.outputs for reader in tensor.consumers):
                continue
            gains, source = np.ones(()), last.output
            is_moved = False  # Then the constants' columns are not those of the input.
            while (node := source.producer) and node in region:
                own = _gains(node)
                is_moved |= own is None
                gains = gains if own is None else gains.max() * own if is_moved else gains * own
                source = max(_variables(node), key=self._coarsest.__getitem__)
            step = self._width(source) / 2**dtype.bits
            is_lost = gains * step * _FEWEST_STEPS > self._width(last.output)
            if is_lost.any():
                losses.append(f"{_columns(is_lost, is_moved)} of the input {source.name!r}")
        return list(dict.fromkeys(losses))


def _columns(is_lost: Array, is_moved: bool) -> str:
    if is_moved or is_lost.size == 1:
        return "values"
    lost = np.flatnonzero(is_lost.squeeze()).tolist()
    more = f" and {len(lost) - _COLUMNS_NAMED} more" * (len(lost) > _COLUMNS_NAMED)
    return f"the columns {', '.join(map(str, lost[:_COLUMNS_NAMED]))}{more}"


def _variables(node: Node) -> list[Tensor]:
    return [t for t in node.present_inputs if t.dtype is DType.FLOAT32 and not t.is_constant]


def _gains(node: Node) -> Array | None:
    """By how much arithmetic with a constant multiplies an error in its input. None for other operators."""
    if node.op not in ("ADD", "SUB", "MUL", "DIV") or len(_variables(node)) != 1:
        return None
    constant = next((tensor for tensor in node.present_inputs if is_plain_float(tensor)), None)
    if constant is None or (node.op == "DIV" and constant is node.input(0)):
        return None
    if node.op in ("ADD", "SUB"):
        return np.ones(())
    sizes = np.abs(constant.value.astype(np.float64))
    return np.asarray(sizes if node.op == "MUL" else 1 / np.maximum(sizes, 1e-30))
