"""Integer forms for the operators whose plain kernel is wrong somewhere, or cannot hold their result.

They replace quantized nodes, and need no calibration: every new range follows from the node's own.
"""

import math

from quantizer._graph import Graph, Mark, Node, Tensor
from quantizer._numerics import DType, QParams, Range, Shape
from quantizer._ops import OPERATORS, definition_of
from quantizer._ops.reductions import reduced_count
from quantizer._ops.softmax import FINE_PROBABILITIES, WIDEST_FINE_SOFTMAX, row_length
from quantizer._passes.editing import integer_constant
from quantizer._targets import Target, violation_of

_ASSUMED_LENGTH = 4096  # Of an axis whose size varies.
_PLAIN = {"fused_activation_function": 0}  # Vela needs the table of options to be there.


def has_safe_form(node: Node, dtype: DType, target: Target) -> bool:
    if node.op == "SUM":
        return bool(reduced_count(node))
    if not target.kernels.like_litert or dtype.bits != 8:
        return False
    if node.op == "SOFTMAX":
        return not WIDEST_FINE_SOFTMAX < row_length(node) < math.inf
    return node.op == "LOG_SOFTMAX" and not definition_of(node).fault(node, dtype)


def apply_safe_form(graph: Graph, node: Node, dtype: DType, target: Target) -> None:
    """An accelerator keeps an operator that it would otherwise lose. It has none of the CPU's faults."""
    steps = _steps(node, dtype, target)
    is_placed = target.is_accelerator and not violation_of(target, node)
    broken = {
        violation.rule
        for step in steps
        if target.is_accelerator and (violation := violation_of(target, step))
    }
    # NNAPI's delegate would take a MEAN that rescales, and lose precision. Its host gets the SUM right.
    is_kept = (is_placed and bool(broken or not steps)) or "same_scale" in broken
    if steps and not is_kept:
        # The node itself becomes the last step, and so keeps its place in the plan and the report.
        *earlier, last = steps
        for step in earlier:
            graph.add(step, before=node)
        node.op, node.options, node.extras, node.version = last.op, last.options, last.extras, None
        graph.rewire(node, inputs=last.inputs)
    elif is_kept and definition_of(node).fault(node, dtype):
        node.marks.add(Mark.OTHER_KERNEL)


def _steps(node: Node, dtype: DType, target: Target) -> list[Node]:
    if not has_safe_form(node, dtype, target):
        return []
    if node.op == "SUM":
        is_right = dtype is DType.INT16 and not target.kernels.like_litert
        return [] if is_right else _sum_as_mean(node)
    is_fixed = node.output.params == OPERATORS[node.op].fixed_params(dtype)
    if node.output.dtype is not dtype or (is_fixed and not definition_of(node).fault(node, dtype)):
        return []
    return _softmax_with_fine_result(node) if node.op == "SOFTMAX" else _log_softmax_by_subtraction(node)


def _step(op: str, inputs: tuple[Tensor, ...], result: Tensor, **options: object) -> Node:
    own = OPERATORS[op].int16_options if result.dtype is DType.INT16 else {}
    return Node(op, inputs, (result,), {**options, **own})


def _between(node: Node, role: str, params: QParams, dimensions: Shape | None = None) -> Tensor:
    tensor = node.output.clone(name=f"{node.name}/{role}", dtype=params.dtype, qparams=params)
    if dimensions is not None:
        tensor.shape, tensor.signature = tuple(map(abs, dimensions)), dimensions if -1 in dimensions else None
    return tensor


def _sum_as_mean(node: Node) -> list[Node]:
    """The mean has the integers of the sum, at a smaller scale. So the MUL rounds nothing.

    x -> SUM[s]    =>    x -> MEAN[s / n] -> MUL(n)[s]
    """
    count, params = reduced_count(node) or 1, node.output.params
    mean = _between(node, "mean", QParams.of(params.dtype, params.scale / count, params.zero_point))
    whole = QParams.covering(Range(0, count), params.dtype)
    factor = Tensor.constant(f"{node.name}/count", whole.quantize(count), params.dtype, whole)
    return [
        _step("MEAN", (node.input(0), node.input(1)), mean, **node.options),
        _step("MUL", (mean, factor), node.output, **_PLAIN),
    ]


def _softmax_with_fine_result(node: Node) -> list[Node]:
    """The 8-bit kernel can also write 16 bits, and then does not abort. TFLite takes these to int8 only.

    x -> SOFTMAX    =>    x -> SOFTMAX[int16] -> QUANTIZE
    """
    fine = _between(node, "fine", FINE_PROBABILITIES)
    steps = [node.clone(outputs=(fine,))]
    if node.output.dtype is DType.UINT8:
        steps.append(
            _step("QUANTIZE", (fine,), _between(node, "signed", node.output.params.as_type(DType.INT8)))
        )
    return [*steps, _step("QUANTIZE", (steps[-1].output,), node.output)]


def _log_softmax_by_subtraction(node: Node) -> list[Node]:
    """The kernel stops at -16, which a row's largest result never reaches. That gives the row's offset.

    LOG_SOFTMAX(x)    =>    SUB(x, SUB(REDUCE_MAX(x), REDUCE_MAX(LOG_SOFTMAX(x))))
    """
    x, rows = node.input(0), (*node.output.dimensions[:-1], 1)
    fixed = OPERATORS[node.op].fixed_params(x.dtype)
    assert fixed
    low, high = x.params.span
    span = Range(low, high + math.log(max(min(row_length(node), _ASSUMED_LENGTH), 1)))
    clipped, axis = _between(node, "clipped", fixed), integer_constant(f"{node.name}/axis", (len(rows) - 1,))
    winner, best = _between(node, "winner", x.params, rows), _between(node, "best", fixed, rows)
    offset = _between(node, "offset", QParams.covering(span, x.dtype), rows)
    return [
        node.clone(outputs=(clipped,)),
        _step("REDUCE_MAX", (x, axis), winner, keep_dims=True),
        _step("REDUCE_MAX", (clipped, axis), best, keep_dims=True),
        _step("SUB", (winner, best), offset, **_PLAIN),
        _step("SUB", (x, offset), node.output, **_PLAIN),
    ]
