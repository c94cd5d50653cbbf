"""Choices that are made for XNNPACK's sake, since what it does not take is slow and splits the graph."""

import math
from collections.abc import Iterable

from quantizer._graph import Model, Node, Tensor
from quantizer._graph.interface import entry_graphs
from quantizer._numerics import DType
from quantizer._ops import Constraint, definition_of
from quantizer._planning.concatenations import with_movers
from quantizer._planning.plan import Plan
from quantizer._targets.xnnpack import is_faster_in_float

_WORTH_CONVERTING = 2**14  # Values in all. With fewer, the slow kernels cost under a tenth of a millisecond.


def faster_in_float(model: Model, plan: Plan) -> list[Node]:
    """Whoever asks for integer outputs, or forbids float, wants the integer kernels."""
    settings = plan.settings
    allows_float = settings.widest is settings.output_type is DType.FLOAT32
    if not (settings.target.uses_xnnpack and allows_float and settings.scheme.activations is DType.INT8):
        return []
    slow = [
        node
        for node in filter(is_faster_in_float, plan.types)
        if not any(map(plan.is_pinned, (node.input(0), node.output)))
    ]
    if _values(plan.types) < _WORTH_CONVERTING:
        return []
    is_worth_it = _values(slow) >= _WORTH_CONVERTING
    outputs = {tensor for graph in entry_graphs(model) for tensor in graph.outputs}
    return [each for node in slow for each in _last_steps(node, plan, outputs) or [node] * is_worth_it]


def _values(nodes: Iterable[Node]) -> int:
    return sum(math.prod(tensor.shape) for node in nodes for tensor in node.outputs)


def _last_steps(node: Node, plan: Plan, outputs: set[Tensor]) -> list[Node]:
    """For a SOFTMAX that ends the model. The DEQUANTIZE only moves in front of it, so this costs nothing."""
    steps = with_movers(node, plan)
    leaves = all(reader in steps for each in steps for t in each.outputs for reader in t.consumers)
    is_alone = all(len(definition_of(each).data_positions(each)) == 1 for each in steps[1:])
    return steps if node.op == "SOFTMAX" and leaves and is_alone and steps[-1].output in outputs else []


def wanted_symmetric(plan: Plan) -> set[Tensor]:
    """The right side of an int8 BATCH_MATMUL, back to where its parameters are chosen."""
    if not plan.settings.target.uses_xnnpack:
        return set()
    products = (
        node for node, dtype in plan.types.items() if (node.op, dtype) == ("BATCH_MATMUL", DType.INT8)
    )
    found, pending = set(), [node.input(1) for node in products]
    while pending:
        found.add(tensor := pending.pop())
        if (node := tensor.producer) in plan.types and definition_of(node).constraint is Constraint.TIED:
            pending += {node.input(at) for at in definition_of(node).data_positions(node)} - found
    return found
