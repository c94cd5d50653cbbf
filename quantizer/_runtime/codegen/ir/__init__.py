"""A small language for writing kernels, which prints LLVM IR."""

from quantizer._runtime.codegen.ir.emitter import Builder, Emitter, Kernel, Variable, element_of
from quantizer._runtime.codegen.ir.values import F16, F32, F64, I1, I8, I16, I32, I64, Index, Pointer, Value

__all__ = [
    "F16", "F32", "F64", "I1", "I8", "I16", "I32", "I64",
    "Builder", "Emitter", "Index", "Kernel", "Pointer", "Value", "Variable", "element_of",
]  # fmt: skip
