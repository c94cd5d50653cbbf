"""Elementwise functions that are not piecewise linear, and those that only run in float."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, Range, round_half_away, tables
from quantizer._numerics import fixed_point as fixed
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.definition import (
    Compute,
    Constraint,
    Kernel,
    Operator,
    UnsupportedError,
    Versions,
    same_shape,
)
from quantizer._ops.floating import by_type, rounded_once
from quantizer._ops.integer import (
    byte_params,
    centred,
    code_params,
    follows_micro,
    power_of_two,
    tabulated,
    to_codes,
)
from quantizer._ops.traits import Trait

UNIT_INTERVAL = {
    DType.INT8: QParams.of(DType.INT8, 2**-8, -128),
    DType.INT16: QParams.of(DType.INT16, 2**-15),
}
SIGNED_UNIT_INTERVAL = {
    DType.INT8: QParams.of(DType.INT8, 2**-7),
    DType.INT16: QParams.of(DType.INT16, 2**-15),
}
LOGISTIC_REACH = math.log(2**9)  # From here on, an 8-bit LOGISTIC gives its lowest or highest value.
ROOT_FRACTION_BITS = 20

Function = Callable[[Array], Array]


def require_fixed_output(node: Node, by_dtype: Mapping[DType, QParams]) -> None:
    actual = node.output.params
    wanted = by_dtype[DType.INT16 if actual.dtype is DType.INT16 else DType.INT8].as_type(actual.dtype)
    if actual.zero_point != wanted.zero_point or abs(actual.scale / wanted.scale - 1) > 1e-3:
        raise UnsupportedError("its output does not have the fixed parameters")


def _sampled(node: Node, function: Function) -> Compute:
    """The reference kernels fill these tables from the float32 function."""
    source, target = code_params(node.input(0), node.output)
    if source.dtype is DType.INT16:
        table = tables.segment_table(function, source.scale, 0, target.scale)
        return lambda codes: tables.interpolate(table, codes)
    inverse_scale = np.float32(1) / np.float32(target.scale)

    def compute(codes: Array) -> Array:
        with np.errstate(over="ignore"):
            steps = np.clip(function(source.dequantize(codes)) * inverse_scale, -(2**16), 2**16)
        return to_codes(round_half_away(steps), target)

    return tabulated(compute, source)


def exp_rounded_once(x: Array) -> Array:
    return rounded_once(math.exp, np.minimum(x, 100))


def _gelu(node: Node) -> Function:
    def exact(x: Array) -> Array:
        return np.asarray(0.5 * x * rounded_once(math.erfc, x * np.float32(-math.sqrt(0.5))))

    def approximate(x: Array) -> Array:
        inner = np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
        return np.asarray(0.5 * x * (1 + rounded_once(math.tanh, inner)))

    return approximate if node.options.get("approximate") else exact


def _quantized_gelu(node: Node) -> Compute:
    byte_params(node.input(0), node.output)
    return _sampled(node, _gelu(node))


def sigmoid_input_scaling(node: Node) -> tuple[int, int]:
    """An int16 LOGISTIC or TANH brings its input to the table's steps with this 15-bit factor and shift."""
    source, exact_powers = node.input(0).params, (-12, -11) if node.op == "TANH" else (-12,)
    power = power_of_two(source.scale)
    factor, shift = (
        tables.SIGMOID_STEPS * (2.0**power if power and power in exact_powers else source.scale),
        0,
    )
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    return int(min(factor, 2**31)), shift


def _int16_sigmoid(node: Node, function: Function) -> Compute:
    source, target, (whole, shift) = node.input(0).params, node.output.params, sigmoid_input_scaling(node)
    return lambda codes: to_codes(
        function((centred(codes, source) * whole + (1 << shift >> 1)) >> shift), target
    )


def _micro_sigmoid(node: Node, function: Function, output_bits: int) -> Compute:
    """tflite-micro has no int8 tables. It computes in Q4.27."""
    source, target = node.input(0).params, node.output.params
    multiplier = Multiplier.of(source.scale * 2**27)
    radius = int(15 * 2.0 ** (27 - int(multiplier.exponent)))

    def compute(codes: Array) -> Array:
        x = centred(codes, source)
        steps = fixed.rounding_shift_right(function(multiplier.apply(x)), 31 - output_bits)
        return to_codes(np.where((np.abs(x) < radius) | (x == 0), steps, np.sign(x) * 256), target)

    return tabulated(compute, source)


def _logistic(node: Node) -> Compute:
    source, _ = code_params(node.input(0), node.output)
    require_fixed_output(node, UNIT_INTERVAL)
    if source.dtype is DType.INT16:
        return _int16_sigmoid(node, tables.table_logistic)
    if follows_micro(node):
        return _micro_sigmoid(node, fixed.logistic, output_bits=8)
    return _sampled(node, lambda x: 1 / (1 + exp_rounded_once(-x)))


def _tanh(node: Node) -> Compute:
    source, _ = code_params(node.input(0), node.output)
    if source.dtype.bits == 8 and not follows_micro(node):
        return _sampled(node, lambda x: rounded_once(math.tanh, x))
    require_fixed_output(node, SIGNED_UNIT_INTERVAL)
    if source.dtype is DType.INT16:
        return _int16_sigmoid(node, tables.table_tanh)
    return _micro_sigmoid(node, fixed.tanh, output_bits=7)


def _on_positives(function: Function, otherwise: float) -> Function:
    return lambda x: np.where(x > 0, function(np.where(x > 0, x, 1)), np.float32(otherwise))


def _log(node: Node) -> Compute:
    _, target = code_params(node.input(0), node.output)
    return _sampled(node, _on_positives(lambda x: rounded_once(math.log, x), target.span.low))


def _sqrt(node: Node) -> Compute:
    """LiteRT stops at a negative value. Here and in RSQRT it counts as zero, so every code has a result."""
    source, target = code_params(node.input(0), node.output)

    def compute(codes: Array) -> Array:
        roots = np.sqrt(np.maximum(source.dequantize(codes), 0))
        return to_codes(np.trunc(roots / np.float32(target.scale)), target)  # The kernel does not round.

    return tabulated(compute, source)


def root_multiplier(node: Node) -> Multiplier:
    """For RSQRT: from the inverse root of a code, which has ROOT_FRACTION_BITS, to steps of the output."""
    factor = 1 / float(np.sqrt(node.input(0).params.scale) * node.output.params.scale)
    return Multiplier.of(factor).shifted(-ROOT_FRACTION_BITS)


def _rsqrt(node: Node) -> Compute:
    source, target = code_params(node.input(0), node.output)
    if source.dtype is DType.INT16 and not follows_micro(node):
        return _sampled(node, _on_positives(lambda x: 1 / np.sqrt(x), target.span.high))
    multiplier = root_multiplier(node)

    def compute(codes: Array) -> Array:
        x = centred(codes, source)
        roots = fixed.inverse_sqrt(x).shifted(ROOT_FRACTION_BITS).apply(1)
        return to_codes(np.where(x > 0, multiplier.apply(roots), 2**16), target)

    return tabulated(compute, source)


def _curve(
    name: str,
    versions: Versions,
    on_floats: Function,
    on_codes: Kernel,
    traits: Trait = Trait.NONE,
    **more: Any,
) -> Operator:
    constraint = Constraint.FIXED if "fixed" in more else Constraint.FREE
    kernel = by_type(lambda node: on_floats, on_codes)
    return Operator(name, constraint, versions, kernel, same_shape, traits=Trait.UNARY | traits, **more)


def _float_only(name: str, function: Function, traits: Trait = Trait.NONE, **more: Any) -> Operator:
    kernel = by_type(lambda node: function)
    return Operator(name, kernel=kernel, shape=same_shape, traits=Trait.UNARY | traits, **more)


_SIGMOID_VERSIONS = Versions(2, 3, runtimes={3: "2.3.0"})

OPERATORS = [
    _curve(
        "LOGISTIC",
        _SIGMOID_VERSIONS,
        lambda x: 1 / (1 + np.exp(-x)),
        _logistic,
        fixed=UNIT_INTERVAL,
        bounds=Range(0, 1),
        flat_outside=Range(-LOGISTIC_REACH, LOGISTIC_REACH),
    ),
    _curve(
        "TANH",
        _SIGMOID_VERSIONS,
        np.tanh,
        _tanh,
        fixed=SIGNED_UNIT_INTERVAL,
        bounds=Range(-1, 1),
        flat_outside=Range(-LOGISTIC_REACH / 2, LOGISTIC_REACH / 2),
    ),
    _curve(
        "EXP",
        Versions(2, 2, uint8=None, runtimes={2: "2.12.0"}),
        np.exp,
        lambda node: _sampled(node, exp_rounded_once),
        Trait.INTERPOLATES_IN_INT16,
    ),
    Operator(
        "GELU",
        Constraint.FREE,
        Versions(2, uint8=2, runtimes={2: "2.9.0"}),
        by_type(_gelu, _quantized_gelu),
        same_shape,
        traits=Trait.UNARY | Trait.INTERPOLATES_IN_INT16,
        flat_outside=Range(-4, math.inf),
    ),
    _curve(
        "LOG",
        Versions(2, 2, uint8=None, runtimes={2: "2.15.0"}),
        np.log,
        _log,
        Trait.INTERPOLATES_IN_INT16,
        pole=0,
    ),
    _curve(
        "SQRT",
        Versions(2, 2, uint8=None, runtimes={2: "2.21.0"}),
        np.sqrt,
        _sqrt,
        Trait.KEEPS_LEVEL,
        refuses_negatives=True,
    ),
    _curve(
        "RSQRT",
        Versions(2, 3, uint8=None, runtimes={2: "2.5.0", 3: "2.15.0"}),
        lambda x: 1 / np.sqrt(x),
        _rsqrt,
        Trait.INTERPOLATES_IN_INT16,
        pole=0,
        refuses_negatives=True,
    ),
    _float_only(
        "ELU",
        lambda x: np.where(x < 0, np.expm1(x), x),
        stays_float="the reference kernels lack its int8 form",
        flat_outside=Range(-7, math.inf),
        broken_kernel="LiteRT's reference kernels have no integer ELU",
    ),
    _float_only(
        "NEG",
        np.negative,
        Trait.HOMOGENEOUS | Trait.KEEPS_LEVEL | Trait.ARITHMETIC | Trait.IGNORES_SCALES,
        stays_float="its integer kernel ignores the scales",
    ),
    _float_only("SQUARE", np.square, Trait.KEEPS_LEVEL),
    _float_only("SIN", np.sin, Trait.PERIODIC),
    _float_only("COS", np.cos, Trait.PERIODIC),
    _float_only("FLOOR", np.floor, Trait.ARITHMETIC | Trait.GIVES_WHOLE_NUMBERS),
    _float_only("CEIL", np.ceil, Trait.ARITHMETIC | Trait.GIVES_WHOLE_NUMBERS),
    _float_only("ROUND", np.rint, Trait.ARITHMETIC | Trait.GIVES_WHOLE_NUMBERS),
]
