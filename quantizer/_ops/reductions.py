"""Operators that reduce axes, or that only look at their input."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.definition import Compute, Constraint, Kernel, Operator, Versions
from quantizer._ops.floating import by_type
from quantizer._ops.gradients import Backward
from quantizer._ops.integer import centred, code_params, to_codes
from quantizer._ops.traits import Trait

_LONGEST_INT16_MEAN = 2**16
_REDUCTION = Trait.REDUCES | Trait.KEEPS_LEVEL
_OPTIONS = "ReducerOptions"


def reduced_axes(axes: Array, rank: int) -> tuple[int, ...]:
    return tuple(sorted({axis % rank for axis in axes.reshape(-1).tolist()})) if rank else ()


def reduced_count(node: Node) -> int | None:
    """How many values make one result, by the stored shapes. None if that is left open."""
    dimensions, axes = node.input(0).dimensions, node.optional_input(1)
    if axes is None or not axes.is_constant:
        return None
    sizes = [dimensions[axis] for axis in reduced_axes(axes.value, len(dimensions))]
    return None if -1 in sizes else math.prod(sizes)


def _checked_axes(values: Array, axes: Array) -> tuple[int, ...]:
    if values.ndim and np.any((axes < -values.ndim) | (axes >= values.ndim)):
        raise IndexError(f"the axes {axes.tolist()} do not fit the shape {list(values.shape)}")
    return reduced_axes(axes, values.ndim)


def _count(values: Array, axes: Array) -> int:
    """How many values make one result."""
    return math.prod(values.shape[axis] for axis in _checked_axes(values, axes))


def _reduce(node: Node, function: Callable[..., Array], values: Array, axes: Array, **more: Any) -> Array:
    keeps = bool(node.options.get("keep_dims"))
    return np.asarray(function(values, axis=_checked_axes(values, axes), keepdims=keeps, **more))


def _plain(function: Callable[..., Array]) -> Kernel:
    return lambda node: lambda values, axes: _reduce(node, function, values, axes, dtype=values.dtype)


def _float_mean(node: Node) -> Compute:
    def compute(values: Array, axes: Array) -> Array:
        sums = _reduce(node, np.sum, values, axes, dtype=np.float64)
        return np.asarray(sums / max(_count(values, axes), 1), np.float32)

    return compute


def sum_multiplier(node: Node, count: int) -> Multiplier:
    """From the sum of `count` centred codes to steps of the output of a MEAN or SUM."""
    source, target = code_params(node.input(0), node.output)
    multiplier = Multiplier.of(source.scale / target.scale)
    if node.op == "SUM":  # As tflite-micro computes it. LiteRT's reference kernel was wrong before 2.4.
        return multiplier
    mantissa, exponent = map(int, multiplier)
    shift = min(count.bit_length() - 1, 32, 31 + exponent)
    return Multiplier(np.array((mantissa << shift) // count), np.array(exponent - shift))


def _sum(node: Node) -> Compute:
    source, target = code_params(node.input(0), node.output)

    def compute(codes: Array, axes: Array) -> Array:
        count = max(_count(codes, axes), 1)
        return to_codes(
            sum_multiplier(node, count).apply(_reduce(node, np.sum, centred(codes, source), axes)), target
        )

    return compute


def _product(node: Node) -> Compute:
    source, target = code_params(node.input(0), node.output)

    def multiply(factors: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
        moved = np.moveaxis(factors, axis, range(len(axis)))
        count = math.prod(moved.shape[: len(axis)])
        if not count:
            raise ValueError("there are no values to multiply")
        # Each factor brings its share of the rescaling, which keeps the running product in 32 bits.
        multiplier = Multiplier.of(source.scale / target.scale ** (1 / count))
        product, *others = moved.reshape(count, *moved.shape[len(axis) :])
        for factor in (*others, 1):
            product = multiplier.apply_reduced(np.multiply(product, factor, dtype=np.int64)).astype(np.int32)
        return np.asarray(np.expand_dims(product, axis) if keepdims else product, np.int64)

    return lambda codes, axes: to_codes(_reduce(node, multiply, centred(codes, source), axes), target)


def _segment_products(values: Array, segments: Array, count: Array) -> Array:
    """Keras works out the sizes of an EinsumDense with it. A negative segment drops its values."""
    products = np.ones((count.item(), *values.shape[segments.ndim :]), values.dtype)
    np.multiply.at(products, segments[segments >= 0], values[segments >= 0])
    return products


def _with_kept_axes(step: Backward, reduced: Array) -> Array:
    """An array in the shape of the result, made to broadcast against the input."""
    shape = step.operand(0).shape
    axes = reduced_axes(step.operand(1), len(shape))
    return reduced.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])


def _sum_gradient(step: Backward, position: int) -> Array:
    values = step.operand(0)
    share = step.gradient.size / values.size if step.node.op == "MEAN" else 1
    return np.broadcast_to(_with_kept_axes(step, step.gradient) * np.float32(share), values.shape)


def _product_gradient(step: Backward, position: int) -> Array:
    """The product of all the other factors, of which some may be zero."""
    values = step.operand(0)
    axes, is_zero = reduced_axes(step.operand(1), values.ndim), values == 0
    nonzero = np.where(is_zero, 1, values)
    others = nonzero.prod(axes, keepdims=True) / nonzero * (is_zero.sum(axes, keepdims=True) == is_zero)
    return np.asarray(_with_kept_axes(step, step.gradient) * others)


def _extreme_gradient(step: Backward, position: int) -> Array:
    is_winner = step.operand(0) == _with_kept_axes(step, step.result)
    return np.asarray(_with_kept_axes(step, step.gradient) * is_winner)


def _mean_fault(node: Node, dtype: DType) -> str | None:
    overflows = dtype is DType.INT16 and (reduced_count(node) or 0) > _LONGEST_INT16_MEAN
    return f"its int16 kernel overflows on more than {_LONGEST_INT16_MEAN:,} values" if overflows else None


def _sum_fault(node: Node, dtype: DType) -> str | None:
    return "in int8, its reference kernel gives noise before LiteRT 2.4" if dtype is DType.INT8 else None


def _extreme(
    name: str, function: Callable[..., Array], empty_end: int, traits: Trait = Trait.NONE
) -> Operator:
    """Without values to compare, the result is the type's lowest (`empty_end` 0) or highest (1)."""

    def on_values(node: Node) -> Compute:
        dtype = node.output.dtype
        initial = (dtype.limits if dtype.is_integer else (-np.inf, np.inf))[empty_end]
        return lambda values, axes: _reduce(node, function, values, axes, initial=initial)

    def on_codes(node: Node) -> Compute:
        code_params(node.input(0), node.output)
        return on_values(node)

    kernel = by_type(on_values, on_codes, counts=True)
    return Operator(
        name,
        Constraint.TIED,
        Versions(2, 3, runtimes={3: "2.5.0"}),
        kernel,
        options_table=_OPTIONS,
        traits=_REDUCTION | Trait.HOMOGENEOUS | traits,
        gradient=_extreme_gradient,
    )


def _position(function: Callable[..., Any]) -> Kernel:
    return lambda node: (
        lambda values, axis: np.asarray(function(values, axis.item()), node.output.dtype.numpy)
    )


def _measure(function: Callable[[Array], Any]) -> Kernel:
    return lambda node: lambda values: np.array(function(values), node.output.dtype.numpy)


OPERATORS = [
    Operator(
        "MEAN",
        Constraint.FREE,
        Versions(2, 3, runtimes={3: "2.4.0"}),
        by_type(_float_mean, _sum),
        options_table=_OPTIONS,
        grain=max,
        traits=_REDUCTION | Trait.SUMS | Trait.HOMOGENEOUS | Trait.BLENDS,
        gradient=_sum_gradient,
        fault=_mean_fault,
    ),
    Operator(
        "SUM",
        Constraint.FREE,
        Versions(2, runtimes={2: "1.15.0"}),
        by_type(_plain(np.sum), _sum, counts=True),
        options_table=_OPTIONS,
        grain=max,
        traits=_REDUCTION | Trait.SUMS | Trait.HOMOGENEOUS,
        gradient=_sum_gradient,
        fault=_sum_fault,
    ),
    Operator(
        "REDUCE_PROD",
        Constraint.FREE,
        Versions(2, 2, uint8=None, runtimes={2: "2.6.0"}),
        by_type(_plain(np.prod), _product, counts=True),
        options_table=_OPTIONS,
        traits=_REDUCTION,
        gradient=_product_gradient,
    ),
    _extreme("REDUCE_MAX", np.max, empty_end=0, traits=Trait.TAKES_LARGEST),
    _extreme("REDUCE_MIN", np.min, empty_end=1),
    Operator(
        "ARG_MAX",
        Constraint.FREE,
        Versions(2),
        _position(np.argmax),
        traits=Trait.TAKES_LARGEST,
        index_output=0,
    ),
    Operator("ARG_MIN", Constraint.FREE, Versions(2), _position(np.argmin), index_output=0),
    Operator(
        "SHAPE",
        Constraint.FREE,
        Versions(1, 1),
        _measure(np.shape),
        traits=Trait.READS_SHAPE,
        options_table="ShapeOptions",
    ),
    Operator("UNSORTED_SEGMENT_PROD", kernel=lambda node: _segment_products),
    Operator("RANK", Constraint.FREE, Versions(1, 1), _measure(np.ndim), traits=Trait.READS_SHAPE),
]
