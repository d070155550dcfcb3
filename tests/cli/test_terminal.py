import io
import platform
from contextlib import redirect_stderr
from importlib.metadata import version

import pytest
from cli.harness import fail, planish, save_copies, succeed

from planish import compiler
from planish.cli import main


def test_version():
    assert succeed("--version") == f"planish {version('planish')}\n"


@pytest.mark.parametrize("arguments", ["--verbose build absent -o engine", "build absent -o engine -v"])
def test_a_traceback_comes_only_when_asked_for(arguments):
    status, _, err = planish(*arguments.split())
    assert status == 1 and "Traceback" in err
    assert fail("build", "absent", "-o", "engine") == "error: cannot open 'absent': No such file or directory.\n"


def test_a_fault_of_our_own_is_one_message_too(monkeypatch):
    monkeypatch.setattr(compiler, "compile", lambda *_, **__: 1 / 0)
    status, _, err = planish("build", "model.onnx", "-o", "engine")
    assert status == 1 and err.startswith("error: ZeroDivisionError") and "Traceback" not in err


def test_a_warning_is_one_line_and_build_renews_an_engine():
    other = "aarch64" if platform.machine() == "x86_64" else "x86-64"
    succeed("build", "model.onnx", "-o", "foreign", "--target", other)
    status, _, err = planish("build", "foreign", "-o", "native")
    assert status == 0 and err.startswith(f"warning: this engine was built for '{other}'") and err.count("\n") == 1
    succeed("run", "native", "-i", "in.npz", "-o", "out.npz")


def test_names_stay_text():
    name, shown = "[/bold]:smile:{0}%s\x1b[2J\r\x9b", r"[/bold]:smile:{0}%s\x1b[2J\r\x9b"
    model = save_copies("names.onnx", ["y"], input=name, shape=[name, 4])
    texts = [succeed("build", model, "-o", "engine"), succeed("inspect", "engine")]
    for text in *texts, fail("run", model, "-i", "in.npz", "-o", "out.npz"):
        assert shown in text.partition("float32[")[2]
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    with redirect_stderr(Stream()) as err, pytest.raises(SystemExit, match="0"):
        main(["build", "model.onnx", "-o", "engine"])
    assert "Generating code" in err.getvalue() if is_terminal else err.getvalue() == ""
