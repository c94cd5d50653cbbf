"""CONV_2D and FULLY_CONNECTED."""

import math
from dataclasses import replace

import numpy as np

from quantizer._graph import Node
from quantizer._runtime.codegen.ir import Emitter
from quantizer._runtime.codegen.ir.values import BITS
from quantizer._runtime.codegen.kernels.encoding import Encodings
from quantizer._runtime.codegen.kernels.layers import LayerConstants, has_nibbles
from quantizer._runtime.codegen.kernels.products import Nibbles, Product, layer_product
from quantizer._runtime.codegen.kernels.rows import Epilogue
from quantizer._runtime.codegen.kernels.staging import Band, Image, convert
from quantizer._runtime.codegen.kernels.tasks import band_of_task, band_size
from quantizer._runtime.codegen.kernels.tiles import Multiplication, Reads, Tiling, slots_of
from quantizer._runtime.schedule import Group
from quantizer._runtime.schedule.hybrid import block_size, is_encoded

# A band should fit the first cache. Since it reads all the weights, with large ones it fills the second.
_BAND_BYTES = 20_000, 200_000


def _band_pixels(node: Node, product: Product, staged_per_pixel: int) -> int:
    weights, width = node.input(1).shape, BITS[product.staged] // 8
    budget = min(max(2 * math.prod(weights) * width, _BAND_BYTES[0]), _BAND_BYTES[1])
    return max(budget // (staged_per_pixel * width + weights[0] * node.output.dtype.numpy.itemsize), 24)


def _multiplication(
    emit: Emitter,
    node: Node,
    product: Product,
    tiling: Tiling,
    reads: Reads,
    encodings: Encodings | None,
    groups: int = 1,
) -> Multiplication:
    per_group = node.input(1).shape[0] // groups
    slots = (np.arange(groups)[:, None] * per_group + slots_of(per_group, tiling.width)).reshape(-1)
    constants = LayerConstants(emit, node, product, slots, encodings)
    runs = constants.by_slot.reshape(len(slots), -1, reads.length)
    if missing := -reads.length % product.group:
        runs = np.pad(runs, [(0, 0), (0, 0), (0, missing)])
    # Order: block, word, channel in the block, input in the word. Words move whole, which is quicker.
    words = np.ascontiguousarray(runs).reshape(len(slots), -1).view(f"u{runs.itemsize * product.group}")
    if reads.taps > 1:  # The same word of each tap comes together.
        words = (
            words.reshape(len(slots), reads.grid[0], reads.taps, -1).swapaxes(2, 3).reshape(len(slots), -1)
        )
    vectors = np.ascontiguousarray(words.reshape(-1, tiling.width, words.shape[1]).transpose(0, 2, 1)).view(
        runs.dtype
    )
    weights = constants.pack(vectors, tiling.width, is_reused=len(reads.origins) > 2 * tiling.rows)
    return Multiplication(emit, product, tiling, reads, weights, constants.finish)


def pointwise(emit: Emitter, group: Group) -> None:
    """Rows of inputs against rows of weights, as in FULLY_CONNECTED and a 1x1 convolution."""
    node = group.head
    assert node is not None
    source, (channels, *_, depth) = node.input(0), node.input(1).shape
    pixels = math.prod(emit.shape(source)) // depth
    product, length = (
        layer_product(source, node.input(1), emit.isa, pixels),
        block_size(node.input(1)) or depth,
    )
    if has_nibbles(node) and emit.isa.has("avx2") and not emit.isa.has_vnni and length % Nibbles.RUN == 0:
        product, length = Nibbles(source, emit.isa), Nibbles.RUN
    product = product.for_channels(channels)
    largest, work = _band_pixels(node, product, depth), pixels * channels * depth
    tiling = Tiling.choose(
        product, band_size(emit, pixels, largest, work), channels, spare=4 * has_nibbles(node)
    )
    count = band_size(emit, pixels, largest, work, tiling.rows)
    _, first = band_of_task(emit, pixels, count)

    staged = emit.tensor(source) + first * depth
    if product.needs_staging:
        raw, staged = staged, emit.scratch(product.staged, count * depth)
        convert(emit, product, raw, staged, count * depth)
    reads = Reads(np.arange(count) * depth, length, (1, depth // length), (0, length))
    encodings = Encodings.of(emit, node, first)
    multiplication = _multiplication(emit, node, product, tiling, reads, encodings)
    with Epilogue(emit, group, first, count) as target:
        multiplication.emit(staged, target, channels, channels)


def convolution(emit: Emitter, group: Group) -> None:
    node, image = group.head, Image.of(emit, group)
    assert node is not None
    rows, columns, (channels, *_, depth) = image.rows, image.columns, node.input(1).shape
    (batch, _, _, pitch), shape = image.shape, emit.shape(node.output)
    groups = pitch // depth
    is_pointwise = rows.taps == columns.taps == rows.stride == columns.stride == groups == 1
    if is_pointwise and not group.pad and not is_encoded(node):
        pointwise(emit, group)
        return

    per_group = channels // groups
    product = layer_product(image.tensor, node.input(1), emit.isa, math.prod(shape[1:3])).for_channels(
        per_group
    )
    largest = _band_pixels(node, product, pitch * rows.stride * columns.stride) // columns.steps
    work = math.prod(shape) * rows.taps * columns.taps * depth
    height = band_size(emit, rows.steps, max(largest, 2), work, repeats=batch)
    number, first_row = band_of_task(emit, rows.steps, height, batch)
    encodings = Encodings.of(emit, node, number)
    band = Band(emit, product, image, image.rows_for(height), pitch, pitch, encodings)
    band.clear_borders(first_row)
    band.load(number, first_row)

    y, x = np.indices((height, columns.steps)).reshape(2, -1)
    origins, strides = (
        y * rows.stride * band.line + x * columns.stride * pitch,
        (rows.dilation * band.line, columns.dilation * pitch),
    )
    if groups == 1 and columns.dilation == 1:  # The taps of a row lie side by side.
        reads = Reads(origins, columns.taps * depth, (rows.taps, 1), strides)
    else:
        reads = Reads(origins, depth, (rows.taps, columns.taps), strides)
    tiling = Tiling.choose(product, len(origins), per_group, reads.is_regular)
    # With one vector of channels, each product needs a load of its own, unless the taps share them.
    fits = (tiling.rows + columns.taps) * tiling.vectors <= product.registers
    if tiling.vectors == product.pixels == reads.grid[1] == 1 and fits and depth % product.group == 0:
        shared = replace(reads, length=depth, taps=columns.taps)
        reads = shared if reads.length == depth * columns.taps and reads.is_regular(tiling.rows) else reads
    multiplication = _multiplication(emit, node, product, tiling, reads, encodings, groups)
    with Epilogue(emit, group, (number * rows.steps + first_row) * columns.steps, len(origins)) as target:
        for at in emit.loop(groups):
            first_block = at * -(-per_group // tiling.width)
            multiplication.emit(
                band.first + at * depth, target + at * per_group, per_group, channels, first_block
            )
