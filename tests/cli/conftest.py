import numpy as np
import pytest
from cli.harness import X, save_matmul


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test runs in a folder of its own that holds model.onnx and in.npz, and reuses no other test's engines."""
    monkeypatch.setattr("planish.reuse.installed", lambda *tools: [str(tmp_path)])
    monkeypatch.chdir(tmp_path)
    save_matmul("model.onnx")
    np.savez("in.npz", x=X)
    return tmp_path
