"""The action that tries a model on a simulated target."""

import sys
from pathlib import Path

import click

from quantizer._cli import options
from quantizer._cli.output import say_aside, say_result
from quantizer._files import check_destination, write_atomically
from quantizer._text import counted

TARGETS = (
    "litert, micro, nnapi-27 to nnapi-31, edgetpu, ethos-u55, ethos-u65, ethos-u85, circle, or PROFILE.toml"
)


@options.action(
    click.option("--target", required=True, metavar="TARGET", help=f"{TARGETS}."),
    options.report,
    click.option("--require-full", is_flag=True, help="Exit with 1 if any operator falls back."),
    epilog="Example: quantize simulate model.int8.tflite --target ethos-u55 --report npu.html",
)
def command(model: Path, target: str, report: Path | None, require_full: bool, as_json: bool) -> None:
    """Show what of MODEL runs on an accelerator, why the rest does not, and estimates of time and memory."""
    from quantizer._api.model import open_model
    from quantizer._pipeline.simulate import simulate

    if report:
        check_destination(report, options.named_inputs(model, target=target))
    simulation = simulate(open_model(model), target)
    if report:
        write_atomically(report, simulation.to_html().encode())
    say_result(
        str(simulation) + (f"\nWrote {report}" if report else ""), simulation.to_dict(), as_json=as_json
    )
    for warning in simulation.warnings:
        say_aside(f"warning: {warning}")
    if require_full and simulation.fallbacks:
        say_aside(
            f"error: {simulation.target} does not take {counted(len(simulation.fallbacks), 'operator')}"
        )
        sys.exit(1)
