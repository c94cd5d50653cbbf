"""Steps that the integer kernels share."""

import math
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType, QParams, Range
from quantizer._ops.definition import Compute, UnsupportedError

FUSED_TANH = 4


class Activation(IntEnum):
    """The fused activations that are clamps. Integer kernels have no others."""

    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3

    @property
    def bounds(self) -> Range:
        return Range(*((-math.inf, math.inf), (0, math.inf), (-1, 1), (0, 6))[self])


def fused_activation(node: Node) -> Activation | None:
    """None for one that is not a clamp."""
    code = node.options.get("fused_activation_function", 0)
    return Activation(code) if code in list(Activation) else None


def byte_params(*tensors: Tensor) -> list[QParams]:
    """The parameters of per-tensor operands that are all int8, or all uint8."""
    for tensor in tensors:
        if tensor.dtype.bits != 8:
            raise UnsupportedError(f"no kernel for {tensor.dtype}")
    return code_params(*tensors)


def code_params(*tensors: Tensor) -> list[QParams]:
    """The parameters of per-tensor operands that are all int8, all uint8, or all int16."""
    types = {tensor.dtype for tensor in tensors}
    if types not in ({DType.INT8}, {DType.UINT8}, {DType.INT16}):
        raise UnsupportedError(f"no kernel for {' with '.join(sorted(map(str, types)))}")
    params = per_tensor_params(*tensors)
    if types == {DType.INT16} and any(each.zero_point for each in params):
        raise UnsupportedError("it has an int16 operand whose zero point is not 0")
    return params


def per_tensor_params(*tensors: Tensor) -> list[QParams]:
    for tensor in tensors:
        if tensor.qparams is None or tensor.qparams.is_per_axis:
            raise UnsupportedError(f"{tensor.name!r} does not have exactly one scale")
        lowest, highest = tensor.dtype.limits
        if not (0 < tensor.params.scale < math.inf and lowest <= tensor.params.zero_point <= highest):
            raise UnsupportedError(f"{tensor.name!r} has invalid parameters ({tensor.qparams})")
    return [tensor.params for tensor in tensors]


def require_shared_params(node: Node, *sources: Tensor) -> None:
    if node.output.is_quantized and any(t.qparams != node.output.qparams for t in sources):
        raise UnsupportedError("its inputs and its output differ in their parameters")


def padding_value(tensor: Tensor) -> int:
    """What stands for a real zero."""
    return tensor.params.zero_points[0] if tensor.is_quantized else 0


def output_bounds(node: Node) -> tuple[int, int]:
    """The lowest and the highest code that the fused activation lets through."""
    activation = fused_activation(node)
    if activation is None:
        raise UnsupportedError("its fused activation is not a clamp")
    return code_bounds(node.output.params, activation.bounds)


def code_bounds(params: QParams, bounds: Range) -> tuple[int, int]:
    low, high = params.quantize(bounds).tolist()
    return low, high


def follows_micro(node: Node) -> bool:
    return node.rounding == "micro"


def power_of_two(scale: float) -> int | None:
    """The exponent of a scale that is near enough to a power of two for the kernels to take it as one."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def centred(codes: Array, params: QParams) -> Array:
    return codes.astype(np.int64) - params.zero_point


def to_codes(values: Array, params: QParams, bounds: tuple[int, int] | None = None) -> Array:
    """Add the zero point, clamp and narrow."""
    clamped = np.clip(values + params.zero_point, *(bounds or params.dtype.limits))
    return np.asarray(clamped).astype(params.dtype.numpy)


def tabulated(function: Callable[[Array], Array], source: QParams) -> Compute:
    """A function of one code has few answers, so compute them once."""
    # Negative codes come last, where they find themselves as indices.
    table = function(np.arange(2**source.dtype.bits).astype(source.dtype.numpy))
    return lambda codes: np.asarray(table.take(codes))
