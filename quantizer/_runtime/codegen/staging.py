"""The first step of every weighted kernel: its input as padded int16, less the zero point.

Padding is then plain zeros, no inner loop has a border case, and products can be summed in pairs.
(The instruction that multiplies bytes directly on AVX2 saturates, so it cannot be exact.)
"""

from quantizer._numerics import Shape
from quantizer._ops.window import Window
from quantizer._runtime.codegen.emitter import Emitter
from quantizer._runtime.codegen.values import I16, Pointer

_WIDTH = 16
_SLACK = 16  # Kernels read whole vectors, and multiply what lies past the end by zero.


def stage_flat(emit: Emitter, source: Pointer, count: int, zero_point: int) -> Pointer:
    staged = emit.scratch(I16, count + _SLACK)
    _widen(emit, source, staged, count, zero_point)
    return staged


def stage_image(
    emit: Emitter, source: Pointer, shape: Shape, window: Window, zero_point: int, repeats: int = 1
) -> Pointer:
    """Each input channel is written `repeats` times, for a depth multiplier."""
    batch, height, width, depth = shape
    rows, columns = window.rows, window.columns
    if (rows.padded_size, columns.padded_size, repeats) == (height, width, 1):
        return stage_flat(emit, source, batch * height * width * depth, zero_point)

    pixel = depth * repeats
    line, used = columns.padded_size * pixel, width * pixel
    first = rows.before * line + columns.before * pixel
    staged = emit.scratch(I16, batch * rows.padded_size * line + line + _SLACK)
    for image in emit.loop(batch):
        top = staged + image * (rows.padded_size * line)
        _clear(emit, top, first)
        for y in emit.loop(height):
            row = top + first + y * line
            _widen(
                emit, source + (image * height + y) * (width * depth), row, width * depth, zero_point, repeats
            )
            _clear(emit, row + used, line - used)  # This row's right border, and the next one's left.
        written = first + height * line
        _clear(emit, top + written, max(rows.padded_size * line - written, 0))
    return staged


def _widen(
    emit: Emitter, source: Pointer, target: Pointer, count: int, zero_point: int, repeats: int = 1
) -> None:
    if repeats == 1:
        for start, lanes in emit.chunks(count, _WIDTH):
            (target + start).store((source + start).load(lanes).to(I16) - zero_point)
        return
    for index in emit.loop(count):
        value = (source + index).load().to(I16) - zero_point
        for start, lanes in emit.chunks(repeats, _WIDTH):
            (target + index * repeats + start).store(value.splat(lanes))


def _clear(emit: Emitter, target: Pointer, count: int) -> None:
    for start, lanes in emit.chunks(count, _WIDTH):
        (target + start).store(emit.constant(I16, 0, lanes))
