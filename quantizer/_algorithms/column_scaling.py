"""Brings the columns of a model's input or output to one range, where they are in different units.

The float operators at the edge undo what the layer's weights take on.

    x -> DENSE(W, b)          =>    x -> SUB(m) -> MUL(1 / s) -> DENSE(W * s, b + W m)
    DENSE(W, b) -> y          =>    DENSE(W / s, (b - m) / s) -> MUL(s) -> ADD(m) -> y
"""

from collections.abc import Sequence

import numpy as np

from quantizer._algorithms.analysis.channels import absorbs_factors
from quantizer._algorithms.analysis.visibility import keeps_channels
from quantizer._algorithms.candidate import Candidate, set_constant
from quantizer._data import Sample
from quantizer._graph import Graph, Node, Tensor
from quantizer._graph.node import tensors_of
from quantizer._interpreter.floats import by_graph, is_activation, trace
from quantizer._numerics import Array, DType, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops.integer import fused_activation
from quantizer._planning import Plan
from quantizer._planning.support import refusal

_REASON = "it brings columns in different units to one range"
_UNEVEN = 8.0  # The tensor's range over that of its narrowest column.
_ROOM = 1.5  # For values that the samples did not show. Each column has had only one chance in each.


def scale_columns(candidate: Candidate, samples: Sequence[Sample]) -> Candidate | None:
    settings = candidate.plan.settings
    if settings.widest is not DType.FLOAT32:
        return None
    candidate, changed = candidate.copy(), False
    solved, private = candidate.solved(), candidate.private_constants()

    def takes_factors(node: Node | None) -> bool:
        if node is None or solved.is_pinned(node) or any(map(solved.is_pinned, tensors_of([node]))):
            return False
        return node in solved.types and absorbs_factors(node, private, is_wide=False)

    for graph, own in by_graph(candidate.model, samples).items():
        inputs = [
            tensor
            for tensor in filter(is_activation, graph.inputs)
            if settings.input_type is DType.FLOAT32
            and tensor not in graph.outputs
            and tensor.consumers
            and all(takes_factors(node) and _reads_columns(node, tensor) for node in tensor.consumers)
        ]
        outputs = {
            tensor: chain
            for tensor in filter(is_activation, graph.outputs)
            if settings.output_type is DType.FLOAT32
            and not (tensor.consumers or solved.is_pinned(tensor))
            and takes_factors((chain := _producers(graph, tensor))[0])
        }
        traced = list(trace(candidate.model, own, [*inputs, *outputs]))
        for tensor in (*inputs, *outputs):
            if ends := _uneven_columns(
                [values[tensor] for values in traced], candidate.plan.range_of(tensor)
            ):
                if tensor in outputs:
                    changed |= _scale_output(graph, outputs[tensor], *ends, candidate.plan)
                else:
                    changed |= _scale_input(graph, tensor, *ends, candidate.plan)
    return candidate if changed else None


def _reads_columns(node: Node, tensor: Tensor) -> bool:
    """A convolution's padding stands for zero, which an offset would move."""
    is_pointwise = node.op == "CONV_2D" and node.input(1).shape[1:] == (1, 1, tensor.shape[-1])
    return is_pointwise or (node.op == "FULLY_CONNECTED" and node.input(1).shape[-1:] == tensor.shape[-1:])


def _producers(graph: Graph, tensor: Tensor) -> list[Node | None]:
    """The operator that computes an output, and the reshapes behind it."""
    chain = [tensor.producer]
    while (node := chain[0]) and keeps_channels(node) and graph.consumer_count(node.input(0)) == 1:
        chain.insert(0, node.input(0).producer)
    return chain


def _uneven_columns(arrays: list[Array], span: Range) -> tuple[Array, Array] | None:
    """Each column's lowest and highest value."""
    if not all(array.ndim and array.size for array in arrays):
        return None
    rows = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays]).astype(np.float64)
    low, high = rows.min(0), rows.max(0)
    widths = (high - low)[high > low]
    return (
        (low, high)
        if np.isfinite(rows).all() and widths.size and _UNEVEN * widths.min() < span.width
        else None
    )


def _half_widths(low: Array, high: Array) -> Array:
    return np.where(high > low, (high - low) / 2, np.maximum(np.abs(high), 1e-20))


def _scale_input(graph: Graph, source: Tensor, low: Array, high: Array, plan: Plan) -> bool:
    middle, scale, layers = (low + high) / 2, _half_widths(low, high), source.consumers
    centred, scaled = (source.clone(name=f"{source.name}/{step}") for step in ("centred", "scaled"))
    steps = [
        _with_constant("SUB", source, middle, centred),
        _with_constant("MUL", centred, 1 / scale, scaled),
    ]
    if not _add_in_float(graph, steps, None, plan):
        return False
    for layer in layers:
        weights, bias = layer.input(1).value.astype(np.float64), layer.optional_input(2)
        graph.set_input(layer, 0, scaled)
        set_constant(graph, layer, 1, weights * scale)
        set_constant(graph, layer, 2, (weights @ middle).ravel() + (bias.value.ravel() if bias else 0))
        layer.version = None
    plan.observed[centred] = Observed.spanning(Range(-scale.max(), scale.max()))
    plan.observed[scaled] = Observed.spanning(Range(-_ROOM, _ROOM))
    return True


def _scale_output(graph: Graph, chain: list[Node | None], low: Array, high: Array, plan: Plan) -> bool:
    nodes = list(filter(None, chain))
    layer, output, activation = nodes[0], nodes[-1].output, fused_activation(nodes[0])
    if activation is None or activation.bounds.high < np.inf:
        return False
    # A RELU lets a factor pass, and no offset. Columns around zero need none.
    is_centred = not activation and bool((2 * (high - low) < np.maximum(-low, high)).any())
    middle = (low + high) / 2 * is_centred
    scale = _half_widths(low, high) if is_centred else np.maximum(np.maximum(-low, high), 1e-20)
    scaled, centred = (output.clone(name=f"{output.name}/{step}") for step in ("scaled", "centred"))
    steps = [_with_constant("MUL", scaled, scale, centred if is_centred else output)]
    steps += [_with_constant("ADD", centred, middle, output)] if is_centred else []
    if not _add_in_float(graph, steps, nodes[-1], plan):
        return False
    graph.rewire(nodes[-1], outputs=[scaled])
    weights, bias = layer.input(1).value, layer.optional_input(2)
    along = (-1,) if layer.op == "DEPTHWISE_CONV_2D" else (-1, *[1] * (weights.ndim - 1))
    set_constant(graph, layer, 1, weights / scale.reshape(along))
    set_constant(graph, layer, 2, ((bias.value.ravel() if bias else 0) - middle) / scale)
    layer.version = None
    span = Range(
        float(((low - middle) / scale).min()) * _ROOM, float(((high - middle) / scale).max()) * _ROOM
    )
    plan.observed |= {node.output: Observed.spanning(span) for node in nodes}
    plan.observed[centred] = Observed.spanning(Range(-scale.max(), scale.max()))
    return True


def _with_constant(op: str, source: Tensor, values: Array, target: Tensor) -> Node:
    constant = Tensor.constant(f"{target.name}/{op.lower()}", values, DType.FLOAT32)
    return Node(op, (source, constant), (target,), {"fused_activation_function": 0})


def _add_in_float(graph: Graph, steps: list[Node], anchor: Node | None, plan: Plan) -> bool:
    if any(refusal(step, DType.FLOAT32, plan) for step in steps):
        return False
    for step in steps:
        anchor = graph.add_after(step, anchor)
        plan.requested[step] = DType.FLOAT32, _REASON
    return True
