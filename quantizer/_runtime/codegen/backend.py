"""Turns a region into one native call."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from llvmlite import ir

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType, Shape
from quantizer._ops import UnsupportedError, definition_of
from quantizer._ops.layout import RESHAPES, requested_shape
from quantizer._runtime.codegen import dense, depthwise, elementwise, pooling, softmax
from quantizer._runtime.codegen.emitter import SIGNATURE, Emitter
from quantizer._runtime.codegen.jit import NativeFunction, Processor, host_processor
from quantizer._runtime.codegen.memory import ConstantPool, aligned_bytes, plan_arena
from quantizer._runtime.partition import Region, Step
from quantizer._runtime.reference import blamed_on, numpy_kernel

_KERNELS: dict[str, Callable[[Emitter, Node], None]] = {
    "CONV_2D": dense.convolution,
    "FULLY_CONNECTED": dense.fully_connected,
    "DEPTHWISE_CONV_2D": depthwise.convolution,
    "ADD": elementwise.add,
    "QUANTIZE": elementwise.quantize,
    "DEQUANTIZE": elementwise.dequantize,
    "AVERAGE_POOL_2D": pooling.average,
    "MAX_POOL_2D": pooling.maximum,
    "SOFTMAX": softmax.softmax,
}
_SHAPES_KEPT = 8  # Compiled programs for each region, for models whose input shapes vary.


class GeneratedBackend:
    name = "generated"

    def __init__(self, processor: Processor | None = None) -> None:
        self._processor = processor or host_processor()

    def refusal(self, node: Node) -> str | None:
        if node.op not in (*_KERNELS, "RESHAPE", "SQUEEZE"):
            return "no generated kernel for this operator"
        try:
            numpy_kernel(node)  # Both kinds of kernel accept the same operands, apart from those below.
        except UnsupportedError as error:
            return str(error)
        source = node.input(0)
        if node.op in RESHAPES and (source.is_constant or source.dtype is not node.output.dtype):
            return "its input is constant or of another type"
        if node.op == "RESHAPE" and requested_shape(node) is None:
            return "its shape is computed at run time"
        if node.op == "DEQUANTIZE" and (source.dtype is DType.FLOAT16 or source.params.is_per_axis):
            return "no generated kernel for float16 or per-axis data"
        return None

    def compile(self, region: Region) -> Step:
        @lru_cache(_SHAPES_KEPT)
        def program_for(*shapes: Shape) -> _Program:
            return _Program(region, shapes, self._processor)

        return lambda inputs: program_for(*[value.shape for value in inputs]).run(inputs)


class _Program:
    def __init__(self, region: Region, input_shapes: Sequence[Shape], processor: Processor) -> None:
        shapes = _infer_shapes(region, input_shapes)
        sizes = {tensor: math.prod(shape) * tensor.dtype.numpy.itemsize for tensor, shape in shapes.items()}
        offsets, arena_size = plan_arena(region, sizes)

        module, pool, scratch_size = ir.Module(), ConstantPool(), 0
        main = ir.Function(module, SIGNATURE, "main")
        calls = ir.IRBuilder(main.append_basic_block())
        for index, node in enumerate(region.nodes):
            if node.op in RESHAPES or not sizes[node.output]:
                continue
            function = ir.Function(module, SIGNATURE, f"{node.op.lower()}_{index}")
            emit = Emitter(function, pool, shapes, offsets, processor.has_avx2)
            with blamed_on(node):
                _KERNELS[node.op](emit, node)
            emit.finish()
            calls.call(function, main.args)
            scratch_size = max(scratch_size, emit.scratch_bytes)
        calls.ret_void()

        self._function = NativeFunction(module, main.name, processor)
        self._memory = aligned_bytes(arena_size), pool.freeze(), aligned_bytes(scratch_size)
        self._addresses = [memory.ctypes.data for memory in self._memory]

        def view(tensor: Tensor) -> Array:
            return np.ndarray(shapes[tensor], tensor.dtype.numpy, self._memory[0], offsets[tensor])

        self._inputs, self._outputs = list(map(view, region.inputs)), list(map(view, region.outputs))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        for slot, value in zip(self._inputs, inputs, strict=True):
            slot[...] = value
        self._function.call(*self._addresses)
        return [output.copy() for output in self._outputs]


def _infer_shapes(region: Region, input_shapes: Sequence[Shape]) -> dict[Tensor, Shape]:
    """Stored shapes are never trusted: generated code checks no bounds."""
    shapes = dict(zip(region.inputs, input_shapes, strict=True))
    for node in region.nodes:
        shapes.update((tensor, tensor.shape) for tensor in node.present_inputs if tensor.is_constant)
        rule = definition_of(node).shape
        assert rule is not None
        with blamed_on(node):
            (output,) = node.outputs
            shapes[output] = rule(node, [shapes[tensor] for tensor in node.present_inputs])
    return shapes
