"""Each core's inner loops, and which of them suits a layer."""

from quantizer._firmware.isa import Unit
from quantizer._firmware.kernels.cores.dsp import DspTaps, DspTile, PairedTile, TripleTile
from quantizer._firmware.kernels.cores.helium import HeliumTaps, HeliumTile
from quantizer._firmware.kernels.cores.portable import Taps, Tile
from quantizer._firmware.kernels.cores.thumb import ThumbTile
from quantizer._firmware.kernels.cores.vectors import VectorTile
from quantizer._firmware.kernels.layers import Layer
from quantizer._firmware.routine import RoutineBuilder
from quantizer._runtime.codegen.ir import I8, I32

_TILES: dict[Unit, type[Tile]] = {
    Unit.THUMB: ThumbTile,
    Unit.DSP: DspTile,
    Unit.HELIUM: HeliumTile,
    Unit.NEON: VectorTile,
    Unit.SSE2: VectorTile,
}


def tile_for(emit: RoutineBuilder, layer: Layer, pixels: int) -> Tile:
    """Of at most this many pixels."""
    kind = _TILES[emit.isa.unit] if layer.sums == I32 else Tile
    if kind is DspTile and layer.element == I8 and not layer.has_nibbles and PairedTile.suits(layer):
        kind = TripleTile if pixels >= 3 else PairedTile
    return kind(emit, layer, pixels)


def taps_for(emit: RoutineBuilder, layer: Layer) -> Taps:
    if layer.element == I8 and emit.isa.unit is Unit.DSP:
        return DspTaps(emit, layer)
    # Two products of -128 with itself would not fit an int16.
    if layer.element == I8 and emit.isa.unit is Unit.HELIUM and layer.weights.min() > -128:
        return HeliumTaps(emit, layer)
    return Taps(emit, layer)
