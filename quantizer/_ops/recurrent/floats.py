"""The float kernels. They update the arrays of their states in place, and can show what goes on inside."""

from collections.abc import Callable
from functools import partial

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array
from quantizer._ops.definition import Compute, UnsupportedError
from quantizer._ops.integer import FUSED_TANH, fused_activation
from quantizer._ops.recurrent import operands as at


def _show_nothing(tensor: Tensor, values: Array) -> None:
    pass


def _activation(node: Node) -> Callable[[Array], Array]:
    if node.options.get("fused_activation_function") == FUSED_TANH:
        return np.tanh
    if (clamp := fused_activation(node)) is None:
        raise UnsupportedError("no kernel for its fused activation")
    return lambda values: values.clip(*clamp.bounds)


def _logistic(values: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * values))


def _clipped(values: Array, limit: float) -> Array:
    return values.clip(-limit, limit) if limit > 0 else values


def lstm(node: Node) -> Compute:
    activation, gates = _activation(node), at.gates_of(node)
    has_norm, inner = bool(node.optional_input(at.FORGET_GATE.norm)), node.intermediates

    def compute(*operands: Array, show: at.Show = _show_nothing) -> Array:
        hidden, cell, steps = (
            operands[at.OUTPUT_STATE],
            operands[at.CELL_STATE],
            at.as_steps(node, operands[0]),
        )
        from_inputs = {gate: steps @ operands[gate.weights].T for gate in gates}
        outputs, cells = (np.empty((len(steps), *each.shape), np.float32) for each in (hidden, cell))

        def argument(step: int, gate: at.Gate) -> Array:
            recurrent = operands[gate.recurrent]
            sums = from_inputs[gate][step] + (
                hidden * recurrent if recurrent.ndim == 1 else hidden @ recurrent.T
            )
            if gate.peephole and at.peephole_of(node, gate):
                sums += cell * operands[gate.peephole]
            if has_norm:
                if inner:
                    show(inner[gate.intermediate], sums)
                deviation = np.sqrt(sums.var(-1, keepdims=True) + at.NORM_EPSILON)
                sums = (sums - sums.mean(-1, keepdims=True)) / deviation * operands[gate.norm]
            return np.asarray(sums + operands[gate.bias])

        for step in range(len(steps)):
            gate_at = partial(argument, step)
            kept = _logistic(gate_at(at.FORGET_GATE))
            taken = _logistic(gate_at(at.INPUT_GATE)) if at.INPUT_GATE in gates else 1 - kept
            updated = kept * cell + taken * activation(gate_at(at.CELL_GATE))
            cells[step] = cell[...] = _clipped(updated, node.options.get("cell_clip", 0))
            result = _logistic(gate_at(at.OUTPUT_GATE)) * activation(cell)
            if node.optional_input(at.PROJECTION):
                if inner:
                    show(inner[at.HIDDEN], result)
                bias = operands[at.PROJECTION_BIAS] if node.optional_input(at.PROJECTION_BIAS) else 0
                result = _clipped(result @ operands[at.PROJECTION].T + bias, node.options.get("proj_clip", 0))
            outputs[step] = hidden[...] = result
        show(node.input(at.OUTPUT_STATE), outputs)
        show(node.input(at.CELL_STATE), cells)
        return at.from_steps(node, outputs)

    return compute


def push_features(state: Array, features: Array) -> Array:
    """Each filter of an SVDF drops its oldest value. Gives the state as [batch, filter, step]."""
    memory = state.reshape(*features.shape, -1)
    memory[..., :-1] = memory[..., 1:]
    memory[..., -1] = features
    return memory


def unit_sums(node: Node, memory: Array, weights: Array, bias: Array | None) -> Array:
    """Each unit of an SVDF adds up `rank` filters over time."""
    sums = (memory * weights).reshape(len(memory), len(weights) // node.options["rank"], -1).sum(-1)
    return np.asarray(sums if bias is None else sums + bias)


def svdf(node: Node) -> Compute:
    activation = _activation(node)

    def compute(
        x: Array,
        features: Array,
        times: Array,
        bias: Array | None,
        state: Array,
        show: at.Show = _show_nothing,
    ) -> Array:
        memory = push_features(state, x @ features.T)
        show(node.input(at.SVDF_STATE), memory[..., -1].copy())
        return activation(unit_sums(node, memory, times, bias))

    return compute
