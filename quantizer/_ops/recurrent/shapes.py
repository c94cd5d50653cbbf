"""Whether the operands of a fused recurrent operator fit each other. Kernels and rewrites rely on it."""

from quantizer._graph import Node
from quantizer._numerics import Shape
from quantizer._ops.recurrent import operands as at

_Shapes = dict[int, Shape]  # By position, for all operands behind the input.


def _lstm(node: Node, batch: int, depth: int) -> _Shapes:
    cells = size = _size(node, at.FORGET_GATE.bias)
    shapes: _Shapes = {}
    if node.optional_input(at.PROJECTION):
        size = _size(node, at.PROJECTION)
        shapes[at.PROJECTION] = size, cells
        if node.optional_input(at.PROJECTION_BIAS):
            shapes[at.PROJECTION_BIAS] = (size,)
    recurrent = node.optional_input(at.FORGET_GATE.recurrent)
    is_diagonal = recurrent and len(recurrent.shape) == 1 and size == cells
    for gate in at.GATES[not node.optional_input(at.INPUT_GATE.weights) :]:
        shapes |= {gate.weights: (cells, depth), gate.bias: (cells,)}
        shapes[gate.recurrent] = (cells,) if is_diagonal else (cells, size)
        if gate.peephole and at.peephole_of(node, at.FORGET_GATE):
            shapes[gate.peephole] = (cells,)
        if node.optional_input(at.FORGET_GATE.norm):
            shapes[gate.norm] = (cells,)
    return shapes | {at.OUTPUT_STATE: (batch, size), at.CELL_STATE: (batch, cells)}


def _rnn(node: Node, batch: int, depth: int) -> _Shapes:
    units = _size(node, at.RNN_BIAS)
    return {
        at.RNN_WEIGHTS: (units, depth),
        at.RNN_RECURRENT: (units, units),
        at.RNN_BIAS: (units,),
        at.RNN_STATE: (batch, units),
    }


def _svdf(node: Node, batch: int, depth: int) -> _Shapes:
    rank, memory = max(node.options.get("rank", 0), 0), _size(node, at.TIME_WEIGHTS, axis=-1)
    units = _size(node, at.FEATURE_WEIGHTS) // max(rank, 1)
    return ({at.SVDF_BIAS: (units,)} if node.optional_input(at.SVDF_BIAS) else {}) | {
        at.FEATURE_WEIGHTS: (units * rank, depth),
        at.TIME_WEIGHTS: (units * rank, memory),
        at.SVDF_STATE: (batch, units * rank * memory),
    }


def _size(node: Node, position: int, axis: int = 0) -> int:
    tensor = node.optional_input(position)
    return tensor.shape[axis] if tensor and tensor.shape else 0


_RULES = {"SVDF": _svdf, "RNN": _rnn, at.SEQUENCE_RNN: _rnn, **dict.fromkeys(at.LSTMS, _lstm)}


def is_well_formed(node: Node) -> bool:
    """For an operator that runs in one direction. The five-operand LSTM of the first converters is not."""
    source = node.optional_input(0)
    if not source or len(source.shape) != 2 + ("SEQUENCE" in node.op) or len(node.outputs) != 1:
        return False
    batch = source.shape[at.time_axis(node) == 0]
    found = {position: tensor.shape for position, tensor in enumerate(node.inputs) if tensor and position}
    wanted = _RULES[node.op](node, batch, source.shape[-1])
    return found == wanted and all(min(shape) > 0 for shape in (source.shape, *wanted.values()))
