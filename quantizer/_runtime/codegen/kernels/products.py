"""How a CPU multiplies and sums one type of data.

In each way, one 32-bit word of input meets a vector of weights, and adds to eight sums.
"""

from quantizer._graph import Tensor
from quantizer._numerics import DType
from quantizer._runtime.codegen.ir import F32, I8, I16, I32, I64, Pointer, Value
from quantizer._runtime.codegen.ir.values import join
from quantizer._runtime.codegen.kernels.rescale import LANES, centred
from quantizer._runtime.codegen.processors import Processor


class Product:
    """Floats. Codes also come this way, as long as their sums stay exact."""

    group = 1  # Inputs in a word.
    registers = 15  # For the sums and the weights of a tile, of sixteen 256-bit ones.
    latency = 4  # Cycles before a sum can be added to again.
    zero = 0  # A real zero, staged.

    def __init__(self, source: Tensor, element: str = F32) -> None:
        self._source = source
        self.staged = self.sums = element

    @property
    def needs_staging(self) -> bool:
        return self._source.dtype is not DType.FLOAT32

    def stage(self, values: Value) -> Value:
        return centred(values, self._source).to(self.staged) if self.needs_staging else values

    def word(self, staged: Pointer) -> Value:
        return staged.load().splat(LANES)

    def add(self, total: Value, word: Value, weights: Value) -> Value:
        return word.times_plus(weights, total)


class Pairs(Product):
    """Two int16 at a time. The AVX2 instruction that takes bytes saturates, so it cannot be exact."""

    group, registers, latency = 2, 14, 1

    def __init__(self, source: Tensor, processor: Processor) -> None:
        super().__init__(source, I16)
        self._has_avx2, self._is_x86 = processor.has("avx2"), processor.is_x86
        self.sums = I32
        if source.dtype is DType.INT16:
            self.sums, self.registers = I64, 7

    def stage(self, values: Value) -> Value:
        return centred(values, self._source, I16)

    def word(self, staged: Pointer) -> Value:
        return staged.view(I32).load().splat(LANES).view(self.staged)

    def add(self, total: Value, word: Value, weights: Value) -> Value:
        if self._has_avx2 and self.sums == I32:
            # Opaque, or LLVM would reorder the sums and run out of registers.
            return (total + total.call("llvm.x86.avx2.pmadd.wd", word, weights.to(I16))).opaque()
        if self._is_x86 and self.sums == I32:
            pairs = zip(_halves(word), _halves(weights.to(I16)), strict=True)
            return total + join(
                [left.view(I32).call("llvm.x86.sse2.pmadd.wd", left, right) for left, right in pairs]
            )
        products = word.to(I32) * weights.to(I32)
        even, odd = (products.shuffle(range(first, 2 * LANES, 2)).to(self.sums) for first in (0, 1))
        return total + (even + odd)


class Quads(Pairs):
    """Four bytes at a time, with the zero point moved into the bias. VNNI wants the input unsigned."""

    group, registers, latency = 4, 15, 4

    def __init__(self, source: Tensor, processor: Processor) -> None:
        super().__init__(source, processor)
        self.staged = I8
        self._is_vnni = processor.path == "vnni"
        self.zero = source.params.zero_point + 128 * self._is_vnni

    def stage(self, values: Value) -> Value:
        return values ^ -128 if self._is_vnni else values

    def add(self, total: Value, word: Value, weights: Value) -> Value:
        if self._is_vnni:
            return total.call("llvm.x86.avx512.vpdpbusd.256", total, word, weights)
        halves = zip(*map(_halves, (total, word, weights)), strict=True)
        return join([each[0].call("llvm.aarch64.neon.sdot.v4i32.v16i8", *each) for each in halves])


def _halves(vector: Value) -> list[Value]:
    return [vector.shuffle(range(first, first + vector.lanes // 2)) for first in (0, vector.lanes // 2)]


def product_for(source: Tensor, processor: Processor, *, has_constant_weights: bool = True) -> Product:
    if source.dtype is DType.FLOAT32:
        return Product(source)
    if source.dtype is DType.INT8 and has_constant_weights and processor.path in ("vnni", "arm-dot"):
        return Quads(source, processor)
    return Pairs(source, processor)
