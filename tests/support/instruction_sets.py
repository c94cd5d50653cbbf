"""Generating code for other x86 instruction sets than the best that this CPU has."""

import numpy as np

from quantizer._runtime.codegen import backend, jit
from quantizer._runtime.codegen.ir import Value
from quantizer._runtime.codegen.ir.values import join
from quantizer._runtime.codegen.isa import Isa, host_isa

_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
X86 = {
    "avx2": _AVX2,
    "vnni": (*_AVX2, "avx512vl", "avx512vnni"),
    "avx512": _AVX512,
    "avx512-vnni": (*_AVX512, "avx512vnni", "avx512vbmi"),
}
PATHS = ("portable", *X86)


def x86(path):
    return Isa("x86_64-unknown-linux-gnu", features=",".join(f"+{name}" for name in X86[path]))


def use(path, monkeypatch, written_out=False):
    """Where this CPU lacks the instructions, LLVM lowers the same IR with each of them written out."""
    host = host_isa()
    isa = Isa(host.triple) if path == "portable" else x86(path)
    assert isa.path == path
    if path != "portable" and (written_out or not host.has(*X86[path])):
        isa = Isa(isa.triple, "written-out", isa.features)
        call, target_machine = Value.call, jit.target_machine
        monkeypatch.setattr(jit, "target_machine", lambda isa: target_machine(host))
        monkeypatch.setattr(Value, "opaque", lambda self: self)
        monkeypatch.setattr(
            Value,
            "call",
            lambda self, name, *operands: (
                _written_out(name, *operands) if name.startswith("llvm.x86") else call(self, name, *operands)
            ),
        )
    elif path != "portable":
        isa = Isa(host.triple, features=isa.features)
    monkeypatch.setattr(backend, "host_isa", lambda: isa)


def _written_out(name, *operands):
    """After Intel's manual."""
    if "vpdpbusd" in name or "vpdpwssd" in name:
        return operands[0] + _dot(*operands[1:], is_unsigned="busd" in name)
    if "pmadd.ub" in name or "pmaddubs" in name:
        terms = operands[0].to("i32", unsigned=True) * operands[1].to("i32")
        return sum(terms.shuffle(range(first, terms.lanes, 2)) for first in (0, 1)).saturate("i16")
    if "pmadd" in name:
        return _dot(*operands)
    if "packss" in name:
        one, other = (each.saturate("i16" if "dw" in name else "i8") for each in operands)
        order = np.arange(2 * one.lanes).reshape(2, -1, 4 if "dw" in name else 8).transpose(1, 0, 2)
        return one.shuffle(order.reshape(-1).tolist(), other)
    if "pshuf.b" in name:
        table, index = operands
        starts = np.arange(index.lanes) // 16
        found = index.like(0)
        for entry in range(16):
            found = (index & 15).compare("eq", entry).select(table.shuffle(starts * 16 + entry), found)
        return index.compare("ge", 0).select(found, 0)
    assert "vpermi2var.qi" in name, name
    table, index = join([operands[0], operands[2]]), operands[1] & 127
    for lane in range(index.lanes):
        entry = table._result(f"extractelement {table}, {index.lane(lane)}", lanes=0)
        index = index.with_lane(lane, entry)
    return index


def _dot(left, right, is_unsigned=False):
    terms, size = left.to("i32", unsigned=is_unsigned) * right.to("i32"), 4 if left.element == "i8" else 2
    return sum(terms.shuffle(range(first, terms.lanes, size)) for first in range(size))
