"""Integer operators that are valid by the specification, and that some kernel still gets wrong.

LiteRT's default kernels hide these, so running the file on a desktop does not show them. Each is judged by
shapes and types alone, and thus holds for any input.
"""

import math

from quantizer._graph import Node
from quantizer._numerics import DType
from quantizer._ops.pooling import last_bilinear_source
from quantizer._ops.reductions import reduced_count

# The reference kernels sum a row's exponentials, each at most 1, in 32 bits of which 19 are fraction.
WIDEST_SOFTMAX = 511  # From a sum of 512, the last shift to an 8-bit result exceeds 31 bits.
WIDEST_FINE_SOFTMAX = 8191  # With a 16-bit result, only the sum itself can overflow.
_WIDEST_LOG_SOFTMAX = 4095  # This kernel reads the sum as signed.
# The int16 kernel gives each class at least 2 / 32767 of the winner's weight: here a quarter in all.
_WIDEST_INT16_SOFTMAX = 4095
_LONGEST_INT16_MEAN = 2**16

_REFERENCE_KERNELS = "LiteRT's reference kernels and tflite-micro"


def kernel_fault(node: Node, dtype: DType) -> str | None:
    """What goes wrong if the node reads data of this integer type. The node may still be float."""
    if node.op in ("SOFTMAX", "LOG_SOFTMAX"):
        return _softmax_fault(node, dtype)
    if node.op == "SUM" and dtype is DType.INT8:
        return "in int8, its reference kernel gives noise before LiteRT 2.4"
    if node.op == "MEAN" and dtype is DType.INT16 and (reduced_count(node) or 0) > _LONGEST_INT16_MEAN:
        return f"its int16 kernel overflows on more than {_LONGEST_INT16_MEAN:,} values"
    if node.op == "RESIZE_BILINEAR" and dtype is not DType.UINT8 and _reads_past_the_image(node):
        return f"at this enlargement, {_REFERENCE_KERNELS} read past the end of an {dtype} image"
    return None


def row_length(node: Node) -> float:
    """Of the last axis of the input. Infinite where the file leaves it open."""
    length = (1, *node.input(0).dimensions)[-1]
    return math.inf if length < 0 else length


def _softmax_fault(node: Node, dtype: DType) -> str | None:
    length = row_length(node)
    if node.op == "SOFTMAX" and dtype.bits == 8 and node.output.dtype is not DType.INT16:
        limit, effect = WIDEST_SOFTMAX, f"{_REFERENCE_KERNELS} abort on a flat row"
    elif length == math.inf:  # The other limits are far off, and no integer form is without one.
        return None
    elif node.op == "LOG_SOFTMAX":
        limit, effect = _WIDEST_LOG_SOFTMAX, f"{_REFERENCE_KERNELS} overflow on a flat row"
    elif dtype.bits == 8:
        limit, effect = WIDEST_FINE_SOFTMAX, f"{_REFERENCE_KERNELS} overflow or abort on a flat row"
    else:
        limit, effect = _WIDEST_INT16_SOFTMAX, "its kernel gives the unlikely classes far too much"
    if length <= limit:
        return None
    return f"in {dtype}, {effect} of more than {limit:,} classes, and it has " + (
        "any number" if length == math.inf else f"{length:,}"
    )


def _reads_past_the_image(node: Node) -> bool:
    image, size = node.input(0).dimensions, node.optional_input(1)
    if len(image) != 4 or size is None or not size.is_constant:
        return False
    axes = zip(image[1:3], size.value.ravel().tolist(), strict=False)
    return any(0 < length <= last_bilinear_source(node, length, count) for length, count in axes if count > 0)
