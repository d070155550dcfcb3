"""planish and its rivals behind one face: a function that starts one, and gives what runs a feed."""

import importlib.util
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from planish.cli.building import import_plugins
from planish.cli.models import declared_shapes, is_engine, is_pytorch
from planish.cli.timing import Arrays, Runner, import_quietly
from planish.compiler import load
from planish.errors import PlanishError
from planish.ir.pytree import Signature, leaf_names

# By the name of the package that each needs.
RIVALS = ("onnxruntime", "openvino", "torch")


def start_planish(engine: Path, threads: int, plugins: Sequence[str] = (), device: str | None = None) -> Runner:
    import_plugins(plugins)
    return load(engine, threads, device).run


def start_onnxruntime(model: Path | bytes, threads: int, optimizes: bool = True) -> Runner:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors arrive as exceptions
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed)))


def start_openvino(
    model: Path, threads: int, shapes: Mapping[str, Sequence[int]], outputs: Sequence[str], precision: str = "f32"
) -> Runner:
    """It is fastest with fixed shapes. Unless it is told a precision, it takes bfloat16 wherever it can."""
    core = import_quietly("openvino").Core()
    network = core.read_model(model)
    network.reshape({name: list(shape) for name, shape in shapes.items()})
    hints = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(network, "CPU", hints).create_infer_request()
    return lambda feed: dict(zip(outputs, request.infer(feed).values()))


def start_torch(model: Path, threads: int, outputs: Sequence[str | None]) -> Runner:
    """Eagerly. The program may be the twin of an ONNX file, so where names differ, places in order count."""
    import torch
    from torch.export.graph_signature import ConstantArgument, InputKind
    from torch.utils import _pytree

    from planish.interface.torch_tensors import array_of_tensor, tensor_of_array

    torch.set_num_threads(threads)
    with warnings.catch_warnings(action="ignore"), model.open("rb") as file:  # they are about PyTorch's own code
        program = torch.export.load(file)
        module = program.module()
    given = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    names = [arg.name for arg in given if not isinstance(arg, ConstantArgument)]

    def run(feed: Arrays) -> Arrays:
        if len(feed) != len(names):
            raise PlanishError(f"its inputs are {names}, and the engine's are {list(feed)}.")
        arrays = feed if set(feed) == set(names) else dict(zip(names, feed.values()))
        leaves = [x.value if isinstance(x, ConstantArgument) else tensor_of_array(arrays[x.name]) for x in given]
        args, kwargs = _pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        with torch.inference_mode():
            results = _pytree.tree_leaves(module(*args, **kwargs))
        if len(results) != len(outputs):  # an ONNX file has only the tensors
            results = list(filter(torch.is_tensor, results))
        return {
            name: array_of_tensor(y) if torch.is_tensor(y) else np.array(y) for name, y in zip(outputs, results) if name
        }

    return run


def find_rivals(lists: Iterable[str], models: Sequence[Path]) -> dict[str, Path]:
    """Each with the first of the models that it can read."""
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
    """An ONNX export has names of its own for a PyTorch program's inputs and outputs, but keeps their order."""
    run = start()
    return lambda feed: dict(zip(outputs, run({theirs: feed[ours] for ours, theirs in inputs.items()}).values()))
