"""From a layer's sums to its outputs, by the cheapest arithmetic that is exact for every sum it can reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._firmware.kernels import rescale
from quantizer._firmware.kernels.layers import LONGEST_QUICK_SHIFT, Layer
from quantizer._firmware.routine import Cursor, RoutineBuilder
from quantizer._numerics import Array
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.weighted import Rescaling
from quantizer._runtime.codegen.ir import I32, I64, Value

_SATURATED = 2**17  # Steps beyond every output type.


@dataclass(frozen=True)
class Requantizer:
    """Its constants follow the weights in memory. One that all channels share is part of the code."""

    emit: RoutineBuilder
    layer: Layer
    lanes: int
    columns: list[Array]
    formula: Callable[..., Value]  # Of the sums and one value from each column.
    adds_zero_point: bool = False

    def pack(self, channels: Array) -> bytes:
        """For one scalar or vector of sums."""
        return b"".join(column[channels].astype("<i4").tobytes() for column in self.columns if np.ptp(column))

    def load(self, cursor: Cursor) -> list[Value]:
        return [
            cursor.take(I32, self.lanes) if np.ptp(column) else self.emit.constant(I32, column[0], self.lanes)
            for column in self.columns
        ]

    def steps(self, sums: Value, constants: Sequence[Value]) -> Value:
        return self.formula(sums, *constants)

    def outputs(self, sums: Value, constants: Sequence[Value]) -> Value:
        result, layer = self.steps(sums, constants), self.layer
        if result.is_float:
            return result.clamp(*layer.bounds)
        finish = rescale.clamped if self.adds_zero_point else rescale.to_codes
        return finish(result, layer.target, layer.code_bounds)


def requantizer_for(emit: RoutineBuilder, layer: Layer, lanes: int) -> Requantizer:
    multiplier = layer.multiplier
    if multiplier is None:
        return Requantizer(emit, layer, lanes, [], lambda sums: sums)
    is_double = layer.rescaling is Rescaling.DOUBLE
    shifts = -multiplier.exponent
    if layer.sums == I32 and shifts.min() >= 1 and rescale.has_rounding_instructions(emit, lanes):
        return _with_rounding_instructions(emit, layer, multiplier)
    if layer.sums == I32 and not lanes and shifts.max() <= LONGEST_QUICK_SHIFT:
        if is_double and shifts.min() >= 1 and layer.largest_sums.max() < 2**30:
            return _quick_double(emit, layer, multiplier)
        if not is_double and shifts.min() >= 2:
            return _quick_reduced(emit, layer, multiplier)
    return (_any_double if is_double else _any_reduced)(emit, layer, lanes, multiplier)


def _rounds_negatives(layer: Layer) -> bool:
    """The second rounding takes ties below zero down. Behind a RELU nobody sees that."""
    return layer.rescaling is Rescaling.DOUBLE and layer.bounds[0] < layer.target.params.zero_point


def _with_rounding_instructions(emit: RoutineBuilder, layer: Layer, multiplier: Multiplier) -> Requantizer:
    is_double = layer.rescaling is Rescaling.DOUBLE

    def formula(sums: Value, mantissa: Value, exponent: Value) -> Value:
        high = rescale.high_multiply(emit, sums, mantissa, rounds=is_double)
        return rescale.shift_with_ties_up(
            emit, high + (high >> 31) if _rounds_negatives(layer) else high, exponent
        )

    mantissas = multiplier.mantissa if is_double else multiplier.short_mantissa << 16
    return Requantizer(emit, layer, 4, [mantissas, multiplier.exponent], formula)


def _quick_double(emit: RoutineBuilder, layer: Layer, multiplier: Multiplier) -> Requantizer:
    """The multiplication also adds the zero point and the half for the second rounding."""

    shifts, halves = -multiplier.exponent, 2 * layer.target.params.zero_point + 1

    def formula(sums: Value, mantissa: Value, addend: Value, shift: Value) -> Value:
        doubled = sums << 1
        high = rescale.upper_word(emit, doubled, mantissa, addend, rounds=True)
        return (high + (doubled >> 31) if _rounds_negatives(layer) else high) >> shift

    def with_fewer_constants(sums: Value, mantissa: Value, shift: Value) -> Value:
        return formula(sums, mantissa, shift.like(halves) << (shift - 1), shift)

    if emit.is_compact:
        columns = [multiplier.mantissa, shifts]
        return Requantizer(emit, layer, 0, columns, with_fewer_constants, adds_zero_point=True)
    columns = [multiplier.mantissa, halves << (shifts - 1), shifts]
    return Requantizer(emit, layer, 0, columns, formula, adds_zero_point=True)


def _quick_reduced(emit: RoutineBuilder, layer: Layer, multiplier: Multiplier) -> Requantizer:
    def formula(sums: Value, mantissa: Value, half: Value, shift: Value) -> Value:
        return rescale.upper_word(emit, sums, mantissa, half, rounds=False) >> shift

    shifts = -multiplier.exponent - 1
    columns = [multiplier.short_mantissa << 16, 1 << (shifts - 1), shifts]
    return Requantizer(emit, layer, 0, columns, formula, adds_zero_point=True)  # Which in int16 is 0.


def _any_double(emit: RoutineBuilder, layer: Layer, lanes: int, multiplier: Multiplier) -> Requantizer:
    def formula(sums: Value, left: Value, mantissa: Value, right: Value) -> Value:
        shifted = rescale.saturating_shift_left(sums, left) if multiplier.left_shift.any() else sums
        return rescale.shift_with_ties_away(rescale.high_multiply(emit, shifted, mantissa), right)

    columns = [multiplier.left_shift, multiplier.mantissa, multiplier.right_shift]
    return Requantizer(emit, layer, lanes, columns, formula)


def _any_reduced(emit: RoutineBuilder, layer: Layer, lanes: int, multiplier: Multiplier) -> Requantizer:
    def formula(sums: Value, mantissa: Value, shift: Value) -> Value:
        halves = sums.to(I64) * mantissa.to(I64) >> shift.to(I64)
        return ((halves + 1) >> 1).clamp(-_SATURATED, _SATURATED).to(I32)

    columns = [multiplier.short_mantissa, np.maximum(14 - multiplier.exponent, 0)]
    return Requantizer(emit, layer, lanes, columns, formula)
