"""planish and its rivals behind one face: a function that starts one, and gives what runs a feed."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from planish.cli.building import import_plugins
from planish.cli.timing import Runner
from planish.compiler import load
from planish.errors import PlanishError

Rival: TypeAlias = Callable[[Path, int], Runner]


def start_planish(engine: Path, threads: int, plugins: Sequence[str] = ()) -> Runner:
    import_plugins(plugins)
    return load(engine, threads).run


def start_onnxruntime(model: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors arrive as exceptions
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed)))


# By the name of the package that each needs.
RIVALS: dict[str, Rival] = {"onnxruntime": start_onnxruntime}


def find_rivals(lists: Iterable[str]) -> dict[str, Rival]:
    names = [name.strip() for text in lists for name in text.split(",")]
    for name in names:
        if name not in RIVALS:
            raise PlanishError(f"cannot run against {name!r}.", f"The choices are: {', '.join(RIVALS)}.")
        if importlib.util.find_spec(name) is None:
            raise PlanishError(f"{name} is not installed.", f"Run: pip install {name}")
    return {name: RIVALS[name] for name in names}
