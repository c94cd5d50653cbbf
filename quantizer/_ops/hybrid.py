"""Kernels that read quantized weights, and quantize their float input anew on each run."""

from collections.abc import Callable

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType, QParams, round_half_away
from quantizer._ops.definition import UnsupportedError


def is_hybrid(node: Node, data_position: int) -> bool:
    is_float = node.input(data_position).dtype is node.output.dtype is DType.FLOAT32
    return is_float and node.input(1).is_quantized


def weight_params(weights: Tensor) -> QParams:
    """Of symmetric weights, whether their scales are in the tensor or in a tensor of their own."""
    params, blocks = weights.qparams, weights.scale_tensors
    if (
        blocks
        and blocks.kind == "BlockwiseQuantization"
        and not blocks.zero_points
        and len(weights.shape) == 2
    ):
        size, scales = blocks.layout.get("blockSize", 0), blocks.scales
        if size > 0 and scales.is_constant and scales.value.size * size == np.prod(weights.shape):
            flat = tuple(scales.value.reshape(-1).tolist())
            return QParams(weights.dtype, flat, (0,) * len(flat), block=size)
    if blocks or params is None or weights.dtype not in (DType.INT4, DType.INT8) or any(params.zero_points):
        raise UnsupportedError(f"no kernel for float32 with these {weights.dtype} weights")
    return params


def has_asymmetric_inputs(node: Node) -> bool:
    if node.op in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        return bool(node.options.get("asymmetric_quantize_inputs"))
    return node.input(1).params.is_per_axis or node.op == "TRANSPOSE_CONV"


def hybrid_sums(node: Node, sums_of: Callable[..., Array], channel_axis: int) -> Callable[..., Array]:
    """From the values, the weights' codes and any further operands of `sums_of`, to float32 sums."""
    weights = node.input(1)
    params, is_matrix = weight_params(weights), node.op in ("FULLY_CONNECTED", "BATCH_MATMUL")
    if params.is_per_axis and not params.block and params.axis != channel_axis:
        raise UnsupportedError("its weight scales are not along the output channels")
    if node.options.get("adj_x") or (node.op == "DEPTHWISE_CONV_2D" and not params.is_per_axis):
        raise UnsupportedError("no hybrid kernel for this form")
    encode = _asymmetric if has_asymmetric_inputs(node) else _symmetric
    scales = np.float32(1) if params.block else np.array(params.scales, np.float32)

    def compute(values: Array, codes: Array, *others: Array) -> Array:
        # A row of a matrix has a scale of its own, and so has an image of a batch.
        depth = weights.shape[1] if node.op == "FULLY_CONNECTED" else values.shape[-1]
        rows = values.reshape(-1, depth) if is_matrix else values.reshape(len(values), -1)
        steps, row_scales = encode(rows)
        real = params.dequantize(codes) if params.block else codes
        sums = sums_of(node, steps.reshape(values.shape).astype(np.float64), real.astype(np.float64), *others)
        shape = (*sums.shape[:-1], 1) if is_matrix else (-1, 1, 1, 1)
        if node.op == "BATCH_MATMUL":
            shape = (*values.shape[:-1], 1)
        if is_matrix or not params.is_per_axis:
            return np.asarray(sums.astype(np.float32) * (row_scales.reshape(shape) * scales))
        return np.asarray(sums.astype(np.float32) * scales * row_scales.reshape(shape))

    return compute


def _symmetric(rows: Array) -> tuple[Array, Array]:
    """The steps from zero, and each row's scale."""
    largest = np.abs(rows).max(axis=1, keepdims=True, initial=0)
    largest[largest == 0] = 127
    return np.clip(round_half_away(rows * (127 / largest)), -127, 127), largest / 127


def _asymmetric(rows: Array) -> tuple[Array, Array]:
    low, high = (each(rows, axis=1, keepdims=True, initial=0).astype(np.float64) for each in (np.min, np.max))
    exact = np.where(high > low, (high - low) / 255, 1)
    zero_points, scales = round_half_away(-128 - low / exact).astype(np.float32), exact.astype(np.float32)
    return np.clip(round_half_away(zero_points + rows * (1 / scales)), -128, 127) - zero_points, scales
