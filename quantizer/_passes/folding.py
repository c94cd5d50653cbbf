"""Constant folding.

constant -> op -> consumer    =>    constant' -> consumer
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import Buffer, Graph, Mark, Node
from quantizer._numerics import Array, QParams, Shape
from quantizer._ops import Trait, has_trait
from quantizer._passes.dequantization import is_pure

# Computes the outputs of a node whose inputs are all constant. Raises ModelError if it cannot.
Evaluate = Callable[[Node], Sequence[Array]]

# Elements that a fold may add to the file. The operator's own tables take about as much room.
_SLACK = 64


def fold_constants(graph: Graph, evaluate: Evaluate, *, may_copy_shared: bool = False) -> bool:
    changed = False
    for node in graph.nodes:
        if not _is_foldable(graph, node):
            continue
        budget = _SLACK + sum(
            math.prod(tensor.shape)
            for tensor in set(node.present_inputs)
            if may_copy_shared or has_trait(node, Trait.RESHAPES) or graph.consumer_count(tensor) == 1
        )
        if sum(math.prod(tensor.shape) for tensor in node.outputs) > budget:
            continue
        try:
            values = evaluate(node)
        except ModelError:
            continue  # It is left to the runtime that the model is meant for.
        if sum(value.size for value in values) <= budget:  # The stored shapes may be placeholders.
            changed |= _replace_by(graph, node, values)
    return changed


def _is_foldable(graph: Graph, node: Node) -> bool:
    inputs = node.present_inputs
    return (
        bool(inputs)
        and all(tensor.is_constant and not tensor.sparsity and not tensor.scale_tensors for tensor in inputs)
        and Mark.NO_FOLD not in node.marks
        and is_pure(node)
        and all(tensor.dtype.has_numpy and tensor not in graph.outputs for tensor in node.outputs)
    )


def _replace_by(graph: Graph, node: Node, values: Sequence[Array]) -> bool:
    source = node.present_inputs[0]
    if source.qparams and source.qparams.is_per_axis and node.output.dtype is source.dtype:
        moved = _moved_params(node, source.qparams, values[0].shape)
        if moved is None:
            return False
        node.output.qparams = moved
    graph.remove(node)
    for tensor, value in zip(node.outputs, values, strict=True):
        tensor.shape, tensor.signature = value.shape, None
        tensor.buffer = source.buffer if has_trait(node, Trait.RESHAPES) else Buffer.of(value, tensor.dtype)
    if node.op == "TRANSPOSE" and source.buffer and source.buffer.trained and node.output.buffer:
        trained = source.buffer.trained
        node.output.buffer.trained = (
            _moved_params(node, trained, values[0].shape) if trained.is_per_axis else trained
        )
    return True


def _moved_params(node: Node, params: QParams, shape: Shape) -> QParams | None:
    """Per-axis parameters after a change of layout. None if their axis does not survive it."""
    declared = node.output.qparams
    if not has_trait(node, Trait.LAYOUT) or (
        declared and declared.is_per_axis and declared.scales != params.scales
    ):
        return None
    before = node.input(0).shape
    if node.op == "TRANSPOSE":
        order: list[int] = np.mod(node.input(1).value, len(before)).tolist()
        return replace(params, axis=order.index(params.axis))
    outer = math.prod(before[: params.axis])
    for axis, size in enumerate(shape):
        if size == len(params.scales) and math.prod(shape[:axis]) == outer:
            return replace(params, axis=axis)
    return None
