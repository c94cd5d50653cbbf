"""Takes the mean out of the keys and values of attention, through the biases alone.

What all keys share adds the same to a whole row of scores, which SOFTMAX ignores, but it can be ten times
their spread. What all values share comes out unchanged, since a row of probabilities adds up to 1. Rounded
ones do not, so it is better added behind the product.

    DENSE(b) -> keys                                    =>    DENSE(b - mean) -> keys
    DENSE(b) -> values -> PRODUCT -> DENSE(W, c)        =>    DENSE(b - mean) -> ... -> DENSE(W, c + W * mean)
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.analysis.new_ranges import measure_ranges
from quantizer._algorithms.analysis.visibility import keeps_channels
from quantizer._algorithms.candidate import Candidate, set_constant
from quantizer._algorithms.context import Context
from quantizer._graph import Graph, Node, Tensor
from quantizer._interpreter.floats import (
    Values,
    by_graph,
    is_activation,
    sketch,
    step_of,
    trace_each,
    variables,
)
from quantizer._numerics import Array
from quantizer._ops import Trait, has_trait
from quantizer._passes.editing import is_plain_float
from quantizer._planning import Plan

_MOVES = Trait.LAYOUT | Trait.TAKES_PARTS


class _Offset(NamedTuple):
    """Channels of a layer that may be shifted."""

    channels: Array
    behind: list[Tensor]  # From the product on, the tensors that change.
    layer: Node | None = None  # It has to make up for the shift.
    features: Array | None = None  # The channel behind each input of that layer.


def centre_attention(candidate: Candidate, context: Context) -> Applied:
    if not (candidate.has("SOFTMAX") and candidate.has("BATCH_MATMUL")):
        return Applied(None)
    candidate, changed = candidate.copy(), False
    plan = candidate.solved()
    for graph, samples in by_graph(candidate.model, context.samples).items():
        spreads = {node: _spread(node) for node in graph.nodes if _has_free_bias(node, plan)}
        spreads = {node: moved for node, moved in spreads.items() if any(map(_is_multiplied, moved))}
        if not spreads:
            continue
        values = sketch(candidate.model, graph, samples[0])
        found = {node: each for node in spreads if (each := _offsets(graph, spreads[node], values, plan))}
        means = {node.output: np.zeros(node.input(1).shape[0]) for node in found}
        for tensor, array in trace_each(candidate.model, samples, means):
            means[tensor] += array.reshape(-1, array.shape[-1]).mean(0) / len(samples)
        touched: list[Tensor] = []
        for node, offsets in found.items():
            for offset in offsets if np.isfinite(means[node.output]).all() else ():
                _shift(graph, node, offset, means[node.output])
                touched += [*spreads[node], *offset.behind]
        measure_ranges(candidate, graph, touched, replace(context, samples=samples))
        changed |= bool(touched)
    return Applied(candidate if changed else None)


def _has_free_bias(node: Node, plan: Plan) -> bool:
    if node.op != "FULLY_CONNECTED" or node not in plan.types or not is_activation(node.input(0)):
        return False
    return all(map(is_plain_float, node.present_inputs[1:]))


def _is_multiplied(tensor: Tensor) -> bool:
    return any(node.op == "BATCH_MATMUL" and position == 1 for node, position in tensor.uses)


def _scales(node: Node) -> bool:
    constants = [tensor for tensor in node.present_inputs if is_plain_float(tensor)]
    return node.op == "MUL" and _is_linear(node) and [tensor.value.size for tensor in constants] == [1]


def _is_linear(node: Node) -> bool:
    return not node.options.get("fused_activation_function")


def _passes_on(node: Node) -> bool:
    return (has_trait(node, _MOVES) and sum(map(is_activation, variables(node))) == 1) or _scales(node)


def _spread(layer: Node) -> list[Tensor]:
    """The tensors that hold its result, or parts of it. One layer may give queries, keys and values."""
    tensors = [layer.output] * _is_linear(layer)
    for tensor in tensors:  # It grows while it is walked.
        tensors += [t for node in tensor.consumers if _passes_on(node) for t in node.outputs]
    return tensors


def _moved(node: Node, numbers: Array, values: Values) -> list[Array]:
    """The operator itself shows where the channels' numbers go."""
    if _scales(node):
        return [numbers.reshape(values[node.output].shape)]
    return list(step_of(node)([numbers if is_activation(t) else values[t] for t in variables(node)]))


def _offsets(graph: Graph, spread: list[Tensor], values: Values, plan: Plan) -> list[_Offset]:
    if any(tensor in graph.outputs or tensor not in values for tensor in spread):
        return []
    numbers = {spread[0]: _numbered(values[spread[0]])}
    is_scaled = {spread[0]: False}
    for tensor in spread[1:]:
        node = tensor.producer
        assert node
        (source,) = filter(is_activation, variables(node))
        numbers[tensor] = _moved(node, numbers[source], values)[node.outputs.index(tensor)]
        is_scaled[tensor] = is_scaled[source] or _scales(node)
    ends = {use: numbers[t] for t in spread for use in t.uses if not _passes_on(use.node)}
    ends = {use: each for use, each in ends.items() if not has_trait(use.node, Trait.READS_SHAPE)}
    readers = np.bincount(np.concatenate([np.unique(each) for each in ends.values()]).astype(np.intp))

    offsets = []
    for use, each in ends.items():
        product = use.node
        if use.position != 1 or product.op != "BATCH_MATMUL" or product not in plan.types:
            continue
        right = each.swapaxes(-1, -2) if product.options.get("adj_y") else each
        offset = _of_keys(graph, product, right)
        if not (offset or is_scaled[product.input(1)]):
            offset = _of_values(graph, product, right, values, plan)
        is_own = offset and (readers[offset.channels] == 1).all()
        if offset and is_own and not any(map(plan.is_pinned, (*spread, *offset.behind))):
            offsets.append(offset)
    return offsets


def _numbered(values: Array) -> Array:
    return np.broadcast_to(np.arange(values.shape[-1]), values.shape).astype(np.float32, "C")


def _only_reader(graph: Graph, tensor: Tensor) -> Node | None:
    readers = [use.node for use in tensor.uses if not has_trait(use.node, Trait.READS_SHAPE)]
    return readers[0] if len(readers) == 1 and tensor not in graph.outputs else None


def _of_keys(graph: Graph, product: Node, numbers: Array) -> _Offset | None:
    """A mask may be added on the way to the SOFTMAX."""
    behind = [product.output]
    while (node := _only_reader(graph, behind[-1])) and (
        keeps_channels(node) or _scales(node) or (node.op == "ADD" and _is_linear(node))
    ):
        behind.append(node.output)
    is_ignored = (
        node and node.op == "SOFTMAX" and numbers.shape[-1] > 1 and (numbers == numbers[..., :1]).all()
    )
    return _Offset(np.unique(numbers).astype(np.intp), behind) if is_ignored else None


def _of_values(graph: Graph, product: Node, numbers: Array, values: Values, plan: Plan) -> _Offset | None:
    before = product.input(0).producer
    while before and keeps_channels(before):
        before = before.input(0).producer
    is_mean = before and before.op == "SOFTMAX" and not product.options.get("adj_x")
    if not is_mean or numbers.shape[-2] == 1 or (numbers != numbers[..., :1, :]).any():
        return None
    behind = [product.output]
    numbers = np.broadcast_to(numbers[..., :1, :], values[product.output].shape).copy()
    while (node := _only_reader(graph, behind[-1])) and has_trait(node, Trait.LAYOUT):
        (numbers,) = _moved(node, numbers, values)
        behind.append(node.output)
    if node is None or not _has_free_bias(node, plan):
        return None
    rows = numbers.reshape(-1, node.input(1).shape[1]).astype(np.intp)
    return _Offset(np.unique(rows), behind, node, rows[0]) if (rows == rows[0]).all() else None


def _shift(graph: Graph, layer: Node, offset: _Offset, means: Array) -> None:
    shift = np.zeros_like(means)
    shift[offset.channels] = means[offset.channels]
    _add_to_bias(graph, layer, -shift)
    if offset.layer:
        _add_to_bias(graph, offset.layer, offset.layer.input(1).value @ shift[offset.features])


def _add_to_bias(graph: Graph, layer: Node, change: Array) -> None:
    bias = layer.optional_input(2)
    set_constant(graph, layer, 2, change + (bias.value.ravel() if bias else 0))


ATTENTION_CENTRING = Algorithm("centred attention", centre_attention)
