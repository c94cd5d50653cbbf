"""The default action."""

import sys
from pathlib import Path
from typing import Any

import click

from quantizer._cli import options, planning_options, worker_options
from quantizer._cli.calibrate import stats_option
from quantizer._cli.output import GOAL_MISSED, say_aside, say_result
from quantizer._errors import AccuracyError
from quantizer._files import check_destination, format_named_by


@options.action(
    click.option(
        "--calib",
        type=options.PATH,
        metavar="DATA",
        help="Typical inputs: images, recordings, text, arrays or tables.",
    ),
    stats_option,
    click.option(
        "-o", "--output", type=options.PATH, metavar="OUT", help="[default: MODEL.SCHEME.tflite, or .circle]"
    ),
    click.option("--recipe", type=options.PATH, metavar="FILE.toml", help="Choices for single layers."),
    options.report,
    options.data,
    planning_options.planning,
    options.choice(
        "--effort", "default fast max", "fast leaves out the accuracy methods; max tries more of them."
    ),
    options.choice(
        "--ranges",
        "minmax percentile sample-percentile moving-average",
        "How ranges are chosen.  [default: minmax, then narrowed by the effort]",
        has_default=False,
    ),
    click.option(
        "--min-sqnr", type=float, metavar="DB", help="Raise layers until each output has this SQNR."
    ),
    click.option(
        "--max-drop",
        type=float,
        metavar="POINTS",
        help="Or until top-1 or mAP50 on --eval falls, or perplexity rises in percent, by no more.",
    ),
    click.option("--max-ram", metavar="BYTES", help="Trade accuracy until it runs in this, such as 64KiB."),
    click.option("--max-flash", metavar="BYTES", help="Or until the file is no larger."),
    click.option("--eval", type=options.PATH, metavar="DATA", help="The data to measure the goal on."),
    options.label_offset,
    options.task,
    click.option("--save-recipe", type=options.PATH, metavar="FILE.toml", help="Write the search's choices."),
    worker_options.workers,
    click.version_option(package_name="tflite-quantizer"),
    epilog="""\b
Examples:
  quantize --calib images/ model.tflite
  quantize --calib images/ --mean 127.5 --std 127.5 --io-type int8 model.tflite -o small.tflite
  quantize --calib images/ --max-drop 1 --eval labelled/ model.tflite
  quantize --calib images/ --target ethos-u55 model.tflite
  quantize --scheme w8 model.tflite

\b
Other actions, each with its own --help:
  quantize calibrate MODEL           save statistics for --stats
  quantize compare FLOAT QUANTIZED   what was lost, where, and what to do
  quantize inspect MODEL             layers, types, marks and broken rules
  quantize optimize MODEL -o OUT     the float graph passes alone
  quantize simulate MODEL --target T what an accelerator runs, how fast, and why not
  quantize compile MODEL --cpu CPU   an object file and a C header for firmware
  quantize convert MODEL -o OUT      .tflite to .circle, or back
  quantize run MODEL --data DATA     run a model on samples
  quantize bench MODEL               time a model""",
)
def command(model: Path, calib: Path | None, output: Path | None, as_json: bool, **settings: Any) -> None:
    """Quantize the float TFLite or Circle model MODEL."""
    from quantizer._api.model import Model, open_model
    from quantizer._api.quantization import quantize
    from quantizer._formats.bundles import bundle_to_write
    from quantizer._pipeline.recipes import Recipe
    from quantizer._pipeline.settings import default_target
    from quantizer._reporting.report import summary
    from quantizer._targets import load_target

    loaded = open_model(model)
    if settings["target"] is None and (named := format_named_by(output)):
        settings["target"] = default_target(named)
    target = load_target(settings["target"] or default_target(loaded.module.format))
    if output and (target.format, format_named_by(output)) == ("circle", "tflite"):
        raise click.UsageError(f"the target {target.name} gives a Circle file, so -o must not end in .tflite")
    inputs = options.named_inputs(model, calib, **settings)
    recipe = settings["recipe"] = Recipe(settings["recipe"])
    scheme = settings["scheme"] or recipe.scheme or target.defaults.scheme
    suffix = loaded.bundle.suffix if loaded.bundle and target.format == "tflite" else f".{target.format}"
    output = output or model.with_name(f"{model.stem}.{scheme}{suffix}")
    bundle_to_write(loaded.bundle, output, target.format)
    check_destination(output, inputs)  # Before the work, and not after it.
    written = [path.resolve() for path in (output, settings["report"], settings["save_recipe"]) if path]
    if len(set(written)) < len(written):
        raise click.UsageError("two of -o, --report and --save-recipe name the same file")
    try:
        result = quantize(Model(loaded), calib, progress=True, **settings)
    except AccuracyError as error:
        result = error.result
    result.save(output)

    report = result.report
    say_result(
        f"{summary(report)}\nWrote {output}", {**report.to_dict(), "file": str(output)}, as_json=as_json
    )
    if as_json:
        for normalization in report.normalization:
            say_aside(f"Normalization: {normalization}")
    for warning in report.warnings:
        say_aside(f"warning: {warning}")
    for problem in report.problems:
        say_aside(f"error: do not ship this file: {problem}")
    if report.problems or not all(each.is_met for each in (report.goal, *report.limits) if each):
        sys.exit(GOAL_MISSED)
