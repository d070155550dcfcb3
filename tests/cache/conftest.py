import pytest

from planish import building
from planish.backends.cpu import machine_code
from planish.ops.plugins import PLUGINS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A cache that is not there yet, beside the working folder."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("PLANISH_CACHE_SIZE", raising=False)
    plugins = dict(PLUGINS)
    yield tmp_path / "cache"
    PLUGINS.clear()
    PLUGINS.update(plugins)


def _calls(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(None) or real(*arguments))
    return calls


@pytest.fixture
def builds(monkeypatch):
    """Has an item for each model that is built."""
    return _calls(monkeypatch, building, "build_model")


@pytest.fixture
def compiled(monkeypatch):
    """Has an item for each function that the cache lacks."""
    return _calls(monkeypatch, machine_code, "_object_code")
