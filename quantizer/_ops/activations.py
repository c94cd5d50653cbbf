"""Elementwise functions of one tensor that integer kernels compute by rescaling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, Range
from quantizer._numerics.fixed_point import Multiplier, rounding_shift_right
from quantizer._ops.definition import (
    Compute,
    Constraint,
    Kernel,
    Operator,
    UnsupportedError,
    Versions,
    same_shape,
)
from quantizer._ops.floating import by_type
from quantizer._ops.integer import (
    Activation,
    byte_params,
    centred,
    code_bounds,
    code_params,
    tabulated,
    to_codes,
)
from quantizer._ops.traits import Trait


def _clamp(bounds: Range, params_of: Callable[..., list[QParams]] = code_params) -> Kernel:
    def on_codes(node: Node) -> Compute:
        source, target = params_of(node.input(0), node.output)
        multiplier, limits = Multiplier.of(source.scale / target.scale), code_bounds(target, bounds)
        return tabulated(
            lambda codes: to_codes(multiplier.apply(centred(codes, source)), target, limits), source
        )

    return by_type(lambda node: lambda x: np.clip(x, *bounds), on_codes)


def _float_leaky_relu(node: Node) -> Compute:
    return lambda x: np.where(x > 0, x, x * np.float32(node.options.get("alpha", 0.0)))


def _leaky_relu(node: Node) -> Compute:
    source, target = code_params(node.input(0), node.output)
    positive = Multiplier.of(source.scale / target.scale)
    negative = Multiplier.of(source.scale * node.options.get("alpha", 0.0) / target.scale)

    def compute(codes: Array) -> Array:
        x = centred(codes, source)
        return to_codes(np.where(x >= 0, positive.apply(x), negative.apply(x)), target)

    return tabulated(compute, source)


def _absolute(node: Node) -> Compute:
    source, target = code_params(node.input(0), node.output)
    multiplier = Multiplier.of(source.scale / target.scale)
    return tabulated(lambda codes: to_codes(multiplier.apply(np.abs(centred(codes, source))), target), source)


def _hard_swish(node: Node) -> Compute:
    """x * relu6(x + 3) / 6, in the reference kernel's 16-bit fixed point."""
    source, target = byte_params(node.input(0), node.output)
    to_output, to_gate = (
        Multiplier.of(source.scale / 128 / target.scale),
        Multiplier.of(source.scale / 128 / (3 / 32768)),
    )
    if to_output.exponent > 0:
        raise UnsupportedError("its output scale is too fine for its input")

    def times(values: Array, multiplier: Multiplier) -> Array:
        return np.asarray((values * multiplier.short_mantissa + 2**14) >> 15)

    def shift_left(values: Array, bits: int) -> Array:
        return np.asarray(np.clip(values << min(bits, 16), *DType.INT16.limits))

    def compute(codes: Array) -> Array:
        x = centred(codes, source) << 7
        if to_gate.exponent > 0:
            gate = shift_left(times(shift_left(x, int(to_gate.exponent) - 1), to_gate), 1)
        else:
            gate = rounding_shift_right(times(x, to_gate), to_gate.right_shift)
        product = ((gate + 2**15) >> 1) * times(x, to_output)
        truncated = np.sign(product) * (np.abs(product) >> 15)
        return to_codes(rounding_shift_right(truncated, to_output.right_shift), target)

    return tabulated(compute, source)


def _float_hard_swish(node: Node) -> Compute:
    return lambda x: x * np.clip(x + 3, 0, 6) / 6


def _rescaling(
    name: str, versions: Versions, kernel: Kernel, traits: Trait = Trait.NONE, **more: Any
) -> Operator:
    return Operator(
        name, Constraint.FREE, versions, kernel, same_shape, traits=Trait.UNARY | traits, grain=max, **more
    )


def _clamping(name: str, versions: Versions, bounds: Range, traits: Trait = Trait.NONE) -> Operator:
    kernel = _clamp(bounds, code_params if versions.int16 else byte_params)
    return _rescaling(name, versions, kernel, Trait.CLAMPS | traits, bounds=bounds, flat_outside=bounds)


OPERATORS = [
    _clamping(
        "RELU",
        Versions(2, 3, uint8=2, runtimes={2: "2.1.0", 3: "2.5.0"}),
        Activation.RELU.bounds,
        Trait.HOMOGENEOUS | Trait.KEEPS_LEVEL,
    ),
    # It commutes with a scale only below its upper bound, which whoever scales it has to check.
    _clamping("RELU6", Versions(2, 3, runtimes={3: "2.5.0"}), Activation.RELU6.bounds, Trait.HOMOGENEOUS),
    _clamping("RELU_N1_TO_1", Versions(), Activation.RELU_N1_TO_1.bounds),
    _clamping("RELU_0_TO_1", Versions(runtimes={1: "2.10.0"}), Range(0, 1)),
    _rescaling(
        "LEAKY_RELU",
        Versions(1, 2, runtimes={2: "2.3.0"}),
        by_type(_float_leaky_relu, _leaky_relu),
        Trait.HOMOGENEOUS,
    ),
    _rescaling(
        "ABS",
        Versions(2, 3, uint8=None, runtimes={2: "2.4.0", 3: "2.5.0"}),
        by_type(lambda node: np.abs, _absolute),
        Trait.HOMOGENEOUS | Trait.KEEPS_LEVEL | Trait.ARITHMETIC,
    ),
    _rescaling(
        "HARD_SWISH",
        Versions(runtimes={1: "1.15.0"}),
        by_type(_float_hard_swish, _hard_swish),
        flat_outside=Range(-3, math.inf),
    ),
]
