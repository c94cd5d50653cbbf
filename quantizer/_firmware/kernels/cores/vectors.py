"""The inner loop for AArch64 and x86-64."""

from quantizer._firmware.isa import Unit
from quantizer._firmware.kernels.cores.portable import Sums, Tile
from quantizer._firmware.kernels.layers import Layer
from quantizer._firmware.routine import Cursor, RoutineBuilder
from quantizer._numerics import DType
from quantizer._runtime.codegen.ir import I8, I32, Index, Pointer
from quantizer._runtime.codegen.ir.values import join
from quantizer._runtime.codegen.isa import Isa
from quantizer._runtime.codegen.kernels.products import Pairs, Quads

LANES = 8  # Of the products' vectors, on these cores.


class VectorTile(Tile):
    """The runtime's products, for the cores that it knows too."""

    most_pixels, channels, lanes = 4, LANES, 4

    def __init__(self, emit: RoutineBuilder, layer: Layer, pixels: int) -> None:
        super().__init__(emit, layer, pixels)
        has_dots = emit.isa.unit is Unit.NEON and layer.source.dtype is DType.INT8
        isa = Isa(emit.isa.triple, emit.isa.cpu, emit.isa.features)
        self._product = (Quads if has_dots else Pairs)(layer.source, isa)  # Its bounds allow int32 sums.
        self.step, self.staged = self._product.group, self._product.staged

    @property
    def piece(self) -> int:
        return LANES * self.step // 2

    def stage(self, staged: Pointer, pixel: Index, patch: Pointer, align: int) -> None:
        for start, lanes in self.emit.chunks(self.depth, 16):
            (staged + (pixel * self.depth + start)).store((patch + start).load(lanes).to(staged.element))

    def sums(self, patches: Pointer, pitch: int, weights: Cursor, biases: Cursor) -> Sums:
        emit, product, inputs = self.emit, self._product, self.emit.cursor(patches)
        bias = biases.take(I32, LANES)
        totals = [emit.variable(bias) for _ in range(self.pixels)]
        for _ in emit.repeat(self.depth // self.step):
            factors = join([weights.take(I8, self.piece) for _ in range(2)])
            for pixel, total in enumerate(totals):
                total.value = product.add(
                    total.value, product.word(inputs.pointer + pixel * self.depth), factors
                )
            inputs.pointer += self.step
        return [[total.value.shuffle(range(at, at + 4)) for total in totals] for at in range(0, LANES, 4)]
