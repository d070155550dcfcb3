import pytest


@pytest.fixture(autouse=True)
def _triton(monkeypatch, tmp_path_factory):
    """Triton reads TRITON_INTERPRET as it is imported, and can then compile nothing. So it is imported without."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    pytest.importorskip("torch")
    pytest.importorskip("triton")


@pytest.fixture
def interpreted(_triton, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.fixture
def gpu(_triton):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def anywhere(request):
    """The test runs under Triton's interpreter, and again on a GPU if there is one."""
    request.getfixturevalue(request.param)
