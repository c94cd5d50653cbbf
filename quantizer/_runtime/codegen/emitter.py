"""What a kernel is written with: loops, variables, and the memory that it may touch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from llvmlite import ir

from quantizer._graph import Tensor
from quantizer._numerics import Array, Shape
from quantizer._runtime.codegen.memory import ConstantPool
from quantizer._runtime.codegen.values import F32, F64, I8, I64, Index, Pointer, Type, Value, constant, vector

# Every generated function takes the arena of tensors, the pool of constants, and scratch memory.
SIGNATURE = ir.FunctionType(ir.VoidType(), [ir.PointerType()] * 3)


def element_of(dtype: np.dtype[Any]) -> Type:
    return {4: F32, 8: F64}[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


class Variable:
    """A value that a loop updates. LLVM keeps it in a register."""

    def __init__(self, builder: Any, slot: Any, initial: Value) -> None:
        self._builder, self._slot = builder, slot
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)


class Emitter:
    """Emits one function. A Python `for` over `loop` or `chunks` becomes a loop in that function."""

    def __init__(
        self,
        function: Any,
        pool: ConstantPool,
        shapes: Mapping[Tensor, Shape],
        offsets: Mapping[Tensor, int],
        has_avx2: bool,
    ) -> None:
        self._pool, self._shapes, self._offsets, self._has_avx2 = pool, shapes, offsets, has_avx2
        self._slots = ir.IRBuilder(function.append_basic_block())
        self._start = function.append_basic_block()
        self._builder = ir.IRBuilder(self._start)
        self._arena, self._constants, self._scratch = (
            Pointer(self._builder, raw, I8) for raw in function.args
        )
        self.scratch_bytes = 0

    def finish(self) -> None:
        self._slots.branch(self._start)
        self._builder.ret_void()

    def shape(self, tensor: Tensor) -> Shape:
        return self._shapes[tensor]

    def tensor(self, tensor: Tensor) -> Pointer:
        if tensor.is_constant:
            return self.table(tensor.value)
        return (self._arena + self._offsets[tensor]).view(element_of(tensor.dtype.numpy))

    def table(self, values: Array) -> Pointer:
        return (self._constants + self._pool.add(values)).view(element_of(values.dtype))

    def scratch(self, element: Type, count: int) -> Pointer:
        """Memory for the length of this function. It starts with whatever the last one left."""
        self.scratch_bytes = count * element.width // 8
        return self._scratch.view(element)

    def constant(self, element: Type, number: float, lanes: int | None = None) -> Value:
        return constant(self._builder, element if lanes is None else vector(element, lanes), number)

    def index(self, value: Index) -> Value:
        return value if isinstance(value, Value) else self.constant(I64, value)

    def variable(self, initial: Value) -> Variable:
        return Variable(self._builder, self._slots.alloca(initial.type), initial)

    def loop(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Index]:
        """Bounds that are only known at run time must allow at least one iteration."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        builder, counter = self._builder, self.variable(self.index(start))
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = counter.value
        yield index
        counter.value = following = index + step
        after = builder.append_basic_block()
        builder.cbranch(following.compare("<", stop).raw, body, after)
        builder.position_at_end(after)

    def chunks(self, count: int, width: int) -> Iterator[tuple[Index, int]]:
        """(start, size) for a loop over the whole chunks, and then once more for what is left."""
        whole = count - count % width
        for start in self.loop(whole, step=width):
            yield start, width
        if whole < count:
            yield whole, count - whole

    def add_pair_products(self, total: Value, left: Value, right: Value) -> Value:
        """total[i] + left[2i] * right[2i] + left[2i + 1] * right[2i + 1], from 16 int16 to 8 int32."""
        if not self._has_avx2:
            products = left.to(total.element) * right.to(total.element)
            return total + (products.shuffle(range(0, 16, 2)) + products.shuffle(range(1, 16, 2)))
        total += left.call("llvm.x86.avx2.pmadd.wd", total.type, right)
        # Opaque to LLVM, which would otherwise reorder the sums and run out of registers.
        barrier = ir.FunctionType(total.type, [total.type])
        return Value(self._builder, self._builder.asm(barrier, "", "=x,0", [total.raw], True))
