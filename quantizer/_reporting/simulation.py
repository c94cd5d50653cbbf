"""What a target would do with a model: where each operator runs and why, and estimates of time and memory."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any, Literal

from quantizer._text import counted, printable, shorten, size_text, table

_SLOWEST_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class SimulatedOperator:
    subgraph: int
    operator: str
    output: str
    placement: Literal["accelerator", "cpu"]
    partition: int | None
    """Its position under `partitions`."""
    stage: int
    """Within its subgraph, the turn in which it runs. The CPU and the accelerator take turns."""
    rule: str
    """The profile's key or condition that it breaks. Empty if it breaks none, like the next two."""
    reason: str
    remedy: str
    multiply_adds: int
    cycles: int
    """An estimate, in the accelerator's cycles wherever it runs."""
    bound: str
    """The accelerator's unit that sets its time: "array", "output", "weights" or "activations"."""


@dataclass(frozen=True, kw_only=True)
class SimulatedPartition:
    subgraph: int
    operators: int
    bytes_in: int
    bytes_out: int
    peak_bytes: int
    """An estimate of what it needs on the chip."""
    cycles: int
    """An estimate."""


@dataclass(frozen=True, kw_only=True)
class Simulation:
    """Cycles, times and peak memory are estimates from a model of the target, not measurements."""

    version: Literal[1] = 1
    model: str
    target: str
    has_accelerator: bool
    cycles: int
    """An estimate for the accelerator alone."""
    cpu_cycles: int
    """A rough estimate for the operators on the CPU, in the same clock."""
    milliseconds: float
    cpu_milliseconds: float
    peak_bytes: int
    """For tflite-micro, the size of the tensor arena."""
    helium_peak_bytes: int | None = None
    """The arena for CMSIS-NN on a core with Helium, if that is larger."""
    capacity_bytes: int | None
    estimates: tuple[str, ...] = ("cycles", "cpu_cycles", "milliseconds", "cpu_milliseconds", "peak_bytes")
    """The fields that are estimates, wherever they appear."""
    operators_to_register: list[str] = field(default_factory=list)
    """For tflite-micro, by their names in the schema."""
    resolver_calls: list[str] = field(default_factory=list)
    """The same, as methods of a MicroMutableOpResolver."""
    unverified: list[str]
    """The parts of the profile that were never checked against the target."""
    partitions: list[SimulatedPartition]
    operators: list[SimulatedOperator]
    warnings: list[str]

    @property
    def fallbacks(self) -> list[SimulatedOperator]:
        return [operator for operator in self.operators if operator.reason]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_html(self) -> str:
        from quantizer._reporting.html import template

        return template("simulation.html").render(simulation=self, shorten=shorten, size_text=size_text)

    def summary_rows(self) -> list[tuple[str, str]]:
        total, fallen = counted(len(self.operators), "operator"), len(self.fallbacks)
        if not self.has_accelerator:
            return [
                ("Target", f"{self.target}, which has no accelerator"),
                ("Operators", f"it cannot run {fallen} of {total}" if fallen else f"it runs all {total}"),
                *self._firmware_rows(),
            ]
        placed = sum(operator.placement == "accelerator" for operator in self.operators)
        capacity = f" of {size_text(self.capacity_bytes)}" if self.capacity_bytes else ""
        on_cpu = f"{self.cpu_cycles:,} cycles, {self.cpu_milliseconds:.3g} ms (rough estimate)"
        return [
            ("Target", self.target),
            (
                "Placement",
                f"{placed} of {total} on the accelerator, in {counted(len(self.partitions), 'partition')}",
            ),
            ("Accelerator", f"{self.cycles:,} cycles, {self.milliseconds:.3g} ms (estimate)"),
            *([("CPU fallbacks", on_cpu)] if fallen else []),
            ("On-chip memory", f"{size_text(self.peak_bytes)}{capacity} at the peak (estimate)"),
            *([("Not verified", ", ".join(self.unverified))] if self.unverified else []),
        ]

    def _firmware_rows(self) -> list[tuple[str, str]]:
        if not self.peak_bytes:
            return []
        capacity = f" of {self.capacity_bytes:,}" if self.capacity_bytes else ""
        helium = f"; {self.helium_peak_bytes:,} with CMSIS-NN on Helium" if self.helium_peak_bytes else ""
        return [
            ("Tensor arena", f"{self.peak_bytes:,}{capacity} bytes{helium}"),
            ("Resolver", f"MicroMutableOpResolver<{len(self.resolver_calls)}>"),
            *(("", f"  {call}") for call in self.resolver_calls),
        ]

    def partition_rows(self) -> list[tuple[str, ...]]:
        return [
            ("partition", "operators", "in", "out", "est. memory", "est. cycles"),
            *(
                (
                    str(at),
                    str(p.operators),
                    *map(size_text, (p.bytes_in, p.bytes_out, p.peak_bytes)),
                    f"{p.cycles:,}",
                )
                for at, p in enumerate(self.partitions)
            ),
        ]

    def runs(self) -> list[tuple[int | None, list[SimulatedOperator]]]:
        """Each partition, and with None the operators on the CPU between them, in the order of running."""
        ordered = sorted(self.operators, key=lambda each: (each.subgraph, each.stage))
        groups = groupby(ordered, lambda each: (each.subgraph, each.partition))
        return [(partition, list(operators)) for (_, partition), operators in groups]

    def fallback_lines(self) -> list[str]:
        """One for each rule, and kind of operator. What only follows from those comes last."""
        groups: dict[tuple[str, str], list[SimulatedOperator]] = defaultdict(list)
        for each in sorted(self.fallbacks, key=lambda each: each.rule.startswith("partitions")):
            groups["" if each.rule.startswith("partitions") else each.operator, each.rule].append(each)
        return [
            f"{shorten(first.operator)} '{shorten(first.output)}'{f' and {len(more)} more' * bool(more)}: "
            f"{first.reason}; {first.remedy}"
            for first, *more in groups.values()
        ]

    def __str__(self) -> str:
        lines = table(self.summary_rows())
        if self.partitions:
            placed = (each for each in self.operators if each.partition is not None)
            slowest = sorted(placed, key=lambda each: -each.cycles)[:_SLOWEST_SHOWN]
            rows = [(each.operator, shorten(each.output), f"{each.cycles:,}", each.bound) for each in slowest]
            header = ("slowest", "output", "est. cycles", "limited by")
            lines += ["", *table(self.partition_rows()), "", *table([header, *rows])]
        if self.fallbacks:
            title = "On the CPU" if self.has_accelerator else "Cannot run"
            lines += ["", title, *(f"  {line}" for line in self.fallback_lines())]
        return printable("\n".join(lines))
