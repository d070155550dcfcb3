"""The processors and operating systems that code is generated for."""

from dataclasses import dataclass, replace

from planish.errors import UnsupportedError
from planish.ir.types import DType
from planish.system import SYSTEM
from planish.system.features import TILE_FEATURES
from planish.system.processor import Processor, this_processor


@dataclass(frozen=True)
class Convention:
    """How an operating system wants functions to be called and stored."""

    triple: str  # for an object file in the system's own format
    image_triple: str  # the same calls in ELF, which is all that our linker reads
    features: tuple[str, ...] = ()
    attributes: str = ""


def _linux(architecture: str) -> Convention:
    triple = f"{architecture}-unknown-linux-gnu"
    return Convention(triple, triple)


CONVENTIONS = {
    ("linux", "x86_64"): _linux("x86_64"),
    ("linux", "aarch64"): _linux("aarch64"),
    # Both triples bring Microsoft's registers, also for the C library, and probe large frames with `__chkstk`.
    ("windows", "x86_64"): Convention("x86_64-pc-windows-msvc", "x86_64-pc-windows-elf"),
    # Apple differs from Arm's own convention in x18 and the frame pointer, and else only for arguments that we never
    # pass: variadic ones, and those below 64 bits. With no system named, LLVM calls nothing that only glibc has.
    ("macos", "aarch64"): Convention(
        "arm64-apple-macosx11.0.0", "aarch64-unknown-none-elf", ("reserve-x18",), '"frame-pointer"="non-leaf"'
    ),
}
SYSTEMS = tuple(dict.fromkeys(system for system, _ in CONVENTIONS))


@dataclass(frozen=True)
class Target:
    """Kernels read only the numbers, so any target's schedule can be compiled for any other's processor."""

    name: str
    processor: Processor
    vector_bytes: int
    tile_rows: int  # the matmul tile, which fills most of the registers
    tile_vectors: int
    l2_bytes: int  # the least that processors of this kind commonly have per core
    dots: tuple[str, ...] = ()  # that its schedules count on: "vnni", "bf16"; "sdot", "i8mm", "bfmmla"
    slow_l2: bool = False  # whether that cache feeds a tile's panel more slowly than the tile uses it up
    has_adders: bool = False  # whether it can add as many vectors as it multiplies, at the same time
    has_tiles: bool = False  # whether its schedules count on AMX
    system: str = SYSTEM

    @property
    def convention(self) -> Convention:
        return CONVENTIONS[self.system, self.processor.architecture]

    @property
    def runs_here(self) -> bool:
        return self.system == SYSTEM and this_processor().runs(self.processor)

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


# It also takes the place of the target with tiles, where those fail their trial.
WIDE_BF16 = _with(_WIDE, "bf16", vnni="avx512vnni", bf16="avx512bf16")
# It uses neither feature. But only AMD has the first, and before Zen 5 it lacked the second.
_ZEN5 = replace(
    WIDE_BF16,
    name="x86-64-v4-zen5",
    processor=Processor("x86_64", (*WIDE_BF16.processor.features, "sse4a", "avxvnni")),
    has_adders=True,
)
_WITH_TILES = replace(
    WIDE_BF16,
    name="x86-64-v4-amx",
    processor=Processor("x86_64", (*WIDE_BF16.processor.features, *TILE_FEATURES)),
    l2_bytes=1 << 21,
    has_tiles=True,
)

# Best first. Each is for this system, or else for Linux, which runs on them all.
TARGETS = {
    target.name: target if (SYSTEM, target.processor.architecture) in CONVENTIONS else replace(target, system="linux")
    for target in [
        _WITH_TILES,
        _ZEN5,
        WIDE_BF16,
        _with(_EARLY_WIDE, "vnni", vnni="avx512vnni"),
        _EARLY_WIDE,
        _with(_AVX2, "vnni", vnni="avxvnni"),
        _AVX2,
        _BASIC,
        _with(_NEON, "i8mm", sdot="dotprod", bfmmla="bf16", i8mm="i8mm"),
        _with(_NEON, "dotprod", sdot="dotprod"),
        _NEON,
    ]
}


def find_target(name: str | None, system: str | None = None) -> Target:
    """Without a name, the best one that this processor can run."""
    for target in TARGETS.values():
        if target.name == name or (name is None and target.runs_here):
            if system is not None and (system, target.processor.architecture) not in CONVENTIONS:
                hint = f"Systems: {', '.join(f'{each} on {architecture}' for each, architecture in CONVENTIONS)}."
                raise UnsupportedError(f"planish cannot generate code for {target.name} on {system!r}.", hint)
            return replace(target, system=system or target.system)
    wanted = f"the target {name!r}" if name is not None else f"{SYSTEM} on {this_processor().architecture}"
    raise UnsupportedError(f"planish cannot generate code for {wanted}.", hint=f"Targets: {', '.join(TARGETS)}.")
