"""The runtime's plan as a table."""

from itertools import groupby

from quantizer._runtime.profile import ExecutionPlan, PlannedRegion
from quantizer._text import counted, shorten, size_text, table


def plan_lines(plan: ExecutionPlan) -> list[str]:
    is_timed = any(region.milliseconds is not None for region in plan.regions)
    header = (
        ("ms", "of peak", "operators", "output") if is_timed else ("operators", "output", "ended because")
    )
    rows = [
        _timed_row(region) if is_timed else (*_names(region), region.ended_because) for region in plan.regions
    ]
    memory = (
        f"arena {size_text(plan.arena_bytes)} for a peak of {size_text(plan.live_peak_bytes)} of live tensors"
    )
    return [*table([header, *rows]), f"{counted(len(rows), 'region')}, {plan.instructions} code, {memory}"]


def _names(region: PlannedRegion) -> tuple[str, str]:
    runs = [(operator, len(list(run))) for operator, run in groupby(region.operators)]
    operators = " ".join(operator if count == 1 else f"{operator}*{count}" for operator, count in runs)
    prefix = "" if region.backend == "generated" else f"[{region.backend}] "
    return shorten(prefix + operators, 56), shorten(region.output, 20)


def _timed_row(region: PlannedRegion) -> tuple[str, ...]:
    share = "" if region.share_of_peak is None else f"{region.share_of_peak:3.0f}%"
    return f"{region.milliseconds:.3f}", share, *_names(region)
