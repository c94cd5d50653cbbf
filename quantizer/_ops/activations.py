"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, Range, round_half_away
from quantizer._numerics.fixed_point import Multiplier, rounding_shift_right
from quantizer._ops.definition import Compute, Constraint, Operator, UnsupportedError, Versions, same_shape
from quantizer._ops.integer import (
    Activation,
    centred,
    code_bounds,
    int8_params,
    scale_precision,
    tabulated,
    to_codes,
)

UNIT_INTERVAL = {
    DType.INT8: QParams.of(DType.INT8, 2**-8, -128),
    DType.INT16: QParams.of(DType.INT16, 2**-15),
}
SIGNED_UNIT_INTERVAL = {
    DType.INT8: QParams.of(DType.INT8, 2**-7),
    DType.INT16: QParams.of(DType.INT16, 2**-15),
}

Kernel = Callable[[Node], Compute]


def _ratio(numerator: float, denominator: float) -> Multiplier:
    return Multiplier.of(scale_precision()(numerator) / denominator)


def _clamp(bounds: Range) -> Kernel:
    def kernel(node: Node) -> Compute:
        source, target = int8_params(node.input(0), node.output)
        multiplier, limits = _ratio(source.scale, target.scale), code_bounds(target, bounds)
        return tabulated(lambda codes: to_codes(multiplier.apply(centred(codes, source)), target, limits))

    return kernel


def _leaky_relu(node: Node) -> Compute:
    source, target = int8_params(node.input(0), node.output)
    positive = _ratio(source.scale, target.scale)
    negative = _ratio(source.scale * node.options.get("alpha", 0.0), target.scale)

    def compute(codes: Array) -> Array:
        x = centred(codes, source)
        return to_codes(np.where(x >= 0, positive.apply(x), negative.apply(x)), target)

    return tabulated(compute)


def _absolute(node: Node) -> Compute:
    source, target = int8_params(node.input(0), node.output)
    multiplier = _ratio(source.scale, target.scale)
    return tabulated(lambda codes: to_codes(multiplier.apply(np.abs(centred(codes, source))), target))


def _hard_swish(node: Node) -> Compute:
    """x * relu6(x + 3) / 6, in the reference kernel's 16-bit fixed point."""
    source, target = int8_params(node.input(0), node.output)
    to_output, to_gate = _ratio(source.scale / 128, target.scale), _ratio(source.scale / 128, 3 / 32768)
    if to_output.exponent > 0:
        raise UnsupportedError("its output scale is too fine for its input")

    def times(values: Array, multiplier: Multiplier) -> Array:
        mantissa = min((int(multiplier.mantissa) + 2**15) >> 16, 2**15 - 1)
        return np.asarray((values * mantissa + 2**14) >> 15)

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

    return tabulated(compute)


def _sampled(node: Node, function: Callable[[Array], Array]) -> Compute:
    """The reference kernels fill these tables from the float32 function."""
    source, target = int8_params(node.input(0), node.output)
    inverse_scale = np.float32(1) / np.float32(target.scale)

    def compute(codes: Array) -> Array:
        with np.errstate(over="ignore"):
            steps = np.minimum(function(source.dequantize(codes)) * inverse_scale, np.float32(2**16))
        return to_codes(round_half_away(steps), target)

    return tabulated(compute)


def _rounded_once(function: Callable[[float], float], values: Array) -> Array:
    """NumPy's float32 functions vary with the CPU in their last bit. This does not."""
    return np.array([function(value) for value in values.tolist()]).astype(np.float32)


def _exp(x: Array) -> Array:
    return _rounded_once(math.exp, np.minimum(x, 100))


def _gelu(node: Node) -> Compute:
    def exact(x: Array) -> Array:
        return np.asarray(0.5 * x * _rounded_once(math.erfc, x * np.float32(-math.sqrt(0.5))))

    def approximate(x: Array) -> Array:
        inner = np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
        return np.asarray(0.5 * x * (1 + _rounded_once(math.tanh, inner)))

    return _sampled(node, approximate if node.options.get("approximate") else exact)


def _rescaling(name: str, versions: Versions, kernel: Kernel) -> Operator:
    return Operator(name, Constraint.FREE, versions, kernel, same_shape, grain=max)


def _curve(
    name: str, versions: Versions, kernel: Kernel | None = None, fixed: Mapping[DType, QParams] | None = None
) -> Operator:
    constraint = Constraint.FIXED if fixed else Constraint.FREE
    return Operator(name, constraint, versions, kernel, same_shape, fixed=fixed or {})


OPERATORS = [
    _rescaling("RELU", Versions(2, 3, runtimes={2: "2.1.0", 3: "2.5.0"}), _clamp(Activation.RELU.bounds)),
    _rescaling("RELU6", Versions(2, 3, runtimes={3: "2.5.0"}), _clamp(Activation.RELU6.bounds)),
    _rescaling("RELU_N1_TO_1", Versions(), _clamp(Activation.RELU_N1_TO_1.bounds)),
    _rescaling("RELU_0_TO_1", Versions(runtimes={1: "2.10.0"}), _clamp(Range(0, 1))),
    _rescaling("LEAKY_RELU", Versions(1, 2, runtimes={2: "2.3.0"}), _leaky_relu),
    _rescaling("ABS", Versions(2, 3, runtimes={2: "2.4.0", 3: "2.5.0"}), _absolute),
    _rescaling("HARD_SWISH", Versions(runtimes={1: "1.15.0"}), _hard_swish),
    _curve(
        "LOGISTIC",
        Versions(2, 3, runtimes={3: "2.3.0"}),
        lambda node: _sampled(node, lambda x: 1 / (1 + _exp(-x))),
        UNIT_INTERVAL,
    ),
    _curve(
        "TANH",
        Versions(2, 3, runtimes={3: "2.3.0"}),
        lambda node: _sampled(node, lambda x: _rounded_once(math.tanh, x)),
        SIGNED_UNIT_INTERVAL,
    ),
    _curve("EXP", Versions(2, 2, runtimes={2: "2.12.0"}), lambda node: _sampled(node, _exp)),
    _curve("GELU", Versions(2, runtimes={2: "2.9.0"}), _gelu),
    _curve("LOG", Versions(2, 2, runtimes={2: "2.15.0"})),
    Operator("SQRT", Constraint.FREE, Versions(2, 2, runtimes={2: "2.21.0"}), refuses_negatives=True),
    Operator(
        "RSQRT", Constraint.FREE, Versions(2, 3, runtimes={2: "2.5.0", 3: "2.15.0"}), refuses_negatives=True
    ),
    Operator("ELU", stays_float="the reference kernels lack its int8 form"),
    Operator("NEG", stays_float="its integer kernel ignores the scales"),
]
