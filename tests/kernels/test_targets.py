"""Code for other processors is generated everywhere, even where it cannot run."""

import re

import pytest
from engines import engine_of, random, tensor, weights

from planish.backends.cpu.targets import TARGETS, find_target
from planish.ir.types import BF16, F16, F32, I8, I16, I32, U8
from planish.ops import MatMul, Softmax
from planish.ops.build import apply, matmul
from planish.ops.folding import constant

MULTIPLY_ADD = {"x86-64-v4": ("vfmadd", "zmm"), "x86-64-v3": ("vfmadd", "ymm"), "x86-64": ("mulps", "xmm")}


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_use_the_whole_vector_and_call_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANISH_DUMP", str(tmp_path))

    def function(x):
        return Softmax(1)(apply("gelu", matmul(x, weights(64, 128))))

    engine_of(function, tensor("m", 64), target=TARGETS[name])
    (assembly,) = tmp_path.glob("*engine.s")
    lines = assembly.read_text().splitlines()
    instruction, register = MULTIPLY_ADD.get(re.sub("-(vnni|bf16|zen5|amx)", "", name), ("fmla", ".4s"))
    assert sum(instruction in line and register in line for line in lines) > 100
    assert not any("expf" in line or "erff" in line for line in lines)


@pytest.mark.parametrize(
    ("name", "left", "right", "instruction"),
    [
        ("x86-64-v4-bf16", BF16, BF16, "vdpbf16ps"),
        ("x86-64-v4-vnni", U8, I8, "vpdpbusd"),
        ("x86-64-v4-vnni", I16, I16, "vpdpwssd"),
        ("x86-64-v3-vnni", U8, I8, "vpdpbusd"),
        ("x86-64-v4", U8, I8, "vpmaddwd"),
        ("x86-64-v3", U8, I8, "vpmaddwd"),
        ("x86-64-v3", U8, I8, "vpmaddubsw"),
        ("x86-64-v4", U8, I8, "vpmaddubsw"),
        ("x86-64-v3", F32, F16, "vcvtph2ps"),
        ("x86-64-v3", F32, BF16, "vpmovzxwd"),
        ("x86-64", I16, I16, "pmaddwd"),
        ("aarch64-dotprod", I8, I8, "sdot"),
        ("aarch64-i8mm", I8, I8, "smmla"),
        ("aarch64-i8mm", BF16, BF16, "bfmmla"),
    ],
)
def test_narrow_products_use_their_instruction_and_spill_no_sum(name, left, right, instruction, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANISH_DUMP", str(tmp_path))
    product = MatMul(I32 if right.kind == "i" else F32)
    values = (random((256, 128), I8) * (1 if instruction == "vpmaddubsw" else 14)).astype(right)
    target = find_target(name, "linux")  # on Windows, a function saves some vector registers when it starts
    engine_of(lambda x: product(x, constant(values)), tensor("m", 256, dtype=left), target=target)
    (assembly,) = tmp_path.glob("*engine.s")
    routine = assembly.read_text().split("\ntile_")[1].split(".Lfunc_end")[0]
    assert routine.count(instruction) >= 16  # each vector of each unrolled step, for two heights of tile
    assert ("pmaddubsw" in routine) == (instruction == "vpmaddubsw")
    assert ("pmaddwd" in routine) == ("pmadd" in instruction)
    assert not [line for line in routine.splitlines() if "mm" in line and "(%rsp)" in line and "imm" not in line]
