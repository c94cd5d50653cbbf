"""Operators that put the values of several tensors into one, so that all must share parameters."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._ops.arithmetic import broadcasts_above_rank_4
from quantizer._ops.definition import Compute, Constraint, Kernel, Operator, UnsupportedError, Versions
from quantizer._ops.floating import quietly
from quantizer._ops.gradients import Backward
from quantizer._ops.indexing import coordinates
from quantizer._ops.integer import require_shared_params
from quantizer._ops.layout import PAD_VERSIONS, pad_kernel
from quantizer._ops.traits import Trait


def _along_axis(function: Callable[..., Array]) -> Kernel:
    def kernel(node: Node) -> Compute:
        require_shared_params(node, *node.present_inputs)
        if node.options.get("fused_activation_function"):
            raise UnsupportedError("it has a fused activation")
        return lambda *values: function(values, axis=node.options.get("axis", 0))

    return kernel


def _concatenation_gradient(step: Backward, position: int) -> Array:
    axis = step.node.options.get("axis", 0)
    ends = np.cumsum([step.operand(at).shape[axis] for at in range(position + 1)])
    return np.split(step.gradient, ends, axis)[position]


def _extreme(function: Compute) -> Kernel:
    def kernel(node: Node) -> Compute:
        require_shared_params(node, *node.present_inputs)
        return function

    return kernel


def _one_hot(node: Node) -> Compute:
    def compute(indices: Array, depth: Array, on: Array, off: Array) -> Array:
        if depth.item() < 0:
            raise ValueError(f"the depth {depth.item()} is negative")
        rows = np.where(indices[..., None] == np.arange(depth.item()), on.reshape(()), off.reshape(()))
        return np.moveaxis(rows, -1, node.options.get("axis", 0))

    return compute


def _select(condition: Array, chosen: Array, other: Array) -> Array:
    """Unlike SELECT_V2, this matches a condition of rank 1 with the first axis."""
    if condition.ndim == 1 and chosen.ndim > 1:
        condition = condition.reshape(-1, *[1] * (chosen.ndim - 1))
    return np.where(condition, chosen, other)


def _update_slice(values: Array, update: Array, begin: Array) -> Array:
    cuts = []
    for length, count, wanted in zip(values.shape, update.shape, begin.tolist(), strict=True):
        if count > length:
            raise ValueError(f"an update of {list(update.shape)} does not fit {list(values.shape)}")
        start = min(max(wanted, 0), length - count)  # An update that would stick out is moved inside.
        cuts.append(slice(start, start + count))
    result = values.copy()
    result[tuple(cuts)] = update
    return result


def _set_diagonal(matrices: Array, diagonals: Array) -> Array:
    result, cells = matrices.copy(), np.arange(min(matrices.shape[-2:]))
    result[..., cells, cells] = diagonals
    return result


@quietly
def _scatter(indices: Array, updates: Array, shape: Array) -> Array:
    result = np.zeros(shape.tolist(), updates.dtype)
    np.add.at(result, coordinates(indices, result.shape), updates)
    return result


def _scatter_gradient(step: Backward, position: int) -> Array:
    return np.asarray(step.gradient[coordinates(step.operand(0), step.gradient.shape)])


def _join(name: str, versions: Versions, data: tuple[int, ...] | None, **more: Any) -> Operator:
    return Operator(name, Constraint.TIED, versions, data=data, propagates_backward=True, **more)


_STACK_VERSIONS = Versions(2, 3, runtimes={3: "2.3.0"})
_EXTREME_VERSIONS = Versions(2, 4, by_feature=broadcasts_above_rank_4, runtimes={3: "2.3.0", 4: "2.3.0"})

OPERATORS = [
    _join(
        "CONCATENATION",
        _STACK_VERSIONS,
        None,
        kernel=_along_axis(np.concatenate),
        options_table="ConcatenationOptions",
        gradient=_concatenation_gradient,
        traits=Trait.HOMOGENEOUS,
    ),
    _join(
        "PACK",
        _STACK_VERSIONS,
        None,
        kernel=_along_axis(np.stack),
        options_table="PackOptions",
        traits=Trait.HOMOGENEOUS,
    ),
    _join("PADV2", PAD_VERSIONS, (0, 2), kernel=pad_kernel),
    _join("ONE_HOT", Versions(), (2, 3), kernel=_one_hot),
    _join(
        "MAXIMUM",
        _EXTREME_VERSIONS,
        (0, 1),
        kernel=_extreme(np.maximum),
        traits=Trait.HOMOGENEOUS | Trait.BINARY | Trait.TAKES_LARGEST,
    ),
    _join(
        "MINIMUM",
        _EXTREME_VERSIONS,
        (0, 1),
        kernel=_extreme(np.minimum),
        traits=Trait.HOMOGENEOUS | Trait.BINARY,
    ),
    _join("SELECT", Versions(2, 2), (1, 2), kernel=lambda node: _select),
    _join("SELECT_V2", Versions(1, 1, runtimes={1: "2.2.0"}), (1, 2), kernel=lambda node: np.where),
    _join("DYNAMIC_UPDATE_SLICE", Versions(runtimes={1: "2.9.0"}), (0, 1), kernel=lambda node: _update_slice),
    _join("MATRIX_SET_DIAG", Versions(1, 1), (0, 1), kernel=lambda node: _set_diagonal),
    _join(
        "SCATTER_ND",
        Versions(uint8=None, runtimes={1: "2.1.0"}),
        (1,),
        kernel=lambda node: _scatter,
        mixes_values=True,
        needs_zero_offset=True,
        gradient=_scatter_gradient,
    ),
]
