"""RESIZE_BILINEAR in one pass. The runtime's two would store an image of int32."""

import numpy as np

from quantizer._firmware.routine import RoutineBuilder
from quantizer._graph import Node
from quantizer._numerics import DType
from quantizer._ops import UnsupportedError
from quantizer._ops.pooling import bilinear_taps, corner_taps
from quantizer._runtime.codegen.ir import F32, I32, I64, Index, Pointer, Value
from quantizer._runtime.codegen.ir.values import BITS

_SUMS = {DType.INT8: I32, DType.INT16: I64, DType.FLOAT32: F32}


def bilinear(emit: RoutineBuilder, node: Node) -> None:
    source, target = node.input(0), node.output
    if source.dtype not in _SUMS:
        raise UnsupportedError(f"no kernel for {source.dtype}")
    (images, height, width, channels), kind = source.shape, _SUMS[source.dtype]

    def taps(axis: int, pitch: int) -> list[Pointer]:
        lower, upper, shares = (corner_taps if kind == F32 else bilinear_taps)(
            node, source.shape[axis], target.shape[axis]
        )
        starts = (emit.table(cells * pitch, np.int32) for cells in (lower, upper))
        return [*starts, emit.table(shares, np.float32 if kind == F32 else np.int32)]

    def at(tables: list[Pointer], step: Index) -> list[Value]:
        return [(table + step).load() for table in tables]

    rows, columns, outputs = taps(1, width * channels), taps(2, channels), emit.cursor(emit.tensor(target))
    for image in emit.loop(images):
        inputs = emit.tensor(source) + image * (height * width * channels)
        for y in emit.loop(target.shape[1]):
            top, bottom, down = at(rows, y)
            for x in emit.loop(target.shape[2]):
                left, right, across = at(columns, x)
                for channel in emit.loop(channels):
                    a, b, c, d = (
                        (inputs + (row + cell + channel)).load().to(kind)
                        for row in (top, bottom)
                        for cell in (left, right)
                    )
                    if kind == F32:  # In the reference kernel's order, for the same last bit.
                        up, back = 1.0 - down, 1.0 - across
                        result = a * up * back + c * down * back + b * up * across + d * down * across
                    else:
                        result = _between(_between(a, b, across), _between(c, d, across), down)
                        result = (result + 2**19 + (result >> (BITS[kind] - 1))) >> 20
                    outputs.put(result.to(inputs.element))


def _between(near: Value, far: Value, share: Value) -> Value:
    """With 10 more fractional bits."""
    return (near << 10) + (far - near) * share.to(near.element)
