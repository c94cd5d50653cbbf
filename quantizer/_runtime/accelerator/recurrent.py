"""The operators that an accelerator's compiler makes of a fused LSTM, so that each can be costed."""

from typing import NamedTuple

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import DType, Shape
from quantizer._ops.recurrent import operands as at


class Unrolled(NamedTuple):
    step: Graph
    repeats: int


def unrolled_lstm(node: Node, input_shape: Shape) -> Unrolled:
    """As Vela does it: weights are fetched anew in each step, and a leading batch is taken row by row."""
    axis = at.time_axis(node)
    rows = input_shape[1] if axis == 0 else input_shape[0] if axis is None else 1
    repeats = 1 if axis is None else input_shape[0] * input_shape[1] // max(rows, 1)
    cell = Tensor("cell", DType.INT16, (rows, node.input(at.CELL_STATE).shape[-1]))
    source = node.input(0).clone(shape=(rows, input_shape[-1]), signature=None)
    hidden = node.output.clone(shape=(rows, node.input(at.OUTPUT_STATE).shape[-1]), signature=None)
    step = Graph([source, hidden, cell])

    def add(op: str, *inputs: Tensor, like: Tensor = cell) -> Tensor:
        return step.add(Node(op, inputs, (like.clone(),))).output

    gates = {}
    for gate in at.gates_of(node):
        from_input = add("FULLY_CONNECTED", source, node.input(gate.weights).clone())
        sums = add("ADD", from_input, add("FULLY_CONNECTED", hidden, node.input(gate.recurrent).clone()))
        # The curve itself is looked up on the way out of the ADD. Clamping a LOGISTIC takes a pass.
        gates[gate] = sums if gate is at.CELL_GATE else add("SLICE", sums)
    kept = add("MUL", gates[at.FORGET_GATE], cell)
    updated = add("ADD", kept, add("MUL", gates.get(at.INPUT_GATE, kept), gates[at.CELL_GATE]))
    curved = add("SLICE", add("SLICE", updated))  # A pass for the clip, and one for the TANH.
    add("SLICE", add("MUL", gates[at.OUTPUT_GATE], curved, like=hidden), like=hidden)
    step.outputs = [each.output for each in step.nodes]  # So that none of them counts as folded away.
    return Unrolled(step, repeats)
