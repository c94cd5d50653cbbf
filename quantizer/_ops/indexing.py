"""Operators that take parts of one tensor."""

from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._ops.definition import Compute, Constraint, Operator, Versions, above_rank


def _slice(node: Node) -> Compute:
    def compute(values: Array, begin: Array, size: Array) -> Array:
        cuts = []
        for length, start, count in zip(values.shape, begin.tolist(), size.tolist(), strict=True):
            stop = length if count == -1 else start + count
            if not 0 <= start <= stop <= length:
                raise ValueError(f"{count} elements from {start} do not fit an axis of {length}")
            cuts.append(slice(start, stop))
        return values[tuple(cuts)]

    return compute


def _strided_slice_version(node: Node) -> int | None:
    if node.options.get("offset"):
        return 8
    if node.options.get("ellipsis_mask") or node.options.get("new_axis_mask"):
        return 6
    return above_rank(4, version=4)(node)


def _gather_version(node: Node) -> int | None:
    return 5 if node.options.get("batch_dims") else None


OPERATORS = [
    Operator(
        "SLICE",
        Constraint.TIED,
        Versions(2, 4, by_feature=above_rank(4, version=5), runtimes={4: "2.4.0", 5: "2.5.0"}),
        _slice,
    ),
    Operator(
        "STRIDED_SLICE",
        Constraint.TIED,
        Versions(2, 2, by_feature=_strided_slice_version, runtimes={4: "2.2.0", 6: "2.6.0", 8: "2.14.0"}),
    ),
    Operator(
        "GATHER",
        Constraint.TIED,
        Versions(2, 4, by_feature=_gather_version, runtimes={4: "2.4.0", 5: "2.5.0"}),
    ),
    Operator("GATHER_ND", Constraint.TIED, Versions(1, 3, runtimes={3: "2.5.0"})),
    Operator("EMBEDDING_LOOKUP", Constraint.TIED, data=(1,)),
    Operator("SPLIT", Constraint.TIED, Versions(2, 4, runtimes={4: "2.3.0"}), data=(1,)),
    Operator("SPLIT_V", Constraint.TIED, Versions(2, 2, runtimes={2: "2.3.0"})),
    Operator("UNPACK", Constraint.TIED, Versions(2, 4, runtimes={4: "2.3.0"})),
    Operator("TOPK_V2", Constraint.TIED, Versions(2, 3, runtimes={3: "2.13.0"})),
]
