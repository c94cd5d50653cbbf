"""The action that compares quantized models with their float model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quantizer._cli import options, worker_options
from quantizer._cli.output import GOAL_MISSED, say_aside, say_result
from quantizer._errors import DataError

if TYPE_CHECKING:
    from quantizer._reporting.comparison import Comparison


@options.action(
    click.argument("quantized", nargs=-1, required=True, type=options.PATH),
    click.option(
        "--data",
        type=options.PATH,
        required=True,
        metavar="DATA",
        help="Samples, with labels if there are any.",
    ),
    options.data,
    options.label_offset,
    options.task,
    options.where(None, "  [default: cpu, or litert for a language model]"),
    click.option("--layers/--no-layers", default=True, help="Find the layers where the loss arises."),
    options.report,
    worker_options.workers,
    click.option("--min-sqnr", type=float, metavar="DB", help="Exit with 3 if an output is below this."),
    click.option(
        "--max-drop",
        type=float,
        metavar="POINTS",
        help="Exit with 3 if top-1 or mAP50 drops by more, or perplexity rises by more percent.",
    ),
    epilog="Example: quantize compare model.tflite model.int8.tflite --data images/ --report report.html",
)
def command(
    model: Path,
    quantized: tuple[Path, ...],
    data: Path,
    report: Path | None,
    min_sqnr: float | None,
    max_drop: float | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Show what each QUANTIZED file lost against the float MODEL, where, and what to do about it."""
    from quantizer._api.comparison import compare

    comparison = compare(model, quantized, data, report=report, progress=True, **settings)
    misses = [f"goal missed: {miss}" for miss in _misses(comparison, min_sqnr, max_drop)]
    say_result(
        str(comparison) + (f"\nWrote {report}" if report else ""), comparison.to_dict(), as_json=as_json
    )
    for line in [*(f"warning: {warning}" for warning in comparison.warnings if as_json), *misses]:
        say_aside(line)
    if misses:
        sys.exit(GOAL_MISSED)


def _misses(comparison: Comparison, min_sqnr: float | None, max_drop: float | None) -> Iterator[str]:
    from quantizer._reporting.comparison import main_figure
    from quantizer._reporting.figures import drop_words

    for model in comparison.models:
        if min_sqnr is not None and not model.outputs:
            yield f"{model.name}: no output could be measured, since the float model gives no numbers"
        for output in model.outputs:
            if min_sqnr is not None and not (least := output.least_sqnr_db or 0) >= min_sqnr:
                part = "a slice of " * (least < output.sqnr_db)
                yield f"{model.name}: {part}{output.name} has {least:.1f} dB, below {min_sqnr:g}"
        if max_drop is not None:
            if model.drop is None or "labels-not-used" in comparison.warning_codes:
                fitting = "the model's task" if comparison.task else "the classes of the first output"
                causes = "".join(f". {warning}" for warning in comparison.warnings[:1] if comparison.task)
                raise DataError(f"--max-drop needs labels that fit {fitting}{causes}")
            if "float-model-looks-wrong" in comparison.warning_codes:
                yield f"{model.name}: the float model itself fails on this data, so a drop says nothing"
            elif not model.drop <= max_drop:
                drop = drop_words(main_figure(model), f"{model.drop:.2f}")
                yield f"{model.name}: {drop}, more than {max_drop:g}"
