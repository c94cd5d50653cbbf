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

COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def is_comparable(params: QParams) -> bool:
    """The comparison kernels round both sides to 1/256 whatever the scale, and go wrong from a scale of 1."""
    return 1 / 1024 <= params.scale < 1


@dataclass(frozen=True)
class CommonScale:
    """ADD, SUB and SQUARED_DIFFERENCE shift both inputs left and bring them to one scale first."""

    headroom: int
    inputs: tuple[Multiplier, Multiplier]
    output: Multiplier

    @classmethod
    def of(cls, node: Node) -> "CommonScale":
        left, right, target = int8_params(node.input(0), node.input(1), node.output)
        headroom, power = (7, 2) if node.op == "SQUARED_DIFFERENCE" else (20, 1)
        common = 2 * max(left.scale, right.scale)
        inputs = Multiplier.of(left.scale / common), Multiplier.of(right.scale / common)
        return cls(headroom, inputs, Multiplier.of((common / 2**headroom) ** power / target.scale))


def _on_common_scale(combine: Callable[[Array, Array], Array]) -> Callable[[Node], Compute]:
    def kernel(node: Node) -> Compute:
        common, target, bounds = CommonScale.of(node), node.output.params, output_bounds(node)

        def compute(*operands: Array) -> Array:
            left, right = (
                rescale.apply(centred(codes, tensor.params) << common.headroom)
                for codes, tensor, rescale in zip(operands, node.present_inputs, common.inputs, strict=True)
            )
            return to_codes(common.output.apply(combine(left, right)), target, bounds)

        return compute

    return kernel


_add, _subtract = _on_common_scale(np.add), _on_common_scale(np.subtract)
_squared_difference = _on_common_scale(lambda left, right: (left - right) ** 2)


def product_multiplier(node: Node) -> Multiplier:
    """For MUL, and for the negative side of PRELU."""
    left, right, target = int8_params(node.input(0), node.input(1), node.output)
    return Multiplier.of(scale_precision()(left.scale) * right.scale / target.scale)


def identity_multiplier(node: Node) -> Multiplier:
    """For the positive side of PRELU."""
    return Multiplier.of(scale_precision()(node.input(0).params.scale) / node.output.params.scale)


def _multiply(node: Node) -> Compute:
    multiplier, bounds = product_multiplier(node), output_bounds(node)
    left, right, target = (tensor.params for tensor in (node.input(0), node.input(1), node.output))
    return lambda x, y: to_codes(multiplier.apply(centred(x, left) * centred(y, right)), target, bounds)


def _prelu(node: Node) -> Compute:
    negative, positive = product_multiplier(node), identity_multiplier(node)
    source, slope, target = (tensor.params for tensor in (node.input(0), node.input(1), node.output))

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
