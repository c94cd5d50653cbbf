"""Elementwise operators on two tensors, with broadcasting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, Shape
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.definition import Compute, Constraint, Operator, Versions
from quantizer._ops.integer import centred, int8_params, output_bounds, scale_precision, to_codes

ADD_HEADROOM = 20

COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def is_comparable(params: QParams) -> bool:
    """The comparison kernels round both sides to 1/256 whatever the scale, and go wrong from a scale of 1."""
    return 1 / 1024 <= params.scale < 1


@dataclass(frozen=True)
class CommonScale:
    """Two int8 inputs are shifted left and brought to one scale before they are added or subtracted."""

    inputs: tuple[Multiplier, Multiplier]
    scale: float

    @classmethod
    def of(cls, node: Node, headroom: int) -> "CommonScale":
        left, right, _ = int8_params(node.input(0), node.input(1), node.output)
        common = 2 * max(left.scale, right.scale)
        return cls(
            (Multiplier.of(left.scale / common), Multiplier.of(right.scale / common)), common / 2**headroom
        )


def _on_common_scale(
    node: Node, headroom: int, combine: Callable[[Array, Array], Array], power: int
) -> Compute:
    common, target, bounds = CommonScale.of(node, headroom), node.output.params, output_bounds(node)
    multiplier = Multiplier.of(common.scale**power / target.scale)

    def compute(*operands: Array) -> Array:
        left, right = (
            rescale.apply(centred(codes, tensor.params) << headroom)
            for codes, tensor, rescale in zip(operands, node.present_inputs, common.inputs, strict=True)
        )
        return to_codes(multiplier.apply(combine(left, right)), target, bounds)

    return compute


def _add(node: Node) -> Compute:
    return _on_common_scale(node, ADD_HEADROOM, np.add, power=1)


def _subtract(node: Node) -> Compute:
    return _on_common_scale(node, ADD_HEADROOM, np.subtract, power=1)


def _squared_difference(node: Node) -> Compute:
    return _on_common_scale(node, 7, lambda left, right: (left - right) ** 2, power=2)


def _multiply(node: Node) -> Compute:
    left, right, target = int8_params(node.input(0), node.input(1), node.output)
    multiplier = Multiplier.of(scale_precision()(left.scale) * right.scale / target.scale)
    bounds = output_bounds(node)
    return lambda x, y: to_codes(multiplier.apply(centred(x, left) * centred(y, right)), target, bounds)


def _prelu(node: Node) -> Compute:
    source, slope, target = int8_params(node.input(0), node.input(1), node.output)
    scale = scale_precision()(source.scale)
    positive, negative = (
        Multiplier.of(scale / target.scale),
        Multiplier.of(scale * slope.scale / target.scale),
    )

    def compute(codes: Array, slopes: Array) -> Array:
        x = centred(codes, source)
        return to_codes(
            np.where(x >= 0, positive.apply(x), negative.apply(x * centred(slopes, slope))), target
        )

    return compute


def _broadcast_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    left, right = shapes
    return np.broadcast_shapes(left, right)


def broadcasts_above_rank_4(node: Node) -> int | None:
    left, right = node.input(0).shape, node.input(1).shape
    return 3 if left != right and max(len(left), len(right)) > 4 else None


def _multiply_version(node: Node) -> int | None:
    if node.output.dtype is not DType.INT8 or node.output.qparams is None:
        return None
    left, right = (max(tensor.params.scales) for tensor in node.present_inputs)
    return 3 if left * right >= node.output.params.scale else None


def _binary(
    name: str,
    versions: Versions,
    kernel: Callable[[Node], Compute],
    grain: Callable[[Sequence[float]], float],
) -> Operator:
    table = f"{name.title()}Options" if name in ("ADD", "SUB", "MUL") else None
    # Left on, this option can pick an older and coarser int16 kernel.
    options = {"pot_scale_int16": False} if name in ("ADD", "SUB") else {}
    return Operator(
        name,
        Constraint.FREE,
        versions,
        kernel,
        _broadcast_shape,
        (0, 1),
        table,
        int16_options=options,
        grain=grain,
    )


def _comparison(name: str) -> Operator:
    return Operator(name, Constraint.FREE, Versions(2), shape=_broadcast_shape, data=(0, 1))


OPERATORS = [
    _binary("ADD", Versions(2, 3, runtimes={3: "2.4.0"}), _add, max),
    _binary(
        "SUB",
        Versions(2, 5, by_feature=broadcasts_above_rank_4, runtimes={3: "2.3.0", 5: "2.4.0"}),
        _subtract,
        max,
    ),
    _binary(
        "MUL",
        Versions(2, 4, by_feature=_multiply_version, runtimes={3: "1.15.0", 4: "2.3.0"}),
        _multiply,
        math.prod,
    ),
    _binary(
        "SQUARED_DIFFERENCE",
        Versions(2, runtimes={2: "2.5.0"}),
        _squared_difference,
        lambda scales: max(scales) ** 2,
    ),
    _binary("PRELU", Versions(), _prelu, lambda scales: scales[0]),
    *map(_comparison, COMPARISONS),
    Operator("DIV", stays_float="its int8 kernel can be off by half the range"),
    Operator("FLOOR_DIV", stays_float="its integer kernel ignores the scales"),
    Operator("FLOOR_MOD", stays_float="its integer kernel ignores the scales"),
]
