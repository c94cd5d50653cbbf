"""Vector kernels, generated with LLVM for the exact shapes and parameters of each fused group."""

from quantizer._runtime.codegen.backend import GeneratedBackend

__all__ = ["GeneratedBackend"]
