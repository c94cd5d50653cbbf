"""The summary of one quantization. schema/report.schema.json is generated from these classes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from quantizer._evaluation.results import JudgedOutput
from quantizer._reporting.figures import FIGURE_TITLES, margin_text
from quantizer._text import counted, printable, shorten, size_text, table

_REPAIRS_SHOWN = _STATES_SHOWN = 8
_STATE = "state: "  # Starts the remark on how the data was read.


@dataclass(frozen=True, kw_only=True)
class FallbackOperator:
    """An operator that does not run in the scheme's type."""

    operator: str
    output: str
    type: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class OutputFidelity(JudgedOutput):
    """One output, or the tensor in front of a selection, against the float model's. 200 dB is exact."""

    unusual_sqnr_db: float | None = None  # On the samples that are unlike most others, if there are any.


@dataclass(frozen=True, kw_only=True)
class SkippedLayer:
    """A layer that an accuracy method is meant for, but left alone."""

    operator: str
    output: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class MethodGain:
    """What an accuracy method added to those before it, on held-out samples."""

    name: str
    gain_db: float | None  # None only in stored reports, for a method that gave no valid model.
    is_kept: bool
    skipped: list[SkippedLayer] = field(default_factory=list)
    objection: str | None = None  # Why it was left out although it gained.


@dataclass(frozen=True, kw_only=True)
class Goal:
    """In dB for the worst output, or in points of top-1, of a task's figure or of the caller's metric."""

    kind: Literal["min_sqnr", "max_drop"]
    limit: float
    reached: float
    is_met: bool
    samples: int
    metric: str | None = None  # The figure of a task that dropped, such as map50.
    interval: tuple[float, float] | None = None  # Of that drop, at 95%.

    def __str__(self) -> str:
        drop = f"{self.reached:g}{margin_text(self.reached, self.interval)}"
        if self.metric == "perplexity":
            checked = counted(self.samples, "sample")
            return f"a rise of {drop}% in perplexity, for at most {self.limit:g}% (on {checked})"
        drop += f" in {FIGURE_TITLES[self.metric]}" if self.metric else ""
        wanted = (
            f"{self.reached:g} dB, for at least"
            if self.kind == "min_sqnr"
            else f"a drop of {drop}, for at most"
        )
        return f"{wanted} {self.limit:g} (on {counted(self.samples, 'sample')})"


@dataclass(frozen=True, kw_only=True)
class StateEncoding:
    """A state in one signature, which may only write it or only read it. All its ends have this encoding."""

    signature: str | None
    output: str | None
    input: str | None
    output_position: int | None  # Among those of the subgraph, by which tflite-micro goes.
    input_position: int | None
    type: str
    scale: float | None
    zero_point: int | None

    def __str__(self) -> str:
        ends = " -> ".join(shorten(name) for name in (self.output, self.input) if name)
        return f"{ends}: {self.type}" + f", scale {self.scale or 0:.4g}, zero point {self.zero_point}" * bool(
            self.scale
        )


@dataclass(frozen=True, kw_only=True)
class Limit:
    """In bytes."""

    kind: Literal["ram", "flash"]
    limit: int
    reached: int
    is_met: bool

    def __str__(self) -> str:
        memory = "RAM" if self.kind == "ram" else "flash"
        return f"{self.reached:,} bytes of {memory}, for at most {self.limit:,}"


@dataclass(frozen=True, kw_only=True)
class Estimates:
    """Worked out from the graph and the target's profile, for the shapes that the file stores."""

    float_ram_bytes: int  # tflite-micro's arena, or else the activations that are alive together.
    ram_bytes: int
    float_milliseconds: float | None  # None where the profile has no rates.
    milliseconds: float | None
    timed_on: str
    slow_layers: dict[str, int]  # Those that XNNPACK takes in float and not in this form, by operator.
    assumed_shapes: dict[str, list[int]]  # Of the inputs with open sizes, by name.


@dataclass(frozen=True, kw_only=True)
class Report:
    """What quantizing did. `str()` gives the summary that the command prints."""

    version: Literal[1] = 1
    scheme: str
    ranges: str
    samples: int
    ignored_files: int
    normalization: list[str]
    float_bytes: int
    quantized_bytes: int
    int8_operators: int
    int16_operators: int
    float_operators: int
    fallbacks: list[FallbackOperator]
    checked_samples: int
    outputs: list[OutputFidelity]
    repairs: list[str]
    warnings: list[str]
    effort: str = "fast"
    uint8_operators: int = 0
    compressed_weights: dict[str, int] = field(default_factory=dict)  # Of float operators, by type.
    methods: list[MethodGain] = field(default_factory=list)
    goal: Goal | None = None
    limits: list[Limit] = field(default_factory=list)
    estimates: Estimates | None = None  # None only in stored reports.
    warning_codes: list[str] = field(default_factory=list)  # One for each warning. They never change.
    is_conclusive: bool = True  # Whether enough samples were held out for `outputs` to mean something.
    problems: list[str] = field(default_factory=list)  # Why the default goal was missed, and what would help.
    states: list[StateEncoding] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        notes = [
            *(f"warning: {each}" for each in self.warnings),
            *(f"error: {each}" for each in self.problems),
        ]
        return printable("\n".join([summary(self), *notes]))


def summary(report: Report) -> str:
    """Without the warnings, which the command sends to stderr."""
    share = report.quantized_bytes / report.float_bytes
    ignored = f" ({counted(report.ignored_files, 'other file')} ignored)" if report.ignored_files else ""
    calibration = f"{counted(report.samples, 'sample')}{ignored}"
    more_repairs = len(report.repairs) - _REPAIRS_SHOWN
    sections = {
        "Calibration": [calibration + f", {report.ranges} ranges" * bool(_integer_operators(report))]
        * bool(report.samples),
        "Normalization": [line for line in report.normalization if not line.startswith(_STATE)],
        "State": _state_lines(report),
        "Size": [f"{size_text(report.float_bytes)} -> {size_text(report.quantized_bytes)} ({share:.0%})"],
        **(_estimate_sections(report.estimates) if report.estimates else {}),
        "Operators": [
            ", ".join([*_integer_operators(report), f"{report.float_operators} in float"]),
            *_fallback_lines(report.fallbacks),
        ],
        "Weights": [
            f"{counted(count, 'tensor')} in {dtype}" for dtype, count in report.compressed_weights.items()
        ],
        "Methods": [line for method in report.methods for line in _method_lines(method)],
        "Repairs": report.repairs[:_REPAIRS_SHOWN]
        + [f"and {more_repairs} more (see --json)"] * (more_repairs > 0),
        "SQNR": list(_output_lines(report)),
        "Boxes": _box_lines(report),
        "Perplexity": _perplexity_lines(report),
        "Goal": [f"{'met' if report.goal.is_met else 'NOT MET'}: {report.goal}"] if report.goal else [],
        "Limits": [f"{'met' if each.is_met else 'NOT MET'}: {each}" for each in report.limits],
    }
    rows = [("" if at else title, line) for title, lines in sections.items() for at, line in enumerate(lines)]
    return printable("\n".join(table(rows)))


def reading_rows(normalization: list[str]) -> list[tuple[str, str]]:
    """How the data was read, each line with its title."""
    return [
        ("State", line.removeprefix(_STATE)) if line.startswith(_STATE) else ("Normalization", line)
        for line in normalization
    ]


def _state_lines(report: Report) -> list[str]:
    remarks = [line.removeprefix(_STATE) for line in report.normalization if line.startswith(_STATE)]
    states = list(dict.fromkeys(str(each) for each in report.states if each.scale or not remarks))
    more = len(states) - _STATES_SHOWN
    return remarks + states[:_STATES_SHOWN] + [f"and {more} more (see --json)"] * (more > 0)


def _estimate_sections(estimates: Estimates) -> dict[str, list[str]]:
    before, after, lines = estimates.float_milliseconds, estimates.milliseconds, []
    shapes = ", ".join(f"{shorten(name)} {shape}" for name, shape in estimates.assumed_shapes.items())
    caveat = [f"RAM and time grow with the input. These are for {shapes}"] * bool(shapes)
    if before and after:
        times = " -> ".join(f"{float(f'{each:.2g}'):g} ms" for each in (before, after))
        lines.append(f"{times} ({after / before:.2g}x, estimated for {estimates.timed_on})")
    if slow := ", ".join(f"{count} {op}" for op, count in estimates.slow_layers.items()):
        lines.append(f"XNNPACK has no fast kernel for {slow} in this form")
    return {
        "RAM": [f"{size_text(estimates.float_ram_bytes)} -> {size_text(estimates.ram_bytes)}", *caveat],
        "Time": lines,
    }


def _output_lines(report: Report) -> Iterator[str]:
    if not report.is_conclusive:
        yield from ["too few samples to tell"] * bool(report.samples)
        return
    for output in report.outputs:
        place = f" in front of {output.in_front_of}" if output.in_front_of else ""
        checked = counted(report.checked_samples, "held-out sample")
        yield f"{output.sqnr_db:.1f} dB  {shorten(output.name)}{place}  (on {checked})"
        details = [f"agreement {output.agreement:.0f}%, KL {output.kl:.2g}"] if output.kl is not None else []
        if output.least_sqnr_db is not None and output.least_sqnr_db < output.sqnr_db:
            details.append(f"weakest slice {output.least_sqnr_db:.1f} dB")
        if output.worst_sample:
            details.append(f"worst {output.worst_sqnr_db:.1f} dB on {shorten(output.worst_sample)}")
        yield from [f"  {', '.join(details)}"] * bool(details)
        if output.unusual_sqnr_db is not None:
            yield f"{output.unusual_sqnr_db:.1f} dB  on the unusual samples"


def _box_lines(report: Report) -> list[str]:
    boxes = next((output.boxes for output in report.outputs if output.boxes), None)
    if boxes is None or not report.is_conclusive:
        return []
    truth = f"the float model's {boxes.float_boxes} boxes"
    map50 = f"{boxes.map50:.1f}{margin_text(boxes.map50, boxes.map50_interval)}"
    return [f"mAP50 {map50} on {truth}, {boxes.sqnr_db:.1f} dB  (read as {boxes.head})"]


def _perplexity_lines(report: Report) -> list[str]:
    return [
        f"{tokens.float_perplexity:.1f} -> {tokens.perplexity:.1f}, "
        f"{tokens.rise:+.1f}%{margin_text(tokens.rise, tokens.rise_interval)}  "
        f"(on {counted(tokens.count, 'held-out token')})"
        for output in report.outputs
        if (tokens := output.tokens) and report.is_conclusive
    ]


def _integer_operators(report: Report) -> list[str]:
    counts = {"int8": report.int8_operators, "uint8": report.uint8_operators, "int16": report.int16_operators}
    return [f"{count} in {dtype}" for dtype, count in counts.items() if count]


def _method_lines(method: MethodGain) -> Iterator[str]:
    left_out = f"  (left out: {method.objection})" if method.objection else "  (left out)"
    yield f"{method.gain_db or 0:+5.1f} dB  {method.name}" + left_out * (not method.is_kept)
    for reason, count in Counter(layer.reason for layer in method.skipped).items():
        first = next(layer for layer in method.skipped if layer.reason == reason)
        others = f" and {count - 1} more" * (count > 1)
        yield f"{'':10}skipped {first.operator} '{shorten(first.output)}'{others}: {reason}"


def _fallback_lines(fallbacks: list[FallbackOperator]) -> list[str]:
    groups = defaultdict(list)
    for fallback in fallbacks:
        groups[fallback.type, fallback.reason].append(fallback)
    lines = []
    for (dtype, reason), group in groups.items():
        counts = Counter(fallback.operator for fallback in group)
        operators = ", ".join(f"{count} {operator}" for operator, count in counts.items())
        if len(group) == 1:
            operators = f"{group[0].operator} {shorten(group[0].output)}".strip()
        lines.append(f"{dtype}: {operators} ({reason})")
    return lines
