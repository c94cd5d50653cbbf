"""The action that saves statistics, and the flags that it shares with the default action."""

from pathlib import Path
from typing import Any

import click

from quantizer._cli import options, worker_options
from quantizer._cli.output import say_aside, say_result
from quantizer._files import check_destination
from quantizer._text import counted, size_text

stats_option = click.option(
    "--stats",
    type=options.PATH,
    multiple=True,
    metavar="FILE",
    help="Statistics from `quantize calibrate`. Several are merged, with --calib too.",
)


@options.action(
    click.option("--calib", type=options.PATH, metavar="DATA", help="Typical inputs."),
    click.option("-o", "--output", type=options.PATH, metavar="STATS", help="[default: MODEL.stats]"),
    stats_option,
    click.option(
        "--keep",
        type=click.IntRange(min=0),
        default=128,
        metavar="N",
        help="Samples to copy into STATS. 0 leaves them out, and --effort max uses 512.",
    ),
    click.option(
        "--target", metavar="TARGET", help="Measure for this target or profile.  [default: built-in ones]"
    ),
    options.data,
    worker_options.workers,
    epilog="""\b
Examples:
  quantize calibrate model.tflite --calib images/ -o model.stats
  quantize model.tflite --stats model.stats --ranges percentile""",
)
def command(model: Path, calib: Path | None, output: Path | None, as_json: bool, **settings: Any) -> None:
    """Run the float MODEL on samples once, and save statistics for --stats to use in their place.

    STATS also holds some of the samples themselves, which the accuracy methods and the check of the
    result need. Whoever gets the file can read them, unless you give --keep 0.
    """
    from quantizer._api.statistics import calibrate
    from quantizer._reporting.report import reading_rows

    output = output or model.with_name(f"{model.stem}.stats")
    check_destination(output, options.named_inputs(model, calib, **settings))
    statistics = calibrate(model, calib, progress=True, **settings)
    statistics.save(output)

    size, kept = output.stat().st_size, statistics.kept_samples
    held = f"a copy of {counted(kept, 'sample')}" if kept else "no samples, so no accuracy method can run"
    lines = [
        f"Calibration    {counted(statistics.samples, 'sample')}",
        *(f"{title:15}{line}" for title, line in reading_rows(statistics.normalization)),
        f"Wrote {output} ({size_text(size)}). It holds {held}.",
    ]
    fields = {
        "version": 1,
        "samples": statistics.samples,
        "kept_samples": kept,
        "normalization": statistics.normalization,
        "warnings": statistics.warnings,
        "bytes": size,
        "file": str(output),
    }
    say_result("\n".join(lines), fields, as_json=as_json)
    for warning in statistics.warnings:
        say_aside(f"warning: {warning}")
