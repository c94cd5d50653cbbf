"""LLVM values with Python's operators, so that a kernel reads like the arithmetic it emits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
Type = Any


def vector(element: Type, lanes: int) -> Type:
    return ir.VectorType(element, lanes)


def bits_of(element: Type) -> int:
    return {F32: 32, F64: 64}.get(element) or int(element.width)


def _suffix(kind: Type) -> str:
    """How an overloaded intrinsic names a type."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return f"{'i' if isinstance(kind, ir.IntType) else 'f'}{bits_of(kind)}"


def constant(builder: Any, kind: Type, number: float) -> Value:
    return Value(
        builder, ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number)
    )


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. Integers are signed, and a Python number takes the other operand's type."""

    builder: Any
    raw: Any

    @property
    def type(self) -> Type:
        return self.raw.type

    @property
    def element(self) -> Type:
        return getattr(self.type, "element", self.type)

    @property
    def lanes(self) -> int:
        return int(self.type.count)

    @property
    def _is_float(self) -> bool:
        return self.element in (F32, F64)

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else constant(self.builder, self.type, other)

    def _binary(self, on_integers: str, on_floats: str, other: Value | float) -> Value:
        instruction = getattr(self.builder, on_floats if self._is_float else on_integers)
        return Value(self.builder, instruction(self.raw, self.like(other).raw))

    def __add__(self, other: Value | float) -> Value:
        return self if other == 0 and not self._is_float else self._binary("add", "fadd", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._binary("sub", "fsub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self if other == 1 else self._binary("mul", "fmul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._binary("sdiv", "fdiv", other)

    def __lshift__(self, other: Value | int) -> Value:
        return self._binary("shl", "", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self._binary("ashr", "", other)

    def __and__(self, other: Value | int) -> Value:
        return self._binary("and_", "", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def shift_right_unsigned(self, other: Value | int) -> Value:
        return self._binary("lshr", "", other)

    def compare(self, relation: str, other: Value | float) -> Value:
        instruction = self.builder.fcmp_ordered if self._is_float else self.builder.icmp_signed
        return Value(self.builder, instruction(relation, self.raw, self.like(other).raw))

    def select(self, if_true: Value, if_false: Value | float) -> Value:
        return Value(self.builder, self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw))

    def maximum(self, other: Value | float) -> Value:
        """A NaN gives `other`."""
        return (
            self.compare(">", other).select(self, other) if self._is_float else self.intrinsic("smax", other)
        )

    def minimum(self, other: Value | float) -> Value:
        return (
            self.compare("<", other).select(self, other) if self._is_float else self.intrinsic("smin", other)
        )

    def clamp(self, low: Value | float, high: Value | float) -> Value:
        return self.maximum(low).minimum(high)

    def to(self, element: Type, *, unsigned: bool = False) -> Value:
        """Convert each lane. Floats are truncated, and must fit."""
        if element == self.element:
            return self
        if self._is_float or element in (F32, F64):
            instruction = "fptosi" if self._is_float else "sitofp"
        elif bits_of(element) < bits_of(self.element):
            instruction = "trunc"
        else:
            instruction = "zext" if unsigned else "sext"
        kind = vector(element, self.lanes) if isinstance(self.type, ir.VectorType) else element
        return Value(self.builder, getattr(self.builder, instruction)(self.raw, kind))

    def saturate(self, element: Type) -> Value:
        limit = 2 ** (bits_of(element) - 1)
        return self.clamp(-limit, limit - 1).to(element)

    def view(self, element: Type) -> Value:
        """The same bits, as a vector of other elements."""
        lanes = self.lanes * bits_of(self.element) // bits_of(element)
        return Value(self.builder, self.builder.bitcast(self.raw, vector(element, lanes)))

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector, followed by `other`."""
        mask = ir.Constant(vector(I32, len(order)), [int(lane) for lane in order])
        return Value(self.builder, self.builder.shuffle_vector(self.raw, (other or self).raw, mask))

    def join(self, other: Value) -> Value:
        return self.shuffle(range(2 * self.lanes), other)

    def first(self, lanes: int) -> Value:
        return self if lanes == self.lanes else self.shuffle(range(lanes))

    def splat(self, lanes: int) -> Value:
        single = self.builder.insert_element(
            ir.Constant(vector(self.type, 1), ir.Undefined), self.raw, I32(0)
        )
        return Value(self.builder, single).shuffle([0] * lanes)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """An LLVM intrinsic whose operands and result all have this value's type."""
        return self.call(f"llvm.{name}.{_suffix(self.type)}", self.type, *map(self.like, others))

    def reduce(self, operation: str) -> Value:
        return self.call(f"llvm.vector.reduce.{operation}.{_suffix(self.type)}", self.element)

    def call(self, name: str, result: Type, *others: Value) -> Value:
        module, operands = self.builder.module, [value.raw for value in (self, *others)]
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.builder, self.builder.call(function, operands))


Index = Value | int


@dataclass(frozen=True, eq=False)
class Pointer:
    """Offsets count in elements, as in C."""

    builder: Any
    raw: Any
    element: Type

    def __add__(self, offset: Index) -> Pointer:
        if offset == 0:
            return self
        index = offset.raw if isinstance(offset, Value) else I64(offset)
        return Pointer(
            self.builder, self.builder.gep(self.raw, [index], source_etype=self.element), self.element
        )

    def view(self, element: Type) -> Pointer:
        return Pointer(self.builder, self.raw, element)

    def load(self, lanes: int | None = None) -> Value:
        kind = self.element if lanes is None else vector(self.element, lanes)
        return Value(self.builder, self.builder.load(self.raw, typ=kind, align=1))

    def store(self, value: Value) -> None:
        self.builder.store(value.raw, self.raw, align=1)
