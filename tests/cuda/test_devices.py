"""Choosing a device, and what is said where there is none."""

import subprocess
import sys

import onnx
import pytest

import planish
from planish import UnsupportedError

torch = pytest.importorskip("torch")

TEXT = '<ir_version: 10, opset_import: ["" : 23]> negate (float[n] x) => (float[n] y) { y = Neg(x) }'
MODEL = onnx.parser.parse_model(TEXT)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize("missing", ["torch", "triton"])
def test_a_missing_extra(missing, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(UnsupportedError, match=rf"needs {missing}(.|\n)*pip install 'planish\[cuda\]'"):
        planish.compile(MODEL, device="cuda")


def test_a_missing_driver_or_gpu(no_gpu, monkeypatch):
    with pytest.raises(UnsupportedError, match=r"finds none(.|\n)*driver for CUDA 13\.0"):
        planish.compile(MODEL, device="cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UnsupportedError, match="there is no cuda:1"):
        planish.compile(MODEL, device="cuda:1")
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UnsupportedError, match="needs a PyTorch with CUDA"):
        planish.compile(MODEL, device="cuda")


@pytest.mark.parametrize(
    "options", [{"device": "gpu"}, {"device": "cuda:x"}, {"target": "sm_75"}, {"device": "cuda", "target": "aarch64"}]
)
def test_names_that_mean_no_gpu(options):
    with pytest.raises(UnsupportedError, match="is not supported"):
        planish.compile(MODEL, **options)


def test_an_engine_for_a_gpu_elsewhere_is_saved_and_never_runs_on_the_cpu_unasked(no_gpu, monkeypatch, tmp_path):
    engine = planish.compile(MODEL, target="sm_90")
    engine.save(tmp_path / "engine")
    with pytest.raises(UnsupportedError, match="built for sm_90, which this machine cannot run"):
        engine.run({"x": [1]})
    with pytest.raises(UnsupportedError, match="pass device='cpu'"):
        planish.load(tmp_path / "engine")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert planish.load(tmp_path / "engine").run({"x": [1]})["y"] == -1


def test_the_cpu_imports_nothing_of_the_gpu_s():
    program = f"""if True:
        import sys, onnx, planish
        planish.compile(onnx.parser.parse_model({TEXT!r}), tune="off").run({{"x": [1]}})
        assert not {{"torch", "triton", "planish.backends.cuda"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)
