"""From a model to the files that firmware is built from."""

from dataclasses import dataclass
from typing import Any

from quantizer._errors import ModelError
from quantizer._firmware.geometry import multiply_adds
from quantizer._firmware.golden import golden_run
from quantizer._firmware.isa import Isa, Unit
from quantizer._firmware.memory import Lifetimes
from quantizer._firmware.program import Program, compile_graph
from quantizer._firmware.sources import Port, render
from quantizer._graph import Model, entry_points
from quantizer._ops.control import variable_name
from quantizer._passes import prepare_for_running
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from quantizer._reporting.firmware import Firmware, FirmwareLayer
from quantizer._runtime.micro.loading import check_loadable
from quantizer._targets import load_target
from quantizer._text import shorten

_USUAL_CODE_BYTES = 20_000  # Beyond the file's size. More is not worth the speed that it buys.


@dataclass(frozen=True)
class Limits:
    ram: int | None
    flash: int | None


def compile_object(loaded: ModelFile, isa: Isa, name: str, limits: Limits) -> Firmware:
    model = loaded.module.copy()
    _check_one_entry(model)
    prepare_for_running(model)
    flash = limits.flash or len(loaded.content) + _USUAL_CODE_BYTES
    program = compile_graph(model.graphs[0], isa, name, limits.ram, flash)
    sizes = {"arena_bytes": program.layout.size, "stack_bytes": program.object.stack_bytes}
    abi = f" with the {'hard' if isa.has_hard_floats else 'soft'} float ABI" * isa.is_cortex_m
    files = _interface(loaded, name, purpose=isa.name + abi, **sizes) | {f"{name}.o": program.object.content}
    firmware = Firmware(
        name=name,
        format="object",
        cpu=isa.name,
        arena_bytes=program.layout.size,
        stack_bytes=program.object.stack_bytes,
        flash_bytes=program.object.flash_bytes,
        layers=_layers(program),
        files=files,
        _sources=loaded.sources,
    )
    return _within(limits, firmware)


def wrap_for_interpreter(loaded: ModelFile, isa: Isa | None, name: str, limits: Limits) -> Firmware:
    model, content = loaded.module, bytes(loaded.content)
    if model.format != "tflite":
        raise ModelError(
            "tflite-micro reads .tflite files, and this is not one: use `quantize convert` first"
        )
    _check_one_entry(model)
    check_loadable(model, load_target("micro"))
    for node in model.nodes():
        if node.op.startswith("CUSTOM"):
            raise ModelError(f"cannot compile {node}: the self-test cannot run a custom operator")
    simulation = simulate(loaded, "micro")
    may_have_helium = isa is None or isa.unit is Unit.HELIUM
    arena = (may_have_helium and simulation.helium_peak_bytes) or simulation.peak_bytes
    variables = {variable_name(node) for node in model.nodes() if node.op == "VAR_HANDLE"}
    files = _interface(
        loaded, name, purpose="tflite-micro", arena_bytes=arena, stack_bytes=None, data_bytes=len(content)
    )
    files |= render("model_data.c", name, content=content)
    files |= render("model_resolver.h", name, calls=simulation.resolver_calls)
    files |= render("model.cc", name, variables=len(variables))
    firmware = Firmware(
        name=name,
        format="tflite-micro",
        cpu=isa.name if isa else None,
        arena_bytes=arena,
        stack_bytes=None,
        flash_bytes=len(content),
        layers=[],
        files=files,
        _sources=loaded.sources,
    )
    return _within(limits, firmware)


def _check_one_entry(model: Model) -> None:
    entries = entry_points(model)
    if any(entry.graph is not model.graphs[0] for entry in entries):
        keys = ", ".join(repr(shorten(entry.key)) for entry in entries if entry.key)
        raise ModelError(f"cannot compile a model with several entry points ({keys}): export each on its own")


def _interface(loaded: ModelFile, name: str, **values: Any) -> dict[str, bytes]:
    """The header and the self-test."""
    golden, entry = golden_run(loaded.module, loaded.content), entry_points(loaded.module)[0]
    ports = {
        "inputs": [Port.of(port.name, port.tensor, port.tensor.shape) for port in entry.inputs],
        "outputs": [
            Port.of(port.name, port.tensor, value.shape)
            for port, value in zip(entry.outputs, golden.outputs, strict=True)
        ],
    }
    return render("model.h", name, **ports, **values) | render(
        "model_self_test.c", name, **ports, golden=golden
    )


def _layers(program: Program) -> list[FirmwareLayer]:
    lives = Lifetimes(program.listing, program.steps)
    return [
        FirmwareLayer(
            operators=[node.extras.get("origin", node).op for node in step.nodes],
            output=step.writes[-1].name,
            ram_bytes=lives.bytes_during(step, at, at),
            constant_bytes=step.constant_bytes,
            multiply_adds=sum(map(multiply_adds, step.nodes)),
        )
        for at, step in enumerate(program.steps)
        if step.phases
    ]


def _within(limits: Limits, firmware: Firmware) -> Firmware:
    if limits.ram is not None and firmware.ram_bytes > limits.ram:
        peak = max(firmware.layers, key=lambda layer: layer.ram_bytes, default=None)
        cause = (
            f", even in strips. It needs the most at {peak.operators[-1]} {shorten(peak.output)!r}"
            if peak
            else ". The object format needs less"
        )
        raise ModelError(
            f"the model needs {firmware.ram_bytes:,} bytes of RAM, over the limit of {limits.ram:,}{cause}"
        )
    if limits.flash is not None and firmware.flash_bytes > limits.flash:
        raise ModelError(
            f"the model needs {firmware.flash_bytes:,} bytes of flash, over the limit of {limits.flash:,}"
        )
    return firmware
