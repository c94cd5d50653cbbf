"""Finds concatenations whose parts are too different in range to share one int8 scale."""

from collections.abc import Container

from quantizer._graph import Model, Node, Tensor, entry_points
from quantizer._notices import Notice
from quantizer._numerics import DType
from quantizer._ops import Trait, has_trait
from quantizer._planning.plan import Plan
from quantizer._reasons import Cause, Reason

# A part with fewer steps than this is lost, which is worth an operator above int8, or just coarse.
_LOST, _COARSE = 4, 16


def find_uneven_joins(model: Model, plan: Plan, staying_float: Container[Node]) -> dict[Node, Reason]:
    """The joins to keep above int8, with the operators that move their result on. Warns where none may be."""
    results = {tensor for entry in entry_points(model) for tensor in entry.graph.outputs}
    returned = {tensor for graph in model.graphs for tensor in graph.outputs}
    reasons: dict[Node, Reason] = {}
    for node in model.nodes():
        if (
            node.op not in ("CONCATENATION", "PACK")
            or plan.types.get(node) not in (DType.INT8, DType.UINT8)
            or (node in plan.requested and plan.requested[node][0].bits > 8)
            or not _narrow_parts(node, plan, _COARSE)
        ):
            continue
        region = with_movers(node, plan)
        tensors = [tensor for member in region for tensor in member.outputs]
        readers = [reader for tensor in tensors for reader in tensor.consumers]
        # If only int8 arithmetic reads the whole, the one scale would just come a step later.
        stays_apart = not returned.isdisjoint(tensors) or any(
            has_trait(reader, Trait.TAKES_PARTS) or reader not in plan.types or reader in staying_float
            for reader in readers
        )
        if not stays_apart:
            continue
        has_narrow_output = plan.settings.output_type.bits == 8 and not results.isdisjoint(tensors)
        parts = _narrow_parts(node, plan, _LOST)
        if not parts:
            plan.warnings += [
                Notice("concatenation-coarse", f"one int8 scale is coarse for {part}")
                for part in _narrow_parts(node, plan, _COARSE)
            ]
        elif has_narrow_output or plan.settings.widest.bits == 8:
            remedy = "a float32 or int16 output" if has_narrow_output else "a fallback of float or int16"
            plan.warnings += [
                Notice("concatenation-lost", f"one int8 scale destroys {part}; {remedy} would keep it")
                for part in parts
            ]
        else:
            reasons |= dict.fromkeys(region, Reason(Cause.UNEVEN_PARTS))
            plan.repairs.append(f"kept a {node.op} above int8, since one scale would destroy {parts[0]}")
    return reasons


def _narrow_parts(node: Node, plan: Plan, steps: int) -> list[str]:
    step, axis = plan.range_of(node.output).width / 255, node.options.get("axis", 0)
    parts, start = [], 0
    for tensor in node.present_inputs:
        stop = start + (1 if node.op == "PACK" else tensor.shape[axis])
        width = plan.range_of(tensor).width
        if not tensor.is_constant and 0 < width < steps * step:
            parts.append(
                f"the slice {start}:{stop} on axis {axis} of {node.name!r} "
                f"({tensor.name!r}, left with {int(width / step) + 1} of 256 quantized values)"
            )
        start = stop
    return parts


def with_movers(start: Node, plan: Plan) -> list[Node]:
    """A node, and the operators that only move its result on."""
    region = {start: None}
    pending: list[Tensor] = list(start.outputs)
    while pending:
        for reader in pending.pop().consumers:
            if has_trait(reader, Trait.MOVES_DATA) and reader in plan.types and reader not in region:
                region[reader] = None
                pending += reader.outputs
    return list(region)
