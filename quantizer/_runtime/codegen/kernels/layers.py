"""A layer's constants, packed in the order in which a kernel reads them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams
from quantizer._numerics.dtypes import pack_bits
from quantizer._ops import definition_of
from quantizer._ops.integer import fused_activation
from quantizer._ops.weighted import IntegerOperands, Rescaling
from quantizer._runtime.codegen.ir import F16, F32, I16, I32, I64, Emitter, Index, Pointer, Value
from quantizer._runtime.codegen.ir.values import join, repeatable
from quantizer._runtime.codegen.kernels.products import Product
from quantizer._runtime.codegen.kernels.rescale import LANES, PerChannel, rescaler, to_codes
from quantizer._runtime.constants import StoredWeights, static_value, stored_weights


@dataclass(frozen=True)
class Packed:
    """Weights as a sequence of vectors. `decode` takes a vector's address, and its first packed channel."""

    first: Pointer
    step: int
    decode: Callable[[Pointer, Index], Value]

    def __add__(self, vectors: Index) -> "Packed":
        return Packed(self.first + vectors * self.step, self.step, self.decode)

    def load(self, slot: Index) -> Value:
        return self.decode(self.first, slot)


class Finish:
    """What sums start from, and how neighbouring vectors of them become one of outputs."""

    def __init__(
        self, emit: Emitter, start: Callable[[Index], Value], end: Callable[[list[Value], Index], Value]
    ) -> None:
        self._emit, self.start = emit, start
        self._end = repeatable(lambda slot, *sums: end(list(sums), slot))

    def end(self, sums: list[Value], slot: Index) -> Value:
        return self._end(self._emit.index(slot), *sums)


def float_finish(emit: Emitter, node: Node, bias: Array, scales: Array | None = None) -> Finish:
    activation = fused_activation(node)
    assert activation is not None
    offsets = PerChannel(emit, bias, np.float32)
    factors = None if scales is None else PerChannel(emit, scales, np.float32)

    def end(sums: list[Value], slot: Index) -> Value:
        if factors:
            sums = [
                v.times_plus(factors.at(slot + at * LANES), offsets.at(slot + at * LANES))
                for at, v in enumerate(sums)
            ]
        return join([value.clamp(*activation.bounds) for value in sums])

    return Finish(emit, lambda slot: emit.constant(F32, 0, LANES) if factors else offsets.at(slot), end)


def integer_finish(
    emit: Emitter,
    product: Product,
    bias: Array,
    factors: Array,
    how: Rescaling,
    target: QParams,
    bounds: tuple[int, int],
) -> Finish:
    is_wide = target.dtype is DType.INT16
    offsets = PerChannel(emit, bias, np.int64 if is_wide else np.int32)
    rescale = rescaler(emit, factors, how, clips_negatives=bounds[0] >= target.zero_point)
    sums_in_float = product.sums not in (I32, I64)  # A bias may have more digits than a float.

    def end(sums: list[Value], slot: Index) -> Value:
        steps = []
        for at, total in enumerate(sums):
            channel = slot + at * LANES
            steps.append(
                rescale(
                    total.to(I64 if is_wide else I32) + offsets.at(channel) if sums_in_float else total,
                    channel,
                )
            )
        return to_codes(join(steps), target, bounds)

    return Finish(
        emit, lambda slot: emit.constant(product.sums, 0, LANES) if sums_in_float else offsets.at(slot), end
    )


class LayerConstants:
    """`slots` lists the output channel in each lane of the packed vectors."""

    def __init__(self, emit: Emitter, node: Node, product: Product, slots: Array) -> None:
        roles = definition_of(node).weights
        assert roles is not None
        self._emit, self._product, self._slots = emit, product, slots
        if node.output.dtype is DType.FLOAT32:
            stored = self._stored = stored_weights(node.input(roles.position), roles.channel_axis)
            bias = node.optional_input(roles.bias_position)
            offsets = static_value(bias).reshape(-1)[slots] if bias else np.zeros(1)
            self.finish = float_finish(
                emit, node, offsets, None if stored.scales is None else stored.scales[slots]
            )
        else:
            layer = IntegerOperands.of(node, roles, len(node.input(roles.position).shape))
            self._stored = StoredWeights(layer.weights, DType.INT8)
            offsets = layer.bias.astype(np.int64)
            if product.zero:
                offsets = offsets - product.zero * layer.weights.reshape(len(offsets), -1).sum(
                    axis=1, dtype=np.int64
                )
            self.finish = integer_finish(
                emit,
                product,
                offsets[slots],
                layer.factors[slots],
                layer.rescaling,
                layer.target,
                layer.bounds,
            )
        self.by_slot = np.moveaxis(self._stored.codes, roles.channel_axis, 0)[slots]

    def pack(self, vectors: Array, *, is_reused: bool) -> Packed:
        """`vectors` is `by_slot` in the order of reading. Weights that are not reused stay narrow."""
        emit, product, stored = self._emit, self._product, self._stored
        step = LANES * product.group
        if product.group > 1:
            table = emit.table(vectors, np.int16 if is_reused and product.staged == I16 else None)
            return Packed(table, step, lambda at, slot: at.load(step))
        if product.needs_staging:
            table = emit.table(vectors, np.float32)
            return Packed(table, step, lambda at, slot: at.load(LANES).to(product.sums))

        zero_points = (
            None
            if stored.zero_points is None
            else PerChannel(emit, stored.zero_points[self._slots], np.float32)
        )

        def decode(at: Pointer, slot: Index) -> Value:
            if stored.dtype is DType.INT4:
                values = ((at.load().splat(LANES) << emit.constants(I32, range(28, -4, -4))) >> 28).to(F32)
            elif stored.dtype is DType.FLOAT16:
                values = _from_half(emit, at)
            else:
                values = at.load(LANES)
                values = (
                    values
                    if values.is_float
                    else values.to(I32, unsigned=stored.dtype is DType.UINT8).to(F32)
                )
            return values - zero_points.at(slot) if zero_points else values

        if stored.dtype is DType.INT4:
            return Packed(emit.table(pack_bits(vectors, DType.INT4).view(np.int32)), 1, decode)
        return Packed(emit.table(vectors), LANES, decode)


def _from_half(emit: Emitter, at: Pointer) -> Value:
    if emit.processor.has("f16c") or emit.processor.is_arm:
        return at.view(F16).load(LANES).to(F32)
    # LLVM would call a library that this process may not have. Move the fields, then correct the bias.
    bits = at.view(I16).load(LANES).to(I32)
    return ((bits << 13) & ~0x70000000).view(F32) * 2.0**112
