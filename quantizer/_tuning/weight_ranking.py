"""The ranking of a weight scheme: layers get 8-bit or float weights, by noise removed for each added bit."""

import math
from dataclasses import replace

from quantizer._graph import Model, Node, Use
from quantizer._numerics import DType
from quantizer._planning import Plan
from quantizer._tuning.effects import Effects
from quantizer._tuning.precision_ranking import Types, rank_precisions


def rank_weight_precisions(model: Model, plan: Plan, effects: Effects) -> list[Types]:
    """`plan` is solved. On the last rung no weight is compressed."""
    steps: list[tuple[float, Node, str]] = []
    for node in model.nodes():
        reads = [
            (t, plan.reads.get(Use(node, at))) for at, t in enumerate(node.inputs) if t and t.is_constant
        ]
        found = [(math.prod(tensor.shape), read.params.dtype.bits) for tensor, read in reads if read]
        if not found or plan.is_pinned(node) or node in plan.types:
            continue
        (size, bits), noise = max(found), effects.weights.get(node, 0.0)
        if bits < 8 and "w8" in plan.settings.target.schemes:
            # A layer that multiplies in integers would be slower with `w8`.
            is_hybrid = Use(node, 1) not in plan.dequantized and "dynamic" in plan.settings.target.schemes
            steps.append((noise / (size * (8 - bits)), node, "dynamic" if is_hybrid else "w8"))
            noise, bits = noise / 4 ** (8 - bits), 8
        steps.append((noise / (size * (32 - bits)), node, str(DType.FLOAT32)))
    rungs: list[Types] = []
    for _, node, name in sorted(steps, key=lambda step: -step[0]):
        rungs.append((rungs[-1] if rungs else {}) | {node: name})
    return rungs


def rank_from_int4(model: Model, plan: Plan, effects: Effects) -> list[Types]:
    """For w4a8. Layers first get int8 weights, which cost no time, and only then wider activations."""
    narrow = [node for node, chosen in plan.weights.items() if chosen.dtype is DType.INT4]
    narrow = [node for node in narrow if node in plan.types and not plan.is_pinned(node)]
    narrow.sort(key=lambda node: -effects.weights.get(node, 0.0) / math.prod(node.input(1).shape))
    rungs = [dict.fromkeys(narrow[: at + 1], "int8") for at in range(len(narrow))]
    left = {node: noise / 4**4 if node in narrow else noise for node, noise in effects.weights.items()}
    wider = rank_precisions(model, plan, replace(effects, weights=left))
    return [*rungs, *(dict.fromkeys(narrow, "int8") | rung for rung in wider)]
