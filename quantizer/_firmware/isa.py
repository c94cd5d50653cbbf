"""The cores that firmware is compiled for."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from quantizer._errors import OptionError, check_choice


class Unit(Enum):
    """The instructions that multiply and add. Each has inner loops of its own."""

    THUMB = auto()  # Armv6-M: eight handy registers, and no 64-bit product.
    DSP = auto()  # SMLAD: two int16 products at a time.
    HELIUM = auto()  # VMLADAVA: sixteen int8 products into one sum.
    NEON = auto()  # SDOT: four int8 products into each of four sums.
    SSE2 = auto()  # PMADDWD: two int16 products into each of four sums.


@dataclass(frozen=True)
class Isa:
    name: str
    unit: Unit
    triple: str  # This and the next two are in LLVM's terms.
    cpu: str
    features: str = ""

    @property
    def is_cortex_m(self) -> bool:
        return self.triple.startswith("thumb")

    @property
    def has_hard_floats(self) -> bool:
        return not self.triple.endswith("-eabi")

    @property
    def lanes(self) -> int:
        """Of int32, in a vector register. 0 if there are none."""
        return 0 if self.unit in (Unit.THUMB, Unit.DSP) else 4


# Some chips with these cores have no double precision, so none is used.
_ISAS = [
    Isa("cortex-m0plus", Unit.THUMB, "thumbv6m-unknown-none-eabi", "cortex-m0plus", "+strict-align"),
    Isa("cortex-m4", Unit.DSP, "thumbv7em-unknown-none-eabihf", "cortex-m4"),
    Isa("cortex-m7", Unit.DSP, "thumbv7em-unknown-none-eabihf", "cortex-m7", "-fp64"),
    Isa("cortex-m33", Unit.DSP, "thumbv8m.main-unknown-none-eabihf", "cortex-m33"),
    Isa("cortex-m55", Unit.HELIUM, "thumbv8.1m.main-unknown-none-eabihf", "cortex-m55", "-fp64"),
    Isa("cortex-m85", Unit.HELIUM, "thumbv8.1m.main-unknown-none-eabihf", "cortex-m85", "-fp64,-pacbti"),
    Isa("aarch64", Unit.NEON, "aarch64-unknown-linux-gnu", "generic", "+v8.2a,+dotprod"),
    Isa("x86-64", Unit.SSE2, "x86_64-unknown-linux-gnu", "x86-64"),
]
CPUS = {isa.name: isa for isa in _ISAS}
FLOAT_ABIS = ("hard", "soft")


def isa_for(cpu: str, float_abi: str | None = None) -> Isa:
    check_choice("cpu", cpu, tuple(CPUS))
    isa = CPUS[cpu]
    if float_abi is None:
        return isa
    check_choice("float_abi", float_abi, FLOAT_ABIS)
    if (float_abi == "hard") == isa.has_hard_floats:
        return isa
    if float_abi == "hard" or not isa.is_cortex_m:
        raise OptionError(f"{cpu} has no {float_abi} float ABI")
    # The chip may have no FPU at all. Helium's integer half does not need one, but does use its registers.
    no_fpu = "-mve.fp,-vfp2sp,+mve" if isa.unit is Unit.HELIUM else "-fpregs"
    return replace(isa, triple=isa.triple.removesuffix("hf"), features=f"{isa.features},{no_fpu}".strip(","))
