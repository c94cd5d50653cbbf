"""The plan of one inference, step by step, and how long each step takes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from quantizer._graph import EntryPoint, Model, Node
from quantizer._numerics import Array
from quantizer._runtime.codegen import GeneratedBackend
from quantizer._runtime.codegen.peak import measure_peak
from quantizer._runtime.devices import reference_backends
from quantizer._runtime.executor import Executor
from quantizer._runtime.partition import Backend, Region, Step
from quantizer._runtime.schedule.lowering import origin_of

_REPEATS = 20


@dataclass(frozen=True)
class PlannedRegion:
    backend: str
    operators: list[str]
    output: str
    ended_because: str
    multiply_adds: int = 0
    milliseconds: float | None = None
    share_of_peak: float | None = None  # Of the measured peak of all threads, in percent.


@dataclass
class ExecutionPlan:
    instructions: str
    arena_bytes: int = 0
    live_peak_bytes: int = 0
    regions: list[PlannedRegion] = field(default_factory=list)


class _Recorder:
    """A backend that notes the first inputs of each region that runs on it."""

    def __init__(
        self, backend: Backend, calls: dict[int, tuple[Backend, Region, Step, Sequence[Array]]]
    ) -> None:
        self._backend, self._calls = backend, calls
        self.name, self.returns_copies, self.refusal = backend.name, backend.returns_copies, backend.refusal

    def compile(self, region: Region) -> Step:
        step = self._backend.compile(region)

        def recorded(inputs: Sequence[Array]) -> Sequence[Array]:
            self._calls.setdefault(id(region), (self._backend, region, step, inputs))
            return step(inputs)

        return recorded


def trace_plan(
    model: Model, entry: EntryPoint, inputs: Sequence[Array], threads: int, *, timed: bool
) -> ExecutionPlan:
    """Runs the model once, since regions are only planned when their shapes are known."""
    generated, calls = GeneratedBackend(threads), dict[int, tuple[Backend, Region, Step, Sequence[Array]]]()
    backends = [generated, *reference_backends(threads)]
    executor = Executor(model, [_Recorder(backend, calls) for backend in backends])
    executor.runner(entry)(inputs)
    reasons = {placement.node: placement.reason for placement in executor.placements}

    plan = ExecutionPlan(generated.isa.path)
    peak = cache(lambda dtype: threads * measure_peak(dtype, generated.isa))
    for backend, region, step, values in calls.values():
        if backend is generated and (program := generated.program(region, [value.shape for value in values])):
            plan.arena_bytes += program.schedule.arena.size
            plan.live_peak_bytes += program.schedule.arena.live_peak
            times = program.time_groups(values, _REPEATS) if timed else None
            for group in program.schedule.groups:
                # A hybrid layer's ENCODE is a region of its own, and is shown under that name.
                nodes = list(dict.fromkeys(n if n.op == "ENCODE" else origin_of(n) for n in group.nodes))
                count = group.multiplications(program.schedule.shapes)
                seconds, share = None if times is None else times.get(group, 0.0), None
                if seconds and count and group.head:
                    share = 100 * count / seconds / peak(group.head.input(0).dtype)
                plan.regions.append(_planned(backend, nodes, group.ended_because, count, seconds, share))
        else:
            seconds = min(_seconds(step, values) for _ in range(_REPEATS)) if timed else None
            plan.regions.append(_planned(backend, region.nodes, reasons[region.nodes[0]], 0, seconds, None))
    return plan


def _planned(
    backend: Backend, nodes: list[Node], reason: str, count: int, seconds: float | None, share: float | None
) -> PlannedRegion:
    milliseconds = None if seconds is None else 1e3 * seconds
    return PlannedRegion(
        backend.name, [node.op for node in nodes], nodes[-1].name, reason, count, milliseconds, share
    )


def _seconds(step: Step, inputs: Sequence[Array]) -> float:
    start = time.perf_counter()
    step(inputs)
    return time.perf_counter() - start
