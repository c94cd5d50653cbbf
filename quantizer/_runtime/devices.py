"""Which backends each device tries, in order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeAlias

from quantizer._errors import ModelError, OptionError
from quantizer._files import StrPath
from quantizer._formats import Content
from quantizer._graph import EntryPoint, Model
from quantizer._passes import prepare_for_running
from quantizer._runtime.executor import Executor
from quantizer._runtime.litert import LiteRTBackend, LiteRTEngine
from quantizer._runtime.micro.loading import check_loadable
from quantizer._runtime.partition import Backend, Placement, Step
from quantizer._runtime.recurrent import MicroOnlyBackend, is_beyond_litert
from quantizer._runtime.reference import ReferenceBackend

if TYPE_CHECKING:
    from quantizer._runtime.accelerator import Device

DEVICES = ("cpu", "reference", "litert")
DeviceSource: TypeAlias = "StrPath | Device"


class Engine(Protocol):
    @property
    def placements(self) -> list[Placement]: ...

    def runner(self, entry: EntryPoint) -> Step: ...


def choose_device(device: DeviceSource) -> str | Device:
    """One of DEVICES, or else the simulator for a target's name or profile."""
    if device in DEVICES:
        return str(device)
    from quantizer._runtime.accelerator import Device
    from quantizer._targets import BUILT_IN, is_target, load_target

    if isinstance(device, Device):
        return device
    # "LiteRT" would pass as the target of that name, and then run in our own kernels.
    if not is_target(device) or str(device).strip().lower() in DEVICES:
        names = ", ".join(dict.fromkeys((*DEVICES, *BUILT_IN)))
        raise OptionError(f"device must be one of {names} or a .toml profile, not {device!r}")
    return Device(load_target(device))


def reference_backends(threads: int, *, forgetful: bool = False) -> list[Backend]:
    """The cpu device tries its generated kernels before these."""
    return [ReferenceBackend(forgetful=forgetful), LiteRTBackend(threads, exact=True, forgetful=forgetful)]


def open_engine(
    model: Model,
    content: Content,
    device: DeviceSource,
    threads: int,
    strict: bool,
    rounding: str | None = None,
    *,
    forgetful: bool = False,
    stands_in: bool = False,
) -> Engine:
    """Without `rounding`, a target follows its own, and the other devices LiteRT's reference kernels.

    With `forgetful`, fused recurrent operators start from zero on every run, unless the model streams.
    With `stands_in`, the litert device takes our kernels for the operators that only tflite-micro has.
    """
    device = choose_device(device)
    if device == "litert" and stands_in and any(map(is_beyond_litert, model.nodes())):
        return Executor(
            model, [MicroOnlyBackend(forgetful=forgetful), LiteRTBackend(threads, forgetful=forgetful)]
        )
    if device == "litert":
        return LiteRTEngine(model, content, threads, forgetful=forgetful)
    if not isinstance(device, str) and device.capabilities.memory.holds == "arena":
        check_loadable(model, device.capabilities)
    rounding = rounding or ("reference" if isinstance(device, str) else device.capabilities.rounding)
    for node in model.nodes():
        node.rounding = rounding
    prepare_for_running(model)
    backends = reference_backends(threads, forgetful=forgetful)
    if device != "reference":
        from quantizer._runtime.codegen import GeneratedBackend  # LLVM takes a while to load.

        backends.insert(0, GeneratedBackend(threads))
    engine: Engine
    if isinstance(device, str):
        engine = Executor(model, backends)
        placements = engine.placements
    else:
        from quantizer._runtime.accelerator import Delegation

        engine = delegation = Delegation(model, device, backends)
        placements = delegation.kernel_placements
    if strict:
        _refuse_litert(placements)
    return engine


def _refuse_litert(placements: list[Placement]) -> None:
    if handed_over := [placement for placement in placements if placement.backend == LiteRTBackend.name]:
        first, more = handed_over[0], len(handed_over) - 1
        raise ModelError(
            f"strict mode hands no operator to LiteRT, but {first.node} needs it: {first.reason}"
            + (f" (and so do {more} more)" if more else "")
        )
