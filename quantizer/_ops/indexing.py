"""Operators that take parts of one tensor."""

import math
from types import EllipsisType

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, Shape
from quantizer._ops.definition import Compute, Constraint, Operator, UnsupportedError, Versions, above_rank
from quantizer._ops.gradients import Backward
from quantizer._ops.hybrid import weight_params
from quantizer._ops.traits import Trait


def checked_indices(indices: Array, length: int) -> Array:
    """NumPy would count a negative index from the end."""
    outside = indices[(indices < 0) | (indices >= length)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is outside an axis of {length}")
    return indices


def coordinates(indices: Array, shape: Shape) -> tuple[Array, ...]:
    """An index for NumPy, from an array whose last axis holds positions along the first axes of `shape`."""
    return tuple(checked_indices(indices[..., axis], shape[axis]) for axis in range(indices.shape[-1]))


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


def _strided_slice(node: Node) -> Compute:
    def is_set(mask: str, position: int) -> bool:
        return bool(node.options.get(f"{mask}_mask", 0) >> position & 1)

    def cut(position: int, start: int, stop: int, step: int) -> EllipsisType | slice | int | None:
        if is_set("ellipsis", position):
            return ...
        if is_set("new_axis", position):
            return None
        if is_set("shrink_axis", position):
            return 0 if is_set("begin", position) else start
        return slice(
            None if is_set("begin", position) else start, None if is_set("end", position) else stop, step
        )

    def compute(values: Array, begin: Array, end: Array, strides: Array) -> Array:
        limits = zip(begin.tolist(), end.tolist(), strides.tolist(), strict=True)
        return np.asarray(values[tuple(cut(position, *each) for position, each in enumerate(limits))])

    def compute_from_lengths(values: Array, begin: Array, lengths: Array, strides: Array) -> Array:
        cuts = []
        for position, (start, length, step) in enumerate(np.stack([begin, lengths, strides], 1).tolist()):
            size = values.shape[position]
            first = slice(None if is_set("begin", position) else start, None, step).indices(size)[0]
            stop = first + length
            cuts.append(cut(position, start, stop if stop >= 0 else -size - 1, step))
        return np.asarray(values[tuple(cuts)])

    if not node.options.get("offset"):
        return compute
    if any(node.options.get(f"{mask}_mask") for mask in ("end", "ellipsis", "new_axis", "shrink_axis")):
        raise UnsupportedError("it combines offsets with a mask other than that for its start")
    return compute_from_lengths


def _gather(node: Node) -> Compute:
    def compute(values: Array, indices: Array) -> Array:
        axis, batch_rank = range(values.ndim)[node.options.get("axis", 0)], node.options.get("batch_dims", 0)
        batch_rank += indices.ndim if batch_rank < 0 else 0
        batch = values.shape[:batch_rank]
        if not 0 <= batch_rank <= axis or indices.shape[:batch_rank] != batch:
            raise ValueError(f"indices {list(indices.shape)} do not fit the batches of {list(values.shape)}")
        checked_indices(indices, values.shape[axis])
        shape = (*values.shape[:axis], *indices.shape[batch_rank:], *values.shape[axis + 1 :])
        result = np.empty(shape, values.dtype)
        for item in np.ndindex(batch):
            result[item] = values[item].take(indices[item], axis - batch_rank)
        return result

    return compute


def _gather_nd(values: Array, indices: Array) -> Array:
    if indices.shape[-1] == 0:
        return np.broadcast_to(values, (*indices.shape[:-1], *values.shape)).copy()
    return np.asarray(values[coordinates(indices, values.shape)])


def _embedding_lookup(node: Node) -> Compute:
    table, dtype = node.input(1), node.output.dtype

    def look_up(indices: Array, rows: Array) -> Array:
        return rows.take(checked_indices(indices, len(rows)), axis=0)

    if table.dtype is dtype:
        return look_up
    params = weight_params(table)
    if dtype is not DType.FLOAT32 or params.axis:
        raise UnsupportedError(f"no kernel from this {table.dtype} table to {dtype}")
    count = table.shape[0]
    scales = np.array(params.scales, np.float32).reshape(count if params.is_per_axis else 1, -1, 1)
    scales = np.broadcast_to(scales, (count, *scales.shape[1:]))

    def look_up_and_scale(indices: Array, rows: Array) -> Array:
        codes, factors = look_up(indices, rows), look_up(indices.reshape(-1), scales)
        runs = codes.reshape(*factors.shape[:2], math.prod(rows.shape[1:]) // factors.shape[1])
        return np.reshape(runs * factors, codes.shape)

    return look_up_and_scale


def _split(node: Node) -> Compute:
    return lambda axis, values: np.split(values, len(node.outputs), axis.item())


def _split_by_sizes(values: Array, sizes: Array, axis: Array) -> list[Array]:
    length = values.shape[axis.item()]
    lengths = np.where(sizes == -1, length - sizes[sizes != -1].sum(), sizes)
    if lengths.min() < 0 or lengths.sum() != length:
        raise ValueError(f"parts of {sizes.tolist()} do not make an axis of {length}")
    return np.split(values, np.cumsum(lengths[:-1]), axis.item())


def _unpack(node: Node) -> Compute:
    return lambda values: [np.asarray(part) for part in np.moveaxis(values, node.options.get("axis", 0), 0)]


def _top_k(node: Node) -> Compute:
    def compute(values: Array, count: Array) -> list[Array]:
        length = values.shape[-1]
        if not 0 <= count.item() <= length:
            raise ValueError(f"cannot take the {count.item()} largest of {length} values")
        # Sorting the reversed row, and reversing that, puts the first of equal values first.
        order = length - 1 - np.argsort(values[..., ::-1], kind="stable")[..., ::-1][..., : count.item()]
        return [np.take_along_axis(values, order, -1), order.astype(node.outputs[1].dtype.numpy)]

    return compute


def _top_k_gradient(step: Backward, position: int) -> Array:
    gradient = np.zeros_like(step.operand(0))
    np.put_along_axis(gradient, step.value_of(step.node.outputs[1]), step.gradient, -1)
    return gradient


def _strided_slice_version(node: Node) -> int | None:
    if node.options.get("offset"):
        return 8
    if node.options.get("ellipsis_mask") or node.options.get("new_axis_mask"):
        return 6
    return above_rank(4, version=4)(node)


def _lookup_version(node: Node) -> int | None:
    table = node.input(1)
    return 4 if table.dtype is DType.INT4 or (table.qparams and table.qparams.is_per_axis) else None


def _gather_version(node: Node) -> int | None:
    return 5 if node.options.get("batch_dims") else None


_CUTS = Trait.TAKES_PARTS | Trait.HOMOGENEOUS

OPERATORS = [
    Operator(
        "SLICE",
        Constraint.TIED,
        Versions(2, 4, by_feature=above_rank(4, version=5), runtimes={4: "2.4.0", 5: "2.5.0"}),
        _slice,
        traits=_CUTS,
    ),
    Operator(
        "STRIDED_SLICE",
        Constraint.TIED,
        Versions(2, 2, by_feature=_strided_slice_version, runtimes={4: "2.2.0", 6: "2.6.0", 8: "2.14.0"}),
        _strided_slice,
        options_table="StridedSliceOptions",
        traits=_CUTS,
    ),
    Operator(
        "GATHER",
        Constraint.TIED,
        Versions(2, 4, by_feature=_gather_version, runtimes={4: "2.4.0", 5: "2.5.0"}),
        _gather,
        traits=Trait.TAKES_PARTS | Trait.TAKES_QUANTIZED_CONSTANT,
        matrix_axes=lambda node: {0: node.options.get("axis", 0)},
    ),
    Operator(
        "GATHER_ND",
        Constraint.TIED,
        Versions(1, 3, runtimes={3: "2.5.0"}),
        lambda node: _gather_nd,
        traits=Trait.TAKES_PARTS,
        matrix_axes=lambda node: {0: 0},
    ),
    Operator(
        "EMBEDDING_LOOKUP",
        Constraint.TIED,
        Versions(by_feature=_lookup_version, runtimes={4: "2.18.0"}),
        _embedding_lookup,
        data=(1,),
        traits=Trait.TAKES_QUANTIZED_CONSTANT | Trait.TAKES_BLOCKS,
        matrix_axes=lambda node: {1: 0},
    ),
    Operator(
        "SPLIT",
        Constraint.TIED,
        Versions(2, 4, runtimes={4: "2.3.0"}),
        _split,
        data=(1,),
        options_table="SplitOptions",
        traits=_CUTS,
    ),
    Operator(
        "SPLIT_V",
        Constraint.TIED,
        Versions(2, 2, runtimes={2: "2.3.0"}),
        lambda node: _split_by_sizes,
        traits=_CUTS,
    ),
    Operator(
        "UNPACK",
        Constraint.TIED,
        Versions(2, 4, uint8=2, runtimes={4: "2.3.0"}),
        _unpack,
        options_table="UnpackOptions",
        traits=_CUTS,
    ),
    Operator(
        "TOPK_V2",
        Constraint.TIED,
        Versions(2, 3, runtimes={3: "2.13.0"}),
        _top_k,
        gradient=_top_k_gradient,
        index_output=1,
    ),
]
