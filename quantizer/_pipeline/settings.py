"""From the keywords of `quantize` to the planner's settings."""

import os
import tomllib
from pathlib import Path

from quantizer._errors import OptionError, check_choice
from quantizer._files import StrPath
from quantizer._numerics import DType
from quantizer._planning import FALLBACKS, GRANULARITIES, IO_TYPES, SCHEMES, Scheme, Settings
from quantizer._targets import Target, load_target
from quantizer._text import read_text

_BLOCK_MULTIPLE = 32  # XNNPACK takes no other blocks.


def default_target(format: str) -> str:
    return "circle" if format == "circle" else "litert"


def profile_files(target: object) -> list[Path]:
    """The user's profile and those that it extends, which no output may replace."""
    if not isinstance(target, str | os.PathLike) or not str(target).lower().endswith(".toml"):
        return []
    load_target(target)  # Refuses a broken chain.
    files = [Path(target)]
    while (parent := _extended_by(files[-1])).lower().endswith(".toml"):
        files.append(files[-1].parent / parent)
    return files


def _extended_by(profile: Path) -> str:
    table = tomllib.loads(read_text(profile, OptionError))
    return next((str(value) for key, value in table.items() if key.lower() == "extends"), "")


def choose_settings(
    *,
    model_format: str = "tflite",
    scheme: str | None = None,
    target: StrPath | Target | None = None,
    granularity: str | None = None,
    fallback: str | None = None,
    io_type: str | None = None,
    input_type: str | None = None,
    output_type: str | None = None,
    block_size: int | None = None,
) -> Settings:
    """The target sets whatever is None."""
    for option, value, choices in (
        ("scheme", scheme, SCHEMES),
        ("granularity", granularity, GRANULARITIES),
        ("fallback", fallback, FALLBACKS),
        ("io_type", io_type, IO_TYPES),
        ("input_type", input_type, IO_TYPES),
        ("output_type", output_type, IO_TYPES),
    ):
        if value is not None:
            check_choice(option, value, tuple(choices))
    is_default = not any((scheme, granularity, fallback, io_type, input_type, output_type))
    profile = load_target(default_target(model_format) if target is None else target)
    chosen = SCHEMES[scheme or profile.defaults.scheme]
    if chosen.name not in profile.schemes:
        is_implied = target is None and model_format == "circle"
        cause = ", since it has no kernels for int4 weights on int8 data" * (chosen.name == "w4a8")
        raise OptionError(
            f"{profile.name} cannot run the scheme {chosen.name}{cause}: it runs {', '.join(profile.schemes)}"
            + ". A Circle model stays Circle: for a TFLite file, give --target litert" * is_implied
        )
    _check_weights(chosen, profile, granularity, block_size)

    asked = [input_type or io_type, output_type or io_type]
    if chosen.needs_data:
        default = IO_TYPES.get(profile.defaults.io_type, chosen.activations)
        fallback = fallback or profile.defaults.fallback
    elif odd := next((each for each in (fallback, *asked) if each not in (None, "float", "float32")), None):
        raise OptionError(
            f"the scheme {chosen.name} computes in float, so its fallback and its inputs and outputs "
            f"cannot be {odd}"
        )
    else:
        default, fallback = DType.FLOAT32, "float"
    ends = [IO_TYPES[name] if name else default for name in asked]
    open_sides = tuple(side for side, name in zip(("input", "output"), asked, strict=True) if not name)
    return Settings(
        FALLBACKS[fallback],
        granularity,
        ends[0],
        ends[1],
        chosen,
        profile,
        block_size or 0,
        open_sides,
        is_default,
    )


def _check_weights(scheme: Scheme, target: Target, granularity: str | None, block_size: int | None) -> None:
    if granularity == "channel" and scheme.weights is DType.UINT8 and target.format == "tflite":
        raise OptionError("TFLite's uint8 weights are per-tensor, so the granularity cannot be channel")
    if block_size is None:
        return
    if scheme.name != "w4" or granularity == "layer":
        raise OptionError("a block size goes with the scheme w4, and not with the granularity layer")
    if not isinstance(block_size, int) or block_size <= 0 or block_size % _BLOCK_MULTIPLE:
        raise OptionError(
            f"the block size must be a positive multiple of {_BLOCK_MULTIPLE}, not {block_size!r}"
        )
