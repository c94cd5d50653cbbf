"""Shorter names for the inner tensors. A converter's names can take a third of a small model's flash."""

import hashlib
from base64 import b32encode

from quantizer._graph import Model

_LONGEST = 19  # With its length and its closing zero, such a name takes 24 bytes.
_DIGITS = 6
_WORTHWHILE = 0.1  # Of the constants' bytes.


def short_name(name: str) -> str:
    """Its end, and a hash by which `compare` finds the float tensor again."""
    if len(name) <= _LONGEST:
        return name
    digest = b32encode(hashlib.sha256(name.encode(errors="replace")).digest()).decode().lower()
    return f"{name[_DIGITS + 1 - _LONGEST :]}~{digest[:_DIGITS]}"


def with_short_names(model: Model) -> Model:
    """A copy, or the model itself if little would be saved. Inputs, outputs and variables keep theirs."""
    tensors = [tensor for graph in model.graphs for tensor in graph.tensors]
    saved = sum(max(len(tensor.name) - _LONGEST, 0) for tensor in tensors)
    if saved <= _WORTHWHILE * sum(buffer.bytes.size for buffer in {t.buffer for t in tensors} if buffer):
        return model
    model = model.copy()
    for graph in model.graphs:
        for tensor in graph.tensors:
            if not (tensor.is_variable or tensor in graph.inputs or tensor in graph.outputs):
                tensor.name = short_name(tensor.name)
    return model
