"""Pools and resizes: spatial operators that keep their input's parameters."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, Shape, round_half_away
from quantizer._ops.definition import REFERENCE_KERNELS, Compute, Constraint, Operator, Versions
from quantizer._ops.floating import by_type
from quantizer._ops.gradients import Backward
from quantizer._ops.integer import code_params, output_bounds
from quantizer._ops.traits import Trait
from quantizer._ops.window import Window


def pool_window(node: Node, shape: Shape) -> Window:
    return Window.of(node, shape, (node.options.get("filter_height", 0), node.options.get("filter_width", 0)))


def pool_bounds(node: Node) -> tuple[int, int]:
    code_params(node.input(0), node.output)
    return output_bounds(node)


def _pool_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    return pool_window(node, shapes[0]).output_shape(shapes[0][0], shapes[0][3])


def _window_maxima(node: Node, values: Array) -> Array:
    # Every window holds a cell of the image, so the lowest of all values is as good as no padding.
    views = pool_window(node, values.shape).views(values, fill=np.fmin.reduce(values, axis=None, initial=0))
    return reduce(np.maximum, views)


def _float_max_pool(node: Node) -> Compute:
    return lambda values: _window_maxima(node, values)


def _max_pool(node: Node) -> Compute:
    bounds = pool_bounds(node)
    return lambda codes: _window_maxima(node, codes).clip(*bounds)


def _divide_half_away(values: Array, divisor: Array | int) -> Array:
    return np.asarray(np.sign(values) * ((np.abs(values) + divisor // 2) // divisor))


def _window_sums(node: Node, values: Array) -> tuple[Array, Array]:
    """The sums, and how many cells of each lie inside the image."""
    window = pool_window(node, values.shape)
    cells = np.ones((1, *values.shape[1:3], 1), values.dtype)
    return reduce(np.add, window.views(values, fill=0)), reduce(np.add, window.views(cells, fill=0))


def _float_average_pool(node: Node) -> Compute:
    return lambda values: np.divide(*_window_sums(node, values))


def _average_pool(node: Node) -> Compute:
    bounds = pool_bounds(node)

    def compute(codes: Array) -> Array:
        # Raw codes are averaged, with their zero point still in them.
        return (
            _divide_half_away(*_window_sums(node, codes.astype(np.int64))).clip(*bounds).astype(codes.dtype)
        )

    return compute


def _real_sources(node: Node, length: int, size: int) -> Array:
    """Where along an axis each of `size` outputs lies in the input."""
    inset = int(bool(node.options.get("align_corners")) and size > 1)
    offset = 0.5 if node.options.get("half_pixel_centers") else 0.0
    ratio = np.float32(length - inset) / (size - inset)
    return np.asarray((np.arange(size, dtype=np.float32) + offset) * ratio - offset)


def _fixed_sources(node: Node, length: int, size: int, outputs: Array) -> Array:
    """The same for integer kernels, in 1/1024. The error of their rounded step adds up along the axis."""
    inset = int(bool(node.options.get("align_corners")) and size > 1)
    step = (((length - inset) << 10) + (size - inset) // 2) // (size - inset)
    return np.asarray(outputs * step + (step // 2 - 512 if node.options.get("half_pixel_centers") else 0))


def _last_bilinear_source(node: Node, length: int, size: int) -> int:
    """The index that the reference kernel reads for the last output. It does not check it."""
    return int(_fixed_sources(node, length, size, np.array(size - 1))) >> 10


def bilinear_taps(node: Node, length: int, size: int) -> tuple[Array, Array, Array]:
    """For each of `size` outputs along an axis: its two sources, and the second's weight.

    The weight is in 1/1024 for codes, and a float32 from 0 to 1 for a float32 node.
    """
    if node.output.dtype is DType.FLOAT32:
        real = np.clip(_real_sources(node, length, size), 0, length - 1)
        return np.floor(real).astype(np.int64), np.ceil(real).astype(np.int64), real - np.floor(real)
    at = _fixed_sources(node, length, size, np.arange(size))
    lower, upper = np.clip([at >> 10, (at + 1023) >> 10], 0, length - 1)
    return lower, upper, at - (lower << 10)


def _interpolate(node: Node, values: Array, size: Array, whole: int) -> Array:
    """Along one axis and then the other, with pairs of weights that add up to `whole`."""
    for axis, count in enumerate(_requested_size(values, size), start=1):
        lower, upper, weight = bilinear_taps(node, values.shape[axis], count)
        weight = weight.reshape(-1, *[1] * (values.ndim - 1 - axis))
        values = values.take(lower, axis) * (whole - weight) + values.take(upper, axis) * weight
    return values


def _float_resize_bilinear(node: Node) -> Compute:
    return lambda values, size: _interpolate(node, values, size, whole=1)


def corner_taps(node: Node, length: int, size: int) -> tuple[Array, Array, Array]:
    """Like `bilinear_taps`, as the float and uint8 reference kernels have them: not clipped at the edges."""
    at = _real_sources(node, length, size)
    lower, upper = np.maximum(np.floor(at), 0), np.minimum(np.ceil(at), length - 1)
    return lower.astype(np.int64), upper.astype(np.int64), at - lower


def _resize_unsigned(node: Node, codes: Array, size: Array) -> Array:
    """The uint8 kernel weighs the four corners in float32, in this order."""
    sides = []
    for length, count in zip(codes.shape[1:], _requested_size(codes, size), strict=False):
        lower, upper, weight = corner_taps(node, length, count)
        sides.append([(lower, 1 - weight), (upper, weight)])
    corners = (
        codes[:, rows][:, :, columns] * down[:, None, None] * across[:, None]
        for columns, across in sides[1]
        for rows, down in sides[0]
    )
    return np.asarray(reduce(np.add, corners) + 0.5).astype(np.uint8)


def _resize_bilinear(node: Node) -> Compute:
    code_params(node.input(0), node.output)
    if node.output.dtype is DType.UINT8:
        return partial(_resize_unsigned, node)

    def compute(codes: Array, size: Array) -> Array:
        fine = _interpolate(node, codes.astype(np.int64), size, whole=1024)
        return _divide_half_away(fine, 1024**2).astype(codes.dtype)

    return compute


def _nearest_sources(node: Node, length: int, size: int) -> Array:
    aligns = bool(node.options.get("align_corners"))
    inset = int(aligns and size > 1)
    offset = 0.5 if node.options.get("half_pixel_centers") else 0.0
    at = (np.arange(size, dtype=np.float32) + offset) * (np.float32(length - inset) / (size - inset))
    return np.asarray(np.minimum(round_half_away(at) if aligns else at, length - 1)).astype(np.int64)


def _requested_size(values: Array, size: Array) -> tuple[int, int]:
    height, width = size.tolist()
    if values.ndim != 4 or min(height, width) < 1:
        raise ValueError(f"cannot resize {list(values.shape)} to {height} by {width}")
    return height, width


def _resize_nearest(node: Node) -> Compute:
    def compute(values: Array, size: Array) -> Array:
        for axis, count in enumerate(_requested_size(values, size), start=1):
            values = values.take(_nearest_sources(node, values.shape[axis], count), axis)
        return values

    return compute


def _max_pool_gradient(step: Backward, position: int) -> Array:
    values = step.operand(0)
    window = pool_window(step.node, values.shape)
    wins = [view == step.result for view in window.views(values, fill=0)]
    share = step.gradient / np.maximum(np.sum(wins, 0, np.float32), 1)
    return window.scatter(values.shape, lambda y, x: share * wins[y * window.columns.taps + x])


def _average_pool_gradient(step: Backward, position: int) -> Array:
    shape = step.operand(0).shape
    window = pool_window(step.node, shape)
    if (
        step.gradient.shape[1:3] == (1, 1)
        and min(window.rows.taps - shape[1], window.columns.taps - shape[2]) >= 0
    ):
        return np.broadcast_to(step.gradient / (shape[1] * shape[2]), shape)
    cells = np.ones((1, *shape[1:3], 1), np.float32)
    share = step.gradient / reduce(np.add, window.views(cells, fill=0))
    return window.scatter(shape, lambda row, column: share)


def _bilinear_gradient(step: Backward, position: int) -> Array:
    gradient = step.gradient
    for axis in (1, 2):
        size, count = step.operand(0).shape[axis], gradient.shape[axis]
        lower, upper, weight = bilinear_taps(step.node, size, count)
        cells = np.arange(size)[:, None]
        sources = (cells == lower) * (1 - weight) + (cells == upper) * weight
        gradient = np.moveaxis(np.tensordot(sources.astype(np.float32), gradient, (1, axis)), 0, axis)
    return gradient


def _bilinear_fault(node: Node, dtype: DType) -> str | None:
    image, size = node.input(0).dimensions, node.optional_input(1)
    if dtype is DType.UINT8 or len(image) != 4 or size is None or not size.is_constant:
        return None
    for length, count in zip(image[1:3], size.value.ravel().tolist(), strict=False):
        if count > 0 and 0 < length <= _last_bilinear_source(node, length, count):
            return f"at this enlargement, {REFERENCE_KERNELS} read past the end of an {dtype} image"
    return None


_SPATIAL = Trait.SPATIAL | Trait.HOMOGENEOUS
_POOL_VERSIONS = Versions(2, 3, runtimes={3: "2.3.0"})

OPERATORS = [
    Operator(
        "MAX_POOL_2D",
        Constraint.TIED,
        _POOL_VERSIONS,
        by_type(_float_max_pool, _max_pool, fuses=True),
        _pool_shape,
        traits=_SPATIAL | Trait.TAKES_LARGEST,
        gradient=_max_pool_gradient,
    ),
    Operator(
        "AVERAGE_POOL_2D",
        Constraint.TIED,
        _POOL_VERSIONS,
        by_type(_float_average_pool, _average_pool, fuses=True),
        _pool_shape,
        options_table="Pool2DOptions",
        mixes_values=True,
        traits=_SPATIAL | Trait.KEEPS_LEVEL,
        gradient=_average_pool_gradient,
    ),
    Operator(
        "RESIZE_BILINEAR",
        Constraint.TIED,
        Versions(
            2,
            4,
            by_feature=lambda node: 3 if node.options.get("half_pixel_centers") else None,
            runtimes={3: "2.2.0", 4: "2.5.0"},
        ),
        by_type(_float_resize_bilinear, _resize_bilinear),
        mixes_values=True,
        # In int16 it places its samples with 10 bits, which moves an image more than 8-bit values blur it.
        traits=_SPATIAL | Trait.NO_BETTER_IN_INT16,
        gradient=_bilinear_gradient,
        fault=_bilinear_fault,
    ),
    Operator(
        "RESIZE_NEAREST_NEIGHBOR",
        Constraint.TIED,
        Versions(
            2,
            4,
            by_feature=lambda node: 3 if any(node.options.values()) else None,
            runtimes={3: "2.3.0", 4: "2.4.0"},
        ),
        _resize_nearest,
        traits=_SPATIAL,
    ),
]
