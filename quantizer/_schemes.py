"""The names of the schemes and granularities, for flags, recipes and profiles. It imports no NumPy."""

from typing import TYPE_CHECKING, Literal, NamedTuple, get_args


class Preset(NamedTuple):
    activations: str
    weights: str
    is_hybrid: bool = False  # Kernels read the quantized weights, and quantize their float input as they run.


PRESETS = {
    "int8": Preset("int8", "int8"),
    "int16x8": Preset("int16", "int8"),
    "uint8": Preset("uint8", "uint8"),
    "int16": Preset("int16", "int16"),
    "w4a8": Preset("int8", "int4"),
    "dynamic": Preset("float32", "int8", is_hybrid=True),
    "w8": Preset("float32", "int8"),
    "w4": Preset("float32", "int4"),
    "fp16": Preset("float32", "float16"),
}

if TYPE_CHECKING:
    SchemeName = str
else:
    SchemeName = Literal[tuple(PRESETS)]

Granularity = Literal["channel", "layer"]  # Per-channel and per-tensor.
GRANULARITIES = get_args(Granularity)
