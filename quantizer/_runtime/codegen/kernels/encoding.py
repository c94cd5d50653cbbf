"""ENCODE: the input of a hybrid layer as int8, with the very steps of the NumPy kernel."""

import math
from dataclasses import dataclass

from quantizer._graph import Node
from quantizer._runtime.codegen.ir import F32, F64, Emitter, Index, Pointer, Value
from quantizer._runtime.codegen.kernels.reductions import across_lanes, row_width
from quantizer._runtime.codegen.kernels.rescale import to_codes
from quantizer._runtime.codegen.kernels.tasks import ELEMENT_WORK, band_of_task, band_size
from quantizer._runtime.schedule import Group
from quantizer._runtime.schedule.hybrid import ENCODINGS, is_encoded


@dataclass(frozen=True)
class Encodings:
    """The scales and zero points of a band's pixels. Those of one image share theirs, at a `step` of 0."""

    first: Pointer
    step: int

    @classmethod
    def of(cls, emit: Emitter, node: Node, number: Index) -> "Encodings | None":
        """From an image or a row on. None unless the layer is hybrid."""
        if not is_encoded(node):
            return None
        return cls(emit.tensor(node.input(ENCODINGS)) + number * 2, 2 * (node.op == "FULLY_CONNECTED"))

    def load(self, pixel: Index = 0) -> tuple[Value, Value]:
        place = self.first + (pixel * self.step if self.step else 0)
        return place.load(), (place + 1).load()


def encode(emit: Emitter, group: Group) -> None:
    node = group.nodes[0]
    (codes, encodings), total = node.outputs, math.prod(emit.shape(node.input(0)))
    rows = emit.shape(encodings)[0]
    length, count = total // rows, band_size(emit, rows, rows, total * ELEMENT_WORK)
    _, first = band_of_task(emit, rows, count)
    for index in emit.loop(count):
        source, target = (emit.tensor(tensor) + (first + index) * length for tensor in (node.input(0), codes))
        low, high = _extremes(emit, source, length)
        if node.options["is_asymmetric"]:
            low, high, lowest = low.to(F64), high.to(F64), -128.0
            exact = high.compare("gt", low).select((high - low) / 255.0, 1.0)
            zero, scale = (-128.0 - low / exact).rounded().to(F32), exact.to(F32)
            factor = 1.0 / scale
        else:
            largest, lowest = high.maximum(0.0 - low), -127.0
            largest = largest.compare("ne", 0.0).select(largest, 127.0)
            zero, scale, factor = largest.like(0), largest / 127.0, 127.0 / largest
        place = emit.tensor(encodings) + (first + index) * 2
        place.store(scale)
        (place + 1).store(zero)
        for start, lanes in emit.chunks(length, 4 * emit.isa.lanes):
            steps = (source + start).load(lanes) * factor.splat(lanes) + zero.splat(lanes)
            steps = steps.compare("gt", lowest).select(steps, lowest).minimum(127.0)
            (target + start).store(to_codes(emit, steps.rounded(), codes.params))


def _extremes(emit: Emitter, source: Pointer, length: int) -> tuple[Value, Value]:
    """They include zero."""
    width = row_width(length, 4 * emit.isa.lanes)
    low, high = (emit.variable(emit.constant(F32, 0, width)) for _ in range(2))
    for start, lanes in emit.chunks(length, width):
        values = (source + start).load(lanes).resized(width)
        low.value, high.value = low.value.minimum(values), high.value.maximum(values)
    return across_lanes(low.value, Value.minimum), across_lanes(high.value, Value.maximum)
