"""Sparse constants for test models."""

import numpy as np
from ai_edge_litert import schema_py_generated as fb


def sparse(net, values, dtype, block=4):
    """A matrix as compressed rows of 1 x `block` blocks."""
    blocks = values.reshape(len(values), -1, block)
    is_stored = blocks.any(axis=2)
    segments = fb.Int32VectorT(np.append(0, is_stored.sum(1).cumsum()).tolist())
    indices = fb.Uint8VectorT(np.nonzero(is_stored)[1].tolist())
    levels = [
        fb.DimensionMetadataT(denseSize=len(values)),
        fb.DimensionMetadataT(fb.DimensionType.SPARSE_CSR, 0, 1, segments, 3, indices),
        fb.DimensionMetadataT(denseSize=block),
    ]
    layout = fb.SparsityParametersT([0, 1, 2], [1], levels)
    ref = net.tensor(
        values.shape, dtype, buffer=net.buffer(blocks[is_stored].astype(dtype).tobytes()), sparsity=layout
    )
    ref.value = values
    return ref
