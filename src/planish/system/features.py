"""Where a processor tells of its features. Python asks by these tables, and so does an exported engine."""

from typing import NamedTuple

# It reads a leaf and a subleaf from the first two of four words, and leaves its answer there. Their address is in rcx.
CPUID = bytes.fromhex(
    "53 4989c8 418b00 418b4804"  # push rbx; mov r8, rcx; mov eax, [r8]; mov ecx, [r8 + 4]
    "0fa2 418900 41895804 41894808"  # cpuid; mov [r8], eax; mov [r8 + 4], ebx; mov [r8 + 8], ecx
    "4189500c 5b c3"  # mov [r8 + 12], edx; pop rbx; ret
)
XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret
EAX, EBX, ECX, EDX = range(4)
EXTENDED = 0x8000_0000  # the first leaf of the second range
OSXSAVE = 1 << 27
# The registers that the operating system must save, as `xgetbv` tells of them.
_YMM, _ZMM, _TMM = 0x06, 0xE6, 0x60000
TILE_FEATURES = {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25}
# By leaf, subleaf, register and the registers that they use: the bits of the features that planish asks for.
X86_FEATURES = {
    (1, 0, ECX, 0): {"sse3": 0, "ssse3": 9, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23},
    (1, 0, ECX, _YMM): {"fma": 12, "avx": 28, "f16c": 29},
    (7, 0, EBX, 0): {"bmi": 3, "bmi2": 8, "clflushopt": 23},
    (7, 0, EBX, _YMM): {"avx2": 5},
    (7, 0, EBX, _ZMM): {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, ECX, _ZMM): {"avx512vnni": 11},
    (7, 0, EDX, _TMM): TILE_FEATURES,
    (7, 1, EAX, _YMM): {"avxvnni": 4},
    (7, 1, EAX, _ZMM): {"avx512bf16": 5},
    (EXTENDED + 1, 0, ECX, 0): {"lzcnt": 5, "sse4a": 6},
}


class ArmFeature(NamedTuple):
    """Linux has it as a bit of an entry in the auxiliary vector, and macOS by name."""

    entry: int
    bit: int
    sysctl: str


_AT_HWCAP, _AT_HWCAP2 = 16, 26
ARM_FEATURES = {
    "dotprod": ArmFeature(_AT_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ArmFeature(_AT_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    "bf16": ArmFeature(_AT_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
}
