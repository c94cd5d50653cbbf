"""The flags that say what kind of file to write."""

import click

from quantizer._cli import options
from quantizer._schemes import GRANULARITIES, PRESETS

_IO_TYPES = "float32 int8 uint8 int16"


def _choice(flag: str, values: str, description: str) -> options.Decorator:
    """The target sets the default."""
    return options.choice(flag, values, description, has_default=False)


planning = options.together(
    _choice(
        "--scheme",
        " ".join(PRESETS),
        "The last four need no data. [default: int8, or as the target needs]",
    ),
    click.option(
        "--target",
        metavar="TARGET",
        help="What will run the file: litert, micro, nnapi-27 to nnapi-31, edgetpu, ethos-u55, ethos-u65, "
        "ethos-u85, "
        "circle or PROFILE.toml. [default: litert, or circle if OUT or else MODEL is a Circle file]",
    ),
    _choice(
        "--io-type",
        _IO_TYPES,
        "The type of the inputs and outputs. [default: float32 for litert, else the scheme's]",
    ),
    _choice("--input-type", _IO_TYPES, "For the inputs alone."),
    _choice("--output-type", _IO_TYPES, "For the outputs alone."),
    _choice(
        "--granularity",
        " ".join(GRANULARITIES),
        "One weight scale for each of these. [default: the target's]",
    ),
    click.option("--block-size", type=int, metavar="N", help="For w4: one scale for every N weights."),
    _choice(
        "--fallback",
        "float int16 none",
        "The most that a sensitive or unsupported region may get. [default: float, or as the target needs]",
    ),
)
