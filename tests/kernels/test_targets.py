"""Code for other processors is generated everywhere, even where it cannot run."""

import pytest
from engines import engine_of, tensor, weights

from planish.backends.cpu.targets import TARGETS
from planish.ops import Softmax
from planish.ops.build import apply, matmul

MULTIPLY_ADD = {"x86-64-v4": ("vfmadd", "zmm"), "x86-64-v3": ("vfmadd", "ymm"), "x86-64": ("mulps", "xmm")}


@pytest.mark.parametrize("name", TARGETS)
def test_kernels_use_the_whole_vector_and_call_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANISH_DUMP", str(tmp_path))

    def function(x):
        return Softmax(1)(apply("gelu", matmul(x, weights(64, 128))))

    engine_of(function, tensor("m", 64), target=TARGETS[name])
    (assembly,) = tmp_path.glob("*engine.s")
    lines = assembly.read_text().splitlines()
    instruction, register = MULTIPLY_ADD.get(name, ("fmla", ".4s"))
    assert sum(instruction in line and register in line for line in lines) > 100
    assert not any("expf" in line or "erff" in line for line in lines)
