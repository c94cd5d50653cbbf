"""The two pools."""

import numpy as np

from quantizer._firmware.geometry import Axis, axes_of
from quantizer._firmware.kernels.rescale import clamped
from quantizer._firmware.routine import Overlap, RoutineBuilder
from quantizer._graph import Node
from quantizer._numerics import DType
from quantizer._ops import UnsupportedError
from quantizer._ops.integer import fused_activation, output_bounds
from quantizer._runtime.codegen.ir import F32, I32, Index, Pointer, Value

_SCALARS_TOGETHER = 4


def _inside(emit: RoutineBuilder, axis: Axis, step: Index) -> tuple[Index, Index]:
    """Where a window starts, and its length, cut to the image. It always keeps at least one cell."""
    if not axis.is_padded:
        return axis.start(step), axis.taps
    start = emit.index(axis.start(step))
    first = start.maximum(0)
    return first, (start + axis.taps).minimum(axis.size) - first


def pool(emit: RoutineBuilder, node: Node) -> None:
    source, target = node.input(0), node.output
    if source.dtype not in (DType.INT8, DType.INT16, DType.FLOAT32):
        raise UnsupportedError(f"no kernel for {source.dtype}")
    images, _, _, channels = source.shape
    rows, columns = axes_of(node, (node.options["filter_height"], node.options["filter_width"]))
    inputs, outputs = emit.tensor(source), emit.tensor(target)
    first, stop = emit.rows(rows.steps)
    for image in emit.loop(images):
        for y in emit.loop(stop, first):
            top, height = _inside(emit, rows, y)
            for x in emit.loop(columns.steps):
                left, width = _inside(emit, columns, x)
                corner = inputs + ((image * rows.size + top) * columns.size + left) * channels
                here = outputs + ((image * rows.steps + y) * columns.steps + x) * channels
                _window(emit, node, corner, here, height, width)
    if images == 1:
        emit.row_axes[source] = rows
        tops, lefts = (np.maximum(axis.start(np.arange(axis.steps)), 0) for axis in (rows, columns))
        needed = np.minimum.accumulate((tops[:, None] * columns.size + lefts).reshape(-1)[::-1])[::-1]
        # A pixel may replace the first of its own window, but not one that is needed later.
        written = np.arange(len(needed))
        ahead = np.append(written[1:] - needed[1:], written - needed).max()
        emit.overlaps[source] = Overlap(int(ahead) * channels * source.dtype.numpy.itemsize)


def _window(
    emit: RoutineBuilder, node: Node, corner: Pointer, target: Pointer, height: Index, width: Index
) -> None:
    _, _, columns, channels = node.input(0).shape
    dtype, is_average, activation = node.output.dtype, node.op == "AVERAGE_POOL_2D", fused_activation(node)
    assert activation is not None
    is_float = dtype is DType.FLOAT32
    low, high = activation.bounds if is_float else output_bounds(node)
    lanes = 0 if is_float else emit.isa.lanes * (1 if is_average else 32 // dtype.bits)
    element = F32 if is_float else corner.element if lanes and not is_average else I32
    if isinstance(width, int) and width == columns:  # The rows follow each other.
        height, width = 1, height * width

    for channel, count in emit.chunks(channels, lanes or _SCALARS_TOGETHER):
        parts = [(0, count)] if count == lanes else [(at, 0) for at in range(count)]
        kind = element if count == lanes or is_float else I32
        totals = [emit.variable(emit.constant(kind, 0 if is_average else low, own)) for _, own in parts]
        for row in emit.loop(height):
            cell = emit.cursor(corner + (row * (columns * channels) + channel))
            is_short = isinstance(width, int) and width <= 3
            for _ in range(width) if isinstance(width, int) and is_short else emit.repeat(width):
                for (at, own), total in zip(parts, totals, strict=True):
                    value = (cell.pointer + at).load(own).to(kind)
                    total.value = total.value + value if is_average else total.value.maximum(value)
                cell.pointer += channels
        for (at, _), total in zip(parts, totals, strict=True):
            result = _average(emit, total.value, height * width) if is_average else total.value
            if is_float:
                result = result.clamp(low, high)
            elif (low, high) != dtype.limits:
                result = clamped(result, node.output, (int(low), int(high)))
            (target + (channel + at)).store(result.to(target.element))


def _average(emit: RoutineBuilder, total: Value, cells: Index) -> Value:
    """Of integers, with ties away from zero."""
    count = emit.index(cells).to(total.element)
    if isinstance(cells, int):
        count = total.like(cells)
    elif total.lanes:
        count = count.splat(total.lanes)
    if total.is_float:
        return total / count
    sign = total >> 31
    return (total + (((count >> 1) ^ sign) - sign)).quotient(count)
