"""The trial of AMX, and the way back from it. The processor is made to claim AMX, whether it has it or not."""

import ctypes
import signal
import threading
from dataclasses import replace

import numpy as np
import onnx
import pytest
from engines import HOST
from export.harness import InC
from onnx import numpy_helper

import planish
from planish.backends.cpu.language import Function, Library, Pointer
from planish.backends.cpu.language.tiles import TileUnit
from planish.backends.cpu.machine_code import image_of
from planish.backends.cpu.runtime import tile_trial
from planish.backends.cpu.runtime.image import load
from planish.backends.cpu.systems import system_calls
from planish.backends.cpu.systems.linux import Linux
from planish.backends.cpu.targets import WIDE_BF16
from planish.export import machine
from planish.ir.types import BOOL, I64, U8
from planish.system import processor
from planish.system.features import TILE_FEATURES

pytestmark = [pytest.mark.linux, pytest.mark.skipif(HOST.processor.architecture != "x86_64", reason="needs x86")]
could_have_tiles = pytest.mark.skipif(not WIDE_BF16.runs_here, reason="needs AVX-512 with bf16")
AMX = "x86-64-v4-amx"
WEIGHTS = np.random.default_rng(0).integers(-128, 128, (100, 40), np.int8)
ROWS = np.random.default_rng(1).integers(0, 256, (37, 100), np.uint8)


def integer_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        product (uint8[rows, 100] x) => (int32[rows, 40] y) { y = MatMulInteger(x, w) }""")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return model


def assert_multiplies(engine):
    np.testing.assert_array_equal(engine.run({"x": ROWS})["y"], ROWS.astype(int) @ WEIGHTS)


@pytest.fixture
def new_process(monkeypatch):
    """A function that forgets every verdict."""
    features = *WIDE_BF16.processor.features, *TILE_FEATURES
    monkeypatch.setattr(processor, "_x86_features", lambda: features)

    def forget():
        monkeypatch.setattr(processor, "_dropped", set())
        monkeypatch.setattr(tile_trial, "_passed", threading.Event())
        processor.this_processor.cache_clear()

    forget()
    yield forget
    processor.this_processor.cache_clear()


def permit(monkeypatch, is_granted):
    monkeypatch.setattr(Linux, "ask_for_tiles", lambda calls: calls.f.value(is_granted, BOOL))


def refusing(monkeypatch):
    permit(monkeypatch, False)


def crashing(monkeypatch):
    """Without a configuration, the instructions are illegal on every processor."""
    permit(monkeypatch, True)
    instruction = TileUnit._instruction
    monkeypatch.setattr(TileUnit, "_instruction", lambda *x: x[1] == "ldtilecfg" or instruction(*x))


def emulating(monkeypatch):
    """The twin stands in for the processor."""
    permit(monkeypatch, True)
    configure = TileUnit.configure
    monkeypatch.setattr(TileUnit, "configure", lambda unit: configure(replace(unit, is_real=False)))
    monkeypatch.setattr(TileUnit, "release", lambda unit: None)
    either = TileUnit._either
    monkeypatch.setattr(TileUnit, "_either", lambda unit, *x: either(replace(unit, is_real=False), *x))


def differing(monkeypatch):
    """It takes signed bytes for unsigned ones."""
    emulating(monkeypatch)
    multiply = TileUnit.multiply

    def wrongly(unit, sums, left, right, types):
        multiply(unit, sums, left, right, (U8, U8) if unit.is_real and U8 in types else types)

    monkeypatch.setattr(TileUnit, "multiply", wrongly)


@could_have_tiles
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(refusing, "does not permit"), (crashing, "instructions failed"), (differing, "wrong results")],
)
def test_a_build_falls_back(fault, reason, new_process, monkeypatch):
    fault(monkeypatch)
    with pytest.warns(UserWarning, match=reason):
        engine = planish.compile(integer_model())
    assert engine.target == WIDE_BF16.name
    assert_multiplies(engine)


@could_have_tiles
def test_a_build_that_times_kernels_falls_back(new_process, monkeypatch):
    refusing(monkeypatch)
    with pytest.warns(UserWarning) as warned:
        engine = planish.compile(integer_model(), tune="full", samples=[{"x": ROWS}])
    assert (engine.target, len(warned)) == (WIDE_BF16.name, 1)


@could_have_tiles
@pytest.mark.filterwarnings("error")
def test_tiles_that_pass_are_used_and_floats_need_no_trial(new_process, monkeypatch, model):
    emulating(monkeypatch)
    assert planish.compile(model).target == AMX and not tile_trial._passed.is_set()
    engine = planish.compile(integer_model())
    assert engine.target == AMX and tile_trial._passed.is_set()
    assert_multiplies(engine)


@could_have_tiles
def test_a_file_and_an_export_from_elsewhere_fall_back(new_process, monkeypatch, tmp_path):
    crashing(monkeypatch)
    with pytest.warns(UserWarning, match="instructions failed"):
        planish.compile(integer_model(), target=AMX).save(tmp_path / "engine")
    new_process()
    with pytest.warns(UserWarning, match="instructions failed"), pytest.warns(UserWarning, match="being rebuilt"):
        engine = planish.load(tmp_path / "engine")
    assert engine.target == WIDE_BF16.name
    assert_multiplies(engine)
    monkeypatch.setattr(machine, "can_run", lambda f, target: f.value(True, BOOL))
    in_c = InC(engine, tmp_path, target=AMX).open()
    assert_multiplies(in_c)
    in_c.close()


@pytest.mark.parametrize(("address", "outcome"), [(None, 7), (8, 64 + signal.SIGSEGV)])
def test_a_function_that_runs_apart_leaves_the_process_as_it_was(address, outcome):
    library, stack = Library(HOST), np.zeros(1 << 16, I64)
    apart = Function(library, "apart", 0)
    apart.finish(7 if address is None else Pointer.at(apart.value(address), I64)[0])
    f = Function(library, "start", 1, exported=True)
    f.finish(system_calls(f).apart(apart, Pointer.at(f.parameters[0], U8)))
    loaded, blocked = load(image_of(library, "apart")), signal.pthread_sigmask(signal.SIG_BLOCK, [])
    start = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_size_t)(loaded["start"])
    assert start(stack.ctypes.data + stack.nbytes) == outcome
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == blocked
