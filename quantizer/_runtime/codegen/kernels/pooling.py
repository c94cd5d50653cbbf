"""The two pools, and RESIZE_BILINEAR."""

import math

import numpy as np

from quantizer._numerics import DType
from quantizer._ops.integer import fused_activation, output_bounds
from quantizer._ops.pooling import bilinear_taps, corner_taps, pool_window
from quantizer._ops.window import Sweep
from quantizer._runtime.codegen.ir import F32, F64, I8, I32, Emitter, Index, Value
from quantizer._runtime.codegen.kernels.reductions import WIDTH
from quantizer._runtime.codegen.kernels.rescale import ordered
from quantizer._runtime.codegen.kernels.tasks import ELEMENT_WORK, band_of_task, band_size
from quantizer._runtime.schedule import Group
from quantizer._runtime.schedule.lowering import origin_of


def _inside(emit: Emitter, sweep: Sweep, step: Index) -> tuple[Value, Value]:
    """Where a window starts and stops, cut to the image. It always keeps at least one cell."""
    start = emit.index(step * sweep.stride - sweep.before)
    return start.maximum(0), (start + sweep.taps).minimum(sweep.size)


def pool(emit: Emitter, group: Group) -> None:
    node = group.nodes[0]
    batch, height, width, channels = shape = emit.shape(node.input(0))
    window, source, target = pool_window(node, shape), emit.tensor(node.input(0)), emit.tensor(node.output)
    rows, columns, activation = window.rows, window.columns, fused_activation(node)
    assert activation is not None
    is_float, is_average = node.output.dtype is DType.FLOAT32, node.op == "AVERAGE_POOL_2D"
    low, high = activation.bounds if is_float else output_bounds(node)
    is_unsigned = node.output.dtype is DType.UINT8
    if is_unsigned and not is_average:
        low, high = low - 128, high - 128
    element = I32 if is_average and not is_float else source.element

    count = band_size(emit, rows.steps, rows.steps, math.prod(shape) * ELEMENT_WORK // 2, repeats=batch)
    image, first = band_of_task(emit, rows.steps, count, batch)
    for y in emit.loop(count):
        top, bottom = _inside(emit, rows, first + y)
        for x in emit.loop(columns.steps):
            left, right = _inside(emit, columns, x)
            outputs = target + ((image * rows.steps + first + y) * columns.steps + x) * channels
            for channel, lanes in emit.chunks(channels, WIDTH):
                total = emit.variable(emit.constant(element, 0 if is_average else low, lanes))
                for row in emit.loop(bottom, start=top):
                    for column in emit.loop(right, start=left):
                        cell = (
                            source + (((image * height + row) * width + column) * channels + channel)
                        ).load(lanes)
                        total.value = (
                            total.value + cell.to(element, unsigned=is_unsigned)
                            if is_average
                            else total.value.maximum(ordered(cell, node.output))
                        )
                result = total.value
                if is_average:
                    # Vectors cannot divide integers. In float64 a tie stays one, and no new one arises.
                    exact = F32 if is_float else F64
                    result = result.to(exact) / ((bottom - top) * (right - left)).to(exact).splat(lanes)
                    result = result if is_float else result.rounded()
                result = result.clamp(low, high).to(target.element)
                (outputs + channel).store(result if is_average else ordered(result, node.output))


def resize_unsigned(emit: Emitter, group: Group) -> None:
    """The uint8 kernel weighs the four corners in float32, in this order."""
    node = group.nodes[0]
    (batch, *sizes, channels), (_, height, width, _) = emit.shape(node.input(0)), emit.shape(node.output)

    def sides(axis: int, size: int, step: int, index: Index) -> list[tuple[Value, Value]]:
        lower, upper, weight = corner_taps(node, sizes[axis], size)
        return [
            ((emit.table(taps * step) + index).load(), (emit.table(share) + index).load())
            for taps, share in ((lower, 1 - weight), (upper, weight))
        ]

    count = band_size(emit, height, height, math.prod(emit.shape(node.output)) * ELEMENT_WORK, repeats=batch)
    image, first = band_of_task(emit, height, count, batch)
    source = emit.tensor(node.input(0)) + image * (math.prod(sizes) * channels)
    for y in emit.loop(count):
        rows = sides(0, height, sizes[1] * channels, first + y)
        for x in emit.loop(width):
            corners = [(*row, *column) for column in sides(1, width, channels, x) for row in rows]
            target = emit.tensor(node.output) + ((image * height + first + y) * width + x) * channels
            for start, lanes in emit.chunks(channels, WIDTH // 2):
                terms = [
                    (source + (top + left + start)).load(lanes).to(down.element, unsigned=True)
                    * down.splat(lanes)
                    * across.splat(lanes)
                    for top, down, left, across in corners
                ]
                (target + start).store((sum(terms[1:], terms[0]) + 0.5).to(I32).to(I8))


def interpolate(emit: Emitter, group: Group) -> None:
    """Along one axis. Codes gain 10 fractional bits, and lose all 20 after the second axis."""
    node, axis = group.nodes[0], group.nodes[0].options["axis"]
    shape, size = emit.shape(node.input(0)), emit.shape(node.output)[axis]
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    source, target = emit.tensor(node.input(0)), emit.tensor(node.output)
    wide = max((node.input(0).dtype, node.output.dtype), key=lambda dtype: dtype.bits).numpy
    lower, upper, shares = bilinear_taps(origin_of(node), shape[axis], size)
    starts, weights = (
        [emit.table(taps.astype(np.int64) * inner) for taps in (lower, upper)],
        emit.table(shares.astype(wide)),
    )

    count = band_size(emit, outer * size, outer * size, outer * size * inner * ELEMENT_WORK)
    _, first = band_of_task(emit, outer * size, count)
    for index in emit.loop(count):
        line, step = (first + index) // size, (first + index) % size
        one, other = (source + (line * (shape[axis] * inner) + (table + step).load()) for table in starts)
        weight = (weights + step).load()
        for start, lanes in emit.chunks(inner, WIDTH // 2):
            near, far = ((each + start).load(lanes).to(weight.element) for each in (one, other))
            if near.is_float:
                result = (far - near).times_plus(weight.splat(lanes), near)
            else:
                result = (near << 10) + (far - near) * weight.splat(lanes)
                if target.element != result.element:
                    result = ((result + 2**19 + (result >> (8 * wide.itemsize - 1))) >> 20).to(target.element)
            (target + ((first + index) * inner + start)).store(result)
