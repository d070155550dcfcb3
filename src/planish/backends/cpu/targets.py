"""The processors that code is generated for."""

from dataclasses import dataclass, replace

from planish.errors import UnsupportedError
from planish.ir.types import DType
from planish.system.processor import Processor, this_processor


@dataclass(frozen=True)
class Target:
    """Kernels read only the numbers, so any target's schedule can be compiled for any other's processor."""

    name: str
    processor: Processor
    vector_bytes: int
    tile_rows: int  # the matmul tile, which fills most of the registers
    tile_vectors: int
    l2_bytes: int  # the least that processors of this kind commonly have per core
    dots: tuple[str, ...] = ()  # of "vnni", "bf16" and "sdot": the dot products that its schedules count on
    slow_l2: bool = False  # whether that cache feeds a tile's panel more slowly than the tile uses it up

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)


_V3 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

_WIDE = Target("x86-64-v4", Processor("x86_64", _V4), 64, tile_rows=6, tile_vectors=4, l2_bytes=1 << 20)
# Those with AVX-512 and without bf16 are all Intel's, from Skylake to Ice Lake.
_EARLY_WIDE = replace(_WIDE, slow_l2=True)
_AVX2 = Target("x86-64-v3", Processor("x86_64", _V3), 32, tile_rows=6, tile_vectors=2, l2_bytes=1 << 19)
_BASIC = Target("x86-64", Processor("x86_64", ()), 16, tile_rows=4, tile_vectors=2, l2_bytes=1 << 18)
_NEON = Target("aarch64", Processor("aarch64", ()), 16, tile_rows=6, tile_vectors=4, l2_bytes=1 << 19)


def _with(base: Target, suffix: str, **features: str) -> Target:
    """Each keyword is a dot product, with the processor's feature that brings it."""
    processor = replace(base.processor, features=(*base.processor.features, *features.values()))
    return replace(base, name=f"{base.name}-{suffix}", processor=processor, dots=tuple(features))


# Best first.
TARGETS = {
    target.name: target
    for target in [
        _with(_WIDE, "bf16", vnni="avx512vnni", bf16="avx512bf16"),
        _with(_EARLY_WIDE, "vnni", vnni="avx512vnni"),
        _EARLY_WIDE,
        _with(_AVX2, "vnni", vnni="avxvnni"),
        _AVX2,
        _BASIC,
        _with(_NEON, "dotprod", sdot="dotprod"),
        _NEON,
    ]
}


def find_target(name: str | None) -> Target:
    """None is the best one that this processor can run."""
    for target in TARGETS.values():
        if target.name == name or (name is None and this_processor().runs(target.processor)):
            return target
    wanted = f"the target {name!r}" if name is not None else f"{this_processor().architecture} processors"
    raise UnsupportedError(f"planish cannot generate code for {wanted}.", hint=f"Targets: {', '.join(TARGETS)}.")
