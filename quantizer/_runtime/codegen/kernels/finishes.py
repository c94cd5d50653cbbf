"""From the sums of a tile to its outputs in memory."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams
from quantizer._ops.integer import fused_activation
from quantizer._ops.weighted import Rescaling
from quantizer._runtime.codegen.ir import F32, I32, I64, Emitter, Index, Pointer, Value
from quantizer._runtime.codegen.ir.values import join, repeatable
from quantizer._runtime.codegen.kernels.encoding import Encodings
from quantizer._runtime.codegen.kernels.products import Product, Sums
from quantizer._runtime.codegen.kernels.rescale import PerChannel, rescaler, to_codes


@dataclass(frozen=True)
class Finish:
    """A slot is the position of a channel among the packed ones."""

    start: Callable[[Index], Value]  # What the sums at a slot start from.
    scale: Callable[[Value, Index, Index], Value]  # Takes sums, their slot and their pixel.
    narrow: Callable[[Value], Value] = lambda values: values
    together: int = 1  # Vectors that are best narrowed as one.

    def store(
        self, sums: Sums, slot: Index, target: Pointer, pitch: int, width: int, pixel: Index = 0
    ) -> None:
        """The first `width` channels of each pixel."""
        lanes = sums[0][0].lanes
        vectors = -(-width // lanes)
        pixels, slots = max(self.together // vectors, 1), [slot + at * lanes for at in range(vectors)]
        for top in range(0, len(sums), pixels):
            rows = range(top, min(top + pixels, len(sums)))
            for left in range(0, vectors, self.together):
                columns = range(left, min(left + self.together, vectors))
                scaled = [self.scale(sums[row][at], slots[at], pixel + row) for row in rows for at in columns]
                outputs, each = self.narrow(join(scaled)), len(columns) * lanes
                if each == width == pitch:
                    (target + top * pitch).store(outputs)
                    continue
                for row, first in zip(rows, range(0, outputs.lanes, each), strict=True):
                    part = outputs.shuffle(range(first, first + min(each, width - left * lanes)))
                    (target + (row * pitch + left * lanes)).store(part)


def _clamp(node: Node) -> Callable[[Value], Value]:
    activation = fused_activation(node)
    assert activation is not None
    return lambda values: values.clamp(*activation.bounds)


def float_finish(emit: Emitter, node: Node, lanes: int, bias: Array, scales: Array | None = None) -> Finish:
    offsets = PerChannel(emit, bias, np.float32)
    if scales is None:
        return Finish(lambda slot: offsets.at(slot, lanes), lambda sums, slot, pixel: sums, _clamp(node))
    factors = PerChannel(emit, scales, np.float32)
    return Finish(
        lambda slot: emit.constant(F32, 0, lanes),
        lambda sums, slot, pixel: sums.times_plus(factors.at(slot, lanes), offsets.at(slot, lanes)),
        _clamp(node),
    )


def hybrid_finish(
    emit: Emitter,
    node: Node,
    product: Product,
    bias: Array,
    scales: Array,
    weight_sums: Array,
    encodings: Encodings,
) -> Finish:
    offsets, factors, totals = (PerChannel(emit, each, np.float32) for each in (bias, scales, weight_sums))
    lanes = product.lanes

    def scale(sums: Value, slot: Index, pixel: Index) -> Value:
        step, zero = (each.splat(lanes) for each in encodings.load(pixel))
        centred = (-float(product.zero) - zero).times_plus(totals.at(slot, lanes), sums.to(F32))
        return (centred * factors.at(slot, lanes)).times_plus(step, offsets.at(slot, lanes))

    return Finish(lambda slot: emit.constant(product.sums, 0, lanes), scale, _clamp(node))


def integer_finish(
    emit: Emitter,
    product: Product,
    bias: Array,
    factors: Array,
    how: Rescaling,
    target: QParams,
    bounds: tuple[int, int],
) -> Finish:
    lanes, exact = product.lanes, I64 if target.dtype is DType.INT16 else I32
    offsets = PerChannel(emit, bias, np.int64 if exact == I64 else np.int32)
    rescale = rescaler(emit, factors, how, clips_negatives=bounds[0] >= target.zero_point)
    adds_bias_last = product.sums != exact  # It may have more digits than the sums.

    @repeatable
    def scale(sums: Value, slot: Value) -> Value:
        return rescale(sums.to(exact) + offsets.at(slot, lanes) if adds_bias_last else sums, slot)

    return Finish(
        lambda slot: emit.constant(product.sums, 0, lanes) if adds_bias_last else offsets.at(slot, lanes),
        lambda sums, slot, pixel: scale(sums, emit.index(slot)),
        repeatable(lambda steps: to_codes(emit, steps, target, bounds)),
        together=4 if emit.isa.has("avx2") and exact == I32 else 2,
    )
