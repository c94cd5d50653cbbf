"""What XNNPACK takes. It is LiteRT's default delegate, and the kernels that it leaves are far slower.

The tests hold these answers against the installed LiteRT.
"""

import math

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType
from quantizer._targets import operands as of

_LAYERS = {"BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"}
_IN_8_BITS = _LAYERS | {
    *("ADD", "SUB", "MUL", "ELU", "LEAKY_RELU", "LOGISTIC", "TANH", "QUANTIZE", "DEQUANTIZE"),
    *("MAX_POOL_2D", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "RESIZE_BILINEAR"),
    *("CONCATENATION", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "PAD", "RESHAPE", "TRANSPOSE"),
    *("SLICE", "SPLIT", "STRIDED_SLICE"),
}
# Between a DEQUANTIZE and a QUANTIZE, these take from half to a thirtieth of their int8 kernels' time.
_FASTER_IN_FLOAT = {
    *("ABS", "DIV", "EXP", "GELU", "HARD_SWISH", "LOG", "PRELU", "RSQRT", "SOFTMAX", "SQRT"),
    "SQUARED_DIFFERENCE",
}
_IN_FLOAT = {
    *_IN_8_BITS,
    *_FASTER_IN_FLOAT,
    *("AVERAGE_POOL_2D", "MAXIMUM", "MINIMUM", "RELU", "RELU6", "RELU_N1_TO_1"),
    *("CEIL", "COS", "FLOOR", "NEG", "ROUND", "SIN", "SQUARE"),
}
# A hybrid convolution converts all that it reads and writes. With fewer products for each, float is faster.
_PRODUCTS_PER_VALUE = 40
_FEWEST_CHANNELS = 8  # Its kernels take this many at a time.
_FEW_PIXELS = 4  # With these, the time goes into reading the weights.


def is_faster_in_float(node: Node) -> bool:
    return node.op in _FASTER_IN_FLOAT and _has_plain_options(node)


def is_fast_as_hybrid(node: Node, weights: DType) -> bool:
    """Whether a float operator gains by reading quantized weights itself, and not through a DEQUANTIZE."""
    shape = node.input(1).shape
    if not _takes_weights(node, weights):
        return False
    if node.op != "CONV_2D" or math.prod(node.output.shape[:-1]) <= _FEW_PIXELS:
        return True
    values = shape[0] + node.input(0).shape[-1] * math.prod(of.strides_of(node))
    return shape[-1] >= _FEWEST_CHANNELS and math.prod(shape) >= _PRODUCTS_PER_VALUE * values


def is_delegated(node: Node) -> bool:
    """For an operator of a finished file."""
    reals = [tensor for tensor in (*node.present_inputs, *node.outputs) if not tensor.is_constant]
    types = {tensor.dtype for tensor in reals}
    if not types <= {DType.FLOAT32, DType.INT8, DType.UINT8} or not _has_plain_options(node):
        return False
    if node.op not in (_IN_FLOAT if types == {DType.FLOAT32} else _IN_8_BITS):
        return False
    if any(map(_is_expanded_int4, node.present_inputs)) or _is_expanded_int4(node.output):
        return False
    if node.op not in _LAYERS or not (weights := node.input(1)).is_quantized:
        return True
    if node.op == "BATCH_MATMUL" and weights.qparams and any(weights.qparams.zero_points):
        return False
    return _takes_weights(node, weights.dtype) or (DType.FLOAT32 not in types and weights.dtype.bits == 8)


def _takes_weights(node: Node, weights: DType) -> bool:
    if weights is DType.INT4:
        return node.op == "FULLY_CONNECTED" and node.input(1).shape[-1] % 2 == 0
    return node.op != "DEPTHWISE_CONV_2D"


def _is_expanded_int4(tensor: Tensor) -> bool:
    """It expands int8 and float16 weights once, but leaves int4 ones, and their readers, to LiteRT."""
    node = tensor.producer
    return node is not None and node.op == "DEQUANTIZE" and node.input(0).dtype is DType.INT4


def _has_plain_options(node: Node) -> bool:
    if node.op == "STRIDED_SLICE":
        masks = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
        return set(of.integers_at(node, 3) or ()) == {1} and not any(map(node.options.get, masks))
    return node.op != "SOFTMAX" or node.options.get("beta") == 1
