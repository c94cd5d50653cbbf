"""The memory that tflite-micro's kernels ask for while they prepare."""

import math
from dataclasses import dataclass, field
from enum import Enum

from quantizer._errors import ModelError
from quantizer._graph import Node, Tensor
from quantizer._numerics import DType


class Kernels(Enum):
    REFERENCE = "reference"
    DSP = "CMSIS-NN on a core with the DSP extension, such as the Cortex-M4, M7 and M33"
    HELIUM = "CMSIS-NN on a core with Helium, such as the Cortex-M55 and M85"


@dataclass
class Request:
    kept: list[int] = field(default_factory=list)  # Buffers that stay for good.
    scratch: list[int] = field(default_factory=list)  # Buffers that live while the operator runs.


# An operator's parsed options and its kernel's own record, as measured with 64-bit pointers.
_RECORDS = {
    op: size
    for size, ops in {
        0: "BATCH_TO_SPACE_ND BROADCAST_TO DYNAMIC_UPDATE_SLICE EXP EXPAND_DIMS FILL LOG MAXIMUM MINIMUM "
        "REVERSE_V2 SLICE SQRT TRANSPOSE",
        8: "ARG_MAX ARG_MIN PACK RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SHAPE SPLIT SPLIT_V UNPACK",
        16: "GATHER_ND LOGISTIC RELU6 SELECT_V2 SPACE_TO_BATCH_ND TANH",
        40: "ABS DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP EQUAL GATHER GREATER GREATER_EQUAL HARD_SWISH "
        "L2_NORMALIZATION LEAKY_RELU LESS LESS_EQUAL NOT_EQUAL PRELU QUANTIZE RELU RESHAPE RSQRT "
        "SPACE_TO_DEPTH SQUEEZE",
        56: "LOG_SOFTMAX MIRROR_PAD MUL",
        72: "ADD AVERAGE_POOL_2D MAX_POOL_2D MEAN PAD PADV2 REDUCE_MAX REDUCE_MIN SUB SUM",
        88: "CONCATENATION SOFTMAX",
        104: "BATCH_MATMUL",
        112: "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED SQUARED_DIFFERENCE",
        120: "STRIDED_SLICE TRANSPOSE_CONV",
        336: "ELU",
        752: "UNIDIRECTIONAL_SEQUENCE_LSTM",
    }.items()
    for op in ops.split()
}
_OTHER_RECORD = 96
_SOFTMAX_TABLE = 513 * 2
_HELIUM_CHANNEL_BLOCK = 124


def size_of(tensor: Tensor) -> int:
    return -(-abs(math.prod(tensor.shape)) * tensor.dtype.bits // 8)


def request_of(node: Node, kernels: Kernels) -> Request:
    try:
        request = _REQUESTS[node.op](node, kernels) if node.op in _REQUESTS else Request()
    except (IndexError, KeyError, ValueError) as error:
        raise ModelError(f"the operands of {node} do not fit it") from error
    if kernels is Kernels.REFERENCE:  # These unpack int4 weights on every run.
        request.scratch += [math.prod(each.shape) for each in node.present_inputs if each.dtype is DType.INT4]
    return request


def record_of(node: Node) -> int:
    return _RECORDS.get(node.op, _OTHER_RECORD)


def _multipliers(node: Node) -> list[int]:
    """A multiplier and a shift for each output channel."""
    return [4 * math.prod(node.output.shape[-1:])] * 2


def _two_columns(depth: int) -> int:
    """CMSIS-NN gathers two windows as int16, or four as int8 with Helium."""
    return 4 * (depth + -depth % 16)


def _convolution(node: Node, kernels: Kernels) -> Request:
    source, window = node.input(0), node.input(1).shape[1:]
    is_pointwise = math.prod(window[:2]) == 1 and source.dtype is DType.INT8
    if kernels is Kernels.REFERENCE or not source.is_quantized or is_pointwise:
        return Request(_multipliers(node))
    columns = _two_columns(math.prod(window[:2]) * source.shape[-1])
    is_wide = kernels is Kernels.HELIUM and source.dtype is DType.INT16
    return Request(_multipliers(node), [columns * (1 + is_wide)])


def _depthwise(node: Node, kernels: Kernels) -> Request:
    source, weights = node.input(0), node.input(1)
    window, channels = math.prod(weights.shape[1:3]), source.shape[-1]
    request = Request(_multipliers(node))
    if kernels is Kernels.REFERENCE or not source.is_quantized:
        return request
    if kernels is Kernels.DSP:
        has_own_kernel = weights.shape[1:3] == (3, 3) and source.dtype is DType.INT8
        request.scratch = [] if has_own_kernel else [2 * channels * window]
    elif source.dtype is DType.INT16:
        request.scratch = [8 * channels * window + 8]
    elif channels == 1:  # It runs as a CONV_2D, on a transposed copy of the weights.
        request.scratch = [max(_two_columns(window) + size_of(weights), 4 * _HELIUM_CHANNEL_BLOCK * window)]
    else:
        request.scratch = [4 * _HELIUM_CHANNEL_BLOCK * window]
    return request


def _transposed(node: Node, kernels: Kernels) -> Request:
    weights, source, result = node.input(1), node.input(2), node.output
    if not source.is_quantized:
        return Request(_multipliers(node))
    if kernels is Kernels.REFERENCE or source.dtype is DType.INT16:
        return Request(_multipliers(node), [4 * size_of(result)])  # An accumulator for each value.
    down, across = node.options["stride_h"], node.options["stride_w"]
    channels, height, width, depth = weights.shape
    if max(down, across) <= 2 and depth > 16:  # It runs as a CONV_2D, on a reversed copy of the weights.
        return Request(_multipliers(node), [_two_columns(height * width * depth), size_of(weights)])
    row = ((source.shape[2] - 1) * across + max(width, down, across)) * channels
    return Request(_multipliers(node), [4 * row * max(height, down)])


def _dense(node: Node, kernels: Kernels) -> Request:
    params = node.input(1).qparams
    request = Request(_multipliers(node) if params and len(params.scales) > 1 else [])
    if kernels is Kernels.HELIUM and node.input(0).dtype is DType.INT8:
        request.kept.append(4 * node.input(1).shape[0])  # The sum of each row of weights.
    return request


def _product(node: Node, kernels: Kernels) -> Request:
    """The kernel wants its right side transposed, and keeps room for that copy for good."""
    left, right = size_of(node.input(0)), size_of(node.input(1))
    turns_left, turns_right = bool(node.options.get("adj_x")), not node.options.get("adj_y")
    sums = [4 * node.output.shape[-1]] if kernels is Kernels.HELIUM else []
    return Request([48, left] * turns_left + [48, right] * turns_right, sums)


def _reduction(node: Node, kernels: Kernels) -> Request:
    sums = (
        [4 * math.prod(node.output.shape)] if node.output.is_quantized and node.op in ("MEAN", "SUM") else []
    )
    return Request([], [*sums, 4 * len(node.input(0).shape), size_of(node.input(1))])


def _average_pool(node: Node, kernels: Kernels) -> Request:
    return Request([], [4 * node.output.shape[-1]] if kernels is Kernels.DSP else [])


def _softmax(node: Node, kernels: Kernels) -> Request:
    return Request([_SOFTMAX_TABLE] * 2 if node.input(0).dtype is DType.INT16 else [])


def _mirror_pad(node: Node, kernels: Kernels) -> Request:
    return Request([], [4 * len(node.output.shape)] * 2)


def _sum_of_many(node: Node, kernels: Kernels) -> Request:
    return Request([], [8 * len(node.inputs)])


def _lstm(node: Node, kernels: Kernels) -> Request:
    """Four buffers the size of the cell state. CMSIS-NN also keeps two sums of weights for each gate."""
    cell = node.input(19)
    sums = [] if kernels is Kernels.REFERENCE else [4 * cell.shape[-1]] * 8
    return Request(sums, [size_of(cell)] * 4)


def _svdf(node: Node, kernels: Kernels) -> Request:
    filters, batches = node.input(1).shape[0], node.input(0).shape[0]
    sums = [4 * filters] if kernels is Kernels.HELIUM else []
    return Request(sums, [4 * batches * filters, 4 * math.prod(node.output.shape)])


_REQUESTS = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _product,
    "AVERAGE_POOL_2D": _average_pool,
    "SOFTMAX": _softmax,
    "MIRROR_PAD": _mirror_pad,
    "ADD_N": _sum_of_many,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "SVDF": _svdf,
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL"), _reduction),
}
