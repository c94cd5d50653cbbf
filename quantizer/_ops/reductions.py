"""Operators that reduce axes, or that only look at their input."""

import math
from collections.abc import Callable

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.definition import Compute, Constraint, Operator, Versions
from quantizer._ops.integer import centred, int8_params, to_codes

REDUCTIONS = ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
_OPTIONS = "ReducerOptions"


def reduced_axes(axes: Array, rank: int) -> tuple[int, ...]:
    return tuple(sorted({axis % rank for axis in axes.reshape(-1).tolist()})) if rank else ()


def _reduce(node: Node, function: Callable[..., Array], values: Array, axes: Array) -> Array:
    keeps = bool(node.options.get("keep_dims"))
    return np.asarray(function(values, axis=reduced_axes(axes, values.ndim), keepdims=keeps))


def sum_multiplier(node: Node, count: int) -> Multiplier:
    """From the sum of `count` centred codes to steps of the output of a MEAN or SUM."""
    source, target = int8_params(node.input(0), node.output)
    multiplier = Multiplier.of(source.scale / target.scale)
    if node.op == "SUM":  # As tflite-micro computes it. LiteRT's reference kernel returns a constant.
        return multiplier
    mantissa, exponent = map(int, multiplier)
    shift = min(count.bit_length() - 1, 32, 31 + exponent)
    return Multiplier(np.array((mantissa << shift) // count), np.array(exponent - shift))


def _sum(node: Node) -> Compute:
    source, target = int8_params(node.input(0), node.output)

    def compute(codes: Array, axes: Array) -> Array:
        count = max(math.prod(codes.shape[axis] for axis in reduced_axes(axes, codes.ndim)), 1)
        return to_codes(
            sum_multiplier(node, count).apply(_reduce(node, np.sum, centred(codes, source), axes)), target
        )

    return compute


def _extreme(name: str, function: Callable[..., Array]) -> Operator:
    def kernel(node: Node) -> Compute:
        int8_params(node.input(0), node.output)
        return lambda codes, axes: _reduce(node, function, codes, axes)

    return Operator(
        name, Constraint.TIED, Versions(2, 3, runtimes={3: "2.5.0"}), kernel, options_table=_OPTIONS
    )


OPERATORS = [
    Operator(
        "MEAN",
        Constraint.FREE,
        Versions(2, 3, runtimes={3: "2.4.0"}),
        _sum,
        options_table=_OPTIONS,
        grain=max,
    ),
    Operator(
        "SUM", Constraint.FREE, Versions(2, runtimes={2: "1.15.0"}), _sum, options_table=_OPTIONS, grain=max
    ),
    Operator("REDUCE_PROD", Constraint.FREE, Versions(2, 2, runtimes={2: "2.6.0"}), options_table=_OPTIONS),
    _extreme("REDUCE_MAX", np.max),
    _extreme("REDUCE_MIN", np.min),
    Operator("ARG_MAX", Constraint.FREE, Versions(2)),
    Operator("ARG_MIN", Constraint.FREE, Versions(2)),
    Operator("SHAPE", Constraint.FREE, Versions(1, 1)),
    Operator("RANK", Constraint.FREE, Versions(1, 1)),
]
