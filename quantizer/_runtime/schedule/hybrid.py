"""Layers that quantize their float input anew on each run.

    FULLY_CONNECTED(float, int8 weights)    =>    ENCODE -> FULLY_CONNECTED(int8, int8 weights, encodings)

An encoding is a scale and a zero point. Each row of a matrix has one, and so has each image of a batch.
"""

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array

ENCODINGS = 3  # Their position among the layer's inputs.


def is_encoded(node: Node) -> bool:
    return "is_encoded" in node.options


def block_size(weights: Tensor) -> int:
    """0 if there are no blocks."""
    return int(weights.scale_tensors.layout["blockSize"]) if weights.scale_tensors else 0


def weight_scales(weights: Tensor, axis: int) -> Array:
    """For each channel, one for each of its blocks."""
    channels = weights.shape[axis]
    if weights.scale_tensors:
        scales = weights.scale_tensors.scales.value.reshape(channels, -1)
        return scales if scales.dtype == np.float16 else scales.astype(np.float32)
    return np.broadcast_to(np.array(weights.params.scales, np.float32), channels)[:, None]
