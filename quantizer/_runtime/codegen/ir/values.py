"""LLVM values with Python's operators, so that a kernel reads like the arithmetic it emits.

They print text, which is several times quicker than llvmlite's IR objects. That matters because
the text is also the key of the cache, so it is made on every load.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable

I1, I8, I16, I32, I64, F16, F32, F64 = "i1", "i8", "i16", "i32", "i64", "half", "float", "double"
BITS = {I1: 1, I8: 8, I16: 16, I32: 32, I64: 64, F16: 16, F32: 32, F64: 64}


class Text:
    """The body of one function, and the intrinsics that it calls."""

    def __init__(self, *, is_aligned: bool = False) -> None:
        self.is_aligned = is_aligned  # Whether every element lies at a multiple of its size.
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.suffix = ""  # Of new names.
        self._count = 0

    def name(self) -> str:
        self._count += 1
        return f"%v{self._count}{self.suffix}"

    def assign(self, instruction: str) -> str:
        name = self.name()
        self.lines.append(f"{name} = {instruction}")
        return name


def _literal(element: str, number: float) -> str:
    if element[0] == "i":
        return str(int(number))
    if element == F32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return f"0x{struct.pack('>d', number).hex()}"


def constant(text: Text, element: str, number: float, lanes: int = 0) -> Value:
    literal = _literal(element, number)
    return Value(text, element, lanes, f"splat ({element} {literal})" if lanes else literal)


def constants(text: Text, element: str, numbers: Iterable[float]) -> Value:
    items = [f"{element} {_literal(element, number)}" for number in numbers]
    return Value(text, element, len(items), f"<{', '.join(items)}>")


class Value:
    """A vector, or a scalar if `lanes` is 0. Integers are signed. A number takes the other operand's type."""

    __slots__ = ("element", "is_float", "lanes", "name", "text", "type")

    def __init__(self, text: Text, element: str, lanes: int, name: str) -> None:
        self.text, self.element, self.lanes, self.name = text, element, lanes, name
        self.type = f"<{lanes} x {element}>" if lanes else element
        self.is_float = element[0] != "i"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def _result(self, instruction: str, element: str | None = None, lanes: int | None = None) -> Value:
        lanes = self.lanes if lanes is None else lanes
        return Value(self.text, element or self.element, lanes, self.text.assign(instruction))

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else constant(self.text, self.element, other, self.lanes)

    def _binary(self, on_integers: str, on_floats: str, other: Value | float) -> Value:
        return self._result(f"{on_floats if self.is_float else on_integers} {self}, {self.like(other).name}")

    def __add__(self, other: Value | float) -> Value:
        return self if other == 0 else self._binary("add", "fadd", other)

    def __sub__(self, other: Value | float) -> Value:
        return self if other == 0 else self._binary("sub", "fsub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self if other == 1 else self._binary("mul", "fmul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._binary("", "fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: int) -> Value:
        """Like `%`, for indices, which are never negative."""
        return self if other == 1 else self._binary("udiv", "", other)

    def __mod__(self, other: int) -> Value:
        return self._binary("urem", "", other)

    def __lshift__(self, other: Value | int) -> Value:
        return self._binary("shl", "", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self._binary("ashr", "", other)

    def __and__(self, other: Value | int) -> Value:
        return self._binary("and", "", other)

    def __or__(self, other: Value | int) -> Value:
        return self._binary("or", "", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._binary("xor", "", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def shift_right_unsigned(self, other: Value | int) -> Value:
        return self._binary("lshr", "", other)

    def shift_right_exactly(self, bits: int) -> Value:
        """The bits that are lost must be zeros. A later shift to the left can then merge with this one."""
        return self._binary("ashr exact", "", bits)

    def quotient(self, divisor: Value | int) -> Value:
        """Of signed integers, rounded towards zero."""
        return self._binary("sdiv", "", divisor)

    def is_below(self, limit: Value | int) -> Value:
        """Whether it is from 0 to before `limit`."""
        return self._result(f"icmp ult {self}, {self.like(limit).name}", I1)

    def compare(self, relation: str, other: Value | float) -> Value:
        """`relation` is one of lt, le, gt, ge, eq and ne."""
        if self.is_float:
            predicate = f"fcmp {'une' if relation == 'ne' else 'o' + relation}"
        else:
            predicate = f"icmp {relation if relation in ('eq', 'ne') else 's' + relation}"
        return self._result(f"{predicate} {self}, {self.like(other).name}", I1)

    def select(self, if_true: Value, if_false: Value | float) -> Value:
        return if_true._result(f"select {self}, {if_true}, {if_true.like(if_false)}")

    def maximum(self, other: Value | float) -> Value:
        """A NaN in this value stays."""
        if self.is_float:
            return self.like(other).compare("gt", self).select(self.like(other), self)
        return self.intrinsic("smax", other)

    def minimum(self, other: Value | float) -> Value:
        if self.is_float:
            return self.like(other).compare("lt", self).select(self.like(other), self)
        return self.intrinsic("smin", other)

    def clamp(self, low: Value | float, high: Value | float) -> Value:
        floored = self if low == -float("inf") else self.maximum(low)
        return floored if high == float("inf") else floored.minimum(high)

    def times_plus(self, factor: Value | float, addend: Value | float) -> Value:
        return self.intrinsic("fmuladd", factor, addend)

    def to(self, element: str, *, unsigned: bool = False) -> Value:
        """Convert each lane. Floats are truncated, and must fit."""
        if element == self.element:
            return self
        is_narrower = BITS[element] < BITS[self.element]
        if self.is_float:
            instruction = "fptosi" if element[0] == "i" else "fptrunc" if is_narrower else "fpext"
        elif element[0] != "i":
            instruction = "uitofp" if unsigned else "sitofp"
        else:
            instruction = "trunc" if is_narrower else "zext" if unsigned else "sext"
        kind = f"<{self.lanes} x {element}>" if self.lanes else element
        return self._result(f"{instruction} {self} to {kind}", element)

    def rounded(self, *, is_negative_clipped: bool = False) -> Value:
        """To int32, with ties away from zero. Adding the float just below a half is exact at every tie."""
        below_half = 0.5 - 2.0 ** (-25 if self.element == F32 else -54)
        half = self.like(below_half)
        return (self + (half if is_negative_clipped else half.intrinsic("copysign", self))).to(I32)

    def saturate(self, element: str) -> Value:
        limit = 2 ** (BITS[element] - 1)
        return self.clamp(-limit, limit - 1).to(element)

    def view(self, element: str) -> Value:
        """The same bits, as other elements."""
        if element == self.element:
            return self
        lanes = self.lanes * BITS[self.element] // BITS[element]
        return self._result(
            f"bitcast {self} to {f'<{lanes} x {element}>' if lanes else element}", element, lanes
        )

    def shuffle(self, order: Iterable[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector, followed by `other`."""
        items = [f"i32 {lane}" for lane in order]
        mask = f"<{len(items)} x i32> <{', '.join(items)}>"
        return self._result(f"shufflevector {self}, {other or self}, {mask}", lanes=len(items))

    def resized(self, lanes: int) -> Value:
        """The first lanes, or all of them and then zeros.

        With AVX-512, LLVM 22 can miscompile a load whose last lane is repeated instead.
        """
        if lanes == self.lanes:
            return self
        return self.shuffle((min(lane, self.lanes) for lane in range(lanes)), self.like(0))

    def splat(self, lanes: int) -> Value:
        single = self._result(f"insertelement <1 x {self.element}> poison, {self}, i32 0", lanes=1)
        return single._result(
            f"shufflevector {single}, {single.type} poison, <{lanes} x i32> zeroinitializer", lanes=lanes
        )

    def lane(self, index: int) -> Value:
        return self._result(f"extractelement {self}, i32 {index}", lanes=0)

    def with_lane(self, index: int, scalar: Value) -> Value:
        return self._result(f"insertelement {self}, {scalar}, i32 {index}")

    @property
    def _suffix(self) -> str:
        """How an overloaded intrinsic names this type."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.is_float else 'i'}{BITS[self.element]}"

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """An LLVM intrinsic whose operands and result all have this value's type."""
        return self.call(f"llvm.{name}.{self._suffix}", self, *map(self.like, others))

    def call(self, name: str, *operands: Value) -> Value:
        """A function whose result has this value's type."""
        self.text.declarations[name] = (
            f"declare {self.type} @{name}({', '.join(each.type for each in operands)})"
        )
        return self._result(f"call {self.type} @{name}({', '.join(map(str, operands))})")

    def opaque(self) -> Value:
        """The same x86 vector register, about which LLVM then knows nothing."""
        return self._result(f'call {self.type} asm sideeffect "", "=v,0"({self})')


def join(parts: list[Value]) -> Value:
    """Vectors of one size, end to end."""
    lanes = parts[0].lanes * len(parts)
    while len(parts) > 1:
        parts = [*parts, parts[-1]] if len(parts) % 2 else parts
        parts = [
            low.shuffle(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0].resized(lanes)


def split(vector: Value, lanes: int) -> list[Value]:
    """The opposite of `join`."""
    if vector.lanes == lanes:
        return [vector]
    return [vector.shuffle(range(first, first + lanes)) for first in range(0, vector.lanes, lanes)]


def repeatable(function: Callable[..., Value]) -> Callable[..., Value]:
    """For straight code that is emitted many times: trace it once for each set of types, then only rename."""
    templates: dict[tuple[str, ...], tuple[str, Value]] = {}

    def emit(*operands: Value) -> Value:
        text, types = operands[0].text, tuple(operand.type for operand in operands)
        if types not in templates:
            lines, text.lines, text.suffix = text.lines, [], "{suffix}"
            result = function(
                *(Value(text, v.element, v.lanes, f"{{{at}}}") for at, v in enumerate(operands))
            )
            templates[types] = "\n".join(text.lines), result
            text.lines, text.suffix = lines, ""
        (template, result), names, suffix = templates[types], [v.name for v in operands], text.name()[1:]
        text.lines.append(template.format(*names, suffix=suffix))
        return Value(text, result.element, result.lanes, result.name.format(*names, suffix=suffix))

    return emit


Index = Value | int


class Pointer:
    """Offsets count in elements, as in C."""

    __slots__ = ("element", "name", "text")

    def __init__(self, text: Text, element: str, name: str) -> None:
        self.text, self.element, self.name = text, element, name

    def __add__(self, offset: Index) -> Pointer:
        if offset == 0:
            return self
        index = offset if isinstance(offset, Value) else f"i64 {offset}"
        name = self.text.assign(f"getelementptr {self.element}, ptr {self.name}, {index}")
        return Pointer(self.text, self.element, name)

    def view(self, element: str) -> Pointer:
        return Pointer(self.text, element, self.name)

    def at_most(self, limit: Pointer) -> Pointer:
        is_below = self.text.assign(f"icmp ult ptr {self.name}, {limit.name}")
        return Pointer(
            self.text,
            self.element,
            self.text.assign(f"select i1 {is_below}, ptr {self.name}, ptr {limit.name}"),
        )

    def _alignment(self, promised: int | None) -> int:
        return promised or (max(BITS[self.element] // 8, 1) if self.text.is_aligned else 1)

    def load(self, lanes: int = 0, align: int | None = None) -> Value:
        kind = f"<{lanes} x {self.element}>" if lanes else self.element
        name = self.text.assign(f"load {kind}, ptr {self.name}, align {self._alignment(align)}")
        return Value(self.text, self.element, lanes, name)

    def gather(self, offsets: Value) -> Value:
        """The elements at a vector of offsets."""
        places = self.text.assign(f"getelementptr {self.element}, ptr {self.name}, {offsets}")
        filler = constant(self.text, self.element, 0, offsets.lanes)
        operands = Value(self.text, "ptr", offsets.lanes, places), constant(self.text, I1, 1, offsets.lanes)
        return filler.call(f"llvm.masked.gather.{filler._suffix}.v{offsets.lanes}p0", *operands, filler)

    def prefetch(self) -> None:
        """Into the second cache. Any address is allowed."""
        self.text.declarations["llvm.prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        self.text.lines.append(f"call void @llvm.prefetch.p0(ptr {self.name}, i32 0, i32 2, i32 1)")

    def store(self, value: Value, align: int | None = None) -> None:
        self.text.lines.append(f"store {value}, ptr {self.name}, align {self._alignment(align)}")
