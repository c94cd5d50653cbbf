"""MAX_POOL_2D and AVERAGE_POOL_2D."""

from collections.abc import Iterator
from typing import NamedTuple

from quantizer._graph import Node
from quantizer._ops.pooling import pool_bounds, pool_window
from quantizer._ops.window import Sweep
from quantizer._runtime.codegen.emitter import Emitter
from quantizer._runtime.codegen.values import F64, I8, I32, Index, Pointer, Value

_WIDTH = 16


class _Pool(NamedTuple):
    """One window, for one vector of channels."""

    cells: Iterator[Value]  # Iterating emits the loops over them.
    area: Value
    target: Pointer
    lanes: int


def maximum(emit: Emitter, node: Node) -> None:
    low, high = pool_bounds(node)
    for pool in _pools(emit, node):
        largest = emit.variable(emit.constant(I8, low, pool.lanes))
        for cell in pool.cells:
            largest.value = largest.value.maximum(cell)
        pool.target.store(largest.value.minimum(high))


def average(emit: Emitter, node: Node) -> None:
    bounds = pool_bounds(node)
    for pool in _pools(emit, node):
        total = emit.variable(emit.constant(I32, 0, pool.lanes))
        for cell in pool.cells:
            total.value += cell.to(I32)
        # There is no vector division of integers. In float64 a tie stays a tie, and nothing else becomes one.
        mean = total.value.to(F64) / pool.area.to(F64).splat(pool.lanes)
        pool.target.store(mean.intrinsic("round").to(I32).clamp(*bounds).to(I8))


def _inside(emit: Emitter, sweep: Sweep, step: Index) -> tuple[Value, Value]:
    """Where a window starts and stops, cut to the image. It always keeps at least one cell."""
    start = emit.index(step * sweep.stride - sweep.before)
    return start.maximum(0), (start + sweep.taps).minimum(sweep.size)


def _pools(emit: Emitter, node: Node) -> Iterator[_Pool]:
    batch, height, width, channels = shape = emit.shape(node.input(0))
    window, source, target = pool_window(node, shape), emit.tensor(node.input(0)), emit.tensor(node.output)

    def cells(
        first: Pointer, rows: tuple[Value, Value], columns: tuple[Value, Value], lanes: int
    ) -> Iterator[Value]:
        for y in emit.loop(rows[1], start=rows[0]):
            for x in emit.loop(columns[1], start=columns[0]):
                yield (first + (y * width + x) * channels).load(lanes)

    for image in emit.loop(batch):
        for y in emit.loop(window.rows.steps):
            rows = _inside(emit, window.rows, y)
            for x in emit.loop(window.columns.steps):
                columns = _inside(emit, window.columns, x)
                count = (rows[1] - rows[0]) * (columns[1] - columns[0])
                pixel = (image * window.rows.steps + y) * window.columns.steps + x
                for channel, lanes in emit.chunks(channels, _WIDTH):
                    first = source + image * (height * width * channels) + channel
                    yield _Pool(
                        cells(first, rows, columns, lanes), count, target + pixel * channels + channel, lanes
                    )
