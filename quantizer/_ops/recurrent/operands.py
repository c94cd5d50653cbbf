"""Where the fused recurrent operators keep their operands."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType

SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
SEQUENCE_RNN = "UNIDIRECTIONAL_SEQUENCE_RNN"
LSTMS = ("LSTM", SEQUENCE_LSTM)

# A float kernel calls this with the values of each state and each intermediate, for calibration.
Show = Callable[[Tensor, Array], None]


class Gate(NamedTuple):
    """The positions of its operands in an LSTM."""

    weights: int
    recurrent: int
    peephole: int | None
    bias: int
    norm: int
    intermediate: int  # It holds the sum in front of the layer normalization.


INPUT_GATE = Gate(1, 5, 9, 12, 20, 0)  # Without it (CIFG), the cell takes in what it forgets.
FORGET_GATE = Gate(2, 6, 10, 13, 21, 1)
CELL_GATE = Gate(3, 7, None, 14, 22, 2)
OUTPUT_GATE = Gate(4, 8, 11, 15, 23, 3)
GATES = (INPUT_GATE, FORGET_GATE, CELL_GATE, OUTPUT_GATE)
PROJECTION, PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = 16, 17, 18, 19
LSTM_OPERANDS = 24
HIDDEN = 4  # The last intermediate, which holds the output in front of the projection.
NORM_EPSILON = 1e-8

GATE_SCALE = 2.0**-12  # The integer kernels hold the argument of each gate in Q3.12,
NORMALIZED_SCALE = 2.0**-10  # and a normalized sum in these steps.
CELL_EXPONENTS = range(-15, -8)  # The scale of the cell is one of these powers of two.

FEATURE_WEIGHTS, TIME_WEIGHTS, SVDF_BIAS, SVDF_STATE = 1, 2, 3, 4
RNN_WEIGHTS, RNN_RECURRENT, RNN_BIAS, RNN_STATE = 1, 2, 3, 4


def gates_of(node: Node) -> list[Gate]:
    return [gate for gate in GATES if node.optional_input(gate.weights)]


def peephole_of(node: Node, gate: Gate) -> Tensor | None:
    return node.optional_input(gate.peephole) if gate.peephole else None


def lstm_variants(node: Node) -> list[str]:
    """How it differs from the LSTM of Keras."""
    found = {
        "coupled input and forget gates": not node.optional_input(INPUT_GATE.weights),
        "diagonal recurrent weights": len(node.input(FORGET_GATE.recurrent).shape) == 1,
        "peepholes": peephole_of(node, FORGET_GATE),
        "a projection": node.optional_input(PROJECTION),
        "layer normalization": node.optional_input(FORGET_GATE.norm),
    }
    return [name for name, is_there in found.items() if is_there]


def time_axis(node: Node) -> int | None:
    """Of the input and the output. None for an operator that takes one step in each call."""
    if "SEQUENCE" not in node.op or len(node.input(0).shape) != 3:
        return None
    return 0 if node.options.get("time_major") else 1


def step_count(node: Node) -> int:
    """In one call, or -1 if that is open."""
    axis = time_axis(node)
    return 1 if axis is None else node.input(0).dimensions[axis]


def as_steps(node: Node, values: Array) -> Array:
    """As [step, batch, feature]."""
    axis = time_axis(node)
    return values[None] if axis is None else values.swapaxes(0, axis)


def from_steps(node: Node, steps: Array) -> Array:
    axis = time_axis(node)
    return steps[0] if axis is None else np.ascontiguousarray(steps.swapaxes(0, axis))


def zero_state(tensor: Tensor) -> Array:
    is_offset = tensor.dtype is DType.INT8 and tensor.qparams is not None
    return np.full(tensor.shape, tensor.params.zero_points[0] if is_offset else 0, tensor.dtype.numpy)
