"""Runs compiled models on emulated cores. Many go into one program, since the tools start slowly."""

import platform
import shutil
import subprocess
from dataclasses import dataclass

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import quantizer
from tests.support.judges import ROOT, Parsed, encode
from tests.support.layers import Micro
from tests.support.planning import quantize_fast

EXAMPLE = ROOT / "examples" / "firmware"
_NRF51 = "microbit -global nrf51-soc.sram-size=0x80000 -global nrf51-soc.flash-size=0x400000"
# QEMU's machine, GCC's name for the core, and where flash starts, RAM starts and RAM ends.
BOARDS = {
    "cortex-m0plus": (_NRF51, "cortex-m0plus", 0, 0x20000000, 0x20080000),
    "cortex-m4": ("mps2-an386", "cortex-m4", 0, 0x20000000, 0x20400000),
    "cortex-m7": ("mps2-an500", "cortex-m7", 0, 0x20000000, 0x20400000),
    "cortex-m33": ("mps2-an505", "cortex-m33", 0x10000000, 0x38000000, 0x38400000),
    "cortex-m55": ("mps3-an547", "cortex-m55", 0, 0x20000000, 0x20080000),
    "cortex-m85": ("mps3-an547", "cortex-m55", 0, 0x20000000, 0x20080000),  # The same instructions.
}
_TOOLS = {"x86-64": ["cc"], "aarch64": ["qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld"]}

# The arena starts as noise and ends where RAM does, so a kernel that strays is found out.
_DRIVER = """
#include <stdint.h>
#include <string.h>
#ifdef RAM_END
#include "board.h"
#define END ((unsigned char *)RAM_END)
#else
#include <stdio.h>
#include <sys/mman.h>
#define board_write(text) fputs(text, stdout)
static unsigned char *END;
#endif
__asm__(".section .rodata\\nfeed: .incbin \\"feed.bin\\"\\n.text");
extern const unsigned char feed[];
static const unsigned char *next = feed;

static void take(void *input, size_t count) { memcpy(input, next, count), next += count; }
static void give(const void *output, size_t count) {
  for (const unsigned char *at = output; count;) {
    char line[130] = {0}, *digit = line;
    for (; count && digit < line + 128; count--, at++)
      *digit++ = "0123456789abcdef"[*at >> 4], *digit++ = "0123456789abcdef"[*at & 15];
    board_write(line);
  }
}
static void run(int (*model)(void *), unsigned char *arena, int stack) {
#ifdef RAM_END
  volatile unsigned char *top;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (int at = 1; at <= 64; at++) top[-stack - at] = 0x5A;
#endif
  int32_t status = model(arena);
#ifdef RAM_END
  for (int at = 1; at <= 64; at++) status |= (top[-stack - at] != 0x5A) << 8;
#endif
  for (int at = 1; at <= 64; at++) status |= (arena[-at] != 0x5A) << 9;
  give(&status, 4);
}
static unsigned char *fresh(size_t size) {
  return (unsigned char *)memset(END - size - 64, 0x5A, size + 64) + 64;
}
int main(void) {
  unsigned char *arena;
#ifndef RAM_END
  END = (unsigned char *)mmap(0, (1 << 26) + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  mprotect(END += 1 << 26, 4096, PROT_NONE);
#endif
  BODY
  return 0;
}
"""
# There is no C compiler for AArch64 among our tools.
_AARCH64_DRIVER = """
.macro with_arena function, index=0
  ldr x0, =arena; mov w1, \\index; bl \\function
.endm
.macro take count
  ldr x2, =\\count
1: cbz x2, 2f; ldrb w3, [x19], 1; strb w3, [x0], 1; sub x2, x2, 1; b 1b
2:
.endm
.macro give count
  mov x1, x0; mov x0, 1; ldr x2, =\\count; mov x8, 64; svc 0
.endm
.globl _start
_start: ldr x19, =feed
BODY
  mov x0, 0; mov x8, 93; svc 0
.data
feed: .incbin "feed.bin"
.bss
.balign 16
status: .skip 16
arena: .skip 1 << 26
"""


@dataclass
class Case:
    """A model, the inputs of each run, and what a judge gave for them."""

    label: str
    content: bytes
    inputs: list
    expected: list
    options: dict | None = None
    tolerance: float = 0
    status: int = 0


def micro_case(label, content, inputs, **more):
    """Judged by tflite-micro, which keeps its state from run to run."""
    judge = Micro(content, len(Parsed(content).outputs))
    return Case(label, content, inputs, [judge.raw(each) for each in inputs], **more)


def quantized_case(label, net, outputs, scheme="int8", runs=2, **more):
    """A float net as `--target micro` writes it. Its last input is too loud."""
    samples = net.samples(6)
    content = quantize_fast(net.build(*outputs), samples, target="micro", scheme=scheme).to_bytes()
    details = Interpreter(model_content=content).get_input_details()
    loud = [each * 3 if each.dtype.kind == "f" else each for each in samples[-1]]
    inputs = [list(map(encode, sample, details)) for sample in (*samples[: runs - 1], loud)]
    return micro_case(label, content, inputs, **more)


def require_tools(cpu):
    missing = [
        tool for tool in _TOOLS.get(cpu, ["qemu-system-arm", "arm-none-eabi-gcc"]) if not shutil.which(tool)
    ]
    if missing or (cpu == "x86-64" and (platform.machine(), platform.system()) != ("x86_64", "Linux")):
        pytest.skip(f"cannot run {cpu} code without {', '.join(missing) or 'Linux on that CPU'}")


def call(folder, *command):
    done = subprocess.run(
        list(map(str, command)), cwd=folder, capture_output=True, timeout=300, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, (done.stdout[-200:] + done.stderr[-2000:]).decode(errors="replace")
    return done


def run_program(folder, cpu, sources, float_abi=None, flags=()):
    """What a C program prints. On a Cortex-M it starts as the example does, and has no maths library."""
    if cpu == "x86-64":
        call(folder, "cc", *flags, *sources, "-o", "program")
        return call(folder, "./program").stdout.decode()
    machine, core, flash, ram, end = BOARDS[cpu]
    abi = "soft" if cpu == "cortex-m0plus" else float_abi or "hard"
    abi = "softfp" if (abi, core) == ("soft", "cortex-m55") else abi
    flags = [*flags, f"-mcpu={core}", "-mthumb", f"-mfloat-abi={abi}", f"-DRAM_END={end}", f"-I{EXAMPLE}"]
    flags += ["-nostartfiles", f"-Wl,--fatal-warnings,--defsym=FLASH={flash},--defsym=RAM={ram}"]
    call(
        folder,
        "arm-none-eabi-gcc",
        *flags,
        f"-T{EXAMPLE / 'board.ld'}",
        EXAMPLE / "startup.c",
        *sources,
        "-o",
        "program",
    )
    emulator = ["qemu-system-arm", "-M", *machine.split(), "-display", "none", "-semihosting"]
    return call(folder, *emulator, "-kernel", "program").stderr.decode()


def _run_in_c(folder, cpu, cases, compiled, float_abi):
    lines = []
    for case, firmware in zip(cases, compiled, strict=True):
        name = firmware.name
        lines.append(f"arena = fresh({firmware.arena_bytes}); {name}_reset(arena);")
        for inputs, outputs in zip(case.inputs, case.expected, strict=True):
            lines += [f"take({name}_input(arena, {at}), {each.nbytes});" for at, each in enumerate(inputs)]
            lines.append(f"run({name}_run, arena, {firmware.stack_bytes});")
            lines += [f"give({name}_output(arena, {at}), {each.nbytes});" for at, each in enumerate(outputs)]
    headers = "".join(f'#include "{firmware.name}.h"\n' for firmware in compiled)
    (folder / "driver.c").write_text(headers + _DRIVER.replace("BODY", "\n".join(lines)))
    return bytes.fromhex(
        run_program(folder, cpu, ["driver.c", *(f"{f.name}.o" for f in compiled)], float_abi)
    )


def _run_on_aarch64(folder, cases, compiled):
    lines = []
    for case, firmware in zip(cases, compiled, strict=True):
        name = firmware.name
        lines.append(f"with_arena {name}_reset")
        for inputs, outputs in zip(case.inputs, case.expected, strict=True):
            lines += [f"with_arena {name}_input, {at}; take {each.nbytes}" for at, each in enumerate(inputs)]
            lines.append(f"with_arena {name}_run; ldr x1, =status; str w0, [x1]; mov x0, x1; give 4")
            lines += [
                f"with_arena {name}_output, {at}; give {each.nbytes}" for at, each in enumerate(outputs)
            ]
    (folder / "driver.s").write_text(_AARCH64_DRIVER.replace("BODY", "\n".join(lines)))
    call(folder, "aarch64-linux-gnu-as", "driver.s", "-o", "driver.o")
    call(folder, "aarch64-linux-gnu-ld", "driver.o", *(f"{f.name}.o" for f in compiled), "-o", "program")
    return call(folder, "qemu-aarch64", "-cpu", "cortex-a76", "./program").stdout


def assert_cases_hold(folder, cpu, cases, float_abi=None):
    """Returns what each was compiled to."""
    require_tools(cpu)
    compiled = [
        quantizer.compile(case.content, cpu, name=f"m{at}", float_abi=float_abi, **case.options or {})
        for at, case in enumerate(cases)
    ]
    for name, content in (item for firmware in compiled for item in firmware.files.items()):
        (folder / name).write_bytes(content)
    feed = (value.tobytes() for case in cases for inputs in case.inputs for value in inputs)
    (folder / "feed.bin").write_bytes(b"".join(feed))
    if cpu == "aarch64":
        printed = _run_on_aarch64(folder, cases, compiled)
    else:
        printed = _run_in_c(folder, cpu, cases, compiled, float_abi)

    wrong, offset = {}, 0
    for case in cases:
        for outputs in case.expected:
            for at, expected in enumerate([np.array([case.status], np.int32), *outputs]):
                actual = np.frombuffer(printed, expected.dtype, expected.size, offset).reshape(expected.shape)
                offset += expected.nbytes
                tolerance = case.tolerance * (at > 0)
                if (misses := ~np.isclose(actual, expected, tolerance, tolerance, equal_nan=True)).any():
                    wrong[case.label] = at, f"{misses.mean():.1%}", actual[misses][:3], expected[misses][:3]
    assert not wrong, wrong
    assert offset == len(printed)
    return compiled
