"""Convolutions and matrix products."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, Shape, round_half_away
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops import products
from quantizer._ops.definition import (
    Compute,
    Constraint,
    Kernel,
    Operator,
    UnsupportedError,
    Versions,
    Weights,
)
from quantizer._ops.floating import activated, by_type, quietly
from quantizer._ops.hybrid import hybrid_sums, is_hybrid
from quantizer._ops.integer import (
    centred,
    code_params,
    follows_micro,
    output_bounds,
    to_codes,
)
from quantizer._ops.matmul_views import (
    BatchMatmulView,
    ConvView,
    DepthwiseView,
    MatmulView,
    TransposedConvView,
)
from quantizer._ops.traits import Trait
from quantizer._ops.window import Window

_INT32_CODE, _INT64_CODE = 2, 4
_ASYMMETRIC_INPUTS = {"asymmetric_quantize_inputs": True}
_WEIGHT_TYPES = {
    DType.INT8: (DType.INT4, DType.INT8),
    DType.UINT8: (DType.UINT8,),
    DType.INT16: (DType.INT8, DType.INT16),
}

CONV_WEIGHTS = Weights(position=1, channel_axis=0, bias_position=2, needs_bias=True, int4_version=7)
DEPTHWISE_WEIGHTS = Weights(position=1, channel_axis=3, bias_position=2, needs_bias=True, int4_version=7)
DENSE_WEIGHTS = Weights(position=1, channel_axis=0, bias_position=2, int4_version=10)
TRANSPOSED_WEIGHTS = Weights(position=1, channel_axis=0, bias_position=3)


class Rescaling(Enum):
    """How a sum becomes steps of the output."""

    DOUBLE = auto()  # Multiplier.apply
    REDUCED = auto()  # Multiplier.apply_reduced
    FLOAT64 = auto()  # The product in float64, with ties away from zero.

    def apply(self, sums: Array, factors: ArrayLike) -> Array:
        if self is Rescaling.FLOAT64:
            return round_half_away(np.multiply(sums, factors))
        multiplier = Multiplier.of(factors)
        return multiplier.apply(sums) if self is Rescaling.DOUBLE else multiplier.apply_reduced(sums)


@dataclass(frozen=True)
class IntegerOperands:
    """The checked constants of an integer layer, as every kernel for it needs them."""

    source: QParams
    target: QParams
    weights: Array
    bias: Array  # One for each output channel, like the factors. Its type is that of the sums.
    factors: Array  # From a sum of products to steps of the output.
    bounds: tuple[int, int]
    rescaling: Rescaling

    @classmethod
    def of(cls, node: Node, roles: Weights, rank: int, data_position: int = 0) -> "IntegerOperands":
        """For a layer with constant int8 weights."""
        layer = cls.blank(node, roles, rank, data_position)
        weights, bias = node.input(roles.position), node.optional_input(roles.bias_position)
        return replace(layer, weights=weights.value, bias=bias.value.reshape(-1) if bias else layer.bias)

    @classmethod
    def blank(cls, node: Node, roles: Weights, rank: int, data_position: int) -> "IntegerOperands":
        """With zeros for the weights and the bias, which may only be known at run time."""
        source, target = code_params(node.input(data_position), node.output)
        weights, bias = node.input(roles.position), node.optional_input(roles.bias_position)
        if weights.qparams is None or weights.dtype not in _WEIGHT_TYPES[source.dtype]:
            raise UnsupportedError(f"no kernel for {source.dtype} with {weights.dtype} weights")
        if weights.dtype is not DType.UINT8 and any(weights.qparams.zero_points):
            raise UnsupportedError("its weights are not symmetric")
        _check_layout(node, roles, rank)
        channels, scales = weights.shape[roles.channel_axis], np.array(weights.qparams.scales)
        is_per_axis = weights.qparams.is_per_axis
        if is_per_axis and (weights.qparams.axis, scales.size) != (roles.channel_axis, channels):
            raise UnsupportedError("its weight scales are not along the output channels")
        if not np.all((scales >= 0) & np.isfinite(scales)):
            raise UnsupportedError("its weight scales are invalid")
        sum_types = (DType.INT32, DType.INT64) if source.dtype is DType.INT16 else (DType.INT32,)
        if bias and (bias.dtype not in sum_types or math.prod(bias.shape) != channels):
            raise UnsupportedError(f"its bias is not one {' or '.join(map(str, sum_types))} for each channel")

        sum_type = bias.dtype if bias else _unbiased_sum_type(node)
        rescaling = Rescaling.REDUCED if sum_type is DType.INT64 else Rescaling.DOUBLE
        if (node.op == "FULLY_CONNECTED" and not follows_micro(node)) or weights.dtype is DType.INT16:
            rescaling = Rescaling.FLOAT64
        grains = source.scale * scales
        factors = np.broadcast_to(grains / target.scale, channels)
        zeros = np.broadcast_to(np.int8(0), weights.shape), np.zeros(channels, sum_type.numpy)
        return cls(source, target, *zeros, factors, output_bounds(node), rescaling)

    def finish(self, sums: Array, bias: Array | None) -> Array:
        # A bias that another tool clipped to int32 wraps around on a device, so it does here.
        biased = _with_bias(sums.astype(np.int64), bias).astype(self.bias.dtype)
        return to_codes(self.rescaling.apply(biased, self.factors), self.target, self.bounds)


def _check_layout(node: Node, roles: Weights, rank: int) -> None:
    if len(node.input(roles.position).shape) != rank or node.options.get("weights_format"):
        raise UnsupportedError("its weights have an unusual layout")


def _unbiased_sum_type(node: Node) -> DType:
    if node.output.dtype.bits == 8:
        return DType.INT32
    if follows_micro(node) and node.op == "TRANSPOSE_CONV":
        return DType.INT64
    return DType.INT32 if node.options.get("quantized_bias_type") == _INT32_CODE else DType.INT64


def _with_bias(sums: Array, bias: Array | None) -> Array:
    return sums if bias is None else sums + bias.reshape(sums.shape[-1])


def _exact(codes: Array) -> Array:
    """float64 holds every sum of products exactly, and has fast matrix products."""
    return codes.astype(np.float64)


def conv_window(node: Node, shape: Shape) -> Window:
    return Window.of(node, shape, node.input(1).shape[1:3])


def _layer_kernel(sums_of: Callable[..., Array], roles: Weights, rank: int, data_position: int = 0) -> Kernel:
    """`sums_of` takes the node, the values, the weights, and the output's shape where that is an input."""

    def unpack(operands: tuple[Array, ...]) -> tuple[Array, Array, Array | None, tuple[Array, ...]]:
        bias = operands[roles.bias_position] if len(operands) > roles.bias_position else None
        return operands[data_position], operands[roles.position], bias, operands[:1] if data_position else ()

    def on_floats(node: Node) -> Compute:
        _check_layout(node, roles, rank)

        def compute(*operands: Array) -> Array:
            values, weights, bias, shape = unpack(operands)
            return _with_bias(sums_of(node, values, weights, *shape), bias)

        return compute

    def on_codes(node: Node) -> Compute:
        layer = IntegerOperands.blank(node, roles, rank, data_position)
        _, zero_points = node.input(roles.position).params.grid(layer.weights.shape)

        def compute(*operands: Array) -> Array:
            codes, weights, bias, shape = unpack(operands)
            sums = sums_of(node, _exact(centred(codes, layer.source)), _exact(weights) - zero_points, *shape)
            return layer.finish(sums, bias)

        return compute

    def on_both(node: Node) -> Compute:
        _check_layout(node, roles, rank)
        scaled_sums = hybrid_sums(node, sums_of, roles.channel_axis)

        def compute(*operands: Array) -> Array:
            values, weights, bias, shape = unpack(operands)
            return _with_bias(scaled_sums(values, weights, *shape), bias)

        return activated(node, compute)

    on_one_type = by_type(
        on_floats, on_codes, (data_position, roles.position, roles.bias_position), fuses=True
    )
    return lambda node: on_both(node) if is_hybrid(node, data_position) else on_one_type(node)


def matmul_factor(node: Node) -> tuple[float, Rescaling]:
    left, right, target = code_params(node.input(0), node.input(1), node.output)
    rescaling = Rescaling.REDUCED if target.dtype is DType.INT16 else Rescaling.DOUBLE
    return left.scale * right.scale / target.scale, rescaling


def _integer_matmul(node: Node) -> Compute:
    factor, rescaling = matmul_factor(node)
    left, right, target = (tensor.params for tensor in (node.input(0), node.input(1), node.output))

    def compute(x: Array, y: Array) -> Array:
        sums = products.matmul_sums(node, _exact(centred(x, left)), _exact(centred(y, right)))
        return to_codes(rescaling.apply(sums.astype(np.int64), factor), target)

    return compute


def _batch_matmul(node: Node) -> Compute:
    if is_hybrid(node, 0):
        last = len(node.input(1).shape) - 1
        return quietly(hybrid_sums(node, products.matmul_sums, last - bool(node.options.get("adj_y"))))
    return by_type(lambda node: partial(products.matmul_sums, node), _integer_matmul, (0, 1))(node)


def _matmul_axes(node: Node) -> dict[int, int]:
    """The rows of the left matrix, and the columns of the right one."""
    return {0: -1 if node.options.get("adj_x") else -2, 1: -2 if node.options.get("adj_y") else -1}


def _hybrid_version(node: Node, per_tensor: int, per_channel: int) -> int | None:
    if not is_hybrid(node, 0):
        return None
    params = node.input(1).qparams
    return per_channel if params is None or params.is_per_axis else per_tensor


def _conv_version(node: Node) -> int | None:
    depth = node.input(0).dimensions[-1]
    return 6 if depth > 0 and depth != node.input(1).shape[-1] else _hybrid_version(node, 2, 5)


def _depthwise_version(node: Node) -> int | None:
    is_dilated = any(node.options.get(f"dilation_{axis}_factor", 1) != 1 for axis in "hw")
    return _hybrid_version(node, 4, 6) or (2 if is_dilated else None)


def _dense_version(node: Node) -> int | None:
    if hybrid := _hybrid_version(node, 9 if node.options.get("asymmetric_quantize_inputs") else 6, 12):
        return hybrid
    if node.options.get("quantized_bias_type"):
        return 11
    if len(node.inputs) == 2:
        return 6
    return 5 if node.options.get("keep_num_dims") else None


def _transposed_version(node: Node) -> int | None:
    if node.options.get("fused_activation_function"):
        return 4
    return 3 if node.optional_input(3) else None


OPERATORS = [
    Operator(
        "CONV_2D",
        Constraint.WEIGHTED,
        Versions(3, 4, by_feature=_conv_version, runtimes={4: "2.3.0", 5: "2.4.0", 6: "2.9.0", 7: "2.11.0"}),
        _layer_kernel(products.conv_sums, CONV_WEIGHTS, rank=4),
        products.conv_shape,
        options_table="Conv2DOptions",
        weights=CONV_WEIGHTS,
        as_matmul=ConvView,
        grain=math.prod,
        gradient=products.conv_gradient,
    ),
    Operator(
        "DEPTHWISE_CONV_2D",
        Constraint.WEIGHTED,
        Versions(
            3, 5, by_feature=_depthwise_version, runtimes={4: "2.2.0", 5: "2.3.0", 6: "2.3.0", 7: "2.11.0"}
        ),
        _layer_kernel(products.depthwise_sums, DEPTHWISE_WEIGHTS, rank=4),
        products.depthwise_shape,
        options_table="DepthwiseConv2DOptions",
        weights=DEPTHWISE_WEIGHTS,
        as_matmul=DepthwiseView,
        grain=math.prod,
        gradient=products.depthwise_gradient,
    ),
    Operator(
        "TRANSPOSE_CONV",
        Constraint.WEIGHTED,
        Versions(2, 2, by_feature=_transposed_version, runtimes={2: "2.2.0", 3: "2.3.0", 4: "2.13.0"}),
        _layer_kernel(products.transposed_sums, TRANSPOSED_WEIGHTS, rank=4, data_position=2),
        data=(2,),
        weights=TRANSPOSED_WEIGHTS,
        as_matmul=TransposedConvView,
        grain=math.prod,
        gradient=products.transposed_gradient,
    ),
    Operator(
        "FULLY_CONNECTED",
        Constraint.WEIGHTED,
        Versions(
            4,
            7,
            by_feature=_dense_version,
            runtimes={
                5: "2.0.0",
                6: "2.1.0",
                7: "2.3.0",
                9: "2.3.0",
                10: "2.11.0",
                11: "2.15.0",
                12: "2.17.0",
            },
        ),
        _layer_kernel(products.dense_sums, DENSE_WEIGHTS, rank=2),
        products.dense_shape,
        options_table="FullyConnectedOptions",
        int16_options={"quantized_bias_type": _INT64_CODE},  # Required where there is one weight scale.
        hybrid_options=_ASYMMETRIC_INPUTS,
        weights=DENSE_WEIGHTS,
        as_matmul=MatmulView,
        grain=math.prod,
        traits=Trait.TAKES_BLOCKS,
        gradient=products.dense_gradient,
    ),
    Operator(
        "BATCH_MATMUL",
        Constraint.FREE,
        Versions(
            2,
            3,
            uint8=None,
            by_feature=lambda node: _hybrid_version(node, 4, 4),
            runtimes={2: "2.3.0", 3: "2.4.0", 4: "2.5.0"},
        ),
        _batch_matmul,
        data=(0, 1),
        options_table="BatchMatMulOptions",
        hybrid_options=_ASYMMETRIC_INPUTS,
        as_matmul=BatchMatmulView,
        symmetric_constants=True,
        grain=math.prod,
        traits=Trait.MULTIPLIES_MATRICES | Trait.TAKES_QUANTIZED_CONSTANT,
        gradient=products.matmul_gradient,
        matrix_axes=_matmul_axes,
    ),
]
