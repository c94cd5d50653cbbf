"""Compiling a model for a device."""

from quantizer._api.model import ModelSource, open_model
from quantizer._errors import OptionError, check_choice
from quantizer._firmware.isa import CPUS, isa_for
from quantizer._firmware.sources import check_name
from quantizer._pipeline.compile import Limits, compile_object, wrap_for_interpreter
from quantizer._reporting.firmware import Firmware
from quantizer._text import parse_bytes


def compile(
    model: ModelSource,
    cpu: str | None = None,
    *,
    name: str = "model",
    format: str = "object",
    float_abi: str | None = None,
    max_ram: int | str | None = None,
    max_flash: int | str | None = None,
) -> Firmware:
    """Compile a model into an object file, a C header and a self-test. `Firmware.save` writes them.

    `name` starts every file, function and macro. `float_abi` is "hard" or "soft". The limits are bytes, or
    text such as "64KiB"; layers run in strips if `max_ram` needs it, and a model that does not fit raises
    ModelError. With `format="tflite-micro"` the result is source code for that interpreter, and `cpu` is
    optional.
    """
    check_choice("format", format, ("object", "tflite-micro"))
    check_name(name)
    ram, flash = (
        None if limit is None else parse_bytes(option, limit)
        for option, limit in (("--max-ram", max_ram), ("--max-flash", max_flash))
    )
    if format == "tflite-micro":
        if float_abi is not None:
            raise OptionError("a float ABI applies only to the object format")
        return wrap_for_interpreter(
            open_model(model), isa_for(cpu) if cpu else None, name, Limits(ram, flash)
        )
    if cpu is None:
        raise OptionError(f"an object file needs a cpu: one of {', '.join(CPUS)}")
    isa = isa_for(cpu, float_abi)
    return compile_object(open_model(model), isa, name, Limits(ram, flash))
