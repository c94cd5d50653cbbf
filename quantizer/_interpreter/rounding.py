"""Fake quantization: float values that are rounded as a plan says."""

import numpy as np

from quantizer._graph import Tensor
from quantizer._numerics import Array, QParams
from quantizer._ops import Trait, has_trait
from quantizer._planning import Plan


def codes_of(values: Array, params: QParams) -> Array:
    """Quicker than `QParams.quantize`, from which it differs only on ties."""
    lowest, highest = params.code_limits
    with np.errstate(all="ignore"):
        steps = np.asarray(values / np.float32(params.scale))
        np.rint(steps, out=steps)
        np.clip(steps, lowest - params.zero_point, highest - params.zero_point, out=steps)
        steps += params.zero_point
        return steps.astype(params.dtype.numpy)


def values_of(codes: Array, params: QParams) -> Array:
    values = np.asarray(np.subtract(codes, params.zero_point, dtype=np.float32))
    values *= np.float32(params.scale)
    return values


def recoded(array: Array, stored: QParams | None, wanted: QParams) -> Array:
    """Without `stored`, the array holds float values."""
    return array if stored == wanted else codes_of(values_of(array, stored) if stored else array, wanted)


def rounded(values: Array, params: QParams) -> Array:
    return values_of(codes_of(values, params), params)


def rounding_params(tensor: Tensor, plan: Plan) -> QParams | None:
    """What a tensor's values are rounded to. None if they stay float, or are codes that were only moved."""
    if stored := plan.stored.get(tensor):
        return None if tensor.producer and has_trait(tensor.producer, Trait.MOVES_DATA) else stored.params
    reads = [plan.reads[use].params for use in tensor.uses if use in plan.reads]
    return max(reads, key=lambda params: params.scale, default=None)
