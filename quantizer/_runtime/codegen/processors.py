"""The CPU that code is generated for."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import llvmlite.binding as llvm

_DOT_FEATURES = ("avxvnni", "avx512vnni", "dotprod")


@dataclass(frozen=True)
class Processor:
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
    def path(self) -> str:
        """Which instructions multiply int8 values."""
        if self.has("avxvnni") or self.has("avx512vnni", "avx512vl"):
            return "vnni"
        if self.has("dotprod"):
            return "arm-dot"
        return "avx2" if self.has("avx2") else "portable"

    def without_dot_products(self) -> "Processor":
        kept = [feature for feature in self.features.split(",") if feature[1:] not in _DOT_FEATURES]
        return replace(self, features=",".join(kept))


@cache
def host_processor() -> Processor:
    try:
        return Processor(
            llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        )
    except RuntimeError:  # LLVM cannot list the features on every system.
        return Processor(llvm.get_process_triple())
