"""Estimates of the int8 inner loop on CPUs that need not be at hand, from llvm-mca 17 or later.

python benchmarks/instruction_sets.py
"""

import argparse
import re
import subprocess

import llvmlite.binding as llvm
import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType, QParams
from quantizer._runtime.codegen.isa import Isa
from quantizer._runtime.codegen.jit import optimized
from quantizer._runtime.codegen.kernels import kernels_for
from quantizer._runtime.partition import Region
from quantizer._runtime.schedule import infer_shapes, schedule

ARM, X86 = "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"
AVX512 = "+avx2,+avx512f,+avx512bw,+avx512dq,+avx512vl"
CPUS = [
    Isa(ARM, "cortex-a55", "+dotprod"),
    Isa(ARM, "neoverse-n1", "+dotprod"),
    Isa(ARM, "neoverse-v1", "+dotprod"),
    Isa(ARM, "neoverse-v1", "+dotprod,+i8mm"),
    Isa(ARM, "neoverse-n2", "+dotprod"),
    Isa(ARM, "neoverse-n2", "+dotprod,+i8mm"),
    Isa(X86, "alderlake", "+avx2,+avxvnni"),
    Isa(X86, "skylake-avx512", AVX512),
    Isa(X86, "icelake-server", f"{AVX512},+avx512vnni"),
]
# The instruction that multiplies on each path, and the multiply-adds of one.
PRODUCTS = {
    "arm-dot": ("sdot", 16),
    "arm-i8mm": ("smmla", 32),
    "vnni": ("vpdpbusd", 32),
    "avx512": ("vpmaddwd", 32),
    "avx512-vnni": ("vpdpbusd", 64),
}
ITERATIONS = 200


def assembly(isa: Isa) -> str:
    """Of a layer with 96 rows, 256 inputs and 192 outputs."""
    params = QParams.of(DType.INT8, 1)
    source = Tensor("source", DType.INT8, (96, 256), qparams=params)
    target = Tensor("target", DType.INT8, (96, 192), qparams=QParams.of(DType.INT8, 1000))
    weights = Tensor.constant("weights", np.ones((192, 256)), DType.INT8, params)
    region = Region([Node("FULLY_CONNECTED", (source, weights, None), (target,))], [source], [target])
    plan = schedule(region, infer_shapes(region, [source.shape]))
    (kernel,) = kernels_for(plan.groups[0], plan, isa, threads=1)
    machine = llvm.Target.from_triple(isa.triple).create_target_machine(isa.name, isa.features, opt=2)
    return machine.emit_assembly(optimized(kernel.source, machine))


def inner_loop(text: str, instruction: str) -> str:
    """From the label before the multiplications to the jump back to it."""
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?\t.*\1\n)", text, re.MULTILINE)
    return next(f"{label}:\n{body}" for label, body in loops if instruction in body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca")
    mca = parser.parse_args().mca
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()

    print("| CPU | Path | Multiply-adds in a cycle |\n|---|---|--:|")
    for isa in CPUS:
        instruction, each = PRODUCTS[isa.path]
        loop = inner_loop(assembly(isa), instruction)
        command = [mca, f"-mtriple={isa.triple}", f"-mcpu={isa.name}", f"-iterations={ITERATIONS}"]
        report = subprocess.run(command, input=loop, check=True, capture_output=True, text=True).stdout
        (cycles,) = re.findall(r"Total Cycles:\s+(\d+)", report)
        print(
            f"| {isa.name} | `{isa.path}` | {ITERATIONS * loop.count(instruction) * each / int(cycles):.0f} |"
        )


if __name__ == "__main__":
    main()
