"""What this processor is and can do. It is asked directly, since importing LLVM for that would slow every load."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from planish.system import SYSTEM, CodeMemory, host
from planish.system.features import CPUID, EAX, ECX, EXTENDED, OSXSAVE, TILE_FEATURES, X86_FEATURES, XGETBV


@dataclass(frozen=True)
class Processor:
    """An architecture with some features, under LLVM's names."""

    architecture: str
    features: tuple[str, ...]

    def runs(self, wanted: "Processor") -> bool:
        return self.architecture == wanted.architecture and set(self.features) >= set(wanted.features)


# Tiles are used only after a trial, which needs Linux.
_dropped = set() if SYSTEM == "linux" else set(TILE_FEATURES)


@cache
def this_processor() -> Processor:
    features = _x86_features() if host.architecture == "x86_64" else host.arm_features()
    return Processor(host.architecture, tuple(name for name in features if name not in _dropped))


def drop_features(features: Iterable[str]) -> None:
    """From now on, this process does without them."""
    _dropped.update(features)
    this_processor.cache_clear()


@cache
def processor_name() -> str:
    """Say enough to tell apart processors on which different tactics may win."""
    signature = f"x86-{_cpuid(1)[EAX]:x}" if host.architecture == "x86_64" else host.architecture
    return " ".join([signature, *host.processor_facts()])


def _x86_features() -> tuple[str, ...]:
    saved = _call(XGETBV) if _cpuid(1)[ECX] & OSXSAVE else 0
    found: list[str] = []
    for (leaf, subleaf, register, needed), bits in X86_FEATURES.items():
        # A leaf or a subleaf past the last one may answer anything.
        if leaf <= _cpuid(leaf & EXTENDED)[EAX] and subleaf <= _cpuid(leaf)[EAX] and saved & needed == needed:
            found += (name for name, bit in bits.items() if _cpuid(leaf, subleaf)[register] >> bit & 1)
    return tuple(found)


@cache
def _cpuid(leaf: int, subleaf: int = 0) -> list[int]:
    results = (ctypes.c_uint32 * 4)(leaf, subleaf)
    _call(CPUID, *[ctypes.addressof(results)] * 4)  # rcx has the first argument on Windows, and elsewhere the fourth
    return list(results)


def _call(code: bytes, *arguments: int) -> int:
    memory = CodeMemory(len(code))
    memory.fill(bytearray(code))
    return int(ctypes.CFUNCTYPE(ctypes.c_uint32, *[ctypes.c_uint64] * len(arguments))(memory.address)(*arguments))
