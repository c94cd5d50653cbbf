"""Elementwise operators on two tensors, with broadcasting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, Shape
from quantizer._numerics.fixed_point import INT32_MAX, Multiplier
from quantizer._ops.definition import (
    Compute,
    Constraint,
    Kernel,
    Operator,
    UnsupportedError,
    Versions,
)
from quantizer._ops.floating import by_type
from quantizer._ops.gradients import Backward, by_differences
from quantizer._ops.integer import (
    byte_params,
    centred,
    code_params,
    follows_micro,
    output_bounds,
    power_of_two,
    to_codes,
)
from quantizer._ops.traits import Trait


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
        is_squared = node.op == "SQUARED_DIFFERENCE"
        params_of = byte_params if is_squared else code_params
        left, right, target = params_of(node.input(0), node.input(1), node.output)
        is_wide = target.dtype is DType.INT16
        if is_wide and (shifting := cls._by_shifts(node)):
            return shifting
        headroom, power = (7, 2) if is_squared else (15 if is_wide else 20, 1)
        common = 2 * max(left.scale, right.scale)
        inputs = Multiplier.of(left.scale / common), Multiplier.of(right.scale / common)
        return cls(headroom, inputs, Multiplier.of((common / 2**headroom) ** power / target.scale))

    @classmethod
    def _by_shifts(cls, node: Node) -> "CommonScale | None":
        """LiteRT's older int16 kernel, for scales that are powers of two, only shifts one input right."""
        left, right, target = (power_of_two(t.params.scale) for t in (*node.present_inputs, node.output))
        if follows_micro(node) or not node.options.get("pot_scale_int16"):
            return None
        if left is None or right is None or target is None:
            return None
        if max(left, right) != target or min(left, right) < target - 15:
            raise UnsupportedError("its scales are powers of two that its int16 kernel cannot shift between")
        one = Multiplier(np.array(INT32_MAX), np.array(0))  # Near enough to 1 to leave int16 values alone.
        return cls(0, (one.shifted(left - target), one.shifted(right - target)), one)


def _on_common_scale(combine: Callable[[Array, Array], Array]) -> Kernel:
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
    params_of = code_params if node.op == "MUL" else byte_params
    left, right, target = params_of(node.input(0), node.input(1), node.output)
    return Multiplier.of(left.scale * right.scale / target.scale)


def identity_multiplier(node: Node) -> Multiplier:
    """For the positive side of PRELU."""
    return Multiplier.of(node.input(0).params.scale / node.output.params.scale)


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


def broadcast_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    left, right = shapes
    return np.broadcast_shapes(left, right)


def broadcasts_above_rank_4(node: Node) -> int | None:
    left, right = node.input(0).shape, node.input(1).shape
    return 3 if left != right and max(len(left), len(right)) > 4 else None


def _multiply_version(node: Node) -> int | None:
    if node.output.dtype.bits != 8 or node.output.qparams is None:
        return None
    left, right = (max(tensor.params.scales) for tensor in node.present_inputs)
    return 3 if left * right >= node.output.params.scale else None


def _squared_difference_gradient(step: Backward, position: int) -> Array:
    return np.asarray(2 * step.gradient * (step.operand(position) - step.operand(1 - position)))


def _kernel(on_floats: Compute, on_codes: Kernel | None = None, *, fuses: bool = False) -> Kernel:
    return by_type(lambda node: on_floats, on_codes, (0, 1), counts=on_codes is not None, fuses=fuses)


def _binary(name: str, versions: Versions, kernel: Kernel, **more: Any) -> Operator:
    return Operator(name, Constraint.FREE, versions, kernel, broadcast_shape, (0, 1), **more)


_ARITHMETIC = Trait.BINARY | Trait.ARITHMETIC
_LINEAR = _ARITHMETIC | Trait.KEEPS_LEVEL | Trait.BLENDS
_NO_SHIFTS = {"pot_scale_int16": False}  # Left on, this option can pick an older and coarser int16 kernel.

OPERATORS = [
    _binary(
        "ADD",
        Versions(2, 3, runtimes={3: "2.4.0"}),
        _kernel(np.add, _add, fuses=True),
        options_table="AddOptions",
        traits=_LINEAR | Trait.HOMOGENEOUS,
        gradient=lambda step, position: step.gradient,
        int16_options=_NO_SHIFTS,
        grain=max,
    ),
    _binary(
        "SUB",
        Versions(2, 5, by_feature=broadcasts_above_rank_4, runtimes={3: "2.3.0", 5: "2.4.0"}),
        _kernel(np.subtract, _subtract, fuses=True),
        options_table="SubOptions",
        traits=_LINEAR | Trait.HOMOGENEOUS,
        gradient=lambda step, position: -step.gradient if position else step.gradient,
        int16_options=_NO_SHIFTS,
        grain=max,
    ),
    _binary(
        "MUL",
        Versions(2, 4, by_feature=_multiply_version, runtimes={3: "1.15.0", 4: "2.3.0"}),
        _kernel(np.multiply, _multiply, fuses=True),
        options_table="MulOptions",
        traits=_LINEAR,
        gradient=lambda step, position: step.gradient * step.operand(1 - position),
        grain=math.prod,
    ),
    _binary(
        "SQUARED_DIFFERENCE",
        Versions(2, uint8=None, runtimes={2: "2.5.0"}),
        _kernel(lambda left, right: np.square(left - right), _squared_difference),
        traits=Trait.BINARY,
        gradient=_squared_difference_gradient,
        grain=lambda scales: max(scales) ** 2,
    ),
    _binary(
        "PRELU",
        Versions(),
        by_type(lambda node: lambda x, slopes: np.where(x >= 0, x, x * slopes), _prelu, (0, 1)),
        traits=Trait.HOMOGENEOUS,
        gradient=by_differences,
        grain=lambda scales: scales[0],
    ),
    Operator(
        "DIV",
        kernel=_kernel(np.divide, fuses=True),
        shape=broadcast_shape,
        stays_float="its int8 kernel can be off by half the range",
        traits=_ARITHMETIC | Trait.KEEPS_LEVEL,
        pole=1,
        broken_kernel="LiteRT's 8-bit kernel can be wrong by half of the range",
    ),
    Operator("POW", kernel=_kernel(np.power), shape=broadcast_shape, traits=Trait.BINARY | Trait.KEEPS_LEVEL),
    *(
        Operator(
            name,
            stays_float="its integer kernel ignores the scales",
            traits=_ARITHMETIC | Trait.IGNORES_SCALES,
        )
        for name in ("FLOOR_DIV", "FLOOR_MOD")
    ),
]
