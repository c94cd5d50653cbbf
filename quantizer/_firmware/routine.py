"""What a firmware kernel is written with, and what it tells the memory planner."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import numpy as np

from quantizer._firmware.geometry import Axis
from quantizer._firmware.isa import Isa
from quantizer._graph import Tensor
from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import I8, I32, Builder, Index, Pointer, Value, element_of
from quantizer._runtime.codegen.ir.values import BITS, Text
from quantizer._runtime.schedule.arena import round_up

OVERREAD = 16  # A kernel may load, and then ignore, up to this many bytes past the end of what it reads.
# Without "no-builtins", LLVM would turn loops into calls of the C library.
ATTRIBUTES = 'nounwind "no-builtins" "frame-pointer"="none"'


@dataclass(frozen=True)
class Overlap:
    """How an output may share memory with an input that nothing reads afterwards."""

    lead: int = 0  # The output starts at least this many bytes before the input.
    is_exact: bool = False  # No other distance will do.


@dataclass(frozen=True)
class Scratch:
    """Memory for the length of one step."""


Operand = Tensor | Array | Scratch


@dataclass(frozen=True)
class Routine:
    """A function of one pointer for each operand and, in strips, of the first and the last row plus one."""

    name: str  # A digest of the code, so that layers with the same code share it.
    source: str
    declarations: dict[str, str]
    operands: list[Operand]
    scratch_bytes: int
    overlaps: dict[Tensor, Overlap]  # By input.
    row_axes: dict[Tensor, Axis]  # The rows of each input that an output row needs. Empty: it has no strips.
    reads_past_end: bool
    can_fail: bool  # It returns an int32, which is not 0 if an index was out of range.


class Cursor:
    """A pointer that a loop moves along."""

    def __init__(self, text: Text, slot: str, start: Pointer) -> None:
        self._text, self._slot, self._element = text, slot, start.element
        self.pointer = start

    @property
    def pointer(self) -> Pointer:
        return Pointer(self._text, self._element, self._text.assign(f"load ptr, ptr {self._slot}"))

    @pointer.setter
    def pointer(self, new: Pointer) -> None:
        self._text.lines.append(f"store ptr {new.name}, ptr {self._slot}")

    def take(self, element: str, lanes: int = 0, align: int | None = None) -> Value:
        """Load what comes next, and move past it."""
        here = self.pointer.view(element)
        self.pointer = here + max(lanes, 1)
        return here.load(lanes, align)

    def settle(self) -> None:
        """Ends a loop's body. LLVM would trade the pointer for a base and an index, two registers."""
        self.pointer = Pointer(
            self._text, self._element, self._text.assign(f"freeze ptr {self.pointer.name}")
        )

    def put(self, value: Value, align: int | None = None) -> None:
        here = self.pointer.view(value.element)
        here.store(value, align)
        self.pointer = here + max(value.lanes, 1)


class RoutineBuilder(Builder):
    def __init__(self, isa: Isa, *, is_compact: bool = False, in_strips: bool = False) -> None:
        super().__init__(Text(is_aligned=True), I32)
        self.isa, self.is_compact, self.in_strips = isa, is_compact, in_strips
        self.overlaps: dict[Tensor, Overlap] = {}
        self.row_axes: dict[Tensor, Axis] = {}
        self.reads_past_end = False
        self._operands: list[Operand] = []
        self._pointers: dict[Tensor | Scratch, Pointer] = {}
        self._scratch_bytes = 0
        self._can_fail = False

    def finish(self) -> Routine:
        parameters = [f"ptr %p{number}" for number in range(len(self._operands))]
        parameters += ["i32 %first", "i32 %stop"] * self.in_strips
        ending = "ret i32 0" if self._can_fail else "ret void"
        lines = [*self._entry, *self._text.lines, ending, "}"]
        rest = f"({', '.join(parameters)}) noinline {ATTRIBUTES} {{\n" + "\n".join(lines)
        name = f"kernel_{hashlib.sha256(rest.encode()).hexdigest()[:16]}"
        return Routine(
            name,
            f"define internal {ending.split()[1]} @{name}{rest}",
            self._text.declarations,
            self._operands,
            self._scratch_bytes,
            self.overlaps,
            self.row_axes,
            self.reads_past_end,
            self._can_fail,
        )

    def _operand(self, operand: Operand, element: str) -> Pointer:
        self._operands.append(operand)
        return Pointer(self._text, element, f"%p{len(self._operands) - 1}")

    def tensor(self, tensor: Tensor) -> Pointer:
        if tensor not in self._pointers:
            operand = tensor.value if tensor.is_constant else tensor
            self._pointers[tensor] = self._operand(operand, element_of(tensor.dtype.numpy))
        return self._pointers[tensor]

    def table(self, values: Array, dtype: type | None = None) -> Pointer:
        array = np.ascontiguousarray(values, dtype)
        return self._operand(array, element_of(array.dtype))

    def scratch(self, element: str, count: int) -> Pointer:
        if Scratch() not in self._pointers:
            self._pointers[Scratch()] = self._operand(Scratch(), I8)
        start = round_up(self._scratch_bytes, 8)
        self._scratch_bytes = start + count * BITS[element] // 8
        return (self._pointers[Scratch()] + start).view(element)

    def rows(self, count: int) -> tuple[Index, Index]:
        """The first of the output's rows that this call computes, and the one after the last."""
        if self.in_strips:
            return Value(self._text, I32, 0, "%first"), Value(self._text, I32, 0, "%stop")
        return 0, count

    def cursor(self, start: Pointer, kind: type[Cursor] = Cursor) -> Cursor:
        slot = self._text.name()
        self._entry.append(f"{slot} = alloca ptr")
        return kind(self._text, slot, start)

    def repeat(self, count: Index, *cursors: Cursor) -> Iterator[None]:
        """A loop that counts down, which takes one register. A count known only at run time is not 0."""
        if isinstance(count, int) and count < 2:
            yield from [None] * count
            return
        left, body, after = self.variable(self.index(count)), self._text.name(), self._text.name()
        self._text.lines.append(f"br label {body}\n{body[1:]}:")
        yield None
        for cursor in cursors:
            cursor.settle()
        left.value = remaining = left.value - 1
        again = remaining.compare("ne", 0)
        self._text.lines.append(f"br {again}, label {body}, label {after}\n{after[1:]}:")

    def unrolled(self, count: int, most: int, *cursors: Cursor) -> Iterator[None]:
        """`count` turns, in about `most` copies of the body, or in one if the code is to be compact."""
        most = 1 if self.is_compact else most
        factor = min(range(1, most + 1), key=lambda each: count // each + count % each * most)
        if count <= most:
            factor = max(count, 1)
        for _ in self.repeat(count // factor, *cursors):
            yield from [None] * factor
        yield from [None] * (count % factor)

    def either(self, condition: Value | bool) -> Iterator[bool]:
        """True for the code that runs if the condition holds, and then False for the other."""
        if isinstance(condition, bool):
            yield condition
            return
        yes, no, after = (self._text.name() for _ in range(3))
        self._text.lines.append(f"br {condition}, label {yes}, label {no}\n{yes[1:]}:")
        yield True
        self._text.lines.append(f"br label {after}\n{no[1:]}:")
        yield False
        self._text.lines.append(f"br label {after}\n{after[1:]}:")

    def fail_if(self, condition: Value) -> None:
        self._can_fail = True
        with self._leaving(condition):
            self._text.lines.append("ret i32 1")

    @contextmanager
    def _leaving(self, condition: Value) -> Iterator[None]:
        body, after = self._text.name(), self._text.name()
        self._text.lines.append(f"br {condition}, label {body}, label {after}\n{body[1:]}:")
        yield
        self._text.lines.append(f"{after[1:]}:")

    def call(self, result: Value | None, name: str, *operands: Value | Pointer | int) -> Value:
        """An intrinsic whose result has the type of `result`. Numbers are passed as int32."""
        passed = [
            f"ptr {each.name}" if isinstance(each, Pointer) else str(self.index(each)) for each in operands
        ]
        kinds = ["ptr" if isinstance(each, Pointer) else self.index(each).type for each in operands]
        kind = result.type if result else "void"
        self._text.declarations[name] = f"declare {kind} @{name}({', '.join(kinds)})"
        instruction = f"call {kind} @{name}({', '.join(passed)})"
        if result is None:
            self._text.lines.append(instruction)
            return self.index(0)
        return Value(self._text, result.element, result.lanes, self._text.assign(instruction))

    def all_of(self, *conditions: Value | bool) -> Value | bool:
        values = [each for each in conditions if isinstance(each, Value)]
        is_possible = all(each is not False for each in conditions)
        return is_possible and (reduce(Value.__and__, values) if values else True)

    def pinned(self, value: Value) -> Value:
        """The same value, computed by this point and in a register. See `barrier`."""
        if not self.isa.is_cortex_m or value.element != I32:
            return value
        kind = "w" if value.lanes else "r"
        instruction = f'call {value.type} asm sideeffect "", "={kind},0,~{{memory}}"({value})'
        return Value(self._text, value.element, value.lanes, self._text.assign(instruction))

    def barrier(self) -> None:
        """LLVM moves no load across this. It would hoist so many that the sums lose their registers."""
        self._text.lines.append('call void asm sideeffect "", "~{memory}"()')
