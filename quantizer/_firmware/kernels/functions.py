"""What an elementwise operator computes from one value, or one vector, of each input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantizer._firmware.isa import Unit
from quantizer._firmware.kernels import curves, floats
from quantizer._firmware.kernels.linear import linear_form
from quantizer._firmware.kernels.rescale import Rescale, clamped, to_codes
from quantizer._firmware.routine import RoutineBuilder
from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops import Trait, UnsupportedError, has_trait, operators_with
from quantizer._ops.comparisons import FRACTION_BITS
from quantizer._ops.integer import fused_activation, output_bounds
from quantizer._runtime.codegen.ir import F32, I8, I32, Value, element_of
from quantizer._runtime.codegen.kernels.elementwise import float_steps, on_codes
from quantizer._runtime.codegen.kernels.floats import RELATIONS
from quantizer._runtime.codegen.kernels.rescale import centred

Compute = Callable[..., Value]

_ON_ANY_TYPE: dict[str, Compute] = {
    "MAXIMUM": Value.maximum,
    "MINIMUM": Value.minimum,
    **dict.fromkeys(
        ("SELECT", "SELECT_V2"), lambda picks, one, other: picks.compare("ne", 0).select(one, other)
    ),
    "LOGICAL_AND": Value.__and__,
    "LOGICAL_OR": Value.__or__,
    "LOGICAL_NOT": lambda truth: truth ^ 1,
}
_ON_COUNTS: dict[str, Compute] = {
    "ADD": Value.__add__,
    "SUB": Value.__sub__,
    "MUL": Value.__mul__,
    "SQUARED_DIFFERENCE": lambda x, y: (x - y) * (x - y),
}
OPERATORS = {
    *operators_with(Trait.ELEMENTWISE | Trait.COMPARES),
    *_ON_ANY_TYPE,
    *("QUANTIZE", "DEQUANTIZE", "CAST", "PRELU"),
}


@dataclass(frozen=True)
class Function:
    inputs: list[Tensor]
    compute: Compute  # It takes scalars too, for what is left after the last whole vector.
    lanes: int = 0
    unroll: int = 1


def function_for(emit: RoutineBuilder, node: Node) -> Function:
    inputs, lanes = node.present_inputs, emit.isa.lanes
    source, target = inputs[0], node.output
    if "table" in node.extras:
        return _look_up(emit, source, node.extras["table"].view(np.int8))
    if any(tensor.is_quantized and tensor.params.is_per_axis for tensor in (*inputs, target)):
        raise UnsupportedError("an operand has more than one scale")
    if any(tensor.dtype.bits < 8 or tensor.dtype.numpy.kind not in "biuf" for tensor in (*inputs, target)):
        raise UnsupportedError(f"no kernel from {source.dtype} to {target.dtype}")
    if node.op in _ON_ANY_TYPE and target.dtype is not DType.UINT8:
        return Function(inputs, _ON_ANY_TYPE[node.op], 4 * lanes * all(t.dtype.bits == 8 for t in inputs), 2)
    if node.op == "CAST":
        return Function(inputs, partial(_cast, source, target))
    if node.op == "DEQUANTIZE" and source.is_quantized:
        return Function(inputs, lambda codes: centred(codes, source).to(F32) * source.params.scale)
    if node.op == "QUANTIZE" and source.dtype is DType.FLOAT32:
        return Function(inputs, lambda values: to_codes(float_steps(values, target.params), target))
    if source.dtype is DType.FLOAT32:
        return Function(inputs, floats.function_for(node))
    if has_trait(node, Trait.COMPARES):
        return Function(inputs, _comparison(emit, node))
    if node.op in _ON_COUNTS and target.dtype in (DType.INT32, DType.INT64):
        activation = fused_activation(node)
        assert activation is not None
        return Function(inputs, lambda *values: _ON_COUNTS[node.op](*values).clamp(*activation.bounds))
    if not (source.is_quantized and target.is_quantized):
        raise UnsupportedError(f"no kernel from {source.dtype} to {target.dtype}")
    if len(inputs) == 1:
        compute, takes_vectors = curves.function_for(emit, node)
        return Function(inputs, compute, lanes * takes_vectors)
    if node.op in ("ADD", "SUB") and target.dtype is DType.INT8 and (form := linear_form(node)):

        def add(x: Value, y: Value) -> Value:
            total = y.to(I32) * form.right + emit.pinned(x.to(I32) * form.left + form.offset)
            return clamped(total >> form.shift, target, output_bounds(node))

        return Function(inputs, add, lanes, 4)
    if node.op not in (*_ON_COUNTS, "PRELU"):
        raise UnsupportedError(f"no kernel for {source.dtype}")
    combine, bounds = on_codes(node, partial(Rescale, emit)), output_bounds(node)
    return Function(
        inputs, lambda *codes: to_codes(combine(*map(centred, codes, inputs)), target, bounds), lanes
    )


def _look_up(emit: RoutineBuilder, source: Tensor, table: Array) -> Function:
    codes, low, high = np.arange(256).astype(np.int8), int(table.min()), int(table.max())
    if emit.isa.lanes and np.array_equal(table, codes.clip(low, high)):
        return Function([source], lambda values: values.clamp(low, high), 16, 2)
    entries = emit.table(table)

    def look_up(values: Value) -> Value:
        if values.lanes:
            return emit.call(
                values, "llvm.arm.mve.vldr.gather.offset.v16i8.p0.v16i8", entries, values, 8, 0, 1
            )
        return (entries + values.to(I32, unsigned=True)).load()

    return Function([source], look_up, 16 * (emit.isa.unit is Unit.HELIUM), 4)


def _comparison(emit: RoutineBuilder, node: Node) -> Compute:
    def comparable(value: Value, tensor: Tensor) -> Value:
        if not tensor.is_quantized or tensor.dtype.bits != 8:
            return value
        return Rescale(emit, Multiplier.of(tensor.params.scale))(centred(value, tensor) << FRACTION_BITS)

    def compare(*values: Value) -> Value:
        left, right = map(comparable, values, node.present_inputs)
        return left.compare(RELATIONS[node.op], right).to(I8, unsigned=True)

    return compare


def _cast(source: Tensor, target: Tensor, value: Value) -> Value:
    element = element_of(target.dtype.numpy)
    if target.dtype is DType.BOOL:
        return value.compare("ne", 0).to(I8, unsigned=True)
    if value.is_float and target.dtype.is_integer:
        name = (
            f"llvm.fpto{'u' if target.dtype.numpy.kind == 'u' else 's'}i.sat.{element}.f{source.dtype.bits}"
        )
        return Value(value.text, element, 0, "poison").call(name, value)
    return value.to(element, unsigned=source.dtype.numpy.kind in "bu")
