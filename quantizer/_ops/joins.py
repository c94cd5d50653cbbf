"""Operators that put the values of several tensors into one, so that all must share parameters."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._ops.arithmetic import broadcasts_above_rank_4
from quantizer._ops.definition import Compute, Constraint, Operator, UnsupportedError, Versions
from quantizer._ops.layout import PAD_VERSIONS, pad_kernel

EXTREMES = ("MAXIMUM", "MINIMUM")


def _require_shared_params(node: Node) -> None:
    if node.output.is_quantized and any(t.qparams != node.output.qparams for t in node.present_inputs):
        raise UnsupportedError("its inputs and its output differ in their parameters")


def _along_axis(function: Callable[..., Array]) -> Callable[[Node], Compute]:
    def kernel(node: Node) -> Compute:
        _require_shared_params(node)
        if node.options.get("fused_activation_function"):
            raise UnsupportedError("it has a fused activation")
        return lambda *values: function(values, axis=node.options.get("axis", 0))

    return kernel


def _extreme(function: Compute) -> Callable[[Node], Compute]:
    def kernel(node: Node) -> Compute:
        _require_shared_params(node)
        return function

    return kernel


def _join(name: str, versions: Versions, data: tuple[int, ...] | None, **more: Any) -> Operator:
    return Operator(name, Constraint.TIED, versions, data=data, propagates_backward=True, **more)


_STACK_VERSIONS = Versions(2, 3, runtimes={3: "2.3.0"})
_EXTREME_VERSIONS = Versions(2, 4, by_feature=broadcasts_above_rank_4, runtimes={3: "2.3.0", 4: "2.3.0"})

OPERATORS = [
    _join("CONCATENATION", _STACK_VERSIONS, None, kernel=_along_axis(np.concatenate)),
    _join("PACK", _STACK_VERSIONS, None, kernel=_along_axis(np.stack)),
    _join("PADV2", PAD_VERSIONS, (0, 2), kernel=pad_kernel),
    _join("ONE_HOT", Versions(), (2, 3)),
    _join("MAXIMUM", _EXTREME_VERSIONS, (0, 1), kernel=_extreme(np.maximum)),
    _join("MINIMUM", _EXTREME_VERSIONS, (0, 1), kernel=_extreme(np.minimum)),
    _join("SELECT", Versions(2, 2), (1, 2)),
    _join("SELECT_V2", Versions(1, 1, runtimes={1: "2.2.0"}), (1, 2)),
    _join("DYNAMIC_UPDATE_SLICE", Versions(runtimes={1: "2.9.0"}), (0, 1)),
    _join("SCATTER_ND", Versions(runtimes={1: "2.1.0"}), (1,), mixes_values=True, needs_zero_offset=True),
]
