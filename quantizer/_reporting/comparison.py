"""The result of a comparison, and its view in a terminal. schema/comparison.schema.json describes it."""

import math
import textwrap
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any, Literal

from quantizer._evaluation.results import ErrorOverTime, Errors, ModelFigures, OutputErrors, QuantizedFigures
from quantizer._reporting.figures import FIGURE_TITLES, figure_text, margin_text
from quantizer._text import counted, printable, shorten, size_text, table

_COLUMNS = 100
_LAYERS_SHOWN = 5
_BARS, _LONGEST_BAR = 8, 60  # A mark for each dB.


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Quantized models against their float model. `str()` gives what the command prints."""

    version: Literal[1] = 1
    device: str
    samples: int
    normalization: list[str]
    warnings: list[str]
    float_model: ModelFigures
    models: list[QuantizedFigures]
    warning_codes: list[str] = field(default_factory=list)  # One for each warning.
    task: str | None = None  # None for a classifier, and for a model whose task is not known.
    truth: Literal["labels", "float"] | None = None  # What the figures of the task are measured against.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_html(self) -> str:
        """One page that needs no other file."""
        from quantizer._reporting.html import render

        return render(self)

    def __str__(self) -> str:
        lines = [line for warning in self.warnings for line in _wrapped(warning, "! ")]
        normalization = "; ".join(self.normalization)
        lines += _wrapped(
            f"{counted(self.samples, 'sample')} on {self.device}. Normalization: {normalization}"
        )
        lines += [*_wrapped(task_text(self)), "", *table(summary_rows(self, name_width=24))]
        for model in self.models:
            lines += [
                "",
                *([shorten(model.name, _COLUMNS)] if len(self.models) > 1 else []),
                *_wrapped(against_float_text(self, model)),
                *_details(model),
            ]
        return printable("\n".join(line[:_COLUMNS] for line in lines))


def _wrapped(text: str, bullet: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text), _COLUMNS, initial_indent=bullet, subsequent_indent=" " * len(bullet)
    )


def number(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}f}"


def drop_text(model: QuantizedFigures) -> str:
    if model.drop is None or model.drop_interval is None:
        return ""
    low, high = model.drop_interval
    amount = f"{model.drop:.1f}" if model.perplexity is None else f"{model.drop:+.1f}%"
    return f"{amount} ({low:.1f} to {high:.1f}{', noise' if low <= 0 <= high else ''})"


def main_figure(model: ModelFigures) -> str:
    """The name of the one that `drop` is in."""
    return next(name for name in FIGURE_TITLES if getattr(model, name, None) is not None)


def task_text(comparison: Comparison) -> str:
    if not comparison.task:
        return ""
    heads = [f" ({each.boxes.head})" for each in comparison.models[0].outputs if each.boxes]
    truth = "the labels" if comparison.truth == "labels" else "the float model's results, for want of labels"
    if comparison.task == "language":
        truth = "each next token of the data" if comparison.truth == "labels" else "the float model's results"
    return f"Task: {comparison.task}{''.join(heads[:1])}, against {truth}. ± gives a 95% interval."


def against_float_text(comparison: Comparison, model: QuantizedFigures) -> str:
    figures = ", ".join(
        f"{FIGURE_TITLES[name]} {figure_text(name, each.value, each.interval)}"
        for name, each in model.against_float.items()
    )
    is_in_table = comparison.truth != "labels" or comparison.task == "language"
    return f"Against the float model's results: {figures}" if figures and not is_in_table else ""


def summary_rows(comparison: Comparison, name_width: int) -> list[list[str]]:
    """With a header, and without the columns that no model has."""
    rows = []
    for model in (comparison.float_model, *comparison.models):
        # The float model is not in doubt where it is the truth.
        is_truth = model is comparison.float_model and comparison.truth == "float"
        cells = {
            name: figure_text(
                name, getattr(model, name, None), None if is_truth else model.intervals.get(name)
            )
            for name in FIGURE_TITLES
        }
        drop = drop_text(model) if isinstance(model, QuantizedFigures) else ""
        against = cells.pop("agreement"), cells.pop("kl"), drop
        metric = "" if model.metric is None else f"{model.metric:.4g}"
        figures = size_text(model.bytes), f"{model.latency_ms:.3g}", *cells.values(), metric
        rows.append([shorten(model.name, name_width), *figures, *against])
    titles = list(FIGURE_TITLES.values())[:-2]
    change = "drop (95%)" if comparison.float_model.perplexity is None else "rise (95%)"
    return _filled(["model", "size", "ms", *titles, "metric", "agrees", "KL", change], rows)


def output_rows(model: QuantizedFigures, name_width: int) -> list[list[str]]:
    """With a header, and without the columns that no output has."""
    rows = []
    for output in model.outputs:
        name = shorten(output.name, name_width) if not output.in_front_of else _inner_name(output, name_width)
        choices = number(output.agreement), "" if output.kl is None else f"{output.kl:.2g}"
        sqnr, *errors = _error_cells(output)
        sqnr += margin_text(output.sqnr_db, output.sqnr_interval)
        rows.append([name, sqnr, *errors, number(output.worst_sqnr_db), *choices])
        rows += [
            [f"  {part.start}:{part.stop} on axis {part.axis}", *_error_cells(part), "", "", ""]
            for part in output.weak_slices
        ]
    return _filled(["output", "SQNR dB", "cosine", "mean error", "largest", "worst dB", "agrees", "KL"], rows)


def _inner_name(output: OutputErrors, width: int) -> str:
    return f"{shorten(output.name, width // 2)} -> {shorten(output.in_front_of or '', width // 2 - 4)}"


def _error_cells(errors: Errors) -> list[str]:
    return [
        number(errors.sqnr_db),
        number(errors.cosine, 4),
        f"{errors.mean_error:.3g}",
        f"{errors.max_error:.3g}",
    ]


def _filled(header: list[str], rows: list[list[str]]) -> list[list[str]]:
    filled = [at for at in range(len(header)) if any(row[at] for row in rows)]
    return [[row[at] for at in filled] for row in (header, *rows)]


def _plot(curve: ErrorOverTime) -> list[str]:
    """Each bar is the median of some points."""
    size = math.ceil(len(curve.steps) / _BARS)
    bars = [
        (curve.steps[at], median(curve.sqnr_db[at : at + size])) for at in range(0, len(curve.steps), size)
    ]
    rows = [[f"from step {step}", number(db), "#" * round(min(db, _LONGEST_BAR))] for step, db in bars]
    return ["", f"SQNR in dB of {shorten(curve.name)} over time, with the model's own state", *table(rows)]


def effect_text(model: QuantizedFigures) -> str:
    """What the effect of a layer is measured in."""
    return "the output's SQNR in dB" if model.kl is None else "the KL divergence, in dB below 1,"


def _details(model: QuantizedFigures) -> list[str]:
    lines = table(output_rows(model, name_width=28))
    lines += [line for curve in model.over_time for line in _plot(curve)]
    if ranked := [layer for layer in model.layers if layer.effect_db is not None][:_LAYERS_SHOWN]:
        header = ["#", "operator", "layer", "effect", "weights", "activ.", "own", "clipped", "levels"]
        rows = [
            [str(layer.depth), shorten(layer.operator, 17), shorten(layer.float_name, 26)]
            + [
                number(each)
                for each in (
                    layer.effect_db,
                    layer.weights_effect_db,
                    layer.activation_effect_db,
                    layer.own_sqnr_db,
                )
            ]
            + [
                number(layer.clipped) + "%" * (layer.clipped is not None),
                number(layer.codes_used, 0) + "%" * (layer.clipped is not None),
            ]
            for layer in ranked
        ]
        samples = counted(model.layer_samples, "sample")
        title = f"Layers, by {effect_text(model)} if they alone are quantized (on {samples})"
        lines += ["", title, *table([header, *rows])]
    if model.unmatched:
        names = ", ".join(shorten(name, 24) for name in model.unmatched[:3])
        lines += _wrapped(f"Unmatched: {counted(len(model.unmatched), 'tensor')}, such as {names}")
    return (
        lines
        + [""] * bool(model.advice)
        + [line for advice in model.advice for line in _wrapped(advice, "- ")]
    )
