"""The integer LSTM. LiteRT and tflite-micro take the same steps, but round most of them differently."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import ArrayLike

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, sigmoids, tables
from quantizer._numerics.fixed_point import Multiplier, inverse_sqrt, rounding_shift_right
from quantizer._ops.definition import Compute, UnsupportedError
from quantizer._ops.integer import centred, follows_micro, to_codes
from quantizer._ops.recurrent import operands as at

_Q15 = QParams.of(DType.INT16, 2.0**-15)
GATE_EXPONENT = -12
_Function = Callable[[Array], Array]


def _saturated(values: Array) -> Array:
    return np.asarray(np.minimum(np.maximum(values, -(2**15)), 2**15 - 1))


def _towards_zero(values: Array, divisor: int) -> Array:
    """C's division."""
    return np.asarray(np.sign(values) * (np.abs(values) // divisor))


def _tabulated(function: _Function) -> _Function:
    """Over all int16 values. Negative ones come last, where they find themselves as indices."""
    return function(np.arange(2**16).astype(np.int16).astype(np.int64)).take


@cache
def _logistic(is_micro: bool) -> _Function:
    function: _Function = (lambda x: tables.table_logistic(3 * x)) if is_micro else sigmoids.logistic
    return _tabulated(function)


@cache
def _tanh(is_micro: bool, exponent: int) -> _Function:
    """Of integers whose scale is 2**exponent."""

    def by_table(x: Array) -> Array:
        left, right = max(exponent - GATE_EXPONENT, 0), max(GATE_EXPONENT - exponent, 0)
        return tables.table_tanh(((3 * x << left) + (1 << right >> 1)) >> right)

    function: _Function = by_table if is_micro else partial(sigmoids.tanh, integer_bits=15 + exponent)
    return _tabulated(function)


def _is_micro(node: Node) -> bool:
    """Only tflite-micro has the int16 form, and only LiteRT the variants."""
    is_in_micro = node.op == at.SEQUENCE_LSTM and not at.lstm_variants(node)
    return is_in_micro and (follows_micro(node) or node.output.dtype is DType.INT16)


def _factor(node: Node, source: QParams, position: int, target: float) -> float:
    """From integers times the weights in this position to steps of `target`."""
    real = np.float64 if _is_micro(node) else np.float32
    return float(real(source.scale) * real(node.input(position).params.scale) / real(target))


def _rescaler(factors: ArrayLike) -> _Function:
    """`Multiplier.apply`. A step is short, so its shifts are worked out only once."""
    multiplier = Multiplier.of(factors)
    if multiplier.left_shift.any():
        return multiplier.apply
    mantissa, shift = multiplier.mantissa, multiplier.right_shift
    half, is_shifted = (1 << shift) >> 1, shift > 0

    def apply(values: Array) -> Array:
        high = (values * mantissa + 2**30) >> 31
        return np.asarray((high + half - ((high < 0) & is_shifted)) >> shift)

    return apply


def _product(node: Node, source: QParams, targets: dict[int, float], bias: Array | int = 0) -> _Function:
    """Integers times the matrices in these positions, side by side. Each result has its target's steps."""
    matrices = [node.input(position).value for position in targets]
    matrix = np.vstack(matrices).T.astype(np.float64)  # It holds every sum exactly.
    factors = np.repeat([_factor(node, source, *each) for each in targets.items()], len(matrices[0]))
    rescale = Multiplier.of(factors).apply_reduced if source.dtype is DType.INT16 else _rescaler(factors)
    return lambda codes: rescale((centred(codes, source) @ matrix).astype(np.int64) + bias)


def _normalization(node: Node, gate: at.Gate, scale: float) -> _Function:
    weights, bias = node.input(gate.norm).value, node.input(gate.bias).value
    rescale = _rescaler(node.input(gate.norm).params.scale / at.GATE_SCALE)
    count, unit, least_variance = len(weights), round(1 / at.NORMALIZED_SCALE), max(int(10_000 * scale), 1)

    def normalize(sums: Array) -> Array:
        mean = _towards_zero(sums.sum(-1, keepdims=True) * unit, count)
        squares = np.square(sums).sum(-1, keepdims=True) * (unit**2 // count)
        variance = _towards_zero(squares - mean**2, unit**2)
        normal = inverse_sqrt(np.where(variance < 1, least_variance, variance)).apply(sums * unit - mean)
        return _saturated(rescale(rounding_shift_right(normal * weights + bias, unit.bit_length() - 1)))

    return normalize


class _Gates:
    """The arguments of the gates' activations, in Q3.12. The sums of all gates lie side by side."""

    def __init__(self, node: Node) -> None:
        gates, cell = at.gates_of(node), node.input(at.CELL_STATE)
        has_norm, size = bool(node.optional_input(at.FORGET_GATE.norm)), cell.shape[-1]
        scales = {
            g: node.intermediates[g.intermediate].params.scale if has_norm else at.GATE_SCALE for g in gates
        }
        bias = 0 if has_norm else np.hstack([node.input(gate.bias).value for gate in gates])
        self._from_input = _product(node, node.input(0).params, {g.weights: scales[g] for g in gates}, bias)
        output = node.input(at.OUTPUT_STATE).params
        self._from_output = _product(node, output, {gate.recurrent: scales[gate] for gate in gates})
        self._is_micro = _is_micro(node)
        self.columns = {gate: slice(index * size, (index + 1) * size) for index, gate in enumerate(gates)}
        self._norms = {gate: _normalization(node, gate, scales[gate]) for gate in gates if has_norm}
        self._peepholes = {
            gate: (weights.value, _rescaler(_factor(node, cell.params, gate.peephole, scales[gate])))
            for gate in gates
            if gate.peephole and (weights := at.peephole_of(node, gate))
        }

    def from_input(self, steps: Array) -> Array:
        return _saturated(self._from_input(steps))

    def sums(self, from_input: Array, output: Array) -> Array:
        from_output = self._from_output(output)
        return _saturated(from_input + (_saturated(from_output) if self._is_micro else from_output))

    def argument(self, gate: at.Gate, sums: Array, cell: Array) -> Array:
        own = sums[:, self.columns[gate]]
        if gate in self._peepholes:
            weights, rescale = self._peepholes[gate]
            own = _saturated(own + rescale(cell * weights))
        return self._norms[gate](own) if self._norms else own


def clip_limit(node: Node, option: str, params: QParams) -> int | None:
    steps = np.float32(node.options.get(option, 0)) / np.float32(params.scale)
    return int(min(float(steps), params.dtype.limits[1])) if steps >= 1 else None


def _output_stage(node: Node) -> _Function:
    """From the product of the output gate and the cell's TANH, in Q0.30, to the output."""
    state, factor = node.input(at.OUTPUT_STATE).params, _Q15.scale**2
    if _is_micro(node):
        hidden, rescale = state, _rescaler(factor / state.scale)
    else:
        hidden = node.intermediates[at.HIDDEN].params
        rescale = _rescaler(np.float32(factor / hidden.scale))
    if not node.optional_input(at.PROJECTION):
        return lambda products: to_codes(rescale(products), hidden)
    bias, limit = node.optional_input(at.PROJECTION_BIAS), clip_limit(node, "proj_clip", node.output.params)
    project = _product(node, hidden, {at.PROJECTION: state.scale}, bias.value if bias else 0)
    bounds = (-limit, limit) if limit else None
    return lambda products: to_codes(project(to_codes(rescale(products), hidden)), state, bounds)


def lstm(node: Node) -> Compute:
    """For a node whose types and parameters have been checked."""
    is_micro, cell_params = _is_micro(node), node.input(at.CELL_STATE).params
    if node.output.dtype is DType.INT16 and not is_micro:
        raise UnsupportedError("no runtime has this form of LSTM in int16")
    exponent, limit = round(math.log2(cell_params.scale)), clip_limit(node, "cell_clip", cell_params)
    gates, to_output, logistic = _Gates(node), _output_stage(node), _logistic(is_micro)
    gate_tanh, cell_tanh = _tanh(is_micro, GATE_EXPONENT), _tanh(is_micro, exponent)
    from_kept, from_taken = (
        _rescaler(2.0**-shift) if is_micro else partial(rounding_shift_right, bits=shift)
        for shift in (15, 30 + exponent)
    )

    def advance(sums: Array, cell: Array) -> tuple[Array, Array]:
        kept = logistic(gates.argument(at.FORGET_GATE, sums, cell))
        is_coupled = at.INPUT_GATE not in gates.columns
        taken = 2**15 - 1 - kept if is_coupled else logistic(gates.argument(at.INPUT_GATE, sums, cell))
        added = from_taken(taken * gate_tanh(gates.argument(at.CELL_GATE, sums, cell)))
        cell = _saturated(from_kept(kept * cell) + added)
        cell = np.minimum(np.maximum(cell, -limit), limit) if limit else cell
        return to_output(logistic(gates.argument(at.OUTPUT_GATE, sums, cell)) * cell_tanh(cell)), cell

    def compute(*operands: Array) -> Array:
        output, cell = operands[at.OUTPUT_STATE], operands[at.CELL_STATE]
        from_inputs = gates.from_input(at.as_steps(node, operands[0]))
        results = np.empty((len(from_inputs), *output.shape), output.dtype)
        for step, from_input in enumerate(from_inputs):
            output[...], cell[...] = advance(gates.sums(from_input, output), cell.astype(np.int64))
            results[step] = output
        return at.from_steps(node, results)

    return compute
