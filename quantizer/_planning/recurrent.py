"""Parameters for what lies inside a fused LSTM or SVDF: its weights, biases, states and intermediates."""

import math
from dataclasses import replace

import numpy as np

from quantizer._graph import Node, Tensor, Use
from quantizer._numerics import Array, DType, QParams, Range
from quantizer._ops.integer import fused_activation
from quantizer._ops.recurrent import operands as at
from quantizer._planning.measuring import finite
from quantizer._planning.plan import Choice, Plan

# What a state loses to clipping it loses for all later steps, so it gets room beyond what was seen.
_ROOM = {DType.INT8: 1.1, DType.INT16: 2.0}
_FINEST_CELL = -12  # The gates are no finer.
_BIAS_TYPES = {DType.INT8: DType.INT32, DType.INT16: DType.INT64}
_LARGEST_BIAS = 2.0**30  # In steps. It leaves half of an int32 to the products.
_SMALLEST_SCALE = 1e-12


def output_params(node: Node, dtype: DType, plan: Plan) -> QParams | None:
    """No reader may narrow the output of an LSTM, which is its state, nor widen an SVDF's below its RELU."""
    if node.op == "SVDF":
        return plan.covering(node.output, dtype).params if fused_activation(node) else None
    if pinned := plan.pinned(node.output, dtype):
        return pinned.params
    limit = (node.options.get("proj_clip") or math.inf) if node.optional_input(at.PROJECTION) else 1.0
    return _roomy(node.output, dtype, plan, limit)


def choose_inner_params(node: Node, plan: Plan) -> None:
    """Once those of its input and output are known."""
    (_choose_for_svdf if node.op == "SVDF" else _choose_for_lstm)(node, plan)


def _roomy(tensor: Tensor, dtype: DType, plan: Plan, limit: float = math.inf) -> QParams:
    """Symmetric, so that memory which firmware fills with zeros is a state of zero."""
    reach = min(plan.observed[tensor].extremes.magnitude * _ROOM[dtype], limit)
    return QParams.covering(Range(-reach, reach), dtype, symmetric=True)


def _choose_for_lstm(node: Node, plan: Plan) -> None:
    source, output = plan.reads[Use(node, 0)].params, plan.stored[node.output].params
    _hold(node, at.OUTPUT_STATE, Choice(output, "the same as the output"), plan)
    _hold(node, at.CELL_STATE, Choice(_cell_params(node, plan), "a power of two above its range"), plan)
    for gate in at.gates_of(node):
        _choose_weights(node, gate.recurrent, DType.INT8, plan)
        if gate.peephole and at.peephole_of(node, gate):
            _choose_weights(node, gate.peephole, DType.INT16, plan)
        if node.optional_input(gate.norm):
            sums = node.intermediates[gate.intermediate]
            plan.stored[sums] = Choice(_roomy(sums, DType.INT16, plan), "its calibrated range")
            _choose_weights(node, gate.weights, DType.INT8, plan)
            _choose_with_bias(node, gate.norm, DType.INT16, gate.bias, at.NORMALIZED_SCALE, plan)
        else:
            _choose_with_bias(node, gate.weights, DType.INT8, gate.bias, source.scale, plan)
    if sums_choice := plan.stored.get(node.intermediates[at.FORGET_GATE.intermediate]):
        # LiteRT crashes or gives zeros without it, even where there is no input gate.
        plan.stored.setdefault(node.intermediates[at.INPUT_GATE.intermediate], sums_choice)

    hidden = node.intermediates[at.HIDDEN]
    if node.optional_input(at.PROJECTION):
        params = _roomy(hidden, source.dtype, plan, limit=1.0)
        plan.stored[hidden] = Choice(params, "its calibrated range")
        _choose_with_bias(node, at.PROJECTION, DType.INT8, at.PROJECTION_BIAS, params.scale, plan)
    else:
        plan.stored[hidden] = Choice(output, "the same as the output")


def _cell_params(node: Node, plan: Plan) -> QParams:
    reach = plan.observed[node.input(at.CELL_STATE)].extremes.magnitude * _ROOM[DType.INT16]
    if (clip := node.options.get("cell_clip", 0)) > 0:
        reach = min(reach, clip)
    fitting = (power for power in at.CELL_EXPONENTS if power >= _FINEST_CELL and reach <= 2.0 ** (15 + power))
    return QParams.of(DType.INT16, 2.0 ** next(fitting, at.CELL_EXPONENTS[-1]))


def _choose_for_svdf(node: Node, plan: Plan) -> None:
    state = _roomy(node.input(at.SVDF_STATE), DType.INT16, plan)
    _hold(node, at.SVDF_STATE, Choice(state, "its calibrated range"), plan)
    _choose_weights(node, at.FEATURE_WEIGHTS, DType.INT8, plan)
    # The kernels add up products of 16 by 16 bits in 32. These weights cannot overflow that on any input.
    by_unit = np.abs(_values(node, at.TIME_WEIGHTS)).reshape(node.input(at.SVDF_BIAS).shape[0], -1)
    floor = float(by_unit.sum(1).max()) * 2**15 / _LARGEST_BIAS
    _choose_with_bias(node, at.TIME_WEIGHTS, DType.INT16, at.SVDF_BIAS, state.scale, plan, 1.1 * floor)


def _hold(node: Node, position: int, choice: Choice, plan: Plan) -> None:
    """A state is read as it is stored, since the operator also writes it."""
    plan.stored[node.input(position)] = plan.reads[Use(node, position)] = choice


def _values(node: Node, position: int) -> Array:
    return finite(node.input(position).value, node.input(position))


def _choose_weights(node: Node, position: int, dtype: DType, plan: Plan, floor: float = 0.0) -> float:
    """The kernels take one scale for each matrix. It is returned."""
    scale = float(np.abs(_values(node, position)).max()) / dtype.limits[1]
    buffer = node.input(position).buffer
    given = buffer.trained if buffer else None
    if given and given.dtype is dtype and given.zero_points == (0,):
        scale = max(given.scale, scale * (1 - 1 / dtype.limits[1]))  # Training may have used -128.
    params = QParams.of(dtype, max(scale, floor, _SMALLEST_SCALE))
    plan.reads[Use(node, position)] = Choice(replace(params, is_narrow=True), "symmetric weights")
    return params.scale


def _choose_with_bias(
    node: Node, position: int, dtype: DType, bias: int, source_scale: float, plan: Plan, floor: float = 0.0
) -> None:
    if not node.optional_input(bias):
        _choose_weights(node, position, dtype, plan, floor)
        return
    bias_type = _BIAS_TYPES[plan.types[node]]
    most = _LARGEST_BIAS * 2 ** (plan.types[node].bits - 8)
    floor = max(floor, float(np.abs(_values(node, bias)).max()) / source_scale / most)
    params = QParams.of(bias_type, source_scale * _choose_weights(node, position, dtype, plan, floor))
    plan.reads[Use(node, bias)] = Choice(params, "input scale times weight scale")


def bound_cell(node: Node) -> None:
    """For a quantized LSTM. CMSIS-NN takes "no clip" for a clip at zero, so the cell's range is written."""
    if node.op in at.LSTMS:
        reach, clip = node.input(at.CELL_STATE).params.span.high, node.options.get("cell_clip", 0)
        node.options["cell_clip"] = clip if 0 < clip < reach else reach
