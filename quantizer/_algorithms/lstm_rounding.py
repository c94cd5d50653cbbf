"""GPTQ and bias correction for the gates of a fused LSTM, whose matrices have only one scale each.

A gate is one layer over the input and the last output side by side, so each matrix makes up for the other.
"""

import numpy as np

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.analysis.moments import Moments
from quantizer._algorithms.candidate import Candidate, set_constant
from quantizer._algorithms.context import Context
from quantizer._algorithms.gptq import round_in_turn
from quantizer._algorithms.layerwise import NOT_FINITE
from quantizer._graph import Graph, Node, Use
from quantizer._interpreter.floats import trace
from quantizer._numerics import Array
from quantizer._ops.recurrent import operands as at
from quantizer._planning import Plan
from quantizer._runtime.control import has_state


def round_lstm_weights(candidate: Candidate, context: Context) -> Applied:
    if not candidate.has(*at.LSTMS):
        return Applied(None)
    candidate = candidate.copy()
    plan, skipped = candidate.solved(), dict[Node, str]()
    graphs = {n: g for g in candidate.model.graphs for n in g.nodes if n.op in at.LSTMS and n in plan.types}
    measured = _measure(candidate, context, list(graphs))
    for node, graph in graphs.items():
        if (moments := measured.get(node)) is None:
            skipped[node] = "no sample reaches it"
        elif not np.isfinite(moments.inputs).all():
            skipped[node] = NOT_FINITE
        else:
            for gate in at.gates_of(node):
                _round_gate(graph, node, gate, moments, context.caution.damping, plan)
    return Applied(candidate if len(skipped) < len(graphs) else None, skipped)


def _measure(candidate: Candidate, context: Context, nodes: list[Node]) -> dict[Node, Moments]:
    measured: dict[Node, Moments] = {}
    carried: dict[Node, Array] = {}
    is_streaming = has_state(candidate.model)
    for values in trace(candidate.model, context.samples, {t for n in nodes for t in (n.input(0), n.output)}):
        for node in (node for node in nodes if node.input(0) in values and node.output in values):
            inputs, outputs = (at.as_steps(node, values[tensor]) for tensor in (node.input(0), node.output))
            before = np.concatenate([carried.get(node, np.zeros_like(outputs[:1])), outputs[:-1]])
            if is_streaming:
                carried[node] = outputs[-1:]
            rows = np.concatenate([inputs, before], -1, dtype=np.float64)
            rows = rows.reshape(1, -1, rows.shape[-1])
            with np.errstate(all="ignore"):
                moments = Moments.of(rows, rows[..., :0])
                measured[node] = measured[node] + moments if node in measured else moments
    return measured


def _round_gate(
    graph: Graph, node: Node, gate: at.Gate, moments: Moments, damping: float, plan: Plan
) -> None:
    params = {position: plan.reads[Use(node, position)].params for position in (gate.weights, gate.recurrent)}
    exact = np.hstack([node.input(position).value for position in params])
    steps = np.hstack([each.grid(node.input(position).shape)[0] for position, each in params.items()])
    has_bias = node.optional_input(gate.norm) is None  # Behind a normalization it cannot take up an error.
    hessian = moments.about_zero(is_mean_corrected=has_bias).damped(damping)
    lowest, highest = (np.full(exact.T[None].shape, limit) for limit in params[gate.weights].code_limits)
    rounded = round_in_turn(exact.T[None], hessian, steps.T[None], lowest, highest)[0].T

    parts = np.hsplit(rounded, [node.input(gate.weights).shape[1]])
    for (position, own), weights in zip(params.items(), parts, strict=True):
        set_constant(graph, node, position, weights)
        buffer = node.input(position).buffer
        assert buffer
        buffer.trained = own  # The largest weight may have moved, and the scale must not follow it.
    if has_bias:
        shift = (exact - rounded) @ moments.mean_patch.ravel()
        set_constant(graph, node, gate.bias, node.input(gate.bias).value + shift)


# A few held-out sequences are too noisy to show its gain, and with few samples damping makes it harmless.
LSTM_ROUNDING = Algorithm("GPTQ for fused LSTMs", round_lstm_weights, is_baseline=True)
