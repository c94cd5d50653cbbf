"""Pools and resizes: spatial operators that keep their input's parameters."""

from collections.abc import Sequence

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, Shape, round_half_away
from quantizer._ops.definition import Compute, Constraint, Operator, Versions
from quantizer._ops.integer import int8_params, output_bounds
from quantizer._ops.window import Window


def pool_window(node: Node, shape: Shape) -> Window:
    return Window.of(node, shape, (node.options.get("filter_height", 0), node.options.get("filter_width", 0)))


def pool_bounds(node: Node) -> tuple[int, int]:
    int8_params(node.input(0), node.output)
    return output_bounds(node)


def _pool_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    return pool_window(node, shapes[0]).output_shape(shapes[0][0], shapes[0][3])


def _max_pool(node: Node) -> Compute:
    bounds = pool_bounds(node)
    return lambda codes: np.max(pool_window(node, codes.shape).views(codes, fill=-128), axis=0).clip(*bounds)


def _divide_half_away(values: Array, divisor: Array | int) -> Array:
    return np.asarray(np.sign(values) * ((np.abs(values) + divisor // 2) // divisor))


def _average_pool(node: Node) -> Compute:
    bounds = pool_bounds(node)

    def compute(codes: Array) -> Array:
        # Raw codes are averaged, over the cells that lie inside the image.
        window = pool_window(node, codes.shape)
        sums, counts = (
            np.stack(window.views(cells, fill=0)).sum(axis=0, dtype=np.int64)
            for cells in (codes, np.ones_like(codes[:1, :, :, :1]))
        )
        return _divide_half_away(sums, counts).clip(*bounds).astype(np.int8)

    return compute


def bilinear_taps(node: Node, length: int, size: int) -> tuple[Array, Array, Array]:
    """For each of `size` outputs along an axis: its two sources, and the second's weight in 1/1024."""
    inset = int(bool(node.options.get("align_corners")) and size > 1)
    step = (((length - inset) << 10) + (size - inset) // 2) // (size - inset)
    at = np.arange(size) * step + (step // 2 - 512 if node.options.get("half_pixel_centers") else 0)
    lower, upper = np.clip([at >> 10, (at + 1023) >> 10], 0, length - 1)
    return lower, upper, at - (lower << 10)


def _interpolate(node: Node, values: Array, axis: int, size: int) -> Array:
    """Linear interpolation along one axis, which adds 10 fractional bits."""
    lower, upper, weight = bilinear_taps(node, values.shape[axis], size)
    weight = weight.reshape(-1, *[1] * (values.ndim - 1 - axis))
    return np.asarray(values.take(lower, axis) * (1024 - weight) + values.take(upper, axis) * weight)


def _resize_bilinear(node: Node) -> Compute:
    int8_params(node.input(0), node.output)

    def compute(codes: Array, size: Array) -> Array:
        height, width = size.tolist()
        fine = _interpolate(node, _interpolate(node, codes.astype(np.int64), 1, height), 2, width)
        return _divide_half_away(fine, 1 << 20).astype(np.int8)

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


_POOL_VERSIONS = Versions(2, 3, runtimes={3: "2.3.0"})

OPERATORS = [
    Operator("MAX_POOL_2D", Constraint.TIED, _POOL_VERSIONS, _max_pool, _pool_shape),
    Operator(
        "AVERAGE_POOL_2D", Constraint.TIED, _POOL_VERSIONS, _average_pool, _pool_shape, mixes_values=True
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
        _resize_bilinear,
        mixes_values=True,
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
    ),
]
