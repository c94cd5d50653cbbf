"""Removes what a conversion from ONNX or PyTorch leaves around each convolution: TRANSPOSEs and PADs."""

from quantizer._passes.layout.flattening import absorb_into_dense
from quantizer._passes.layout.focus import merge_focus
from quantizer._passes.layout.padding import fold_padding
from quantizer._passes.layout.transposes import push_transposes

__all__ = ["absorb_into_dense", "fold_padding", "merge_focus", "push_transposes"]
