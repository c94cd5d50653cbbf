"""Integer forms for a mask that is cast to float, and for a division by the number of its ones.

They come after calibration, which tells a mask from other integers.
"""

import math

from quantizer._graph import Graph, Model, Node, Tensor
from quantizer._numerics import DType, QParams, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops import Trait, has_trait
from quantizer._ops.reductions import reduced_count
from quantizer._passes.editing import replace_node
from quantizer._passes.legalization import guarded
from quantizer._planning.plan import Plan
from quantizer._planning.support import refusal

_WHOLE_TYPES = (DType.BOOL, DType.INT32, DType.INT64)
_ROOM = 4  # A CAST wraps around and does not saturate, so its type must hold far more than was seen.
_GUARD = 1e-9


def lower_counts(model: Model, plan: Plan) -> None:
    """Edits the float model, and the ranges in the plan."""
    if plan.settings.widest is DType.FLOAT32 or not plan.settings.target.kernels.like_litert:
        return
    for graph in model.graphs:
        for node in graph.nodes:
            if node.op == "DIV" and node.output in plan.observed and not plan.is_pinned(node):
                _divide_by_count(graph, node, plan)
        for node in graph.nodes:
            if _casts_whole_numbers(node) and node.output in plan.observed and not plan.is_pinned(node):
                _cast_to_codes(graph, node, plan)


def _casts_whole_numbers(node: Node) -> bool:
    return node.op == "CAST" and node.input(0).dtype in _WHOLE_TYPES and node.output.dtype is DType.FLOAT32


def _cast_to_codes(graph: Graph, cast: Node, plan: Plan) -> None:
    """At a scale of 1, whole numbers are their own codes. The DEQUANTIZE cancels against integer readers.

    mask -> CAST(float)    =>    mask -> CAST(int8, scale 1) -> DEQUANTIZE
    """
    result, largest = cast.output, plan.observed[cast.output].extremes.magnitude
    is_unsigned = plan.settings.scheme.activations is DType.UINT8 and plan.observed[result].extremes.low >= 0
    dtype = DType.INT16 if largest > 1 else DType.UINT8 if is_unsigned else DType.INT8
    if largest * _ROOM <= dtype.limits[1] and dtype.bits <= plan.settings.widest.bits:
        codes = result.clone(name=f"{result.name}/codes", dtype=dtype, qparams=QParams.of(dtype, 1.0))
        replace_node(
            graph, cast, Node("CAST", cast.inputs, (codes,)), Node("DEQUANTIZE", (codes,), (result,))
        )


def _divide_by_count(graph: Graph, division: Node, plan: Plan) -> None:
    """As in mean pooling. The ranges allow for any length, since calibration may have had short texts.

    DIV(total, SUM(mask))    =>    r = RSQRT(ADD(SUM(mask), e));  MUL(MUL(total, r), r)
    """
    total, count = division.input(0), guarded(division.input(1))[0]
    counting = _back_to_sum(count)
    if not counting or count.shape != division.input(1).shape or count not in plan.observed:
        return
    most, seen, mask = reduced_count(counting[-1]), plan.observed[count].extremes, counting[-1].input(0)
    if most is None or seen.low < (0 if _is_whole(mask) else 1) or seen.high > most:
        return
    if (
        mask in plan.observed
        and not 0 <= plan.observed[mask].extremes.low <= plan.observed[mask].extremes.high <= 1
    ):
        return
    is_wide, mean = plan.settings.widest is DType.INT16, plan.range_of(division.output)
    most = most if is_wide else max(int(seen.high), 1)  # int8 has no bits to spare.

    one, tiny = (
        Tensor.constant(f"{division.name}/{n}", [v], DType.FLOAT32) for n, v in (("one", 1), ("e", _GUARD))
    )
    fine, positive, root = (count.clone(name=f"{division.name}/{role}") for role in ("fine", "count", "root"))
    half = division.output.clone(name=f"{division.name}/half")
    steps = [
        Node("MUL", (count, one), (fine,)),  # For a scale of its own, over which RSQRT spreads its table.
        Node("ADD", (fine, tiny), (positive,)),
        Node("RSQRT", (positive,), (root,)),
        Node("MUL", (total, root), (half,)),
        Node("MUL", (half, root), division.outputs, dict(division.options)),
    ]
    guard = division.input(1).producer
    replace_node(graph, division, *steps)
    if guard and guard.output is not count and not graph.consumer_count(guard.output):
        graph.remove(guard)

    summing = _back_to_sum(total) if is_wide else []
    spans = {
        fine: Range(0, most),
        positive: Range(1, most),
        root: Range(0, 1),
        half: Range(*(end * math.sqrt(most) for end in mean)),
    }
    spans |= {node.output: Range(0, most) for node in counting if node.output in plan.observed}
    spans |= {node.output: Range(*(end * most for end in mean)) for node in summing}
    plan.observed |= {tensor: Observed.spanning(span) for tensor, span in spans.items()}
    for node in (*counting, *summing, *steps) if is_wide else ():
        if node.output.dtype is DType.FLOAT32 and not refusal(node, DType.INT16, plan):
            plan.requested[node] = DType.INT16, "it averages over a mask of any length"


def _back_to_sum(tensor: Tensor) -> list[Node]:
    """The operators from a tensor back to the SUM that it holds. Empty if it holds none."""
    path = []
    while (node := tensor.producer) and (
        has_trait(node, Trait.RESHAPES) or _casts_whole_numbers(node) or _is_at_least_one(node)
    ):
        path.append(node)
        tensor = node.input(0)
    return [*path, node] if node and node.op == "SUM" else []


def _is_at_least_one(node: Node) -> bool:
    return node.op == "MAXIMUM" and node.input(1).is_constant and bool((node.input(1).value == 1).all())


def _is_whole(tensor: Tensor) -> bool:
    node = tensor.producer
    if node and (has_trait(node, Trait.LAYOUT) or node.op in ("CAST", "BROADCAST_TO", "TILE")):
        return tensor.dtype in _WHOLE_TYPES or _is_whole(node.input(0))
    return tensor.dtype in _WHOLE_TYPES
