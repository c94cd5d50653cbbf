"""Elementwise operators as steps on vectors. A chain of one-input steps on codes becomes one table."""

import math
import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType, QParams
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops import Trait, has_trait
from quantizer._ops.arithmetic import CommonScale, identity_multiplier, product_multiplier
from quantizer._ops.integer import output_bounds
from quantizer._runtime.codegen.ir import F32, I8, I32, I64, Emitter, Value, element_of
from quantizer._runtime.codegen.kernels import floats
from quantizer._runtime.codegen.kernels.rescale import Rescale, centred, ordered, to_codes
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.reference import numpy_kernel
from quantizer._runtime.schedule.support import Kind, kind_of

Function = Callable[..., Value]
_ON_COUNTS: dict[str, Function] = {"ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul}
_ON_BOOLS: dict[str, Function] = {
    "LOGICAL_AND": operator.and_,
    "LOGICAL_OR": operator.or_,
    "LOGICAL_NOT": lambda truth: truth ^ 1,
}
_LINEAR_ELEMENTS = 2048  # A smaller sum is not worth the search for a quicker form.


@dataclass(frozen=True)
class Step:
    node: Node
    inputs: list[Tensor]
    table: Array | None = None  # The output for each code of the one input, read as unsigned.

    def function(self, emit: Emitter) -> Function:
        return _arithmetic(emit, self.node) if self.table is None else _look_up(emit, self.table)


def is_scalar_constant(emit: Emitter, tensor: Tensor) -> bool:
    return is_static(tensor) and math.prod(emit.shape(tensor)) == 1


def steps_for(emit: Emitter, nodes: list[Node], needed: Collection[Tensor]) -> list[Step]:
    steps: dict[Tensor, Step] = {}
    for node in nodes:
        inputs = node.present_inputs if kind_of(node) is Kind.ELEMENTWISE else [node.input(0)]
        steps[node.output] = _as_table(emit, node, steps) or Step(node, inputs)
    wanted, kept = set(needed), []
    for output, step in reversed(steps.items()):
        if output in wanted:
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]


def _as_table(emit: Emitter, node: Node, earlier: dict[Tensor, Step]) -> Step | None:
    """If all that varies in the node's inputs follows from one tensor of codes."""
    varying = [tensor for tensor in node.present_inputs if not is_scalar_constant(emit, tensor)]
    if kind_of(node) is not Kind.ELEMENTWISE or not node.output.is_quantized:
        return None
    if has_trait(node, Trait.UNARY):  # These have no other form, in any width.
        varying = node.present_inputs
    elif not all(tensor.is_quantized and tensor.dtype.bits == 8 for tensor in (*varying, node.output)):
        return None
    tables = {tensor: step for tensor in varying if (step := earlier.get(tensor)) and step.table is not None}
    sources = {tables[tensor].inputs[0] if tensor in tables else tensor for tensor in varying}
    if len(sources) != 1:
        return _as_table(emit, node, {}) if tables else None
    (source,) = sources
    codes = np.arange(2**source.dtype.bits).astype(source.dtype.numpy)
    operands = [
        tables[t].table if t in tables else codes if t is source else static_value(t).reshape(1)
        for t in node.present_inputs
    ]
    return Step(node, [source], np.asarray(numpy_kernel(node)(*operands)))


def _look_up(emit: Emitter, table: Array) -> Function:
    signed = table.view(f"i{table.itemsize}")
    low, high = int(signed.min()), int(signed.max())
    if np.array_equal(signed, np.arange(table.size).astype(signed.dtype).clip(low, high)):
        return lambda codes: codes.clamp(low, high)
    if table.size == 256 and emit.isa.has_avx512 and emit.isa.has("avx512vbmi"):
        return _permuted_look_up(emit, table)
    if table.size == 256 and emit.isa.has("avx2"):
        return _shuffled_look_up(emit, table)
    entries = emit.table(table)

    def lane_by_lane(codes: Value) -> Value:
        for lane in range(codes.lanes):
            codes = codes.with_lane(lane, (entries + codes.lane(lane).to(I64, unsigned=True)).load())
        return codes

    return lane_by_lane


def _permuted_look_up(emit: Emitter, table: Array) -> Function:
    """One instruction looks up 128 entries."""
    entries = emit.table(table)

    def look_up(codes: Value) -> Value:
        wide, parts = codes.resized(64), [(entries + first).load(64) for first in range(0, 256, 64)]
        name = "llvm.x86.avx512.vpermi2var.qi.512"
        lower, upper = (wide.call(name, parts[at], wide, parts[at + 1]) for at in (0, 2))
        return wide.compare("lt", 0).select(upper, lower).resized(codes.lanes)

    return look_up


def _shuffled_look_up(emit: Emitter, table: Array) -> Function:
    """One instruction looks up 16 entries, and gives 0 for a negative index.

    So an index that drops by 16 each time meets every part of the table up to its own. With each part
    stored as its difference from the one before, the exclusive or of all that it meets is its entry.
    """
    parts = table.view(np.int8).reshape(2, 8, 16)
    differences = parts ^ np.pad(parts, [(0, 0), (1, 0), (0, 0)])[:, :-1]
    size, name = (64, "avx512.pshuf.b.512") if emit.isa.has_avx512 else (32, "avx2.pshuf.b")
    entries = emit.table(np.tile(differences, size // 16))

    def look_up(codes: Value) -> Value:
        wide, halves = codes.resized(size), []
        for half, index in enumerate((wide, wide ^ -128)):
            found = wide.like(0)
            for part in range(8):
                stored = (entries + (8 * half + part) * size).load(size)
                found ^= index.call(f"llvm.x86.{name}", stored, index)
                index = index.intrinsic("ssub.sat", 16)
            halves.append(found)
        return (halves[0] | halves[1]).resized(codes.lanes)

    return look_up


def _arithmetic(emit: Emitter, node: Node) -> Function:
    source = node.input(0)
    if node.op in ("SELECT", "SELECT_V2"):
        return lambda condition, if_true, if_false: condition.compare("ne", 0).select(if_true, if_false)
    if node.op in ("MAXIMUM", "MINIMUM"):
        pick = Value.maximum if node.op == "MAXIMUM" else Value.minimum
        return lambda x, y: ordered(pick(ordered(x, source), ordered(y, source)), source)
    if node.op == "CAST":
        element, is_unsigned = element_of(node.output.dtype.numpy), source.dtype.numpy.kind in "bu"
        return lambda x: (x.to(I32, unsigned=is_unsigned) if source.dtype.bits < 32 else x).to(element)
    if node.op in _ON_BOOLS:
        return lambda *truths: _ON_BOOLS[node.op](*(x.compare("ne", 0) for x in truths)).to(I8, unsigned=True)
    if node.op == "DEQUANTIZE":
        return lambda codes: centred(codes, source).to(F32) * source.params.scale
    if node.op == "QUANTIZE":
        return _quantize(emit, source, node.output)
    if source.dtype is DType.FLOAT32 or node.op in floats.RELATIONS:
        return partial(floats.compute, node)
    if source.dtype.bits >= 32:
        return _ON_COUNTS[node.op]

    if node.op in ("ADD", "SUB") and source.dtype.bits == 8 and (linear := _as_linear(emit, node)):
        return linear
    combine, target = on_codes(node, partial(Rescale, emit)), node.output.params
    bounds = output_bounds(node)
    return lambda *codes: to_codes(emit, combine(*map(centred, codes, node.present_inputs)), target, bounds)


def _as_linear(emit: Emitter, node: Node) -> Function | None:
    """(a * x + b * y + c) >> n in place of three rescalings, if that gives the same for every two codes."""
    (left, right), target, (low, high) = node.present_inputs, node.output.params, output_bounds(node)
    if math.prod(emit.shape(node.output)) < _LINEAR_ELEMENTS:
        return None
    sign = 1 if node.op == "ADD" else -1
    factors = left.params.scale / target.scale, sign * right.params.scale / target.scale
    shift = min(22 - math.frexp(abs(factors[0]) + abs(factors[1]))[1], 30)  # So that the sum fits int32.
    if shift < 16:
        return None
    codes = np.arange(left.dtype.limits[0], left.dtype.limits[1] + 1)
    results = np.asarray(numpy_kernel(node)(*(v.astype(left.dtype.numpy) for v in (codes[:, None], codes))))
    floors = (results.astype(np.int64) - target.zero_point) << shift
    is_above_low, is_below_high = results > low, results < high
    nearest = [round(factor * 2**shift) for factor in factors]
    for a, b in ((nearest[0] + up, nearest[1] + across) for up in (0, -1, 1) for across in (0, -1, 1)):
        gaps = floors - (a * codes[:, None] + b * codes)
        c = int(gaps.max(where=is_above_low, initial=-(2**30)))
        if abs(c) < 2**30 and c < gaps.min(where=is_below_high, initial=2**40) + 2**shift:
            break
    else:
        return None

    def linear(*operands: Value) -> Value:
        x, y = (each.to(I32, unsigned=left.dtype is DType.UINT8) for each in operands)
        return to_codes(emit, (x * a + y * b + c) >> shift, target, (low, high))

    return linear


def _quantize(emit: Emitter, source: Tensor, target: Tensor) -> Function:
    params = target.params
    if source.dtype is not DType.FLOAT32:
        rescale = Rescale(emit, Multiplier.of(source.params.scale / params.scale))
        return lambda codes: to_codes(emit, rescale(centred(codes, source)), params)
    return lambda values: to_codes(emit, float_steps(values, params), params)


def float_steps(values: Value, params: QParams) -> Value:
    """Rounded to int32 steps that the type can hold. NaN goes low."""
    low, high = (float(limit - params.zero_point) for limit in params.dtype.limits)
    steps = values / params.scale
    return steps.compare("gt", low).select(steps, low).minimum(high).rounded()


def on_codes(node: Node, rescaler: Callable[[Multiplier, bool], Function]) -> Function:
    """From two inputs less their zero points to steps of the output. `rescaler` is like `Rescale`."""
    clips = output_bounds(node)[0] >= node.output.params.zero_point
    if node.op in ("MUL", "PRELU"):
        product = rescaler(product_multiplier(node), clips)
        if node.op == "MUL":
            return lambda x, y: product(x * y)
        identity = rescaler(identity_multiplier(node), True)
        return lambda x, slope: x.compare("ge", 0).select(identity(x), product(x * slope))
    common = CommonScale.of(node)
    to_common = [rescaler(multiplier, False) for multiplier in common.inputs]
    to_output = rescaler(common.output, clips)

    def combine(*operands: Value) -> Value:
        left, right = (rescale(x << common.headroom) for x, rescale in zip(operands, to_common, strict=True))
        total = left + right if node.op == "ADD" else left - right
        return to_output(total * total if node.op == "SQUARED_DIFFERENCE" else total)

    return combine
