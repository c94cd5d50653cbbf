"""What the integer kernels of the fused recurrent operators ask of a node."""

import math
from collections.abc import Iterator

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType
from quantizer._ops.integer import FUSED_TANH, Activation, fused_activation, power_of_two
from quantizer._ops.recurrent import operands as at
from quantizer._ops.recurrent.shapes import is_well_formed

_BIAS_TYPES = {DType.INT8: DType.INT32, DType.INT16: DType.INT64}
_TOLERANCE = 1e-3  # Relative. The kernels never read the scale of a bias, and converters round it loosely.


def states_of(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.present_inputs if tensor.is_variable]


def form_misfit(node: Node) -> str | None:
    """Why no kernel of ours takes the node, whatever its types."""
    if not is_well_formed(node):
        return "its operands are not those of the usual form"
    positions = (at.SVDF_STATE,) if node.op == "SVDF" else (at.OUTPUT_STATE, at.CELL_STATE)
    own = [t for t in states_of(node) if not (t.producer or t.buffer) and len(t.uses) == 1]
    if own != states_of(node) or own != [node.input(position) for position in positions]:
        return "its state is not its own"
    if node.op in at.LSTMS and len(node.intermediates) not in (0, at.HIDDEN + 1):
        return f"it has {len(node.intermediates)} intermediates"
    return None


def integer_misfit(node: Node) -> str | None:
    """Why the node has no integer form, whatever its types."""
    if misfit := form_misfit(node):
        return misfit
    if not all(tensor.is_constant or tensor.is_variable for tensor in node.present_inputs[1:]):
        return "its weights are computed"
    if node.op == "SVDF":
        is_kept = fused_activation(node) in (Activation.NONE, Activation.RELU)
    elif len(node.input(at.FORGET_GATE.recurrent).shape) == 1:
        return "its recurrent weights are diagonal"
    elif at.peephole_of(node, at.FORGET_GATE) and len({state.shape for state in states_of(node)}) > 1:
        return "LiteRT's integer kernel misreads peepholes where a projection changes the size"
    else:
        is_kept = node.options.get("fused_activation_function") == FUSED_TANH
    return None if is_kept else "integer kernels ignore its fused activation"


def encoding_faults(node: Node) -> Iterator[str]:
    """In the types and parameters of a quantized node without a misfit. With any, no kernel can run it."""
    operands = {"output": node.output} | {f"input {n}": t for n, t in enumerate(node.inputs) if t}
    types = _svdf_types(node) if node.op == "SVDF" else _lstm_types(node)
    wanted = {"output": node.input(0).dtype} | {f"input {n}": dtype for n, dtype in types.items()}
    if node.op in at.LSTMS and node.intermediates:
        used = range(at.HIDDEN if node.optional_input(at.FORGET_GATE.norm) else 0)
        operands |= {f"intermediate {n}": node.intermediates[n] for n in (*used, at.HIDDEN)}
    elif node.op in at.LSTMS and node.output.dtype is DType.INT8:
        yield "it lacks its five intermediates"
    for role, tensor in operands.items():
        params = tensor.qparams
        if tensor.dtype is not wanted.get(role, tensor.dtype):
            yield f"its {role} must be {wanted[role]}"
        elif params is None or params.is_per_axis or not 0 < params.scale < math.inf:
            yield f"its {role} must have one scale"
        elif params.zero_point and (tensor.is_constant or tensor.dtype.bits > 8):
            yield f"its {role} must have a zero point of 0"
        elif role == f"input {at.CELL_STATE}" and power_of_two(params.scale) not in at.CELL_EXPONENTS:
            yield "the scale of its cell must be a power of two from 2**-15 to 2**-9"


def _lstm_types(node: Node) -> dict[int, DType]:
    dtype = DType.INT16 if node.input(0).dtype is DType.INT16 else DType.INT8
    types = {0: dtype, at.OUTPUT_STATE: dtype, at.CELL_STATE: DType.INT16}
    for gate in at.GATES:
        types |= {gate.weights: DType.INT8, gate.recurrent: DType.INT8, gate.bias: _BIAS_TYPES[dtype]}
        types |= dict.fromkeys(filter(None, (gate.peephole, gate.norm)), DType.INT16)
    return types | {at.PROJECTION: DType.INT8, at.PROJECTION_BIAS: DType.INT32}


def _svdf_types(node: Node) -> dict[int, DType]:
    """tflite-micro also takes a state of int8."""
    held = DType.INT8 if node.input(at.SVDF_STATE).dtype is DType.INT8 else DType.INT16
    types = {0: DType.INT8, at.FEATURE_WEIGHTS: DType.INT8, at.SVDF_BIAS: DType.INT32}
    return types | {at.TIME_WEIGHTS: held, at.SVDF_STATE: held}


def faults_of(node: Node) -> Iterator[str]:
    """Of any file's node. The forms of the first converters, in uint8 or with more intermediates, pass."""
    if node.output.dtype not in _BIAS_TYPES or form_misfit(node):
        return
    if misfit := integer_misfit(node):
        yield misfit
    else:
        yield from list(encoding_faults(node)) or _silent_faults(node)


def _silent_faults(node: Node) -> Iterator[str]:
    """Of a node that is rightly encoded. Kernels run it, but do not compute what its parameters say."""
    output = node.output.params
    if node.op == "SVDF":
        if fused_activation(node) is Activation.RELU and output.span.low < 0:
            yield "its kernels ignore its RELU, so its output must not reach below zero"
        sums = {at.SVDF_BIAS: node.input(at.SVDF_STATE).params.scale * _scale(node, at.TIME_WEIGHTS)}
    else:
        state = node.input(at.OUTPUT_STATE).params
        hidden = node.intermediates[at.HIDDEN].params if node.intermediates else state
        has_projection = node.optional_input(at.PROJECTION) is not None
        if state != output or (hidden != output and not has_projection):
            yield "its output, its output state and its hidden values must have the same parameters"
        sums = {at.PROJECTION_BIAS: hidden.scale * _scale(node, at.PROJECTION)} if has_projection else {}
        for gate in at.gates_of(node):
            if node.optional_input(gate.norm):
                sums[gate.bias] = at.NORMALIZED_SCALE * _scale(node, gate.norm)
            else:
                sums[gate.bias] = _scale(node, 0) * _scale(node, gate.weights)
    for position, scale in sums.items():
        if (bias := node.optional_input(position)) and abs(bias.params.scale - scale) > _TOLERANCE * scale:
            yield f"the scale of its bias {bias.name!r} must be that of the sums"


def _scale(node: Node, position: int) -> float:
    return node.input(position).params.scale
