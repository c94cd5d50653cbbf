"""ADD, QUANTIZE and DEQUANTIZE."""

import math
from collections.abc import Iterator
from itertools import groupby

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.arithmetic import CommonScale
from quantizer._ops.integer import output_bounds
from quantizer._runtime.codegen.emitter import Emitter
from quantizer._runtime.codegen.rescale import LANES, Rescale, to_int8
from quantizer._runtime.codegen.values import F32, I32, Index, Pointer, Value


def _load(pointer: Pointer, count: int) -> Value:
    """A whole vector, of which only the first `count` lanes are read from memory."""
    values = pointer.load(count)
    return values if count == LANES else values.shuffle([min(lane, count - 1) for lane in range(LANES)])


def _centred(codes: Value, tensor: Tensor) -> Value:
    return codes.to(I32, unsigned=tensor.dtype.numpy.kind == "u") - tensor.params.zero_point


def _spans(emit: Emitter, node: Node) -> Iterator[tuple[Value, Pointer, int]]:
    source, target = emit.tensor(node.input(0)), emit.tensor(node.output)
    for start, count in emit.chunks(math.prod(emit.shape(node.output)), LANES):
        yield _load(source + start, count), target + start, count


def quantize(emit: Emitter, node: Node) -> None:
    source, params = node.input(0), node.output.params
    low, high = (limit - params.zero_point for limit in params.dtype.limits)
    is_float = source.dtype is DType.FLOAT32
    rescale = None if is_float else Rescale(emit, Multiplier.of(source.params.scale / params.scale))
    for values, target, count in _spans(emit, node):
        if rescale:
            steps = rescale(_centred(values, source)).clamp(low, high)
        else:
            steps = (values / params.scale).clamp(float(low), float(high)).intrinsic("round").to(I32)
        target.store((steps + params.zero_point).to(target.element).first(count))


def dequantize(emit: Emitter, node: Node) -> None:
    source = node.input(0)
    for codes, target, count in _spans(emit, node):
        target.store((_centred(codes, source).to(F32) * source.params.scale).first(count))


def add(emit: Emitter, node: Node) -> None:
    common, params, bounds = CommonScale.of(node), node.output.params, output_bounds(node)
    to_common = [Rescale(emit, multiplier) for multiplier in common.inputs]
    to_output = Rescale(emit, common.output, bounds[0] >= params.zero_point)
    for operands, target, count in _broadcast_spans(emit, node):
        left, right = (
            rescale(_centred(codes, tensor) << common.headroom)
            for codes, tensor, rescale in zip(operands, node.present_inputs, to_common, strict=True)
        )
        target.store(to_int8(to_output(left + right), params.zero_point, bounds).first(count))


def _broadcast_spans(emit: Emitter, node: Node) -> Iterator[tuple[list[Value], Pointer, int]]:
    full = emit.shape(node.output)
    tensors = [*node.present_inputs, node.output]
    shapes = [(1,) * (len(full) - len(emit.shape(t))) + emit.shape(t) for t in tensors]
    # Neighbouring axes along which the same operands vary make one loop.
    axes = [(size, [shape[axis] > 1 for shape in shapes]) for axis, size in enumerate(full) if size > 1]
    loops = [
        (math.prod(size for size, _ in run), varies) for varies, run in groupby(axes, lambda axis: axis[1])
    ]
    *outer, (length, varies) = loops or [(1, [True] * len(tensors))]

    pointers = [emit.tensor(tensor) for tensor in tensors]
    for rows in _nest(emit, outer, [0] * len(tensors)):
        *sources, target = (
            p + row * (length if v else 1) for p, row, v in zip(pointers, rows, varies, strict=True)
        )
        for start, count in emit.chunks(length, LANES):
            operands = [
                _load(source + start, count) if moves else source.load().splat(LANES)
                for source, moves in zip(sources, varies[:-1], strict=True)
            ]
            yield operands, target + start, count


def _nest(emit: Emitter, loops: list[tuple[int, list[bool]]], rows: list[Index]) -> Iterator[list[Index]]:
    if not loops:
        yield rows
        return
    size, varies = loops[0]
    for index in emit.loop(size):
        inner = [row * size + index if moves else row for row, moves in zip(rows, varies, strict=True)]
        yield from _nest(emit, loops[1:], inner)
