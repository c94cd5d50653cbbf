"""Convolutions and matrix products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, Shape, round_half_away
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.definition import Compute, Constraint, Operator, UnsupportedError, Versions, Weights
from quantizer._ops.integer import centred, int8_params, output_bounds, scale_precision, to_codes
from quantizer._ops.window import Window

_INT64_CODE = 4

CONV_WEIGHTS = Weights(position=1, channel_axis=0, bias_position=2, needs_bias=True)
DEPTHWISE_WEIGHTS = Weights(position=1, channel_axis=3, bias_position=2, needs_bias=True)
DENSE_WEIGHTS = Weights(position=1, channel_axis=0, bias_position=2)
TRANSPOSED_WEIGHTS = Weights(position=1, channel_axis=0, bias_position=3)


class Rescaling(Enum):
    """How a sum becomes steps of the output."""

    DOUBLE = auto()  # Multiplier.apply
    REDUCED = auto()  # Multiplier.apply_reduced
    FLOAT64 = auto()  # The product in float64, with ties away from zero.


@dataclass(frozen=True)
class Layer:
    """The checked constants of an int8 layer, as every kernel for it needs them."""

    source: QParams
    target: QParams
    weights: Array
    bias: Array  # One for each output channel, like the factors.
    factors: Array  # From a sum of products to steps of the output.
    bounds: tuple[int, int]
    rescaling: Rescaling

    @classmethod
    def of(cls, node: Node, roles: Weights, rank: int, data_position: int = 0) -> "Layer":
        source, target = int8_params(node.input(data_position), node.output)
        weights, bias = node.input(roles.position), node.optional_input(roles.bias_position)
        if not weights.is_constant or (bias and not bias.is_constant):
            raise UnsupportedError("its weights or bias are not constant")
        if weights.dtype is not DType.INT8 or weights.qparams is None or any(weights.qparams.zero_points):
            raise UnsupportedError("its weights are not symmetric int8")
        if len(weights.shape) != rank or node.options.get("weights_format"):
            raise UnsupportedError("its weights have an unusual layout")
        channels, scales = weights.shape[roles.channel_axis], np.array(weights.qparams.scales)
        if weights.qparams.is_per_axis and (weights.qparams.axis, scales.size) != (
            roles.channel_axis,
            channels,
        ):
            raise UnsupportedError("its weight scales are not along the output channels")
        if not np.all((scales >= 0) & np.isfinite(scales)):
            raise UnsupportedError("its weight scales are invalid")
        if bias and (bias.dtype is not DType.INT32 or math.prod(bias.shape) != channels):
            raise UnsupportedError("its bias is not one int32 for each channel")
        offsets = bias.value.reshape(-1) if bias else np.zeros(channels, np.int32)
        factors = np.broadcast_to(source.scale * scales / target.scale, channels)
        rescaling = Rescaling.FLOAT64 if node.op == "FULLY_CONNECTED" else Rescaling.DOUBLE
        return cls(source, target, weights.value, offsets, factors, output_bounds(node), rescaling)

    def with_bias(self, sums: Array) -> Array:
        """A bias that another tool clipped to int32 wraps around on a device, so it does here."""
        return (sums.astype(np.int64) + self.bias).astype(np.int32)

    def finish(self, sums: Array) -> Array:
        scaled = Multiplier.of(self.factors).apply(self.with_bias(sums))
        return to_codes(scaled, self.target, self.bounds)


def _exact(codes: Array) -> Array:
    """float64 holds every sum of products exactly, and has fast matrix products."""
    return codes.astype(np.float64)


def conv_window(node: Node, shape: Shape) -> Window:
    return Window.of(node, shape, node.input(1).shape[1:3])


def _conv_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    window, (channels, _, _, depth) = conv_window(node, shapes[0]), shapes[1]
    groups, extra = divmod(shapes[0][3], depth)
    if extra or not groups or channels % groups:
        raise ValueError(f"an input of {shapes[0][3]} channels does not fit weights {list(shapes[1])}")
    return window.output_shape(shapes[0][0], channels)


def _conv(node: Node) -> Compute:
    layer = Layer.of(node, CONV_WEIGHTS, rank=4)
    channels, _, _, depth = layer.weights.shape

    def compute(codes: Array, *_: Array) -> Array:
        shape = _conv_shape(node, [codes.shape, layer.weights.shape])
        groups, pixels = codes.shape[3] // depth, math.prod(shape[:3])
        taps = _exact(layer.weights).reshape(groups, channels // groups, -1, depth).transpose(2, 0, 3, 1)
        views = conv_window(node, codes.shape).views(_exact(centred(codes, layer.source)), fill=0)
        sums = np.zeros((groups, pixels, channels // groups))
        for view, tap in zip(views, taps, strict=True):
            sums += view.reshape(pixels, groups, depth).transpose(1, 0, 2) @ tap
        return layer.finish(sums.transpose(1, 0, 2).reshape(shape))

    return compute


def _depthwise_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    window, (leading, _, _, channels) = conv_window(node, shapes[0]), shapes[1]
    if leading != 1 or not shapes[0][3] or channels % shapes[0][3]:
        raise ValueError(f"an input of {shapes[0][3]} channels does not fit weights {list(shapes[1])}")
    return window.output_shape(shapes[0][0], channels)


def _depthwise(node: Node) -> Compute:
    layer = Layer.of(node, DEPTHWISE_WEIGHTS, rank=4)
    channels = layer.weights.shape[3]

    def compute(codes: Array, *_: Array) -> Array:
        sums = np.zeros(_depthwise_shape(node, [codes.shape, layer.weights.shape]), np.int64)
        repeated = centred(codes, layer.source).repeat(channels // codes.shape[3], axis=3)
        views = conv_window(node, codes.shape).views(repeated, fill=0)
        for view, tap in zip(views, layer.weights.reshape(-1, channels), strict=True):
            sums += view * tap
        return layer.finish(sums)

    return compute


def _transposed_conv(node: Node) -> Compute:
    layer = Layer.of(node, TRANSPOSED_WEIGHTS, rank=4, data_position=2)

    def compute(output_shape: Array, _: Array, codes: Array, *__: Array) -> Array:
        # The window is that of the forward convolution, from this output to this input.
        batch, height, width, channels = shape = tuple(output_shape.tolist())
        window = conv_window(node, shape)
        rows, columns = (
            sweep._replace(
                size=max((steps - 1) * sweep.stride + sweep.reach, sweep.padded_size), is_padded=False
            )
            for sweep, steps in zip((window.rows, window.columns), codes.shape[1:3], strict=True)
        )
        sums, values = (
            np.zeros((batch, rows.size, columns.size, channels)),
            _exact(centred(codes, layer.source)),
        )
        for row, column in np.ndindex(rows.taps, columns.taps):
            reached = sums[:, rows.tap(row), columns.tap(column)][:, : codes.shape[1], : codes.shape[2]]
            reached += values @ _exact(layer.weights[:, row, column]).T
        top, left = window.rows.before, window.columns.before
        return layer.finish(sums[:, top : top + height, left : left + width])

    return compute


def _dense_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    channels, depth = shapes[1]
    rows, extra = divmod(math.prod(shapes[0]), depth)
    keeps_rank = node.options.get("keep_num_dims")
    if extra or (keeps_rank and shapes[0][-1:] != (depth,)):
        raise ValueError(f"an input of shape {list(shapes[0])} does not fit weights {list(shapes[1])}")
    return (*shapes[0][:-1], channels) if keeps_rank else (rows, channels)


def dense_layer(node: Node) -> Layer:
    return Layer.of(node, DENSE_WEIGHTS, rank=2)


def _dense(node: Node) -> Compute:
    layer = dense_layer(node)

    def compute(codes: Array, *_: Array) -> Array:
        shape = _dense_shape(node, [codes.shape, layer.weights.shape])
        rows = _exact(centred(codes, layer.source)).reshape(-1, layer.weights.shape[1])
        sums = layer.with_bias(rows @ _exact(layer.weights).T)
        # Alone among the reference kernels, this one rescales in float64.
        return to_codes(round_half_away(sums * layer.factors), layer.target, layer.bounds).reshape(shape)

    return compute


def matmul_factor(node: Node) -> tuple[float, Rescaling]:
    left, right, target = int8_params(node.input(0), node.input(1), node.output)
    return float(scale_precision()(left.scale) * right.scale) / target.scale, Rescaling.DOUBLE


def _batch_matmul(node: Node) -> Compute:
    left, right, target = int8_params(node.input(0), node.input(1), node.output)
    multiplier = Multiplier.of(matmul_factor(node)[0])

    def operand(codes: Array, params: QParams, option: str) -> Array:
        values = _exact(centred(codes, params))
        return values.swapaxes(-1, -2) if node.options.get(option) else values

    return lambda x, y: to_codes(
        multiplier.apply(operand(x, left, "adj_x") @ operand(y, right, "adj_y")), target
    )


def _conv_version(node: Node) -> int | None:
    depth = node.input(0).dimensions[-1]
    return 6 if depth > 0 and depth != node.input(1).shape[-1] else None


def _depthwise_version(node: Node) -> int | None:
    return 2 if any(node.options.get(f"dilation_{axis}_factor", 1) != 1 for axis in "hw") else None


def _dense_version(node: Node) -> int | None:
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
        Versions(3, 4, by_feature=_conv_version, runtimes={4: "2.3.0", 6: "2.9.0"}),
        _conv,
        _conv_shape,
        weights=CONV_WEIGHTS,
        grain=math.prod,
    ),
    Operator(
        "DEPTHWISE_CONV_2D",
        Constraint.WEIGHTED,
        Versions(3, 5, by_feature=_depthwise_version, runtimes={5: "2.3.0"}),
        _depthwise,
        _depthwise_shape,
        weights=DEPTHWISE_WEIGHTS,
        grain=math.prod,
    ),
    Operator(
        "TRANSPOSE_CONV",
        Constraint.WEIGHTED,
        Versions(2, 2, by_feature=_transposed_version, runtimes={2: "2.2.0", 3: "2.3.0", 4: "2.13.0"}),
        _transposed_conv,
        data=(2,),
        weights=TRANSPOSED_WEIGHTS,
        grain=math.prod,
    ),
    Operator(
        "FULLY_CONNECTED",
        Constraint.WEIGHTED,
        Versions(
            4, 7, by_feature=_dense_version, runtimes={5: "2.0.0", 6: "2.1.0", 7: "2.3.0", 11: "2.15.0"}
        ),
        _dense,
        _dense_shape,
        options_table="FullyConnectedOptions",
        int16_options={"quantized_bias_type": _INT64_CODE},  # Required where there is one weight scale.
        weights=DENSE_WEIGHTS,
        grain=math.prod,
    ),
    Operator(
        "BATCH_MATMUL",
        Constraint.FREE,
        Versions(2, 3, runtimes={2: "2.3.0", 3: "2.4.0"}),
        _batch_matmul,
        data=(0, 1),
        symmetric_constants=True,
        grain=math.prod,
    ),
]
