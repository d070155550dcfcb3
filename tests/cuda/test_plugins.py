"""Plugins that bring a Triton kernel."""

import numpy as np
import onnx
import pytest
from cuda.harness import sources_of

import planish
import planish.plugin as trtp
from planish.ops.plugins import PLUGINS

triton = pytest.importorskip("triton")
tl = triton.language

OFFSET = tl.constexpr(0.5)
NAME = "gpu_tests::Roll"
MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 23, "gpu_tests" : 1]>
    roll (float[m, n] x) => (float[m, n] y) { y = gpu_tests.Roll<gain = 2.0>(x) }""")


@triton.jit
def shifted(x):
    return x + OFFSET


@triton.jit
def roll(x, y, columns, gain, BLOCK: tl.constexpr, SUMS: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.program_id(0) * columns
    values = tl.load(x + row + (at + 1) % columns, at < columns).to(SUMS)
    tl.store(y + row + at, shifted(values * gain), at < columns)


@triton.jit
def stray(x, y, columns, gain, BLOCK: tl.constexpr, SUMS: tl.constexpr):
    tl.store(y, np.pi)


@pytest.fixture
def register():
    def register(kernel=roll, **changes):
        @trtp.register(NAME)
        def describe(x: trtp.TensorDesc, gain: float) -> trtp.TensorDesc:
            return x.like()

        @trtp.aot_impl(NAME, device="cuda")
        def launch(x, gain, outputs):
            rows, columns = x.shape_expr
            arguments = {"x": x, "y": outputs[0], "columns": columns, "gain": gain, "BLOCK": 4, "SUMS": tl.float32}
            return kernel, (rows, trtp.cdiv(columns, 4)), {**arguments, "num_warps": 1, **changes}

    yield register
    PLUGINS.pop(NAME, None)


def test_it_is_a_step_on_the_gpu_and_a_saved_engine_needs_no_module(anywhere, register, tmp_path):
    register()
    planish.compile(MODEL, device="cuda", tune="off").save(tmp_path / "engine")
    del PLUGINS[NAME]
    engine = planish.load(tmp_path / "engine")
    assert [(step.name, step.where) for step in engine.steps] == [(NAME, "gpu")]
    for shape in [(3, 9), (3, 9), (3, 10), (0, 2), (1, 1)]:
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        np.testing.assert_array_equal(engine.run({"x": x})["y"], np.roll(x, -1, 1) * 2 + 0.5)


def test_it_compiles(register):
    from planish.backends.cuda.runtime.compiling import compile_kernel

    register()
    (source,) = sources_of(planish.compile(MODEL, target="sm_90").file.executable("sm_90"))
    assert "%ctaid.y" in compile_kernel(source, False, 90, 1 << 16).asm["ptx"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"BLOCK": "4); import os; ("}, "must be a fixed number or a type"),
        ({"gain": "text"}, "no tensor, size or number"),
        ({"extra": 1}, "does not fit its arguments"),
        ({"num_warps": 3}, "cannot have num_warps=3"),
        ({"kernel": print}, "must be a function under @triton.jit"),
        ({"kernel": stray}, "uses 'np'"),
    ],
)
def test_what_an_engine_cannot_hold_is_refused(changes, message, register):
    register(**changes)
    with pytest.raises(planish.PluginError, match=message):
        planish.compile(MODEL, target="sm_90")
