"""The three roundings of an 8-bit ADD or SUB as one shift, where that gives all the same outputs."""

from itertools import product
from typing import NamedTuple

import numpy as np

from quantizer._graph import Node
from quantizer._ops.integer import output_bounds
from quantizer._runtime.reference import numpy_kernel

_NUDGES = sorted(product(range(-2, 3), repeat=2), key=lambda pair: abs(pair[0]) + abs(pair[1]))
_FAR = 2**40


class LinearForm(NamedTuple):
    """The output is (left * x + right * y + offset) >> shift, clamped. The sum fits an int32."""

    left: int
    right: int
    offset: int
    shift: int


def linear_form(node: Node) -> LinearForm | None:
    """It is checked against the reference arithmetic on all 65,536 pairs of inputs."""
    codes, (low, high), target = np.arange(-128, 128), output_bounds(node), node.output.params
    x, y = codes[:, None], codes[None, :]
    wanted = np.asarray(numpy_kernel(node)(x.astype(np.int8), y.astype(np.int8)), np.int64)
    left, right = (tensor.params.scale / target.scale for tensor in node.present_inputs)
    right = -right if node.op == "SUB" else right
    zero_points = [tensor.params.zero_point for tensor in node.present_inputs]
    largest = np.abs(left * (x - zero_points[0]) + right * (y - zero_points[1]) + target.zero_point).max() + 2
    shift = 31 - int(largest).bit_length()
    if shift < 1:
        return None
    # Each output asks for a sum within these bounds.
    least = np.where(wanted > low, wanted << shift, -_FAR)
    most = np.where(wanted < high, ((wanted + 1) << shift) - 1, _FAR)
    for nudges in _NUDGES:
        a, b = (round(factor * 2**shift) + nudge for factor, nudge in zip((left, right), nudges, strict=True))
        sums = a * x + b * y
        offset = int((least - sums).max())
        if offset <= (most - sums).min() and np.abs(sums + offset).max() < 2**31:
            return LinearForm(a, b, offset, shift)
    return None
