"""A layer's constants, packed in the order in which a kernel reads them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType
from quantizer._numerics.dtypes import pack_bits
from quantizer._ops import definition_of
from quantizer._ops.weighted import IntegerOperands
from quantizer._runtime.codegen.ir import F16, F32, I8, I16, I32, Emitter, Index, Pointer, Value
from quantizer._runtime.codegen.ir.values import join
from quantizer._runtime.codegen.kernels.encoding import Encodings
from quantizer._runtime.codegen.kernels.finishes import Finish, float_finish, hybrid_finish, integer_finish
from quantizer._runtime.codegen.kernels.products import Nibbles, Product
from quantizer._runtime.codegen.kernels.rescale import PerChannel
from quantizer._runtime.constants import StoredWeights, static_value, stored_weights
from quantizer._runtime.schedule.hybrid import block_size, is_encoded, weight_scales

_NIBBLE_FACTOR = 16  # Of an int4 weight that is multiplied as the upper half of a byte, which is quickest.


@dataclass(frozen=True)
class Packed:
    """Weights as a sequence of vectors. `decode` takes a vector's address, and its first packed channel."""

    first: Pointer
    step: int
    decode: Callable[[Pointer, Index], Value]
    size: int = 0  # In bytes, of weights that come from memory.
    unpack: Callable[[Value], list[Value]] | None = None  # If the halves of each byte belong to two words.
    block_scales: "Packed | None" = None

    @property
    def words(self) -> int:
        """That are stored together."""
        return 2 if self.unpack else 1

    def __add__(self, vectors: Index) -> "Packed":
        return replace(self, first=self.first + vectors * self.step)

    def load(self, slot: Index) -> Value:
        return self.decode(self.first, slot)

    def load_words(self, count: int, slots: list[Index]) -> Iterator[list[Value]]:
        """For each word, a vector for each slot."""
        for word in range(0, count, self.words):
            vectors = [
                self.decode(self.first + (word * len(slots) + at * self.words) * self.step, slot)
                for at, slot in enumerate(slots)
            ]
            yield from map(list, zip(*map(self.unpack, vectors), strict=True)) if self.unpack else [vectors]


def _upper_halves(pairs: Value) -> list[Value]:
    return [(pairs.view(I16) << 4).view(I8) & -16, pairs & -16]


def _whole_bytes(pairs: Value) -> list[Value]:
    """Of weights that are stored with 8 added."""
    return [(half & 15) - 8 for half in (pairs, pairs.view(I16).shift_right_unsigned(4).view(I8))]


class LayerConstants:
    """`slots` lists the output channel in each lane of the packed vectors."""

    finish: Finish

    def __init__(
        self, emit: Emitter, node: Node, product: Product, slots: Array, encodings: Encodings | None
    ) -> None:
        roles = definition_of(node).weights
        assert roles is not None
        self._emit, self._product, self._slots = emit, product, slots
        weights, bias = node.input(roles.position), node.optional_input(roles.bias_position)
        self._block_scales: Array | None = None
        self.keeps_nibbles = has_nibbles(node)

        if node.output.dtype is not DType.FLOAT32:
            layer = IntegerOperands.of(node, roles, len(weights.shape))
            codes = layer.weights
            if weights.dtype is DType.UINT8:
                codes = codes.astype(np.int16) - weights.params.grid(codes.shape)[1].astype(np.int16)
            self._stored = StoredWeights(codes, weights.dtype)
            self.by_slot = np.moveaxis(codes, roles.channel_axis, 0)[slots]
            offsets: Array = layer.bias.astype(np.int64)[slots]
            if product.zero:
                offsets -= product.zero * self._sums(1)[:, 0].astype(np.int64)
            self.finish = integer_finish(
                emit, product, offsets, layer.factors[slots], layer.rescaling, layer.target, layer.bounds
            )
            return

        offsets = static_value(bias).reshape(-1)[slots] if bias else np.zeros(1)
        stored = self._stored = (
            StoredWeights(weights.value, weights.dtype)
            if is_encoded(node)
            else stored_weights(weights, roles.channel_axis)
        )
        self.by_slot = np.moveaxis(stored.codes, roles.channel_axis, 0)[slots]
        if not encodings:
            factors = None if stored.scales is None else stored.scales[slots]
            self.finish = float_finish(emit, node, product.lanes, offsets, factors)
            return
        scales, unit = weight_scales(weights, roles.channel_axis)[slots], _NIBBLE_FACTOR**self.keeps_nibbles
        if isinstance(product, Nibbles):  # Its sums are scaled after each run, as if that were a block.
            scales, unit = scales.repeat(weights.shape[1] // scales.shape[1] // product.RUN, axis=1), 1
        totals = self._sums(scales.shape[1]) * unit
        if scales.shape[1] > 1 or isinstance(product, Nibbles):
            self._block_scales, totals, scales = scales, totals * scales.astype(np.float64), np.ones(1)
        factors = scales.astype(np.float32) / unit
        self.finish = hybrid_finish(emit, node, product, offsets, factors, totals.sum(axis=1), encodings)

    def _sums(self, blocks: int) -> Array:
        """Of the weights in each block of each slot."""
        return np.asarray(self.by_slot.reshape(len(self._slots), blocks, -1).sum(axis=2, dtype=np.int32))

    def pack(self, vectors: Array, width: int, *, is_reused: bool) -> Packed:
        """`vectors` is `by_slot` in the order of reading, in blocks of `width` channels.

        Weights that are not reused stay narrow.
        """
        emit, product = self._emit, self._product
        lanes, step = product.lanes, product.lanes * product.group
        if self.keeps_nibbles:
            low, high = vectors.reshape(-1, 2, width * product.group).view(np.uint8).transpose(1, 0, 2)
            vectors, unpack = (low & 15) | (high << 4), _upper_halves
            if isinstance(product, Nibbles):
                vectors, unpack = vectors ^ 0x88, _whole_bytes
            packed = Packed(emit.table(vectors), step // 2, lambda at, slot: at.load(step), unpack=unpack)
        elif product.group > 1:
            table = emit.table(vectors, np.int16 if is_reused and product.staged == I16 else None)
            packed = Packed(table, step, lambda at, slot: at.load(step))
        elif product.needs_staging:
            packed = Packed(
                emit.table(vectors, np.float32), step, lambda at, slot: at.load(lanes).to(product.sums)
            )
        else:
            packed = self._compressed(vectors)
        if (scales := self._block_scales) is not None:
            # Order: block of channels, block of inputs, channel.
            table = emit.table(scales.reshape(-1, width, scales.shape[1]).transpose(0, 2, 1))
            factors = Packed(table, lanes, lambda at, slot: load_floats(emit, at, lanes))
            packed = replace(packed, block_scales=factors)
        return replace(packed, size=vectors.nbytes)

    def _compressed(self, vectors: Array) -> Packed:
        """The weights of a float layer, which are expanded as they are read."""
        emit, stored, lanes = self._emit, self._stored, self._product.lanes
        zero_points = (
            None
            if stored.zero_points is None
            else PerChannel(emit, stored.zero_points[self._slots], np.float32)
        )

        def decode(at: Pointer, slot: Index) -> Value:
            if stored.dtype is DType.INT4:
                words = join([(at + word).load().splat(8) for word in range(lanes // 8)])
                values = ((words << emit.constants(I32, [*range(28, -4, -4)] * (lanes // 8))) >> 28).to(F32)
            elif at.element in (F16, F32):
                values = load_floats(emit, at, lanes)
            else:
                values = at.load(lanes).to(I32, unsigned=stored.dtype is DType.UINT8).to(F32)
            return values - zero_points.at(slot, lanes) if zero_points else values

        if stored.dtype is DType.INT4:
            return Packed(emit.table(pack_bits(vectors, DType.INT4).view(np.int32)), lanes // 8, decode)
        return Packed(emit.table(vectors), lanes, decode)


def has_nibbles(node: Node) -> bool:
    """Whether its weights stay two to a byte. They are those of large language models."""
    weights = node.input(1)
    is_even = (block_size(weights) or weights.shape[-1]) % 16 == 0  # In words of any size.
    return is_encoded(node) and node.op == "FULLY_CONNECTED" and weights.dtype is DType.INT4 and is_even


def load_floats(emit: Emitter, at: Pointer, lanes: int) -> Value:
    """float32, from that or from float16."""
    if at.element == F32 or emit.isa.has("f16c") or emit.isa.is_arm:
        return at.load(lanes).to(F32)
    # LLVM would call a library that this process may not have. Move the fields, then correct the bias.
    bits = at.view(I16).load(lanes).to(I32)
    return ((bits << 13) & ~0x70000000).view(F32) * 2.0**112
