"""How a CPU multiplies and sums one type of data.

In each way, one word of input meets a vector of weights, and adds to a vector of sums.
"""

from quantizer._graph import Tensor
from quantizer._numerics import DType
from quantizer._runtime.codegen.ir import F32, I8, I16, I32, I64, Pointer, Value
from quantizer._runtime.codegen.ir.values import join, split
from quantizer._runtime.codegen.isa import Isa
from quantizer._runtime.codegen.kernels.rescale import centred

Sums = list[list[Value]]  # Of a tile: for each pixel, its vectors.


class Product:
    """Floats. Codes also come this way, as long as their sums stay exact."""

    group = 1  # Inputs in a word.
    pixels = 1  # That one instruction works on.
    latency = 4  # Cycles before a sum can be added to again.
    zero = 0  # A real zero, staged.

    def __init__(self, source: Tensor, isa: Isa, element: str = F32) -> None:
        self._source, self._isa = source, isa
        self.staged = self.sums = element
        self.lanes = isa.lanes
        self.registers = isa.registers - 1  # For the sums and the weights of a tile.

    def for_channels(self, channels: int) -> "Product":
        """Half a vector is quicker where the other half would stay empty."""
        self.lanes = 8 if channels <= 8 else self._isa.lanes
        return self

    @property
    def needs_staging(self) -> bool:
        return self._source.dtype is not DType.FLOAT32

    def stage(self, values: Value) -> Value:
        return centred(values, self._source).to(self.staged) if self.needs_staging else values

    def word(self, staged: Pointer) -> Value:
        return staged.load().splat(self.lanes)

    def add(self, total: Value, word: Value, weights: Value) -> Value:
        return word.times_plus(weights, total)

    def add_to_tile(self, sums: Sums, words: list[Pointer], weights: list[Value]) -> Sums:
        return [
            [self.add(total, word, column) for total, column in zip(totals, weights, strict=True)]
            for totals, word in zip(sums, map(self.word, words), strict=True)
        ]

    def as_floats(self, sums: Value) -> Value:
        return sums.to(F32)

    def rearranged(self, sums: Sums) -> Sums:
        """Between the order of pixels and channels and the one that `add_to_tile` keeps, either way."""
        return sums


class Pairs(Product):
    """Two int16 at a time. The AVX2 instruction that takes bytes saturates, so it cannot be exact."""

    group = 2

    def __init__(self, source: Tensor, isa: Isa, sums: str = I32, *, has_small_weights: bool = True) -> None:
        """With `has_small_weights`, two products together fit int32."""
        super().__init__(source, isa, I16)
        self.sums, self._has_small_weights = sums, has_small_weights
        self.latency = 4 if isa.has_vnni else 1
        self.registers = (isa.registers - 2) // (2 if sums == I64 else 1)

    def stage(self, values: Value) -> Value:
        return centred(values, self._source, I16)

    def word(self, staged: Pointer) -> Value:
        return staged.view(I32).load().splat(self.lanes).view(self.staged)

    def add(self, total: Value, word: Value, weights: Value) -> Value:
        isa, weights = self._isa, weights.to(I16)
        if not (isa.is_x86 and self._has_small_weights):
            products = word.to(I32) * weights.to(I32)
            even, odd = (products.shuffle(range(first, word.lanes, 2)).to(self.sums) for first in (0, 1))
            return total + (even + odd)
        if self.sums == I64:
            return total + self._pair_sums(word, weights).to(I64)
        if isa.has_vnni:
            return total.call(f"llvm.x86.avx512.vpdpwssd.{32 * total.lanes}", total, word, weights)
        total += self._pair_sums(word, weights)
        # Opaque, or LLVM would reorder the sums and run out of registers.
        return total.opaque() if isa.has("avx2") else total

    def _pair_sums(self, word: Value, weights: Value) -> Value:
        names = {8: "sse2.pmadd.wd", 16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}
        lanes = word.lanes if self._isa.has("avx2") else 8
        parts = zip(split(word, lanes), split(weights, lanes), strict=True)
        return join([left.view(I32).call(f"llvm.x86.{names[lanes]}", left, right) for left, right in parts])


class Quads(Pairs):
    """Four bytes at a time, with the zero point moved into the bias. x86 wants the input unsigned."""

    group = 4

    def __init__(self, source: Tensor, isa: Isa) -> None:
        super().__init__(source, isa)
        self.staged, self.latency, self.registers = I8, 4, isa.registers - 1
        self.zero = source.params.zero_point + 128 * isa.is_x86

    def stage(self, values: Value) -> Value:
        return values ^ -128 if self._isa.is_x86 else values

    def add(self, total: Value, word: Value, weights: Value) -> Value:
        if self._isa.is_x86:
            return total.call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", total, word, weights)
        halves = zip(split(total, 4), split(word, 16), split(weights, 16), strict=True)
        return join([each[0].call("llvm.aarch64.neon.sdot.v4i32.v16i8", *each) for each in halves])


class Nibbles(Quads):
    """Bytes against int4 weights, without VNNI. Nothing saturates, and a `RUN` fits two int16 sums."""

    RUN = 32

    def __init__(self, source: Tensor, isa: Isa) -> None:
        super().__init__(source, isa)
        self.latency = 1

    def add(self, total: Value, word: Value, weights: Value) -> Value:
        name = "llvm.x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        halves = total.view(I16)
        return (halves + halves.call(name, word, weights)).view(I32).opaque()

    def as_floats(self, sums: Value) -> Value:
        halves = sums.view(I16)
        return self._pair_sums(halves, halves.like(1)).to(F32)


class Octets(Quads):
    """Arm's SMMLA: eight bytes of two pixels against eight bytes of two channels, into four sums.

    The two vectors of a pair of pixels hold channels 0, 1, 4, 5 of both, and channels 2, 3, 6, 7 of both.
    """

    group, pixels, latency = 8, 2, 2

    def __init__(self, source: Tensor, isa: Isa) -> None:
        super().__init__(source, isa)
        self.registers = 10  # A vector of weights is twice as long, and a larger tile spills.

    def add_to_tile(self, sums: Sums, words: list[Pointer], weights: list[Value]) -> Sums:
        result = []
        for pixel, totals in enumerate(sums):
            if pixel % 2 == 0:
                both = join([word.load(8) for word in words[pixel : pixel + 2]])
            row = []
            for total, column in zip(totals, weights, strict=True):
                parts = zip(split(total, 4), split(column, 16)[pixel % 2 :: 2], strict=True)
                name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
                row.append(join([part.call(name, part, both, channels) for part, channels in parts]))
            result.append(row)
        return result

    def rearranged(self, sums: Sums) -> Sums:
        orders = (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)
        return [
            [one.shuffle(order, other) for one, other in zip(first, second, strict=True)]
            for first, second in zip(sums[::2], sums[1::2], strict=True)
            for order in orders
        ]


def product_for(source: Tensor, isa: Isa) -> Product:
    """For two operands that both come at run time."""
    if source.dtype is DType.FLOAT32:
        return Product(source, isa)
    return (
        Pairs(source, isa, I64, has_small_weights=False)
        if source.dtype is DType.INT16
        else Pairs(source, isa)
    )


def layer_product(source: Tensor, weights: Tensor, isa: Isa, pixels: int) -> Product:
    """For constant weights, with the output channels first."""
    if source.dtype is DType.INT16:
        if weights.dtype is DType.INT16:
            return product_for(source, isa)
        magnitudes = abs(weights.value.reshape(weights.shape[0], -1).astype("int16")).sum(axis=1)
        return Pairs(source, isa, I32 if magnitudes.max() < 2**16 else I64)
    if source.dtype is DType.INT8 and isa.has_dot_products:
        return (Octets if isa.has("i8mm") and pixels > 1 else Quads)(source, isa)
    return product_for(source, isa)
