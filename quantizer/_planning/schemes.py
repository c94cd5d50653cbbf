"""Schemes: presets of an activation type and a weight type, which the plan holds apart for each node."""

from typing import NamedTuple

from quantizer._numerics import DType
from quantizer._schemes import PRESETS
from quantizer._targets import Target


class Scheme(NamedTuple):
    name: str
    activations: DType
    weights: DType
    is_hybrid: bool = False

    @property
    def needs_data(self) -> bool:
        return self.activations is not DType.FLOAT32


SCHEMES = {
    name: Scheme(name, DType[preset.activations.upper()], DType[preset.weights.upper()], preset.is_hybrid)
    for name, preset in PRESETS.items()
}


def integer_scheme(dtype: DType, target: Target) -> Scheme:
    """The scheme of a layer with activations of this type."""
    if dtype is DType.INT16:
        return SCHEMES["int16" if "int16" in target.schemes else "int16x8"]
    return SCHEMES[str(dtype)]
