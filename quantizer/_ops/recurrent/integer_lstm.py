"""The integer LSTM. LiteRT and tflite-micro take the same steps, but round most of them differently."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, sigmoids, tables
from quantizer._numerics.fixed_point import Multiplier, inverse_sqrt, rounding_shift_right
from quantizer._ops.definition import Compute, UnsupportedError
from quantizer._ops.integer import centred, follows_micro, power_of_two, tabulated, to_codes
from quantizer._ops.recurrent import operands as at

_Q15 = QParams.of(DType.INT16, 2.0**-15)
_GATE_EXPONENT = -12
_Function = Callable[[Array], Array]


def _saturated(values: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(values, -(2**15)), 2**15 - 1))


def _towards_zero(values: Array, divisor: int) -> Array:
    """C's division."""
    return np.asarray(np.sign(values) * (np.abs(values) // divisor))


@cache
def _logistic(is_micro: bool) -> Compute:
    function: _Function = (lambda x: tables.table_logistic(3 * x)) if is_micro else sigmoids.logistic
    return tabulated(lambda codes: function(codes.astype(np.int64)), _Q15)


@cache
def _tanh(is_micro: bool, exponent: int) -> Compute:
    """Of integers whose scale is 2**exponent."""

    def by_table(x: Array) -> Array:
        left, right = max(exponent - _GATE_EXPONENT, 0), max(_GATE_EXPONENT - exponent, 0)
        return tables.table_tanh(((3 * x << left) + (1 << right >> 1)) >> right)

    function: _Function = by_table if is_micro else partial(sigmoids.tanh, integer_bits=15 + exponent)
    return tabulated(lambda codes: function(codes.astype(np.int64)), _Q15)


def _factor(left: float, right: float, target: float) -> Multiplier:
    """LiteRT works it out in float32, and tflite-micro in float64."""
    return Multiplier.of(np.float32(left) * np.float32(right) / np.float32(target))


class _Product:
    """Integers times one matrix of weights, in steps of `target`."""

    def __init__(self, node: Node, source: QParams, position: int, bias: int | None, target: float) -> None:
        weights, offsets = node.input(position), node.optional_input(bias) if bias else None
        self._source, self._matrix = source, weights.value.T.astype(np.float64)  # It holds every sum exactly.
        self._bias = offsets.value if offsets else 0
        factor = _factor(source.scale, weights.params.scale, target)
        if _is_micro(node):
            factor = Multiplier.of(source.scale * weights.params.scale / target)
        self._rescale = factor.apply_reduced if source.dtype is DType.INT16 else factor.apply

    def __call__(self, codes: Array) -> Array:
        return self._rescale((centred(codes, self._source) @ self._matrix).astype(np.int64) + self._bias)


class _Gate:
    """Gives the argument of its activation, in Q3.12."""

    def __init__(self, node: Node, gate: at.Gate) -> None:
        norm, peephole = node.optional_input(gate.norm), at.peephole_of(node, gate)
        scale = node.intermediates[gate.intermediate].params.scale if norm else at.GATE_SCALE
        self._is_micro = _is_micro(node)
        self.from_input = _Product(
            node, node.input(0).params, gate.weights, None if norm else gate.bias, scale
        )
        self._from_output = _Product(node, node.input(at.OUTPUT_STATE).params, gate.recurrent, None, scale)
        cell_scale = node.input(at.CELL_STATE).params.scale
        self._peephole = peephole and (peephole.value, _factor(cell_scale, peephole.params.scale, scale))
        self._norm = norm and (norm.value, node.input(gate.bias).value, Multiplier.of(norm.params.scale))
        self._least_variance = max(int(10_000 * scale), 1)

    def __call__(self, from_input: Array, output: Array, cell: Array) -> Array:
        from_output = self._from_output(output)
        sums = _saturated(
            _saturated(from_input) + (_saturated(from_output) if self._is_micro else from_output)
        )
        if self._peephole:
            weights, factor = self._peephole
            sums = _saturated(sums + factor.apply(cell * weights))
        return self._normalized(sums, *self._norm) if self._norm else sums

    def _normalized(self, sums: Array, weights: Array, bias: Array, factor: Multiplier) -> Array:
        count, unit = sums.shape[-1], round(1 / at.NORMALIZED_SCALE)
        mean = _towards_zero(sums.sum(-1, keepdims=True) * unit, count)
        squares = np.square(sums).sum(-1, keepdims=True) * (unit**2 // count)
        variance = _towards_zero(squares - mean**2, unit**2)
        normal = inverse_sqrt(np.where(variance < 1, self._least_variance, variance)).apply(
            sums * unit - mean
        )
        weighted = rounding_shift_right(normal * weights + bias, unit.bit_length() - 1)
        return _saturated(factor.shifted(-_GATE_EXPONENT).apply(weighted))


def _is_micro(node: Node) -> bool:
    """Only tflite-micro has the int16 form, and only LiteRT the variants."""
    is_in_micro = node.op == at.SEQUENCE_LSTM and not at.lstm_variants(node)
    return is_in_micro and (follows_micro(node) or node.output.dtype is DType.INT16)


def _limit(node: Node, option: str, params: QParams) -> int | None:
    steps = np.float32(node.options.get(option, 0)) / np.float32(params.scale)
    return int(min(float(steps), params.dtype.limits[1])) if steps >= 1 else None


def lstm(node: Node) -> Compute:
    """For a node whose types and parameters have been checked."""
    is_micro, state = _is_micro(node), node.input(at.OUTPUT_STATE).params
    if node.output.dtype is DType.INT16 and not is_micro:
        raise UnsupportedError("no runtime has this form of LSTM in int16")
    exponent = power_of_two(node.input(at.CELL_STATE).params.scale)
    assert exponent is not None
    gates = {gate: _Gate(node, gate) for gate in at.gates_of(node)}
    logistic, gate_tanh, cell_tanh = (
        _logistic(is_micro),
        _tanh(is_micro, _GATE_EXPONENT),
        _tanh(is_micro, exponent),
    )
    cell_limit = _limit(node, "cell_clip", node.input(at.CELL_STATE).params)
    output_limit = _limit(node, "proj_clip", node.output.params)

    hidden = state if is_micro else node.intermediates[at.HIDDEN].params
    factor = _Q15.scale**2 / hidden.scale
    to_hidden = Multiplier.of(factor if is_micro else np.float32(factor))
    projection = None
    if node.optional_input(at.PROJECTION):
        projection = _Product(node, hidden, at.PROJECTION, at.PROJECTION_BIAS, state.scale)

    def product(left: Array, right: Array, shift: int) -> Array:
        if is_micro:
            return Multiplier.of(2.0**-shift).apply(left * right)
        return rounding_shift_right(left * right, shift)

    def advance(from_input: dict[at.Gate, Array], output: Array, cell: Array) -> tuple[Array, Array]:
        def activated(function: Compute, gate: at.Gate) -> Array:
            return np.asarray(function(gates[gate](from_input[gate], output, cell)))

        kept = activated(logistic, at.FORGET_GATE)
        taken = activated(logistic, at.INPUT_GATE) if at.INPUT_GATE in gates else 2**15 - 1 - kept
        added = product(taken, activated(gate_tanh, at.CELL_GATE), 30 + exponent)
        cell = _saturated(product(kept, cell, 15) + added)
        cell = cell.clip(-cell_limit, cell_limit) if cell_limit else cell
        result = to_codes(to_hidden.apply(activated(logistic, at.OUTPUT_GATE) * cell_tanh(cell)), hidden)
        if projection:
            result = to_codes(
                projection(result), state, (-output_limit, output_limit) if output_limit else None
            )
        return result, cell

    def compute(*operands: Array) -> Array:
        output, cell, steps = (
            operands[at.OUTPUT_STATE],
            operands[at.CELL_STATE],
            at.as_steps(node, operands[0]),
        )
        from_inputs = {position: gate.from_input(steps) for position, gate in gates.items()}
        results = np.empty((len(steps), *output.shape), output.dtype)
        for step in range(len(steps)):
            from_input = {gate: values[step] for gate, values in from_inputs.items()}
            output[...], cell[...] = advance(from_input, output, cell.astype(np.int64))
            results[step] = output
        return at.from_steps(node, results)

    return compute
