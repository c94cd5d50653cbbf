"""From LLVM IR to an ELF object, with what it takes of flash and of the stack."""

import re
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from quantizer._firmware.isa import Isa

# At most, for the compiler's routines. Those between floats and int64 go by way of doubles.
_HELPER_STACK, _CONVERSION_STACK = 48, 160
_RED_ZONE = 128  # On x86-64, what a function may use below the stack pointer.
_FUNCTION = re.compile(r"^(\w+):\n(.*?)^\.Lfunc_end", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"^\t(?:bl?|b\.w|callq|jmp)\t([A-Za-z_]\w*)", re.MULTILINE)


@dataclass(frozen=True)
class Object:
    content: bytes
    assembly: str
    flash_bytes: int
    stack_bytes: int


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def compile_object(source: str, isa: Isa) -> Object:
    _initialize()
    machine = llvm.Target.from_triple(isa.triple).create_target_machine(
        isa.cpu, isa.features, opt=2, reloc="static" if isa.is_cortex_m else "pic", codemodel="small"
    )
    # Elsewhere it is the tables for unwinding that tell how large a frame is.
    module = llvm.parse_assembly(
        source if isa.is_cortex_m else source.replace(" nounwind ", " nounwind uwtable ")
    )
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels are already scheduled and unrolled. More passes would only undo that.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))

    # A clone can get other registers than its original, and the assembly must be that of the object.
    assembly, content = machine.emit_assembly(module.clone()), bytes(machine.emit_object(module.clone()))
    if isa.is_cortex_m:
        # Bare-metal libraries lack this note, and the GNU linker warns if only some objects have it.
        content = b".note.quantizer".join(content.rsplit(b".note.GNU-stack", 1))
    loaded = (b".text", b".rodata", b".ARM.exidx", b".eh_frame")
    sections = llvm.ObjectFileRef.from_data(content).sections()
    flash = sum(section.size() for section in sections if (section.name() or b"").startswith(loaded))
    return Object(content, assembly, flash, _deepest_stack(assembly, isa))


def _deepest_stack(assembly: str, isa: Isa) -> int:
    bodies = dict(_FUNCTION.findall(assembly))

    @cache
    def depth(name: str) -> int:
        if name not in bodies:
            return _CONVERSION_STACK if name.endswith(("lz", "l2f")) else _HELPER_STACK
        return _frame_bytes(bodies[name], isa) + max(map(depth, _CALL.findall(bodies[name])), default=0)

    return max(map(depth, bodies)) + _RED_ZONE * isa.triple.startswith("x86")


def _frame_bytes(body: str, isa: Isa) -> int:
    if not isa.is_cortex_m:
        return max(map(int, re.findall(r"\.cfi_def_cfa_offset (\d+)", body)), default=8)
    saved = re.findall(r"\.(v?)save\t\{(.*)\}", body)
    padding = sum(map(int, re.findall(r"\.pad\t#(\d+)", body)))
    return padding + sum((8 if is_double else 4) * (names.count(",") + 1) for is_double, names in saved)
