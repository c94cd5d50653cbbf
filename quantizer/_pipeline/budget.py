"""What a file takes on its target, and how that stands against the limits on RAM and flash."""

from quantizer._errors import OptionError
from quantizer._graph import Model, entry_points
from quantizer._notices import Notice
from quantizer._reporting.report import Estimates, Limit
from quantizer._runtime.footprint import Footprint, footprint, timed_on
from quantizer._targets import Target
from quantizer._text import parse_bytes, shorten
from quantizer._tuning.prices import Budget


def choose_budget(
    model: Model, target: Target, max_ram: int | str | None, max_flash: int | str | None
) -> Budget:
    """The profile sets whatever is None."""
    if max_ram is not None and (names := list(_open_inputs(model))):
        raise OptionError(
            f"--max-ram needs inputs of fixed sizes, and {shorten(names[0])!r} can have any: "
            "export the model with the largest size that it will get"
        )
    memory = target.memory
    capacity = memory.capacity if memory.is_limit else None
    ram, flash = (None, memory.flash or capacity) if memory.holds == "weights" else (capacity, memory.flash)
    return Budget(
        (int(ram) if ram else None) if max_ram is None else parse_bytes("--max-ram", max_ram),
        (int(flash) if flash else None) if max_flash is None else parse_bytes("--max-flash", max_flash),
    )


def _open_inputs(model: Model) -> dict[str, list[int]]:
    """The stored shapes of those with an open size other than the batch. Converters store 1 for it."""
    ports = (port for entry in entry_points(model) for port in entry.inputs)
    return {port.name: list(port.tensor.shape) for port in ports if -1 in port.tensor.dimensions[1:]}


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
        assumed_shapes=_open_inputs(prepared),
    )


def limits_of(budget: Budget, taken: Footprint) -> list[Limit]:
    return [
        Limit(kind=kind, limit=limit, reached=reached, is_met=reached <= limit)
        for kind in ("ram", "flash")
        for limit, reached in [(getattr(budget, kind), getattr(taken, kind))]
        if limit
    ]


def missed_limits(
    limits: list[Limit], *, has_traded: bool, is_too_tight: bool, has_recipe: bool
) -> list[Notice]:
    hint = "only the default effort, with samples and a full-integer scheme, trades accuracy for memory"
    if has_traded and is_too_tight:
        hint = "a smaller one would lose too much accuracy"
    elif has_traded and has_recipe:
        hint = "it cannot be made smaller with the types that the recipe asks for"
    elif has_traded:  # int4 weights save flash, and can cost RAM.
        hint = "it cannot be made smaller" + " within the other limit" * any(each.is_met for each in limits)
    return [
        Notice("over-budget", f"the file does not fit: {each}; {hint}") for each in limits if not each.is_met
    ]
