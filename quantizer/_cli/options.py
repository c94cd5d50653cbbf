"""Arguments and flags that several actions share."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quantizer._task_names import HEADS, TASKS

if TYPE_CHECKING:
    from quantizer._data import DataOptions

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# Files are checked where they are opened, so that a missing one is a failure and not a usage error.
PATH = click.Path(path_type=Path, readable=False)


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def action(*options: Decorator, epilog: str) -> Callable[[Callable[..., Any]], click.Command]:
    """A command that takes a model, these options, and those that every command has."""
    decorate = together(
        click.argument("model", type=PATH),
        *options,
        click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout."),
        click.option("--debug", is_flag=True, expose_value=False, help="Show the traceback of an error."),
    )
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 100, "show_default": True}
    return lambda function: click.command(epilog=epilog, context_settings=settings, no_args_is_help=True)(
        decorate(function)
    )


def choice(flag: str, values: str, description: str, *, has_default: bool = True) -> Decorator:
    """The first of the values is the default."""
    names = values.split()
    return click.option(
        flag, type=click.Choice(names), default=names[0] if has_default else None, help=description
    )


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} is not a number, or a list of numbers with commas") from None


reading = together(
    click.option("--mean", type=_numbers, metavar="A[,B,C]", help="Subtract this from the raw values."),
    click.option("--std", type=_numbers, metavar="A[,B,C]", help="Then divide by this."),
    click.option(
        "--resize",
        type=click.Choice(["stretch", "crop", "letterbox", "none"]),
        help="How an image gets the input's size.  [default: stretch]",
    ),
    click.option("--bgr", is_flag=True, help="The model takes blue, green, red."),
    click.option("--preprocess", metavar="FILE.py:FUNCTION", help="Pass each sample through this function."),
    click.option(
        "--sample-rate",
        type=int,
        metavar="HZ",
        help="The model's rate, to which recordings are resampled.  [default: from its metadata]",
    ),
    click.option(
        "--columns",
        metavar="A,B,...",
        help="A table's input columns in order, by name or from 1, or a record's text fields.",
    ),
    click.option("--label-column", metavar="COLUMN", help="The column of a table that holds the labels."),
    click.option(
        "--white-level", type=float, metavar="N", help="The value of white in 16-bit, 32-bit or float images."
    ),
    click.option(
        "--tokenizer",
        metavar="NAME_OR_FILE",
        help="For text: a tokenizer.json, or a name on Hugging Face's hub.  [default: a bundle's own]",
    ),
    click.option(
        "--state",
        multiple=True,
        callback=lambda context, option, texts: texts or None,
        metavar="OUTPUT=INPUT",
        help="Feed this output back to this input. Repeatable, or none.  [default: worked out]",
    ),
)
data = together(
    click.option("--samples", type=click.IntRange(min=1), metavar="N", help="Use the first N samples only."),
    reading,
)


def take_data_options(settings: dict[str, Any]) -> "DataOptions":
    """Removes the flags of `data` from a command's settings."""
    from quantizer._data import DataOptions

    names = [field.name for field in fields(DataOptions) if field.name in settings]
    return DataOptions(**{name: settings.pop(name) for name in names})


def named_inputs(*paths: Path | None, **settings: Any) -> list[Path]:
    """The files that a command line names, so that an output among them is refused before the work."""
    from quantizer._data import script_files, tokenizer_files
    from quantizer._pipeline.settings import profile_files

    return [
        *filter(None, [*paths, settings.get("recipe"), settings.get("eval"), *settings.get("stats", ())]),
        *profile_files(settings.get("target") or settings.get("device")),
        *script_files(settings.get("preprocess")),
        *tokenizer_files(settings.get("tokenizer")),
    ]


def where(default: str | None = "cpu", remark: str = "") -> Decorator:
    devices = "cpu (generated kernels), reference (NumPy), litert (XNNPACK), or a target to simulate."
    return click.option("--device", default=default, metavar="DEVICE", help=devices + remark)


label_offset = click.option(
    "--label-offset", type=int, default=0, metavar="N", help="Add this to each label."
)
task = click.option(
    "--task",
    type=click.Choice([*TASKS, *HEADS]),
    metavar="TASK",
    help=f"What the model is for: {', '.join(TASKS)}, or a detector's head: {', '.join(HEADS)}.  "
    "[default: recognized]",
)
report = click.option("--report", type=PATH, metavar="FILE.html", help="Also write a page with every layer.")

device = together(
    where(),
    click.option(
        "--threads", type=click.IntRange(min=1), default=1, metavar="N", help="Threads for one inference."
    ),
    choice(
        "--rounding",
        "reference micro",
        "Follow LiteRT's reference kernels, or tflite-micro.  [default: reference, or the target's]",
        has_default=False,
    ),
    click.option("--strict", is_flag=True, help="Fail rather than hand an operator to LiteRT."),
    click.option("--signature", metavar="KEY", help="The signature to run.  [default: the first]"),
)

sample = together(
    click.option(
        "--data",
        type=PATH,
        metavar="DATA",
        help="Run on its first sample, as dynamic shapes need.  [default: random]",
    ),
    reading,
)
