"""What a file takes on its target, and how that stands against the limits on RAM and flash."""

from quantizer._graph import Model
from quantizer._notices import Notice
from quantizer._reporting.report import Estimates, Limit
from quantizer._runtime.footprint import Footprint, footprint, timed_on
from quantizer._targets import Target
from quantizer._text import parse_bytes
from quantizer._tuning.prices import Budget


def choose_budget(target: Target, max_ram: int | str | None, max_flash: int | str | None) -> Budget:
    """The profile sets whatever is None."""
    memory = target.memory
    capacity = memory.capacity if memory.is_limit else None
    ram, flash = (None, memory.flash or capacity) if memory.holds == "weights" else (capacity, memory.flash)
    return Budget(
        (int(ram) if ram else None) if max_ram is None else parse_bytes("--max-ram", max_ram),
        (int(flash) if flash else None) if max_flash is None else parse_bytes("--max-flash", max_flash),
    )


def estimates_of(prepared: Model, taken: Footprint, target: Target) -> Estimates:
    """The float model counts as it was simplified, so that only quantizing is credited."""
    before = footprint(prepared, 0, target)
    return Estimates(
        float_ram_bytes=before.ram,
        ram_bytes=taken.ram,
        float_milliseconds=before.milliseconds,
        milliseconds=taken.milliseconds,
        timed_on=timed_on(target),
        slow_layers=dict(taken.slow_layers - before.slow_layers),
    )


def limits_of(budget: Budget, taken: Footprint) -> list[Limit]:
    return [
        Limit(kind=kind, limit=limit, reached=reached, is_met=reached <= limit)
        for kind in ("ram", "flash")
        for limit, reached in [(getattr(budget, kind), getattr(taken, kind))]
        if limit
    ]


def missed_limits(limits: list[Limit], *, has_traded: bool, is_too_tight: bool) -> list[Notice]:
    hint = "only the default effort, with samples and a full-integer scheme, trades accuracy for memory"
    if has_traded:
        hint = "a smaller one would lose too much accuracy" if is_too_tight else "it cannot be made smaller"
    return [
        Notice("over-budget", f"the file does not fit: {each}; {hint}") for each in limits if not each.is_met
    ]
