"""Operators that run as a few simpler ones. This only changes the plan, never the model."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType, QParams, Shape
from quantizer._ops.hybrid import has_asymmetric_inputs, is_hybrid
from quantizer._ops.weighted import conv_window, matmul_factor
from quantizer._ops.window import VALID_PADDING
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.reference import blamed_on
from quantizer._runtime.schedule.support import Kind, kind_of

_INTERPOLATED_TYPES = {DType.INT8: DType.INT32, DType.INT16: DType.INT64, DType.FLOAT32: DType.FLOAT32}


def lower_all(nodes: list[Node], shapes: dict[Tensor, Shape]) -> list[Node]:
    """With the input of each hybrid layer encoded. Layers that read the same rows share that."""
    lowered, encoders = [], dict[tuple[Tensor, int, bool], Node]()
    for node in (each for original in nodes for each in lower(original, shapes)):
        if kind_of(node) is not Kind.LAYER or not is_hybrid(node, 0):
            lowered.append(node)
            continue
        source, lowering = node.input(0), _Lowering(origin_of(node), shapes)
        is_matrix = node.op == "FULLY_CONNECTED"
        rows = math.prod(shapes[source]) // node.input(1).shape[1] if is_matrix else shapes[source][0]
        key = source, rows, has_asymmetric_inputs(origin_of(node))
        if key not in encoders:
            encoders[key] = lowering.encoder(*key)
            lowered.append(encoders[key])
        lowered.append(lowering.encoded(node, encoders[key]))
    return lowered


def lower(node: Node, shapes: dict[Tensor, Shape]) -> list[Node]:
    """Adds the shapes of any new tensors."""
    with blamed_on(node):
        if node.op == "TRANSPOSE_CONV":
            return _Lowering(node, shapes).transposed_convolution()
        if node.op == "DEPTHWISE_CONV_2D" and shapes[node.input(0)][3] != shapes[node.output][3]:
            return _Lowering(node, shapes).depth_multiplier()
        if node.op == "BATCH_MATMUL" and _is_layer(node, shapes):
            return _Lowering(node, shapes).constant_matmul()
        if node.op == "RESIZE_BILINEAR" and node.output.dtype in _INTERPOLATED_TYPES:
            return _Lowering(node, shapes).resize()
    return [node]


def _is_layer(matmul: Node, shapes: dict[Tensor, Shape]) -> bool:
    """Whether it multiplies by one constant matrix, and rounds just as a convolution would."""
    source, weights, target = matmul.input(0), matmul.input(1), matmul.output
    if not is_static(weights) or math.prod(shapes[weights][:-2]) > 1 or matmul.options.get("adj_x"):
        return False
    if target.dtype is not DType.INT8:
        return target.dtype is DType.FLOAT32
    factor = source.params.scale * weights.params.scale / target.params.scale
    return weights.params.zero_point == 0 and matmul_factor(matmul)[0] == factor


def origin_of(node: Node) -> Node:
    origin: Node = node.extras.get("origin", node)
    return origin


class _Lowering:
    def __init__(self, node: Node, shapes: dict[Tensor, Shape]) -> None:
        self._origin, self._shapes = node, shapes

    def _node(self, op: str, inputs: tuple[Tensor | None, ...], output: Tensor, **options: Any) -> Node:
        return Node(
            op, inputs, (output,), options, extras={"origin": self._origin}, rounding=self._origin.rounding
        )

    def _move(self, source: Tensor, target: Tensor, function: Callable[[Array], Array]) -> Node:
        return self._node("MOVE", (source,), target, function=function)

    def _like(self, tensor: Tensor, shape: Shape, **changes: Any) -> Tensor:
        new = tensor.clone(shape=shape, signature=None, buffer=None, **changes)
        self._shapes[new] = shape
        return new

    def _constant(self, values: Array, dtype: DType, params: QParams | None = None) -> Tensor:
        new = Tensor.constant("", values, dtype, params)
        self._shapes[new] = new.shape
        return new

    def encoder(self, source: Tensor, rows: int, is_asymmetric: bool) -> Node:
        codes = self._like(source, self._shapes[source], dtype=DType.INT8, qparams=QParams.of(DType.INT8, 1))
        outputs, options = (codes, self._like(source, (rows, 2))), {"is_asymmetric": is_asymmetric}
        return Node("ENCODE", (source,), outputs, options, extras={"origin": self._origin})

    def encoded(self, layer: Node, encoder: Node) -> Node:
        codes, encodings = encoder.outputs
        operands = codes, layer.input(1), layer.optional_input(2), encodings
        return self._node(layer.op, operands, layer.output, **layer.options, is_encoded=True)

    def depth_multiplier(self) -> list[Node]:
        """DEPTHWISE_CONV_2D(multiplier m)    =>    repeat each channel m times -> DEPTHWISE_CONV_2D"""
        node, shape = self._origin, self._shapes[self._origin.input(0)]
        channels = self._shapes[node.output][3]
        repeated = self._like(node.input(0), (*shape[:3], channels))
        return [
            self._move(node.input(0), repeated, lambda values: values.repeat(channels // shape[3], axis=3)),
            self._node(node.op, (repeated, *node.inputs[1:]), node.output, **node.options),
        ]

    def constant_matmul(self) -> list[Node]:
        """Its weights are then packed once, and all matrices of the batch share them.

        BATCH_MATMUL(constant)    =>    RESHAPE -> 1x1 CONV_2D -> RESHAPE
        """
        node, source, weights = self._origin, self._origin.input(0), self._origin.input(1)
        matrix = static_value(weights).reshape(self._shapes[weights][-2:])
        channels, depth = (matrix := matrix if node.options.get("adj_y") else matrix.T).shape
        shape = self._shapes[node.output]
        rows, product = (
            self._like(tensor, (1, 1, math.prod(shape[:-1]), size))
            for tensor, size in ((source, depth), (node.output, channels))
        )
        params = weights.qparams and replace(weights.qparams, axis=0)
        if is_hybrid(node, 0):  # Each row has an encoding of its own.
            layer = self._node(
                "FULLY_CONNECTED", (rows, self._constant(matrix, weights.dtype, params)), product
            )
        else:
            filters = self._constant(matrix.reshape(channels, 1, 1, depth), weights.dtype, params)
            layer = self._node(
                "CONV_2D", (rows, filters), product, padding=VALID_PADDING, stride_h=1, stride_w=1
            )
        return [
            self._node("RESHAPE", (source,), rows, new_shape=rows.shape),
            layer,
            self._node("RESHAPE", (product,), node.output, new_shape=shape),
        ]

    def resize(self) -> list[Node]:
        """RESIZE_BILINEAR    =>    interpolate along the width, without rounding -> along the height"""
        node, source = self._origin, self._origin.input(0)
        (batch, height, _, channels), width = self._shapes[source], self._shapes[node.output][2]
        between = self._like(
            source, (batch, height, width, channels), dtype=_INTERPOLATED_TYPES[source.dtype]
        )
        return [
            self._node("INTERPOLATE", (source,), between, axis=2),
            self._node("INTERPOLATE", (between,), node.output, axis=1),
        ]

    def transposed_convolution(self) -> list[Node]:
        """Each position within a stride has its own subset of the taps, so it becomes its own channels.

        TRANSPOSE_CONV(stride s)    =>    PAD -> CONV_2D(s * s times the channels) -> depth to space, and crop
        """
        node, source, weights = self._origin, self._origin.input(2), self._origin.input(1)
        (batch, height, width, channels), (_, *size, depth) = self._shapes[node.output], self._shapes[source]
        window = conv_window(node, (batch, height, width, channels))
        sweeps = window.rows, window.columns
        (sy, sx), (ty, tx) = [s.stride for s in sweeps], [-(-s.taps // s.stride) for s in sweeps]
        steps = [
            max(-(-(s.before + s.size) // s.stride), length) for s, length in zip(sweeps, size, strict=True)
        ]

        widths = [(0, 0), (ty - 1, steps[0] - size[0]), (tx - 1, steps[1] - size[1]), (0, 0)]
        padded = self._like(source, (batch, steps[0] + ty - 1, steps[1] + tx - 1, depth))
        params = weights.qparams if weights.is_quantized else None
        taps = np.zeros((channels, ty * sy, tx * sx, depth), weights.dtype.numpy)
        taps[...] = np.reshape(params.zero_points if params else 0, (-1, 1, 1, 1))
        taps[:, : sweeps[0].taps, : sweeps[1].taps] = static_value(weights)
        by_phase = taps.reshape(channels, ty, sy, tx, sx, depth)[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)
        if params:
            scales, zero_points = (
                np.resize(v, sy * sx * channels) for v in (params.scales, params.zero_points)
            )
            params = QParams.of(params.dtype, scales, zero_points)
        bias = node.optional_input(3)
        operands = (
            padded,
            self._constant(by_phase.reshape(-1, ty, tx, depth), weights.dtype, params),
            bias and self._constant(np.tile(static_value(bias).reshape(-1), sy * sx), bias.dtype),
        )
        stacked = self._like(node.output, (batch, *steps, sy * sx * channels))

        def spread(values: Array) -> Array:
            image = values.reshape(batch, *steps, sy, sx, channels).transpose(0, 1, 3, 2, 4, 5)
            top, left = (sweep.before for sweep in sweeps)
            return image.reshape(batch, steps[0] * sy, steps[1] * sx, channels)[
                :, top : top + height, left : left + width
            ]

        options = node.options | {"padding": VALID_PADDING, "stride_h": 1, "stride_w": 1}
        return [
            self._node("PAD", (source, self._constant(np.array(widths), DType.INT32)), padded),
            self._node("CONV_2D", operands, stacked, **options),
            self._move(stacked, node.output, spread),
        ]
