"""The operators that only Circle has. All but the two normalizations merely pass through.

Those take the data, gamma and beta, which RMS_NORM may lack. There is no integer arithmetic to match,
so on codes they dequantize, compute and quantize.
"""

import math

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import Node
from quantizer._numerics import Array, DType, Shape
from quantizer._ops.definition import Compute, Constraint, Operator, UnsupportedError, Versions, same_shape
from quantizer._ops.floating import quietly
from quantizer._ops.gradients import Backward
from quantizer._ops.integer import fused_activation, per_tensor_params

NORMALIZATIONS = ("INSTANCE_NORM", "RMS_NORM")
OWN_OPERATORS = (
    *NORMALIZATIONS,
    "BCQ_FULLY_CONNECTED",
    "BCQ_GATHER",
    "GRU",
    "ROPE",
    "RUN_MODEL",
    "ATTENTION",
)


def normalized_axes(node: Node) -> Shape:
    rank = len(node.input(0).shape)
    if node.op == "RMS_NORM" and rank:
        return (rank - 1,)
    if rank not in (3, 4):
        raise ModelError(f"{node} cannot take an input of rank {rank}")
    return (1, 2) if rank == 4 else (2,)


def has_channels_first(node: Node) -> bool:
    """Images are [batch, height, width, channel], but sequences are [batch, channel, time]."""
    return node.op == "INSTANCE_NORM" and len(node.input(0).shape) == 3


def check_factors(node: Node) -> None:
    """Gamma and beta hold one value, or one for each channel."""
    axis = 1 if has_channels_first(node) else -1
    channels = node.input(0).dimensions[axis]
    for tensor in node.present_inputs[1:]:
        count = math.prod(tensor.shape)
        is_along_channels = has_channels_first(node) or tensor.shape[-1:] == (count,)
        if count != 1 and not (is_along_channels and channels in (-1, count)):
            raise ModelError(
                f"{node} has {channels} channels, on axis {axis}, "
                f"and {tensor.label} has the shape {list(tensor.shape)}"
            )


def _normalization(node: Node) -> Compute:
    axes, epsilon = normalized_axes(node), node.options.get("epsilon", 0.0)
    check_factors(node)
    per_channel = (-1, 1) if has_channels_first(node) else (-1,)
    operands = [node.input(0), node.input(1), *filter(None, node.inputs[2:3])]
    if (activation := fused_activation(node)) is None:
        raise UnsupportedError("its fused activation is not a clamp")
    for tensor in (*operands, node.output):
        if tensor.dtype is not DType.FLOAT32 and not (tensor.is_quantized and tensor.qparams):
            raise UnsupportedError(f"no kernel for {tensor.dtype}")
    target = per_tensor_params(node.output)[0] if node.output.is_quantized else None

    def compute(*stored: Array | None) -> Array:
        x, gamma, *beta = (
            np.asarray(tensor.params.dequantize(values) if tensor.is_quantized else values, np.float64)
            for tensor, values in zip(operands, (each for each in stored if each is not None), strict=True)
        )
        if node.op == "INSTANCE_NORM":
            x = x - x.mean(axes, keepdims=True)
        y = x / np.sqrt(np.mean(x * x, axes, keepdims=True) + epsilon) * gamma.reshape(per_channel)
        y = np.clip(y + beta[0].reshape(per_channel) if beta else y, *activation.bounds)
        return target.quantize(y) if target else y.astype(np.float32)

    return quietly(compute)


def _gradient(step: Backward, position: int) -> Array:
    node, x = step.node, step.operand(0)
    axes, per_channel = normalized_axes(node), (-1, 1) if has_channels_first(node) else (-1,)

    def centred(values: Array) -> Array:
        return values - values.mean(axes, keepdims=True) if node.op == "INSTANCE_NORM" else values

    deviation = np.sqrt(np.square(centred(x)).mean(axes, keepdims=True) + node.options.get("epsilon", 0.0))
    unit = centred(x) / deviation
    if position == 0:
        scaled = step.gradient * step.operand(1).reshape(per_channel)
        return np.asarray((centred(scaled) - unit * np.mean(scaled * unit, axes, keepdims=True)) / deviation)
    terms, factor = step.gradient * unit if position == 1 else step.gradient, step.operand(position)
    return np.reshape(np.moveaxis(terms, -len(per_channel), -1).reshape(-1, factor.size).sum(0), factor.shape)


OPERATORS = [
    Operator(
        name,
        Constraint.FREE,
        Versions(int16=1),
        _normalization,
        same_shape,
        data=(0, 1, 2),
        gradient=_gradient,
    )
    for name in NORMALIZATIONS
]
