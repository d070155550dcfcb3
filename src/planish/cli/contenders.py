"""Finding the runtimes that `bench` times, and starting each in the form of a function that runs a feed."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from planish.cli.building import import_plugins
from planish.cli.models import declared_shapes, is_engine, is_pytorch
from planish.cli.timing import Arrays, Runner, import_quietly
from planish.compiler import load
from planish.errors import PlanishError
from planish.ir.pytree import Signature, leaf_names
from planish.verify.rivals import start_onnxruntime, start_torch

# By the name of the package that each needs.
RIVALS = ("onnxruntime", "openvino", "torch")


def start_planish(
    engine: Path, threads: int, plugins: Sequence[str] = (), device: str | None = None, cache: bool = True
) -> Runner:
    import_plugins(plugins)
    return load(engine, threads, device, cache=cache).run


def start_openvino(
    model: Path, threads: int, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str], precision: str = "f32"
) -> Runner:
    """Start OpenVINO with fixed shapes, which is fastest, and a precision, without which it would take bfloat16."""
    core = import_quietly("openvino").Core()
    network = core.read_model(model)
    network.reshape({name: list(shape) for name, shape in shapes.items()})
    hints = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(network, "CPU", hints).create_infer_request()
    return lambda feed: dict(zip(outputs, request.infer(feed).values()))


def find_rivals(lists: Iterable[str], models: Sequence[Path]) -> dict[str, Path]:
    """Pair each rival with the first of the models that it can read."""
    rivals = {}
    for name in (name.strip() for text in lists for name in text.split(",")):
        if name not in RIVALS:
            raise PlanishError(f"cannot run against {name!r}.", f"The choices are: {', '.join(RIVALS)}.")
        if importlib.util.find_spec(name) is None:
            raise PlanishError(f"{name} is not installed.", f"Run: pip install {name}")
        if not (fitting := [path for path in models if not is_engine(path) and is_pytorch(path) == (name == "torch")]):
            kind = "a .pt2 file from torch.export" if name == "torch" else "an ONNX model"
            message = f"{name} needs {kind}, and {' or '.join(repr(str(path)) for path in models)} is none."
            raise PlanishError(message, "Give the same network in that form with --model.")
        rivals[name] = fitting[0]
    return rivals


def starter(rival: str, model: Path, threads: int, feed: Arrays, signature: Signature) -> Callable[[], Runner]:
    outputs, renamed = list(leaf_names(signature.result)), {name: name for name in feed}
    is_twin = rival != "torch" and signature.from_torch
    if is_twin and set(theirs := declared_shapes(model)) != set(feed):
        renamed = dict(zip(feed, theirs))
    shapes = {renamed[name]: feed[name].shape for name in renamed}
    starters: dict[str, Any] = {
        "onnxruntime": start_onnxruntime,
        "openvino": partial(start_openvino, shapes=shapes, outputs=list(filter(None, outputs))),
        "torch": partial(start_torch, outputs=outputs),
    }
    start = partial(starters[rival], model, threads)
    return partial(_start_twin, start, renamed, list(filter(None, outputs))) if is_twin else start


def _start_twin(start: Callable[[], Runner], inputs: Mapping[str, str], outputs: Sequence[str]) -> Runner:
    """Start a rival on the ONNX export of a PyTorch program, whose ports have other names but the same order."""
    run = start()
    return lambda feed: dict(zip(outputs, run({theirs: feed[ours] for ours, theirs in inputs.items()}).values()))
