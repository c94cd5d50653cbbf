"""DEPTHWISE_CONV_2D: two taps are interleaved, so that one multiplication serves both."""

import numpy as np

from quantizer._graph import Node
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.weighted import DEPTHWISE_WEIGHTS, Layer, conv_window
from quantizer._runtime.codegen.emitter import Emitter
from quantizer._runtime.codegen.memory import round_up
from quantizer._runtime.codegen.rescale import LANES, PerChannel, Rescale, to_int8
from quantizer._runtime.codegen.staging import stage_image
from quantizer._runtime.codegen.values import Index

_BLOCK = 2 * LANES
# The channel in each lane of the two vectors of sums. x86 interleaves within 128-bit halves, and
# narrowing undoes just that. The order is its own inverse.
_ORDER = [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15]
_INTERLEAVE = [[lane + side for lane in _ORDER[o : o + LANES] for side in (0, _BLOCK)] for o in (0, LANES)]
_UNROLL = 13  # Pairs of taps that are written out without a loop: up to a 5x5 window.


def convolution(emit: Emitter, node: Node) -> None:
    layer, shape = Layer.of(node, DEPTHWISE_WEIGHTS, rank=4), emit.shape(node.input(0))
    window, channels = conv_window(node, shape), layer.weights.shape[3]
    rows, columns = window.rows, window.columns
    source, target = emit.tensor(node.input(0)), emit.tensor(node.output)
    staged = stage_image(emit, source, shape, window, layer.source.zero_point, channels // shape[3])

    line = columns.padded_size * channels
    y, x = np.indices((rows.taps, columns.taps)).reshape(2, -1)
    taps = np.pad(y * rows.dilation * line + x * columns.dilation * channels, (0, y.size % 2), "edge")
    pairs, tap_table = taps.size // 2, emit.table(taps.astype(np.int64))

    # Lanes past the last channel repeat it, and are never stored.
    slots = (
        np.arange(round_up(channels, _BLOCK))
        .reshape(-1, _BLOCK)[:, _ORDER]
        .reshape(-1)
        .clip(max=channels - 1)
    )
    padded = np.pad(layer.weights.reshape(-1, channels), [(0, y.size % 2), (0, 0)])[:, slots]
    # Order: block, pair of taps, lane, tap in the pair.
    weights = emit.table(padded.reshape(pairs, 2, -1, _BLOCK).transpose(2, 0, 3, 1).astype(np.int16))
    bias = PerChannel(emit, layer.bias[slots])
    rescale = Rescale(emit, Multiplier.of(layer.factors[slots]), layer.bounds[0] >= layer.target.zero_point)

    def tap(index: Index) -> Index:
        return int(taps[index]) if isinstance(index, int) else (tap_table + index).load()

    for image in emit.loop(shape[0]):
        for row in emit.loop(rows.steps):
            top = staged + (image * rows.padded_size + row * rows.stride) * line
            first_output = target + (image * rows.steps + row) * (columns.steps * channels)
            for column in emit.loop(columns.steps):
                for channel, width in emit.chunks(channels, _BLOCK):
                    corner = top + column * (columns.stride * channels) + channel
                    block = weights + channel * (2 * pairs)
                    sums = [emit.variable(bias.at(channel + offset)) for offset in (0, LANES)]
                    for pair in range(pairs) if pairs <= _UNROLL else emit.loop(pairs):
                        one, other = ((corner + tap(2 * pair + side)).load(_BLOCK) for side in (0, 1))
                        for half, total in enumerate(sums):
                            factors = (block + (2 * pair + half) * _BLOCK).load(_BLOCK)
                            inputs = one.shuffle(_INTERLEAVE[half], other)
                            total.value = emit.add_pair_products(total.value, inputs, factors)
                    low, high = (rescale(t.value, channel + half * LANES) for half, t in enumerate(sums))
                    codes = to_int8(low.join(high), layer.target.zero_point, layer.bounds, _ORDER)
                    (first_output + column * channels + channel).store(codes.first(width))
