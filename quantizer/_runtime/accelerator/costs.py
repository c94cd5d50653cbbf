"""Estimates of cycles and memory. A layer takes as long as the slowest of the units that it keeps busy.

weights --weight_bytes--> +-----------+     +--------------+
                          | MAC array | --> | output stage | --activation_bytes-->
inputs -activation_bytes> +-----------+     +--------------+
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Shape
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._ops.recurrent.operands import LSTMS
from quantizer._runtime.accelerator.folding import PADS, Folding
from quantizer._runtime.accelerator.recurrent import unrolled_lstm
from quantizer._runtime.constants import is_static
from quantizer._runtime.partition import Region
from quantizer._runtime.shapes import stored_shape
from quantizer._targets import Target
from quantizer._targets import operands as of

_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D", "REDUCE_MAX", "REDUCE_MIN")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "ARG_MAX", "ARG_MIN")
_BROADCASTS = ("ADD", "SUB", "MUL", "PRELU")
_BYTES_PER_CHANNEL = 10  # A bias, a multiplier and a shift.
_RECORDS_AT_ONCE = 256  # Bytes of those that are asked for before the first arrives.
_SAMPLED_WEIGHTS = 1 << 20
_KEPT_ROW, _CELLS_OF_BLOCK = 16, 192  # As seen in Vela's estimates.


class Estimate(NamedTuple):
    cycles: int
    bound: str  # The unit that sets the time: "array", "output", "weights" or "activations".


class CostModel:
    def __init__(self, target: Target, graph: Graph, shapes: Mapping[Tensor, Shape]) -> None:
        self._costs, self._memory, self._graph, self._shapes = target.costs, target.memory, graph, shapes
        self._cache_left = (self._memory.capacity or 0) if self._memory.holds == "weights" else 0

    def size(self, tensor: Tensor) -> int:
        return self._count(tensor) * tensor.dtype.bits // 8

    def multiply_adds(self, node: Node) -> int:
        roles = definition_of(node).weights
        if node.op == "BATCH_MATMUL":
            depth = self._nhwc(node.input(0))[-2 if node.options.get("adj_x") else -1]
            return self._count(node.output) * depth
        if has_trait(node, Trait.RECURRENT):  # Each matrix meets each row of the input once.
            matrices = (t for t in node.present_inputs[1:] if len(t.shape) == 2 and is_static(t))
            return math.prod(self._shape(node.input(0))[:-1]) * sum(map(self._count, matrices))
        if not roles:
            return 0
        weights = self._shape(node.input(roles.position))
        per_result = math.prod(weights) // max(weights[roles.channel_axis], 1)
        spread = math.prod(of.strides_of(node)) if node.op == "TRANSPOSE_CONV" else 1
        return self._count(node.output) * per_result // max(spread, 1)

    def cpu_cycles(self, node: Node) -> int:
        """In the accelerator's cycles."""
        elements = sum(map(self._count, (*node.present_inputs[:1], *node.outputs)))
        return round(max(self.multiply_adds(node), elements) / self._costs.cpu_macs)

    def peak_bytes(self, region: Region) -> int:
        """Of the tensors that are alive together, or of the weights where the chip holds those."""
        if self._memory.holds == "weights":
            return sum(
                map(self.size, {t for node in region.nodes for t in node.present_inputs if is_static(t)})
            )
        last_use = {tensor: node for node in region.nodes for tensor in (*node.outputs, *node.present_inputs)}
        alive = peak = sum(map(self.size, region.inputs))
        for node in region.nodes:
            touched = {
                t for t in (*node.present_inputs, *node.outputs) if not is_static(t) and not t.is_variable
            }
            freed = sum(self.size(t) for t in touched if last_use[t] is node and t not in region.outputs)
            written = sum(map(self.size, node.outputs))
            is_in_place = has_trait(node, Trait.ELEMENTWISE | Trait.RESHAPES)
            peak = max(peak, alive + (max(written - freed, 0) if is_in_place else written))
            alive += written - freed
        return peak

    def estimate(self, partition: Sequence[Node]) -> dict[Node, Estimate]:
        folding = Folding(self._graph, partition, chains=self._costs.chains)
        return {
            node: Estimate(0, "") if folding.is_free(node) else self._estimate(node, folding)
            for node in partition
        }

    def _estimate(self, node: Node, folding: Folding) -> Estimate:
        costs = self._costs
        if node.op in ("CONCATENATION", *PADS):
            return self._assemble(node, folding)
        if node.op in LSTMS:
            return self._unrolled(node)
        pieces, results = self._pieces(node)
        array = self._array_cycles(node, results)
        steps = self._steps(node, results, uses_array=array > 0)
        for reader in node.output.consumers:
            if (
                has_trait(reader, Trait.UNARY)
                and not has_trait(reader, Trait.CLAMPS)
                and folding.is_free(reader)
            ):
                steps = max(steps, self._steps(reader, results, uses_array=False))
        moving = self._moving_cycles(node, folding)
        cycles, bound = self._slowest(array, steps, self._fetching_cycles(node), moving / pieces)
        interleaved = self._count(node.output) if self._copies(node) > 1 else 0
        afterwards = round(interleaved * costs.steps.get("INTERLEAVE", 0) / costs.steps_per_cycle)
        return Estimate(pieces * cycles + afterwards, "output" if afterwards > pieces * cycles else bound)

    def _unrolled(self, node: Node) -> Estimate:
        step, repeats = unrolled_lstm(node, self._shape(node.input(0)))
        folding = Folding(step, step.nodes, chains=False)
        by_bound = Counter(weights=round(self._costs.lstm_waits * self._costs.weight_latency))
        for cycles, bound in (self._estimate(part, folding) for part in step.nodes):
            by_bound[bound] += cycles
        return Estimate(repeats * by_bound.total(), by_bound.most_common(1)[0][0])

    def _slowest(self, array: float, steps: float, fetching: float, moving: float) -> Estimate:
        costs, output = self._costs, steps / self._costs.steps_per_cycle
        busy = {
            "array": array + min(array, costs.startup),
            "output": output + min(output, costs.startup),
            "weights": fetching,
            "activations": moving,
        }
        bound = max(busy, key=busy.__getitem__)
        return Estimate(round(busy[bound]), bound)

    def _assemble(self, node: Node, folding: Folding) -> Estimate:
        """Copies the parts that were not written in place, and then a border, from among the weights."""
        costs, parts = self._costs, of.data_of(node)[: 1 if node.op in PADS else None]
        copied = [part for part in parts if not folding.is_redirectable(part)]
        steps = sum(self._in_tiles(self._nhwc(part)) * part.dtype.bits / 8 for part in copied)
        cycles, bound = 0, ""
        if copied:
            fetching = self._fetching_cycles(node)
            moving = 2 * sum(map(self.size, copied)) / costs.activation_bytes
            cycles, bound = self._slowest(0, steps * costs.steps.get("OTHER", 1), fetching, moving)
        if node.op not in PADS or not costs.border_latency:
            return Estimate(cycles, bound)
        inner, outer = self._nhwc(parts[0]), self._nhwc(node.output)
        reads = math.prod(outer[:3]) - math.prod(inner[:3]) * (inner[3] == outer[3])
        border = self.size(node.output) - self.size(parts[0])
        filling = round(max(reads * costs.border_latency, border / costs.weight_bytes))
        return Estimate(cycles + filling, "weights" if filling > cycles else bound)

    def _pieces(self, node: Node) -> tuple[int, Shape]:
        """How often the operator is started, and the results of each start, as the array sees them."""
        source, (batch, *plane, channels) = self._shape(of.source_of(node)), self._nhwc(node.output)
        if node.op in _REDUCTIONS and (axes := of.reduced_axes(node)):
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(source))
            # Windows span rows and columns only, so the depth is laid out as a row of one channel.
            return 1, (1, math.prod(kept), 1, 1) if len(source) - 1 in axes else _as_nhwc(kept)
        is_stepwise = [stride > (self._costs.native_stride or math.inf) for stride in of.strides_of(node)]
        rows, columns = (1 if alone else size for size, alone in zip(plane, is_stepwise, strict=True))
        return max(math.prod(plane) // max(rows * columns, 1), 1), (batch, rows, columns, channels)

    def _taps(self, node: Node) -> int:
        """The zeros count too, where a filter is spread out to a dilation that the array has."""
        if node.op in _REDUCTIONS:
            return self._count(of.source_of(node)) // max(self._count(node.output), 1)
        taps = 1
        for size, dilation in zip(of.window_of(node), of.dilations_of(node), strict=True):
            native = self._costs.native_dilation or dilation
            taps *= (size - 1) * (dilation // max(math.gcd(dilation, native), 1)) + 1
        return taps

    def _copies(self, node: Node) -> int:
        """A depthwise layer with a multiplier is that many layers, unless it has a single input channel."""
        depth = self._nhwc(of.source_of(node))[3]
        if node.op != "DEPTHWISE_CONV_2D" or depth <= 1:
            return 1
        return max(self._nhwc(node.output)[3] // depth, 1)

    def _array_cycles(self, node: Node, results: Shape) -> float:
        """The array works on a tile of results in passes, each of which takes a fixed block of weights."""
        costs, source, weights = self._costs, of.source_of(node), of.weights_of(node)
        batch, height, width, channels = results
        taps, depth = self._taps(node), self._shape(weights)[-1] if weights else 1
        if node.op == "BATCH_MATMUL" and "BATCH_MATMUL" not in costs.steps:
            depth = self.multiply_adds(node) // max(self._count(node.output), 1)
        elif weights is None and node.op != "MEAN":
            return 0
        if node.op in ("FULLY_CONNECTED", "BATCH_MATMUL") or (height == 1 and node.op != "DEPTHWISE_CONV_2D"):
            batch, height, width = 1, costs.tile[0], -(-batch * height * width // costs.tile[0])
        tiles = batch * math.ceil(height / costs.tile[0]) * math.ceil(width / costs.tile[1])
        lanes = max(costs.macs / math.prod(costs.tile), 1)  # Products a cycle for each result.
        passes = math.ceil(taps / costs.pass_cycles)  # One tap a cycle, as deep as there are lanes.
        if node.op not in ("DEPTHWISE_CONV_2D", "MEAN"):
            by_depth = taps * math.ceil(depth / (lanes * costs.pass_cycles))
            passes = min(passes * math.ceil(depth / lanes), by_depth)
        loading = lanes * costs.tile[2] / costs.array_weights
        slices = self._copies(node) * math.ceil(channels / self._copies(node) / costs.tile[2])
        return slices * passes * costs.pass_cycles * max(tiles * source.dtype.bits / 8, loading)

    def _steps(self, node: Node, results: Shape, *, uses_array: bool) -> float:
        """The work of the output stage."""
        steps, source = self._costs.steps, of.source_of(node)
        count = math.prod(results) + sum(map(self._count, node.outputs[1:]))
        width = source.dtype.bits / 8
        if uses_array:
            return count * steps.get("ARRAY", 1)
        if node.op == "RESIZE_BILINEAR" and not node.options.get("half_pixel_centers"):
            # It repeats each cell, and then averages over windows as large as the repeats.
            return count * max(count / max(self._count(source), 1), 1) * width
        if node.op in _POOLS and node.op not in steps:
            return self._in_tiles(results) * max(self._taps(node), steps.get("OTHER", 1)) * width
        if node.op == "BATCH_MATMUL":
            count = self.multiply_adds(node)
        elif node.op in _REDUCTIONS:
            count = self._count(source)
        by_row = math.prod(results[:3]) * steps.get("SOFTMAX_ROW", 0) * (node.op == "SOFTMAX")
        kind = "GENTLE_PRELU" if "GENTLE_PRELU" in steps and _is_gentle_prelu(node) else node.op
        refetching = self._costs.row_cycles * self._costs.steps_per_cycle * self._refetches_its_row(node)
        return count * (steps.get(kind, steps.get("OTHER", 1) * width) + refetching) + by_row

    def _refetches_its_row(self, node: Node) -> bool:
        """A constant for each channel is read again for each cell, unless one block holds them all."""
        *plane, depth = self._nhwc(node.output)
        is_large = node.op in _BROADCASTS and depth > _KEPT_ROW and math.prod(plane) > _CELLS_OF_BLOCK
        return is_large and any(
            is_static(t) and self._nhwc(t) == (1, 1, 1, depth) for t in node.present_inputs
        )

    def _in_tiles(self, shape: Shape) -> int:
        """The elements, with those that fill up the last tiles."""
        sizes = zip(shape[1:], self._costs.tile, strict=True)
        return shape[0] * math.prod(-(-size // step) * step for size, step in sizes)

    def _moving_cycles(self, node: Node, folding: Folding) -> float:
        costs, source = self._costs, of.source_of(node)
        moved = sum(self.size(t) for t in (*node.present_inputs, *node.outputs) if not is_static(t))
        is_thin = of.weights_of(node) and self._nhwc(source)[3] < costs.tile[2]
        if costs.thin_input_bytes and is_thin and folding.comes_from_outside(source):
            return self.size(source) / costs.thin_input_bytes
        return moved / costs.activation_bytes

    def _fetching_cycles(self, node: Node) -> float:
        costs, weights, roles, waits = self._costs, of.weights_of(node), definition_of(node).weights, 0.0
        if weights and roles and is_static(weights):
            share = _compressed_share(weights) if costs.compressed_weights else 1
            records = _BYTES_PER_CHANNEL * self._shape(weights)[roles.channel_axis]
            size, waits = self.size(weights) * share + records, records / _RECORDS_AT_ONCE
        else:
            size = sum(self.size(tensor) for tensor in of.data_of(node) if is_static(tensor))
        cached = min(size, self._cache_left)
        self._cache_left -= cached
        return max((size - cached) / costs.weight_bytes, waits * costs.weight_latency)

    def _shape(self, tensor: Tensor) -> Shape:
        return self._shapes.get(tensor) or stored_shape(tensor)

    def _count(self, tensor: Tensor) -> int:
        return math.prod(self._shape(tensor))

    def _nhwc(self, tensor: Tensor) -> Shape:
        return _as_nhwc(self._shape(tensor))


def _as_nhwc(shape: Shape) -> Shape:
    """Further axes count as batches."""
    shape = (1, 1, 1, *shape)
    return math.prod(shape[:-3]), *shape[-3:]


def _is_gentle_prelu(node: Node) -> bool:
    """It is then the larger of x and its product with the slope, which takes fewer passes."""
    if node.op != "PRELU" or not (slopes := node.input(1)).is_constant or not slopes.is_quantized:
        return False
    return bool(slopes.params.dequantize(slopes.value).max(initial=0) < 1)


def _compressed_share(weights: Tensor) -> float:
    """The entropy of the codes, which is about what a lossless encoder reaches."""
    if not weights.is_constant or weights.dtype.bits != 8 or 0 in weights.shape:
        return 1.0
    codes = weights.value.reshape(-1).view(np.uint8)
    counts = np.bincount(codes[:: codes.size // _SAMPLED_WEIGHTS | 1])
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log2(shares)).sum() / 8)
