"""From LLVM IR to the addresses of functions in this process."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from quantizer._runtime.codegen.cache import cached
from quantizer._runtime.codegen.isa import Isa

_SETTINGS = "1"  # Part of the key of the cache. Raise it when `compile_object` changes.


@cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()


def target_machine(isa: Isa) -> Any:
    _initialize()
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(isa.name, isa.features, opt=2, jit=True)


def optimized(source: str, machine: Any) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # The kernels are already vector code. All that is left is to put variables in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_object(source: str, machine: Any) -> bytes:
    return bytes(machine.emit_object(optimized(source, machine)))


class Library:
    """Functions by name. Their code lives as long as this object."""

    def __init__(self, sources: Mapping[str, str], isa: Isa) -> None:
        machine = target_machine(isa)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        for source in sources.values():
            key = f"{_SETTINGS} {llvmlite.__version__} {isa} {source}"
            content = cached(key, partial(compile_object, source, machine))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(content))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
