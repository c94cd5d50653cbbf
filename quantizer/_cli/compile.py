"""The action that turns a model into files for firmware."""

from pathlib import Path
from typing import Any

import click

from quantizer._cli import options
from quantizer._cli.output import say_result

CPUS = "cortex-m0plus cortex-m4 cortex-m7 cortex-m33 cortex-m55 cortex-m85 aarch64 x86-64"


@options.action(
    click.option("--cpu", type=click.Choice(CPUS.split()), metavar="CPU", help=f"{CPUS.replace(' ', ', ')}."),
    click.option(
        "-o", "--output", type=options.PATH, required=True, metavar="DIR", help="The folder to write."
    ),
    click.option(
        "--name", default="model", metavar="NAME", help="The start of each file, function and macro."
    ),
    options.choice(
        "--format", "object tflite-micro", "Machine code, or source for tflite-micro's interpreter."
    ),
    options.choice(
        "--float-abi",
        "hard soft",
        "That of your firmware.  [default: hard, if the core can have an FPU]",
        has_default=False,
    ),
    click.option(
        "--max-ram", metavar="SIZE", help="Such as 64KiB. Layers run in strips if that helps to fit."
    ),
    click.option("--max-flash", metavar="SIZE", help="For code and constants. Loops shrink to fit."),
    epilog="Example: quantize compile model.int8.tflite --cpu cortex-m4 -o firmware/model",
)
def command(model: Path, output: Path, as_json: bool, **settings: Any) -> None:
    """Compile MODEL into an object file with a C header and a self-test. No cross-compiler is needed."""
    from quantizer._api.firmware import compile

    firmware = compile(model, **settings)
    firmware.save(output)
    say_result(
        f"{firmware}\n\nWrote {', '.join(firmware.files)} in {output}", firmware.to_dict(), as_json=as_json
    )
