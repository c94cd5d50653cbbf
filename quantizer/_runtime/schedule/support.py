"""Which nodes have a generated kernel, and of which kind."""

import math
from enum import Enum, auto

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType
from quantizer._ops import Trait, UnsupportedError, definition_of, has_trait, operators_with
from quantizer._ops.conversions import CODE_TYPES
from quantizer._ops.hybrid import is_hybrid
from quantizer._ops.integer import fused_activation
from quantizer._ops.softmax import has_fine_result
from quantizer._runtime.constants import is_static
from quantizer._runtime.reference import blamed_on, numpy_kernel
from quantizer._runtime.schedule.hybrid import block_size
from quantizer._runtime.schedule.windows import START_POSITIONS, has_fixed_size, is_window


class Kind(Enum):
    ELEMENTWISE = auto()
    SOFTMAX = auto()
    REDUCTION = auto()
    LAYER = auto()
    MATMUL = auto()
    POOL = auto()
    RESIZE = auto()
    RESHAPE = auto()
    MOVEMENT = auto()
    ENCODING = auto()
    CONTROL = auto()  # What is left of loops and branches. Nothing is fused or moved across it.
    WINDOW = auto()
    LOOKUP = auto()  # Rows of a table, by indices that are only known at run time.


_CONVERSIONS = {"QUANTIZE", "DEQUANTIZE", "CAST"}
_ON_ANY_TYPE = {"SELECT", "SELECT_V2", "MAXIMUM", "MINIMUM"}
_ON_BOOLS = {"LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"}
_ON_COUNTS = {"ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"}
_COUNTS = (DType.INT32, DType.INT64)
_ON_CODES = operators_with(Trait.UNARY) | {"ADD", "SUB", "MUL", "SQUARED_DIFFERENCE", "PRELU"}
# Unlike the tables that serve quantized values, each of these has a function in `codegen.kernels.floats`.
ON_FLOATS = operators_with(Trait.COMPARES) | {
    *("ABS", "CEIL", "ELU", "EXP", "FLOOR", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "NEG", "ROUND"),
    *("RSQRT", "SQRT", "SQUARE", "TANH", "ADD", "SUB", "MUL", "DIV", "PRELU", "SQUARED_DIFFERENCE"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"),
}
_MOVES = operators_with(Trait.MOVES_DATA) - {"TOPK_V2", "ONE_HOT", "DYNAMIC_UPDATE_SLICE"}
KINDS = {
    **dict.fromkeys(_MOVES, Kind.MOVEMENT),
    **dict.fromkeys(operators_with(Trait.RESHAPES), Kind.RESHAPE),
    **dict.fromkeys(_CONVERSIONS | _ON_ANY_TYPE | _ON_CODES | ON_FLOATS | _ON_BOOLS, Kind.ELEMENTWISE),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), Kind.REDUCTION),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"), Kind.LAYER),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), Kind.POOL),
    "DYNAMIC_UPDATE_SLICE": Kind.WINDOW,
    "SOFTMAX": Kind.SOFTMAX,
    "BATCH_MATMUL": Kind.MATMUL,
    "RESIZE_BILINEAR": Kind.RESIZE,
    # These only come from lowering and inlining.
    "INTERPOLATE": Kind.RESIZE,
    "ENCODE": Kind.ENCODING,
    "ALIAS": Kind.RESHAPE,
    **dict.fromkeys(("ASSIGN", "COUNT", "JUMP", "LABEL"), Kind.CONTROL),
    "MOVE": Kind.MOVEMENT,
}
_INDEX_POSITIONS = {"GATHER": 1, "EMBEDDING_LOOKUP": 0}
_CODES = {DType.INT8, DType.UINT8, DType.INT16}
_CASTABLE = (DType.FLOAT32, DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.INT32)


def kind_of(node: Node) -> Kind:
    if node.op in _INDEX_POSITIONS and not is_static(node.input(_INDEX_POSITIONS[node.op])):
        return Kind.LOOKUP
    return Kind.WINDOW if is_window(node) else KINDS[node.op]


def data_positions(node: Node) -> list[int]:
    if kind_of(node) in (Kind.ELEMENTWISE, Kind.MATMUL):
        return list(range(len(node.inputs)))
    return definition_of(node).data_positions(node)


def refusal(node: Node) -> str | None:
    if node.op not in KINDS:
        return "no generated kernel for this operator"
    try:
        numpy_kernel(node)  # Generated kernels accept no operands that the NumPy kernel refuses.
        with blamed_on(node):
            _check(node, kind_of(node))
    except UnsupportedError as error:
        return str(error)
    return None


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def _check(node: Node, kind: Kind) -> None:
    positions = data_positions(node)
    others = [tensor for at, tensor in enumerate(node.inputs) if tensor and at not in positions]
    types = {tensor.dtype for tensor in (*map(node.input, positions), *node.outputs)}
    no_kernel = f"no generated kernel for {' with '.join(sorted(map(str, types)))}"
    if node.op == "EMBEDDING_LOOKUP" and len(types) > 1 and node.input(1).is_constant:
        _require(kind is Kind.LOOKUP, "its indices are constant")
        _check_blocks(node.input(1))
        types = {node.output.dtype}  # The NumPy kernel has checked the table.
    elif kind is Kind.MATMUL and is_hybrid(node, 0):
        weights = node.input(1)
        is_matrix = math.prod(weights.shape[:-2]) == 1 and not weights.scale_tensors
        _require(weights.is_constant and is_matrix, "its weights are not one constant matrix")
        types = {node.output.dtype}
    _require(all(dtype.bits >= 8 and dtype.numpy.kind in "biuf" for dtype in types), no_kernel)
    _require(fused_activation(node) is not None, "its fused activation is not a clamp")
    if kind is Kind.ELEMENTWISE:
        is_unary = has_trait(node, Trait.UNARY) or node.op in (*_CONVERSIONS, "LOGICAL_NOT")
        count = 3 if node.op.startswith("SELECT") else 1 if is_unary else 2
        _require(len(node.inputs) == count and len(node.outputs) == 1, "it has the wrong number of operands")
        _require(_has_elementwise_kernel(node, types), no_kernel)
        return
    _require(len(types) == 1 or has_fine_result(node), no_kernel)
    if kind is Kind.WINDOW:
        _require(node.input(START_POSITIONS[node.op]).dtype in _COUNTS, "its indices are not int32 or int64")
        _require(has_fixed_size(node), "the size of its result is computed at run time")
        return
    if kind is Kind.LOOKUP:
        _require(others[0].dtype in _COUNTS, "its indices are not int32 or int64")
        _require(not node.options.get("batch_dims"), "it has batch dimensions")
        return
    _require(all(map(is_static, others)), "an operand other than its data is computed at run time")
    if kind in (Kind.MOVEMENT, Kind.RESHAPE):
        return
    is_float = types == {DType.FLOAT32}
    _require(is_float or (types <= _CODES and node.output.is_quantized), no_kernel)
    if roles := definition_of(node).weights:
        weights, bias = node.input(roles.position), node.optional_input(roles.bias_position)
        rank = 2 if node.op == "FULLY_CONNECTED" else 4
        _require(len(weights.shape) == rank and 0 not in weights.shape, "its weights have an unusual layout")
        if is_float:
            _check_blocks(weights)
            is_stored = weights.is_constant and is_hybrid(node, positions[0])
            floats = [bias] if is_stored else [weights, bias]
            _require(all(t.dtype is DType.FLOAT32 for t in floats if t), "its weights are not float32")
            _require(
                not bias or math.prod(bias.shape) == weights.shape[roles.channel_axis],
                "its bias does not fit",
            )
        else:  # The NumPy kernel has checked the rest.
            _require(all(t.is_constant for t in (weights, bias) if t), "its weights or bias are not constant")


def _check_blocks(weights: Tensor) -> None:
    _require(weights.shape[-1] % (block_size(weights) or 1) == 0, "its blocks do not divide its rows")


def _has_elementwise_kernel(node: Node, types: set[DType]) -> bool:
    source, target = node.input(0), node.output
    if node.op in ("SELECT", "SELECT_V2"):
        # With a vector for a condition, SELECT picks whole rows.
        broadcasts = node.op == "SELECT_V2" or len(source.shape) in (0, len(target.shape))
        return (
            broadcasts
            and source.dtype is DType.BOOL
            and node.input(1).dtype is node.input(2).dtype is target.dtype
        )
    if node.op == "CAST":
        is_count = source.dtype in (*_COUNTS, DType.BOOL) and target.dtype in _COUNTS
        return is_count or (source.dtype in _CASTABLE and target.dtype is DType.FLOAT32)
    if node.op in _CONVERSIONS:
        codes = [tensor for tensor in (source, target) if tensor.dtype is not DType.FLOAT32]
        return all(tensor.dtype in CODE_TYPES and not tensor.params.is_per_axis for tensor in codes)
    if has_trait(node, Trait.COMPARES):
        is_plain = source.dtype in (DType.FLOAT32, *_COUNTS) and source.dtype is node.input(1).dtype
        return is_plain and target.dtype is DType.BOOL
    if types == {DType.BOOL}:
        return node.op in _ON_BOOLS
    if len(types) == 1 and target.dtype in _COUNTS:
        return node.op in _ON_COUNTS and not node.options.get("fused_activation_function")
    if types == {DType.FLOAT32}:
        return node.op in ON_FLOATS
    is_codes = len(types) == 1 and types <= _CODES and target.is_quantized
    return is_codes and node.op in _ON_CODES | _ON_ANY_TYPE
