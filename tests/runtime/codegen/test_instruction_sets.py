"""The paths that this CPU may not have: Arm under QEMU, and x86 with its instructions written out."""

import ctypes
import re
import shutil
import subprocess
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest

import quantizer
from quantizer._runtime.codegen import backend, jit
from quantizer._runtime.codegen import isa as isas
from quantizer._runtime.codegen.isa import Isa
from quantizer._runtime.codegen.kernels import kernels_for
from tests.support import instruction_sets, layers
from tests.support.generated import schedules
from tests.support.judges import BUILTIN, REFERENCE, LiteRT
from tests.support.net import SAME, Net

ARM = "aarch64-unknown-linux-gnu"
TOOLS = ("qemu-aarch64", "aarch64-linux-gnu-ld", "aarch64-linux-gnu-as")
needs_qemu = pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {' and '.join(TOOLS)}")

# Reads the whole memory from stdin, makes the calls, and writes the memory to stdout.
PROGRAM = """
@memory = global [{size} x i8] zeroinitializer, align 64
{tables}
declare void @system_call(i64, ptr, i64, i64)
define void @_start() {{
  call void @system_call(i64 0, ptr @memory, i64 {size}, i64 63)
  {calls}
  call void @system_call(i64 1, ptr @memory, i64 {size}, i64 64)
  call void @system_call(i64 0, ptr null, i64 0, i64 93)
  unreachable
}}
"""
SYSTEM_CALL = b".global system_call\nsystem_call: mov x8, x3; svc 0; ret\n"


def machine_for(isa):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(isa.triple)
    return target.create_target_machine(features=isa.features, opt=2, reloc="static", codemodel="small")


def all_kernels(content, isa):
    (plan,) = schedules(content)
    return plan, [kernel for group in plan.groups for kernel in kernels_for(group, plan, isa, threads=2)]


def run_on_arm(content, inputs, isa, folder):
    plan, kernels = all_kernels(content, isa)
    memory, offsets = bytearray(plan.arena.size), plan.arena.offsets

    def address(operand):
        if isinstance(operand, np.ndarray):
            memory.extend(bytes(-len(memory) % 64) + operand.tobytes())
        offset = len(memory) - operand.nbytes if isinstance(operand, np.ndarray) else offsets[operand]
        return f"ptr getelementptr (i8, ptr @memory, i64 {offset})"

    for tensor, value in zip(plan.region.inputs, inputs, strict=True):
        memory[offsets[tensor] : offsets[tensor] + value.nbytes] = value.tobytes()
    scratch = address(np.zeros(max(kernel.scratch_bytes for kernel in kernels), np.uint8))
    tables = [
        f"@table{at} = constant [{len(k.operands)} x ptr] [{', '.join(map(address, k.operands))}]"
        for at, k in enumerate(kernels)
    ]
    calls = [
        f"call void @{k.name}(ptr @table{at}, {scratch}, i64 {task})"
        for at, k in enumerate(kernels)
        for task in range(k.tasks)
    ]
    sources = {kernel.name: kernel.source for kernel in kernels}
    declarations = [f"declare void @{name}(ptr, ptr, i64)" for name in sources]
    sources["main"] = PROGRAM.format(
        size=len(memory), tables="\n".join(tables + declarations), calls="\n".join(calls)
    )
    for name, source in sources.items():
        (folder / f"{name}.o").write_bytes(jit.compile_object(source, machine_for(isa)))
    subprocess.run([TOOLS[2], "-o", "call.o"], input=SYSTEM_CALL, cwd=folder, check=True)
    subprocess.run(
        [TOOLS[1], "-static", "-o", "program", "call.o", *(f"{name}.o" for name in sources)],
        cwd=folder,
        check=True,
    )

    (folder / "before").write_bytes(memory)
    with (folder / "before").open("rb") as before, (folder / "after").open("wb") as after:
        subprocess.run([TOOLS[0], "-cpu", "max", folder / "program"], stdin=before, stdout=after, check=True)
    result = (folder / "after").read_bytes()
    return [np.ndarray(plan.shapes[t], t.dtype.numpy, result, offsets[t]) for t in plan.region.outputs]


def quantized(net, output, **options):
    return quantizer.quantize(net.build(output), net.samples(), effort="fast", **options).to_bytes()


def small_network(net):
    hidden = net.op("HARD_SWISH", net.conv(net.input(1, 9, 9, 3), 20))
    return net.softmax(
        net.dense(net.op("MEAN", net.op("ADD", net.conv(hidden, 20, 1), hidden), [1, 2], keepDims=False), 5)
    )


@needs_qemu
@pytest.mark.parametrize("features", ["+neon,+dotprod,+i8mm", "+neon,+dotprod", "+neon"])
@pytest.mark.parametrize("kind", ["convolution", "fully_connected", "depthwise", "batch_matmul", "network"])
def test_arm_code_is_bit_exact(kind, features, tmp_path):
    for seed in range(1 if kind == "network" else 3):
        net = Net(seed)
        if kind == "network":
            content = quantized(net, small_network(net))
            (inputs,) = net.samples(1)
        else:
            content, inputs = net.build(getattr(layers, kind)(net)), layers.random_inputs(net)
        (actual,) = run_on_arm(content, inputs, Isa(ARM, features=features), tmp_path)
        np.testing.assert_array_equal(actual, LiteRT(content, REFERENCE).raw(inputs)[0], strict=True)


@needs_qemu
@pytest.mark.parametrize("features", ["+neon,+dotprod,+i8mm", "+neon"])
def test_arm_code_reads_int4_weights_in_blocks(features, tmp_path):
    net = Net()
    content = quantizer.quantize(
        net.build(net.dense(net.input(5, 96), 20)), scheme="w4", block_size=32, effort="fast"
    ).to_bytes()
    (inputs,) = net.samples(1)
    (actual,) = run_on_arm(content, inputs, Isa(ARM, features=features), tmp_path)
    np.testing.assert_allclose(actual, LiteRT(content, BUILTIN).raw(inputs)[0], atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "+avx2,+avxvnni", "vpdpbusd"),
        ("x86_64-unknown-linux-gnu", "+avx2,+avx512vl,+avx512vnni", "vpdpbusd"),
        ("x86_64-unknown-linux-gnu", "+avx2", "vpmaddwd"),
        ("x86_64-unknown-linux-gnu", instruction_sets.x86("avx512").features, r"vpmaddwd\s.*zmm\d+"),
        ("x86_64-unknown-linux-gnu", instruction_sets.x86("avx512-vnni").features, r"vpdpbusd\s.*zmm\d+"),
        (ARM, "+dotprod,+i8mm", "smmla"),
        (ARM, "+dotprod", "sdot"),
    ],
)
def test_each_path_compiles_to_its_instruction(triple, features, instruction):
    net, isa = Net(), Isa(triple, features=features)
    _, (kernel,) = all_kernels(quantized(net, net.conv(net.input(1, 4, 4, 8), 16), io_type="int8"), isa)
    llvm.initialize_native_asmparser()
    assert re.search(
        rf"\b{instruction}\b", machine_for(isa).emit_assembly(llvm.parse_assembly(kernel.source))
    )


def separable_network(net):
    """With the depths, strides and windows for which the tiles of depthwise convolutions differ."""
    hidden = net.conv(net.input(1, 18, 16, 3), 8)
    for depth, taps, stride, following in ((8, 3, 1, 24), (24, 5, 1, 72), (72, 3, 2, 64), (64, 3, 1, 64)):
        options = {"padding": SAME, "strideH": stride, "strideW": stride, "depthMultiplier": 1}
        filtered = net.op(
            "DEPTHWISE_CONV_2D", hidden, net.random(1, taps, taps, depth), net.random(depth), **options
        )
        last, hidden = hidden, net.conv(filtered, following, 1)
    return net.op("LOGISTIC", net.op("SUB", hidden, last))


@pytest.mark.parametrize(
    ("path", "written_out"), [*((path, False) for path in instruction_sets.X86), ("avx512-vnni", True)]
)
def test_each_x86_path_is_bit_exact_on_a_network(path, written_out, monkeypatch):
    net = Net()
    content, (inputs,) = (
        quantized(net, separable_network(net), target="micro"),
        [layers.codes(net.rng, (1, 1, 18, 16, 3))],
    )
    instruction_sets.use(path, monkeypatch, written_out)
    (actual,) = quantizer.Runtime(content, strict=True).run(list(inputs)).values()
    np.testing.assert_array_equal(actual, LiteRT(content, REFERENCE).raw(inputs)[0], strict=True)


@pytest.mark.parametrize("is_right", [True, False])
def test_dot_products_of_arm_are_used_only_if_they_prove_themselves(is_right, monkeypatch):
    def compile_region(self, region):
        right = backend.run_in_turn(region, backend.numpy_kernel)
        return lambda inputs: [right(inputs)[0] + np.int8(not is_right)]

    monkeypatch.setattr(backend.GeneratedBackend, "compile", compile_region)
    monkeypatch.setattr(backend, "trusted", backend.trusted.__wrapped__)
    isa = backend.trusted(Isa(ARM, features="+neon,+dotprod,+i8mm"))
    assert isa.path == ("arm-i8mm" if is_right else "portable")


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize(("has", "path"), [((0, 0), "portable"), ((1, 0), "arm-dot"), ((1, 1), "arm-i8mm")])
def test_the_system_is_asked_for_the_extensions_of_arm(platform, has, path, monkeypatch):
    def getauxval(entry):  # HWCAP_ASIMDDP and HWCAP2_I8MM of Linux, among all other bits.
        return {16: ~(1 << 20) | has[0] << 20, 26: ~(1 << 13) | has[1] << 13}[entry]

    def sysctlbyname(name, value, *rest):
        value[0] = has[[b"hw.optional.arm.FEAT_DotProd", b"hw.optional.arm.FEAT_I8MM"].index(name)]

    monkeypatch.setattr(
        ctypes, "CDLL", lambda name: SimpleNamespace(getauxval=getauxval, sysctlbyname=sysctlbyname)
    )
    monkeypatch.setattr(isas, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(llvm, "get_process_triple", lambda: ARM)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: SimpleNamespace(flatten=lambda: "+neon,+crc"))
    assert isas.host_isa.__wrapped__().path == path
