"""Optional operands of the fused recurrent operators that come only together. LiteRT takes that on trust."""

from quantizer._errors import ModelError
from quantizer._graph import Node
from quantizer._ops.recurrent import operands as at

_BOTH_WAYS_LSTM, _BOTH_WAYS_RNN = "BIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN"
_BACKWARD = 17  # How far the operands of an LSTM's backward half lie behind those of its forward half.
_INPUT_GATE = (at.INPUT_GATE.recurrent, at.INPUT_GATE.bias)

# By operator: if all of the first positions are there, so must the second be.
_COMPANIONS: dict[str, dict[tuple[int, ...], tuple[int, ...]]] = {
    # The five-operand LSTM has no state at this position.
    **{op: {(at.INPUT_GATE.weights, at.CELL_STATE): _INPUT_GATE} for op in at.LSTMS},
    _BOTH_WAYS_LSTM: {
        (1,): _INPUT_GATE,
        (1 + _BACKWARD,): tuple(position + _BACKWARD for position in _INPUT_GATE),
        (1, 41): (40,),  # Weights for the second input, of the forget gate and of the input gate.
        (1 + _BACKWARD, 45): (44,),
    },
    _BOTH_WAYS_RNN: {(10,): (9, 11)},
}


def check_companions(node: Node) -> None:
    for given, needed in _COMPANIONS.get(node.op, {}).items():
        for position in needed if all(map(node.optional_input, given)) else ():
            node.input(position)  # It raises.
    if node.op == _BOTH_WAYS_RNN and node.optional_input(10):
        _check_second_input(node)


def _check_second_input(node: Node) -> None:
    """LiteRT aborts if it does not fit the first input, or its own weights."""
    first, second = node.input(0), node.input(9)
    wanted = [(*node.input(position).shape[:1], *second.shape[2:]) for position in (1, 5)]
    found = [node.input(position).shape for position in (10, 11)]
    if len(second.shape) != 3 or second.shape[:2] != first.shape[:2] or found != wanted:
        shapes = " and ".join(str(list(shape)) for shape in found)
        raise ModelError(f"{node} cannot take a second input {list(second.shape)} with the weights {shapes}")
