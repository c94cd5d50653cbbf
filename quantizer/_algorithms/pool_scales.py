"""Gives a wide average a scale of its own.

An AVERAGE_POOL_2D must keep the scale of its input, though averages span a small part of it.

    x[p] -> AVERAGE_POOL_2D[p]    =>    x[p] -> MEAN[q]                    over the whole image
                                        x[p] -> DEPTHWISE(1 / taps)[q]     or else
"""

import math
from dataclasses import replace

import numpy as np

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.candidate import Candidate, depthwise_node
from quantizer._algorithms.context import Context
from quantizer._graph import Node
from quantizer._numerics import Range
from quantizer._ops.window import SAME_PADDING, Window
from quantizer._passes.editing import integer_constant, replace_node
from quantizer._planning.support import target_refusal

_FEWEST_TAPS, _MOST_WEIGHTS = 9, 2**16


def free_pools(candidate: Candidate, context: Context) -> Applied:
    if not candidate.has("AVERAGE_POOL_2D"):
        return Applied(None)
    candidate, changed = candidate.copy(), False
    plan, skipped = candidate.solved(), {}
    for graph in candidate.model.graphs:
        for pool in filter(_is_wide_pool, graph.nodes):
            if pool not in plan.types or plan.types[pool].bits > 8:
                continue
            if plan.is_pinned(pool) or plan.is_pinned(pool.output):
                skipped[pool] = "the recipe has set it"
            elif (node := _replacement(pool)) is None:
                skipped[pool] = "it is padded, or too large for a convolution"
            elif target_refusal(node, plan.types[pool], plan):
                skipped[pool] = f"the target refuses a {node.op} in its place"
            else:
                replace_node(graph, pool, node)
                seen = plan.observed[pool.output]
                wider = Range(*(end * context.margin for end in seen.chosen))
                candidate.plan.observed[pool.output] = replace(seen, chosen=wider)
                changed = True
    return Applied(candidate if changed else None, skipped)


def _is_wide_pool(node: Node) -> bool:
    is_pool = node.op == "AVERAGE_POOL_2D" and len(node.input(0).shape) == 4
    return is_pool and node.options["filter_height"] * node.options["filter_width"] >= _FEWEST_TAPS


def _replacement(pool: Node) -> Node | None:
    source, options = pool.input(0), pool.options
    taps = options["filter_height"], options["filter_width"]
    is_whole = (
        source.dimensions[1:3] == taps and Window.of(pool, source.shape, taps).output_shape(1, 1) == (1,) * 4
    )
    if is_whole and not options.get("fused_activation_function"):
        axes = integer_constant(f"{pool.name}/axes", (1, 2))
        return Node("MEAN", (source, axes), pool.outputs, {"keep_dims": True})
    depth = source.dimensions[3]
    # At a border, a pool leaves the padding out of its count, which no convolution can.
    if options.get("padding") == SAME_PADDING or not 0 < math.prod(taps) * depth <= _MOST_WEIGHTS:
        return None
    kept = {key: options.get(key, 0) for key in ("stride_h", "stride_w", "fused_activation_function")}
    return depthwise_node(source, pool.output, np.full((1, *taps, depth), 1 / math.prod(taps)), 0, **kept)


POOL_SCALES = Algorithm("pool scales", free_pools)
