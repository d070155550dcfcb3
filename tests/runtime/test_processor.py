import llvmlite.binding as llvm
import pytest

from planish.backends.cpu.targets import TARGETS
from planish.system import host, processor

on_x86 = pytest.mark.skipif(host.architecture != "x86_64", reason="needs an x86 processor")
ARM = "dotprod", "i8mm", "bf16"
ASKED = {name for bits in processor.X86_FEATURES.values() for name in bits}


def test_every_feature_of_a_target_is_asked_for():
    assert {name for target in TARGETS.values() for name in target.processor.features} <= {*ASKED, *ARM}


@on_x86
def test_llvm_finds_the_same_features():
    found = llvm.get_host_cpu_features()
    assert set(processor._x86_features()) == {name for name in ASKED if found[name]}


@pytest.mark.parametrize(
    ("last_leaf", "last_subleaf", "saved", "best"),
    [
        (7, 1, 0x600E7, "x86-64-v4-amx"),
        (7, 1, 0x200E7, "x86-64-v4-zen5"),
        (7, 1, 0xE7, "x86-64-v4-zen5"),
        (7, 0, 0xE7, "x86-64-v4-vnni"),
        (7, 1, 0x07, "x86-64-v3-vnni"),
        (7, 0, 0x07, "x86-64-v3"),
        (7, 1, 0x03, "x86-64"),
        (6, 1, 0xE7, "x86-64"),
    ],
)
def test_a_feature_needs_its_leaf_and_its_registers(last_leaf, last_subleaf, saved, best, monkeypatch):
    first_words = {(0, 0): last_leaf, (7, 0): last_subleaf}
    monkeypatch.setattr(processor, "_cpuid", lambda leaf, sub=0: [first_words.get((leaf, sub), 2**32 - 1), -1, -1, -1])
    monkeypatch.setattr(processor, "_call", lambda code: saved)
    found = processor.Processor("x86_64", processor._x86_features())
    assert next(name for name, target in TARGETS.items() if found.runs(target.processor)) == best


@pytest.mark.linux
def test_the_processor_has_a_name_without_proc(monkeypatch, tmp_path):
    whole = processor.processor_name()
    monkeypatch.setattr("planish.system.linux.Path", lambda path: tmp_path / "absent")
    assert processor.processor_name.__wrapped__() == whole.split()[0]
