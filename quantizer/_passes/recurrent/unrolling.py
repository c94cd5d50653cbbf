"""Fused recurrent operators as plain ones, step by step. All steps share their weights."""

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._ops.integer import FUSED_TANH, Activation, fused_activation
from quantizer._ops.recurrent import operands as at
from quantizer._ops.window import VALID_PADDING
from quantizer._passes.recurrent.steps import StepBuilder
from quantizer._passes.targeting.builder import require

MOST_STEPS = 256  # Each adds its own operators to the file, and to the time that quantizing takes.


def unroll(builder: StepBuilder, node: Node) -> None:
    require(0 < at.step_count(node) <= MOST_STEPS)
    (_svdf if node.op == "SVDF" else _lstm if node.op in at.LSTMS else _rnn)(builder, node)


def _rnn(builder: StepBuilder, node: Node) -> None:
    """h = activation(FULLY_CONNECTED(x) + FULLY_CONNECTED(h))"""
    state, outputs = node.input(at.RNN_STATE), []
    hidden = builder.read(state)
    for from_input in builder.dense_by_step(node.input(at.RNN_WEIGHTS), node.input(at.RNN_BIAS)):
        from_hidden = hidden and builder.dense(hidden, node.input(at.RNN_RECURRENT))
        outputs.append(hidden := builder.activated(builder.total(from_input, from_hidden)))
    builder.keep(state, outputs[-1])
    builder.end_with_steps(outputs)


def _lstm(builder: StepBuilder, node: Node) -> None:
    """i, f, g, o = SPLIT(FULLY_CONNECTED(x) + FULLY_CONNECTED(h))
    c = LOGISTIC(f) * c + LOGISTIC(i) * activation(g)
    h = LOGISTIC(o) * activation(c)
    """
    gates, outputs = at.gates_of(node), list[Tensor]()
    has_norm = node.optional_input(at.FORGET_GATE.norm) is not None
    weights = builder.floats(np.vstack([node.input(gate.weights).value for gate in gates]))
    bias = None if has_norm else builder.floats(np.hstack([node.input(gate.bias).value for gate in gates]))
    matrices = (node.input(gate.recurrent).value for gate in gates)
    recurrent = builder.floats(np.vstack([np.diag(each) if each.ndim == 1 else each for each in matrices]))

    hidden, cell = (builder.read(node.input(position)) for position in (at.OUTPUT_STATE, at.CELL_STATE))
    grows_by_one = cell is None and node.options.get("fused_activation_function") == FUSED_TANH
    for step, from_input in enumerate(builder.dense_by_step(weights, bias), 1):
        joined = builder.total(from_input, hidden and builder.dense(hidden, recurrent))
        sums = dict(zip(gates, builder.parts(joined, len(gates)), strict=True))
        cell = _next_cell(builder, sums, cell)
        if (limit := node.options.get("cell_clip", 0)) < step or not grows_by_one:
            cell = builder.clipped(cell, limit)
        shown = builder.elementwise("LOGISTIC", _argument(builder, at.OUTPUT_GATE, sums, cell))
        hidden = builder.elementwise("MUL", shown, builder.activated(cell))
        if projection := node.optional_input(at.PROJECTION):
            hidden = builder.dense(hidden, projection, node.optional_input(at.PROJECTION_BIAS))
            hidden = builder.clipped(hidden, node.options.get("proj_clip", 0))
        outputs.append(hidden)
    assert cell
    builder.keep(node.input(at.OUTPUT_STATE), outputs[-1])
    builder.keep(node.input(at.CELL_STATE), cell)
    builder.end_with_steps(outputs)


def _next_cell(builder: StepBuilder, sums: dict[at.Gate, Tensor], cell: Tensor | None) -> Tensor:
    kept = builder.elementwise("LOGISTIC", _argument(builder, at.FORGET_GATE, sums, cell))
    if at.INPUT_GATE in sums:
        taken = builder.elementwise("LOGISTIC", _argument(builder, at.INPUT_GATE, sums, cell))
    else:
        taken = builder.add("SUB", builder.floats([1.0]), kept, like=kept)
    added = builder.elementwise("MUL", taken, builder.activated(_argument(builder, at.CELL_GATE, sums, cell)))
    return builder.total(added, cell and builder.elementwise("MUL", kept, cell))


def _argument(
    builder: StepBuilder, gate: at.Gate, sums: dict[at.Gate, Tensor], cell: Tensor | None
) -> Tensor:
    """Of a gate's activation: its sum, with the peephole and the layer normalization if it has them."""
    node, result = builder.node, sums[gate]
    if cell and (peephole := at.peephole_of(node, gate)):
        result = builder.total(result, builder.elementwise("MUL", cell, peephole))
    if norm := node.optional_input(gate.norm):

        def mean(source: Tensor) -> Tensor:
            return builder.add(
                "MEAN", source, builder.integers([1]), like=(source.shape[0], 1), keep_dims=True
            )

        centred = builder.elementwise("SUB", result, mean(result))
        variance = builder.total(
            mean(builder.elementwise("MUL", centred, centred)), builder.floats([at.NORM_EPSILON])
        )
        normal = builder.elementwise("MUL", centred, builder.elementwise("RSQRT", variance))
        result = builder.total(builder.elementwise("MUL", normal, norm), node.input(gate.bias))
    return result


def _svdf(builder: StepBuilder, node: Node) -> None:
    """A streaming convolution, over a window that has a row for each step and a column for each rank.

    x -> FULLY_CONNECTED -> CONCATENATION -> DEPTHWISE_CONV_2D
           READ_VARIABLE ----'       '-----> SLICE -> ASSIGN_VARIABLE
    """
    state, rank, batch = node.input(at.SVDF_STATE), node.options["rank"], node.input(0).shape[0]
    features, times = node.input(at.FEATURE_WEIGHTS).value, node.input(at.TIME_WEIGHTS).value
    units, memory = len(features) // rank, times.shape[1]
    by_rank = builder.floats(features.reshape(units, rank, -1).swapaxes(0, 1).reshape(features.shape))
    window = builder.reshaped(builder.dense(node.input(0), by_rank), (batch, 1, rank, units))
    if memory > 1:
        shape = batch, memory - 1, rank, units
        past = builder.read(state, shape)
        window = builder.add("CONCATENATION", past, window, like=(batch, memory, rank, units), axis=1)
        limits = builder.integers((0, 1, 0, 0)), builder.integers(shape)
        builder.keep(state, builder.add("SLICE", window, *limits, like=shape))

    taps = builder.floats(times.reshape(units, rank, memory).T[None])
    bias = node.optional_input(at.SVDF_BIAS) or builder.floats(np.zeros(units))
    ones = ("stride_w", "stride_h", "dilation_w_factor", "dilation_h_factor", "depth_multiplier")
    clamp = fused_activation(node)
    options = dict.fromkeys(ones, 1) | {"padding": VALID_PADDING}
    options["fused_activation_function"] = int(clamp or Activation.NONE)
    result = builder.add("DEPTHWISE_CONV_2D", window, taps, bias, like=(batch, 1, 1, units), **options)
    builder.end_with_steps([builder.activated(result) if clamp is None else result])
