"""The conditions of a measurement, and Markdown that is ready for docs/performance.md."""

import os
import platform
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm

from planish.backends.cpu.backend import roofline
from planish.backends.cpu.targets import find_target


@contextmanager
def scratch(models: Path) -> Iterator[Path]:
    """A folder on the models' disk, which also holds an empty cache for this process and those that it starts."""
    models.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=models) as folder:
        os.environ["PLANISH_CACHE"] = f"{folder}/cache"
        yield Path(folder)


def session(runtime, model, threads):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return runtime.InferenceSession(model, options)


def print_conditions(threads: int, packages: Iterable[str]) -> None:
    named = re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = f"{named[1] if named else platform.machine()} ({llvm.get_host_cpu_name()}, {find_target(None).name})"
    print(f"{processor}, {threads} threads; {', '.join(f'{name} {version(name)}' for name in packages)}.\n")


def peak(threads: int) -> float:
    """Float32 operations a second."""
    return roofline().operations_per_second(threads)


def print_header(words: list[str], figures: list[str]) -> None:
    print_row(*words, *figures)
    print_row(*["---"] * len(words), *["---:"] * len(figures))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
