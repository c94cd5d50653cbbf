"""From LLVM IR to a function that Python can call."""

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


@dataclass(frozen=True)
class Processor:
    """LLVM's names for a CPU and its features. The defaults mean the architecture's baseline."""

    name: str = ""
    features: str = ""

    @property
    def has_avx2(self) -> bool:
        return "+avx2" in self.features.split(",")


@cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()


@cache
def host_processor() -> Processor:
    _initialize()
    try:
        return Processor(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list the features on every system.
        return Processor()


class NativeFunction:
    def __init__(self, module: Any, name: str, processor: Processor) -> None:
        _initialize()
        machine = llvm.Target.from_default_triple().create_target_machine(
            processor.name, processor.features, opt=2
        )
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        parsed = llvm.parse_assembly(str(module))

        # The kernels are already vector code. All that is left is to put variables in registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))

        self._engine = llvm.create_mcjit_compiler(parsed, machine)  # It owns the code.
        self._engine.finalize_object()
        self.call = _PROTOTYPE(self._engine.get_function_address(name))
