"""What a kernel is written with: loops, variables, and the memory that it may touch."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantizer._graph import Tensor
from quantizer._numerics import Array, Shape
from quantizer._runtime.codegen.ir.values import (
    BITS,
    F16,
    F32,
    F64,
    I8,
    I64,
    Index,
    Pointer,
    Text,
    Value,
    constant,
    constants,
)
from quantizer._runtime.codegen.isa import Isa
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.schedule.arena import CACHE_LINE, aligned_copy, round_up


def element_of(dtype: np.dtype[Any]) -> str:
    return {2: F16, 4: F32, 8: F64}[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"


@dataclass(frozen=True)
class Kernel:
    """A function of (operands, scratch, task). Tasks are independent, and may run on any thread."""

    name: str  # A digest of the code, so that layers with the same code share it.
    source: str
    operands: list[Tensor | Array]
    tasks: int
    scratch_bytes: int
    fault: Array | None  # Set to 1 by a kernel that met an index out of range.


class Variable:
    """A value that a loop updates. LLVM keeps it in a register."""

    def __init__(self, slot: Pointer, initial: Value) -> None:
        self._slot, self._lanes = slot, initial.lanes
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.store(new)


class Builder:
    """The body of one function. A Python `for` over `loop`, `chunks` or `tiles` becomes a loop in it."""

    def __init__(self, text: Text, index_type: str) -> None:
        self._text, self._index_type = text, index_type
        self._entry: list[str] = []

    def constant(self, element: str, number: float, lanes: int = 0) -> Value:
        return constant(self._text, element, number, lanes)

    def constants(self, element: str, numbers: Iterable[float]) -> Value:
        return constants(self._text, element, numbers)

    def index(self, value: Index) -> Value:
        return value if isinstance(value, Value) else self.constant(self._index_type, value)

    def variable(self, initial: Value) -> Variable:
        name = self._text.name()
        self._entry.append(f"{name} = alloca {initial.type}")
        return Variable(Pointer(self._text, initial.element, name), initial)

    def loop(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Index]:
        """Bounds that are only known at run time must allow at least one iteration."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        counter, body, after = self.variable(self.index(start)), self._text.name(), self._text.name()
        self._text.lines.append(f"br label {body}\n{body[1:]}:")
        index = counter.value
        yield index
        counter.value = following = index + step
        self._text.lines.append(
            f"br {following.compare('lt', stop)}, label {body}, label {after}\n{after[1:]}:"
        )

    def chunks(self, count: int, width: int) -> Iterator[tuple[Index, int]]:
        """(start, size) for a loop over the whole chunks, and then once more for what is left."""
        whole = count - count % width
        for start in self.loop(whole, step=width):
            yield start, width
        if whole < count:
            yield whole, count - whole

    def tiles(self, count: int, width: int) -> Iterator[tuple[Index, Index]]:
        """(number, start) of each tile. The last overlaps the one before, so it needs no code of its own."""
        for number in self.loop(-(-count // width)):
            yield number, tile_start(number, count, width)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._text.name(), self._text.name()
        self._text.lines.append(f"br {condition}, label {body}, label {after}\n{body[1:]}:")
        yield
        self._text.lines.append(f"br label {after}\n{after[1:]}:")


class Emitter(Builder):
    """Emits one kernel of the runtime."""

    def __init__(self, shapes: Mapping[Tensor, Shape], isa: Isa, threads: int) -> None:
        super().__init__(Text(), I64)
        self.shapes, self.isa, self.threads = shapes, isa, threads
        self._operands: list[Tensor | Array] = []
        self._pointers: dict[Tensor, Pointer] = {}
        self._tasks, self._scratch_bytes = 1, 0
        self._fault: Array | None = None

    def finish(self) -> Kernel:
        lines = [*self._entry, *self._text.lines, "ret void", "}", *self._text.declarations.values()]
        rest = "(ptr %operands, ptr %scratch, i64 %task) nounwind {\n" + "\n".join(lines)
        name = f"kernel_{hashlib.sha256(rest.encode()).hexdigest()[:32]}"
        return Kernel(
            name, f"define void @{name}{rest}", self._operands, self._tasks, self._scratch_bytes, self._fault
        )

    def shape(self, tensor: Tensor) -> Shape:
        return self.shapes[tensor]

    def tensor(self, tensor: Tensor) -> Pointer:
        if tensor not in self._pointers:
            is_known = is_static(tensor)
            self._pointers[tensor] = self.table(static_value(tensor)) if is_known else self._operand(tensor)
        return self._pointers[tensor]

    def table(self, values: Array, dtype: type | None = None) -> Pointer:
        return self._operand(aligned_copy(values, dtype))

    def fault(self) -> Pointer:
        self._fault = np.zeros(1, np.int8)
        return self._operand(self._fault)

    def _operand(self, operand: Tensor | Array) -> Pointer:
        element = element_of(operand.dtype.numpy if isinstance(operand, Tensor) else operand.dtype)
        slot, name = self._text.name(), self._text.name()
        self._entry += [
            f"{slot} = getelementptr ptr, ptr %operands, i64 {len(self._operands)}",
            f"{name} = load ptr, ptr {slot}",
        ]
        self._operands.append(operand)
        return Pointer(self._text, element, name)

    def scratch(self, element: str, count: int) -> Pointer:
        """Memory of this thread for the length of one task. A vector may be read past its end."""
        name = self._text.name()
        self._entry.append(f"{name} = getelementptr {I8}, ptr %scratch, i64 {self._scratch_bytes}")
        self._scratch_bytes += round_up(count * BITS[element] // 8 + CACHE_LINE, CACHE_LINE)
        return Pointer(self._text, element, name)

    def task(self, count: int) -> Index:
        """Split the kernel into this many tasks, and give the number of the one that is running."""
        self._tasks = count
        return Value(self._text, I64, 0, "%task") if count > 1 else 0


def tile_start(number: Index, count: int, width: int) -> Index:
    if isinstance(number, int):
        return max(min(number * width, count - width), 0)
    return number * width if count % width == 0 else (number * width).minimum(count - width)
