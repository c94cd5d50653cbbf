"""Tensors whose values are known before any input is: constants, and weights behind their expansion."""

import math
from dataclasses import dataclass

import numpy as np

from quantizer._graph import Mark, Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, definition_of, has_trait

_ARITHMETIC = {"SUB": np.subtract, "MUL": np.multiply}


def expands_constant(node: Node | None) -> bool:
    """Goes by the marks. Such a node never runs on its own: the operator that reads it takes it in."""
    if node is None or not (node.marks or has_trait(node, Trait.LAYOUT)) or not node.output.dtype.has_numpy:
        return False
    return all(is_static(tensor) and not tensor.scale_tensors for tensor in node.present_inputs)


def is_static(tensor: Tensor) -> bool:
    return tensor.is_constant or expands_constant(tensor.producer)


def static_value(tensor: Tensor) -> Array:
    node = tensor.producer
    if node is None:
        return tensor.value
    values = [static_value(operand) for operand in node.present_inputs]
    if node.op in _ARITHMETIC:
        return np.asarray(_ARITHMETIC[node.op](*values))
    if node.op == "DEQUANTIZE" and node.input(0).is_quantized:
        return node.input(0).params.dequantize(values[0])
    kernel = definition_of(node).kernel
    return np.asarray(
        kernel(node)(*values) if kernel and has_trait(node, Trait.LAYOUT) else values[0], tensor.dtype.numpy
    )


@dataclass(frozen=True)
class StoredWeights:
    """Float weights as the file holds them: (codes - zero point) * scale, by output channel."""

    codes: Array
    dtype: DType
    zero_points: Array | None = None
    scales: Array | None = None


def stored_weights(tensor: Tensor, axis: int) -> StoredWeights:
    """Weights that are not compressed in one of these ways come expanded."""
    source, offset, scale = _compression(tensor)
    if source.dtype in (DType.FLOAT16, DType.INT8, DType.UINT8, DType.INT4):
        codes = static_value(source)
        zero_points, scales = (_per_channel(values, codes, axis) for values in (offset, scale))
        if zero_points is not None and scales is not None:
            is_scaled = bool((scales != 1).any())
            return StoredWeights(
                codes, source.dtype, zero_points if zero_points.any() else None, scales if is_scaled else None
            )
    return StoredWeights(static_value(tensor), DType.FLOAT32)


def _compression(tensor: Tensor) -> tuple[Tensor, Array, Array]:
    """The stored tensor, and the zero point and scale that broadcast against it."""
    offset, scale, node = np.zeros(()), np.ones(()), tensor.producer
    if node and node.op == "MUL":
        first = node.input(0).producer
        position = 0 if first and first.op in ("CAST", "SUB") and node.input(0).shape == tensor.shape else 1
        scale, node = static_value(node.input(1 - position)), node.input(position).producer
    if node and node.op == "SUB":
        offset, node = static_value(node.input(1)), node.input(0).producer
    if node is None or Mark.NO_FOLD not in node.marks or node.input(0).shape != tensor.shape:
        return tensor, np.zeros(()), np.ones(())
    source = node.input(0)
    if node.op == "DEQUANTIZE" and source.is_quantized:
        params = source.params
        shape = [-1 if axis == params.axis else 1 for axis in range(len(source.shape))]
        offset, scale = np.reshape(params.zero_points, shape), np.reshape(params.scales, shape)
    return source, offset, scale


def _per_channel(values: Array, codes: Array, axis: int) -> Array | None:
    shape = (1,) * (codes.ndim - values.ndim) + values.shape
    if (
        len(shape) != codes.ndim
        or math.prod(shape) != shape[axis]
        or shape[axis] not in (1, codes.shape[axis])
    ):
        return None
    return np.broadcast_to(values.reshape(-1), codes.shape[axis]).astype(np.float32)
