"""The summary of one quantization. schema/report.schema.json is generated from these classes."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import Any, Literal

from quantizer._text import counted, printable, shorten, size_text, table

_REPAIRS_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class FallbackOperator:
    """An operator that does not run in int8."""

    operator: str
    output: str
    type: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class OutputFidelity:
    """One output against the float model's. 200 dB means no difference."""

    name: str
    signature: str | None
    sqnr_db: float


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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return "\n".join([summary(self), *(f"warning: {printable(warning)}" for warning in self.warnings)])


def summary(report: Report) -> str:
    """Without the warnings, which the command sends to stderr."""
    share = report.quantized_bytes / report.float_bytes
    int16 = f"{report.int16_operators} in int16, " if report.int16_operators else ""
    ignored = f" ({counted(report.ignored_files, 'other file')} ignored)" if report.ignored_files else ""
    checked = counted(report.checked_samples, "calibration sample")
    more_repairs = len(report.repairs) - _REPAIRS_SHOWN
    sections = {
        "Calibration": [f"{counted(report.samples, 'sample')}{ignored}, {report.ranges} ranges"],
        "Normalization": report.normalization,
        "Size": [f"{size_text(report.float_bytes)} -> {size_text(report.quantized_bytes)} ({share:.0%})"],
        "Operators": [
            f"{report.int8_operators} in int8, {int16}{report.float_operators} in float",
            *_fallback_lines(report.fallbacks),
        ],
        "Repairs": report.repairs[:_REPAIRS_SHOWN]
        + [f"and {more_repairs} more (see --json)"] * (more_repairs > 0),
        "SQNR": [
            f"{output.sqnr_db:.1f} dB  {shorten(output.name)}  (on {checked})" for output in report.outputs
        ],
    }
    rows = [("" if at else title, line) for title, lines in sections.items() for at, line in enumerate(lines)]
    return printable("\n".join(table(rows)))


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
