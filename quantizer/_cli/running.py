"""The actions that execute a model."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quantizer._cli import options
from quantizer._cli.output import say_aside, say_result
from quantizer._files import check_destination, write_atomically
from quantizer._text import shorten, table

if TYPE_CHECKING:
    from quantizer._api.runtime import Runtime


@options.action(
    click.option(
        "--data",
        type=options.PATH,
        required=True,
        metavar="DATA",
        help="Images, recordings, text, arrays or tables.",
    ),
    click.option(
        "-o", "--output", type=options.PATH, metavar="OUT.npz", help="Save one array for each output."
    ),
    options.data,
    options.device,
    epilog="Example: quantize run model.int8.tflite --data images/ -o outputs.npz",
)
def run(
    model: Path, data: Path, output: Path | None, signature: str | None, as_json: bool, **settings: Any
) -> None:
    """Run MODEL on every sample of DATA."""
    from quantizer._api.model import Model, open_model
    from quantizer._api.runtime import Runtime
    from quantizer._pipeline.progress import showing_progress
    from quantizer._pipeline.run import as_npz, run_all
    from quantizer._pipeline.samples import open_samples
    from quantizer._reporting.report import reading_rows

    loaded, reading = open_model(model), options.take_data_options(settings)
    runtime = Runtime(Model(loaded), **settings, reset_sequences=True)
    entries = [runtime._entry(signature)]
    stream = open_samples(loaded.module, data, loaded.reading(reading), entries=entries, runs_model=False)
    if output:
        check_destination(output, options.named_inputs(model, *stream.files, **settings))
    with showing_progress(True):
        count, arrays = run_all(runtime.run, stream)
    if output:
        write_atomically(output, as_npz(arrays))

    rows = [("Samples", str(count)), *reading_rows(stream.preparation)]
    for name, array in arrays.items():
        style = ".4g" if array.dtype.kind == "f" else "d"
        values = (
            f", from {array.min():{style}} to {array.max():{style}}"
            if array.size and array.dtype.kind in "iuf"
            else ""
        )
        rows.append(("Output", f"{shorten(name)}  {array.dtype}{list(array.shape)}{values}"))
    fields = {
        "samples": count,
        "normalization": stream.preparation,
        "outputs": [
            {"name": name, "type": str(a.dtype), "shape": list(a.shape)} for name, a in arrays.items()
        ],
        "file": output and str(output),
    }
    lines = [*table([*rows, _kernel_row(runtime)]), *([f"Wrote {output}"] if output else [])]
    _finish(runtime, settings["device"], lines, fields, as_json)
    for warning in stream.warnings():
        say_aside(f"warning: {warning}")


@options.action(
    options.sample,
    options.device,
    click.option("--profile", is_flag=True, help="Also time each region, against the CPU's measured peak."),
    epilog="Example: quantize bench model.int8.tflite --threads 2 --profile",
)
def bench(
    model: Path, data: Path | None, signature: str | None, profile: bool, as_json: bool, **settings: Any
) -> None:
    """Time one inference of MODEL."""
    from quantizer._api.model import Model, open_model
    from quantizer._api.runtime import Runtime
    from quantizer._pipeline.run import sample_inputs, time_runs
    from quantizer._reporting.plan import plan_lines
    from quantizer._runtime import DEVICES

    if profile and settings["device"] != "cpu":
        raise click.UsageError("--profile is for the cpu device")
    loaded, reading = open_model(model), options.take_data_options(settings)
    runtime = Runtime(Model(loaded), **settings)
    inputs = sample_inputs(loaded, runtime._entry(signature), data, reading)
    timing = time_runs(runtime.run, inputs, signature)
    rows = [
        ("Latency", f"{timing.median_ms:.3f} ms median, {timing.best_ms:.3f} ms best of {timing.runs} runs"),
        ("First run", f"{timing.first_ms:.0f} ms, with compiling"),
        _kernel_row(runtime),
    ]
    lines, fields = table(rows), {**asdict(timing), "threads": settings["threads"]}
    if settings["device"] not in DEVICES:
        from quantizer._pipeline.simulate import simulate

        simulation = simulate(loaded, settings["device"])
        estimate = simulation.milliseconds + simulation.cpu_milliseconds
        if simulation.has_accelerator:
            lines += [
                f"These times are the simulator's. The estimate for {simulation.target} is {estimate:.3g} ms."
            ]
            fields |= {"estimated_ms": estimate}
    if profile:
        plan = runtime._plan(inputs, signature, timed=True)
        lines, fields = [*plan_lines(plan), "", *lines], {**fields, "plan": asdict(plan)}
    _finish(runtime, settings["device"], lines, fields, as_json)


def _kernel_row(runtime: Runtime) -> tuple[str, str]:
    counts = Counter(placement.backend for placement in runtime.placements)
    return "Operators", ", ".join(f"{count} {backend}" for backend, count in counts.items()) or "none"


def _finish(runtime: Runtime, device: str, lines: list[str], fields: dict[str, Any], as_json: bool) -> None:
    from quantizer._runtime import DEVICES

    placements = runtime.placements
    fields = {**fields, "device": device, "operators": list(map(asdict, placements))}
    say_result("\n".join(lines), fields, as_json=as_json)
    on_target = device not in DEVICES
    for (operator, backend, reason), count in Counter(
        (p.operator, p.backend, p.reason) for p in placements
    ).items():
        if backend == "litert" != device:
            say_aside(f"note: LiteRT ran {count} {operator}: {reason}")
        elif on_target and reason:
            say_aside(f"note: the CPU ran {count} {operator}: {reason}")
