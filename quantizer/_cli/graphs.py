"""The actions that need no data."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from quantizer._cli import options
from quantizer._cli.output import say_aside, say_result
from quantizer._errors import QuantizerError
from quantizer._files import check_destination, format_named_by, write_atomically
from quantizer._text import size_text, table


@options.action(
    click.option(
        "-o",
        "--output",
        type=options.PATH,
        metavar="OUT",
        help="[default: MODEL.optimized.tflite, or .circle]",
    ),
    click.option(
        "--split-outputs",
        "splits",
        is_flag=True,
        help="Return a YOLO's boxes and scores apart, so that integer outputs get a scale for each.",
    ),
    epilog="Example: quantize optimize model.tflite -o lean.tflite",
)
def optimize(model: Path, output: Path | None, splits: bool, as_json: bool) -> None:
    """Simplify the graph of MODEL without quantizing it. Compressed weights stay compressed."""
    from quantizer._api.model import open_model
    from quantizer._formats import write_model
    from quantizer._formats.bundles import as_file
    from quantizer._pipeline.loading import ModelFile
    from quantizer._pipeline.optimize import optimize_model, split_outputs

    before = open_model(model)
    suffix = before.bundle.suffix if before.bundle else f".{before.module.format}"
    output = output or model.with_name(f"{model.stem}.optimized{suffix}")
    check_destination(output, [model])
    after = optimize_model(before)
    after, parts = split_outputs(after) if splits else (after, [])
    if (wanted := format_named_by(output)) not in (None, after.module.format):
        after = ModelFile(write_model(after.module, wanted))
    write_atomically(output, as_file(after.content, before.bundle, output), [model])

    old, new = (Counter(node.op for node in each.module.nodes()) for each in (before, after))
    rows = [
        ("Size", f"{size_text(len(before.content))} -> {size_text(len(after.content))}"),
        ("Operators", f"{old.total()} -> {new.total()}"),
        *((f"  {op}", f"{old[op]} -> {new[op]}") for op in old | new if old[op] != new[op]),
        *(("Output", part) for part in parts),
    ]
    fields = {
        "file": str(output),
        "before": {"bytes": len(before.content), "operators": dict(old)},
        "after": {"bytes": len(after.content), "operators": dict(new)},
    }
    say_result("\n".join([*table(rows), f"Wrote {output}"]), fields, as_json=as_json)


@options.action(
    click.option(
        "-o", "--output", type=options.PATH, metavar="OUT", help="[default: MODEL with the other extension]"
    ),
    epilog="Example: quantize convert model.tflite -o model.circle",
)
def convert(model: Path, output: Path | None, as_json: bool) -> None:
    """Write the TFLite file MODEL as Circle, or the Circle file MODEL as TFLite."""
    from quantizer._api.model import open_model
    from quantizer._formats import conversion_warnings, convert_model, write_model

    module = open_model(model).module.copy()
    wanted = format_named_by(output) or ("circle" if module.format == "tflite" else "tflite")
    if output is None and format_named_by(model) == wanted:
        raise QuantizerError(f"{model} is a {module.format} file despite its name: name the result with -o")
    output = output or model.with_suffix(f".{wanted}")
    check_destination(output, [model])
    warnings = conversion_warnings(module, wanted)
    changes = convert_model(module, wanted)
    content = write_model(module)
    write_atomically(output, content, [model])
    fields = {"file": str(output), "format": wanted, "bytes": len(content), "changes": changes}
    say_result("\n".join([*changes, f"Wrote {output}"]), {**fields, "warnings": warnings}, as_json=as_json)
    for warning in warnings:
        say_aside(f"warning: {warning}")


@options.action(
    click.option("--target", metavar="TARGET", help="Also check the rules of this target or PROFILE.toml."),
    click.option("--plan", is_flag=True, help="Show the runtime's fused regions, and why each ended."),
    options.sample,
    epilog="Example: quantize inspect model.int8.tflite",
)
def inspect(
    model: Path, target: str | None, plan: bool, data: Path | None, as_json: bool, **settings: Any
) -> None:
    """Show each layer of MODEL with its type, size, parameters and marks, and any broken rule."""
    from quantizer._api.model import open_model
    from quantizer._reporting import inspect_model

    loaded = open_model(model)
    breaches = []
    if target:
        from quantizer._pipeline.simulate import fallbacks_of

        breaches = fallbacks_of(loaded.module, target)
    inspection = inspect_model(loaded.module, len(loaded.content), breaches)
    if not plan:
        say_result(str(inspection), inspection.to_dict(), as_json=as_json)
        return
    from quantizer._api.model import Model
    from quantizer._api.runtime import Runtime
    from quantizer._pipeline.run import sample_inputs
    from quantizer._reporting.plan import plan_lines

    runtime = Runtime(Model(loaded))
    inputs = sample_inputs(loaded, runtime._entry(None), data, options.take_data_options(settings))
    traced = runtime._plan(inputs, None, timed=False)
    say_result(
        "\n".join(plan_lines(traced)), {**inspection.to_dict(), "plan": asdict(traced)}, as_json=as_json
    )
