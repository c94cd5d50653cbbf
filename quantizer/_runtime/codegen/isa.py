"""The instruction set that code is generated for."""

import ctypes
import sys
from dataclasses import dataclass, replace
from functools import cache, cached_property

import llvmlite.binding as llvm

_DOT_FEATURES = ("avxvnni", "avx512vnni", "dotprod", "i8mm")
# How each system tells of Arm's extensions: an entry of the auxiliary vector (AT_HWCAP and AT_HWCAP2)
# with a bit of it, the name of a sysctl, and a number for IsProcessorFeaturePresent.
_LINUX_CAPABILITIES = {"dotprod": (16, 20), "i8mm": (26, 13)}
_MACOS_CONTROLS = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "i8mm": b"hw.optional.arm.FEAT_I8MM"}
_WINDOWS_FEATURES = {"dotprod": 43}


@dataclass(frozen=True)
class Isa:
    """In LLVM's terms. With no name and no features it is the baseline of its architecture."""

    triple: str
    name: str = ""
    features: str = ""

    @cached_property
    def _enabled(self) -> set[str]:
        return {feature[1:] for feature in self.features.split(",") if feature.startswith("+")}

    def has(self, *features: str) -> bool:
        return self._enabled.issuperset(features)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_avx512(self) -> bool:
        return self.has("avx512f", "avx512bw", "avx512dq", "avx512vl")

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni", "avx512vl") or (self.has("avxvnni") and not self.has_avx512)

    @property
    def has_dot_products(self) -> bool:
        """Whether one instruction adds four products of bytes to each sum."""
        return self.has_vnni or self.has("dotprod")

    @property
    def lanes(self) -> int:
        """Of 32 bits, in a vector. Where registers have 128 bits, a vector is two of them."""
        return 16 if self.has_avx512 else 8

    @property
    def registers(self) -> int:
        """The vectors that they hold."""
        return 32 if self.has_avx512 else 16

    @property
    def path(self) -> str:
        """Which instructions multiply int8 values."""
        if self.has_avx512:
            return "avx512-vnni" if self.has_vnni else "avx512"
        if self.has_vnni:
            return "vnni"
        if self.has("dotprod"):
            return "arm-i8mm" if self.has("i8mm") else "arm-dot"
        return "avx2" if self.has("avx2") else "portable"

    def without_dot_products(self) -> "Isa":
        kept = [feature for feature in self.features.split(",") if feature[1:] not in _DOT_FEATURES]
        return replace(self, features=",".join(kept))


@cache
def host_isa() -> Isa:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list the features on every system.
        features = ""
    isa = Isa(llvm.get_process_triple(), llvm.get_host_cpu_name() if features else "", features)
    if not isa.is_arm:
        return isa
    listed = [isa.without_dot_products().features, *(f"+{name}" for name in _arm_extensions(sys.platform))]
    return replace(isa, features=",".join(filter(None, listed)))


def _arm_extensions(platform: str) -> list[str]:
    """LLVM does not list these on every system, so the system is asked."""
    if platform == "win32":
        is_present = getattr(ctypes, "WinDLL")("kernel32").IsProcessorFeaturePresent  # noqa: B009
        return [name for name, number in _WINDOWS_FEATURES.items() if is_present(number)]
    library = ctypes.CDLL(None)
    if platform == "darwin":
        return [name for name, control in _MACOS_CONTROLS.items() if _sysctl(library, control)]
    if platform in ("linux", "android"):
        read = library.getauxval
        read.argtypes, read.restype = [ctypes.c_ulong], ctypes.c_ulong
        return [name for name, (entry, bit) in _LINUX_CAPABILITIES.items() if read(entry) >> bit & 1]
    return []


def _sysctl(library: ctypes.CDLL, name: bytes) -> int:
    """0 for a name that the system does not know."""
    value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    library.sysctlbyname(name, ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0))
    return value.value
