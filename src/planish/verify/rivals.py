"""Other runtimes behind one face: a function that starts one, and gives what runs a feed."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from planish.compat.replacing import real_onnxruntime
from planish.errors import PlanishError
from planish.interface.feeds import Feed

Run: TypeAlias = Callable[[Feed], Feed]


def start_onnxruntime(model: str | os.PathLike[str] | bytes, threads: int, optimizes: bool = True) -> Run:
    onnxruntime = real_onnxruntime()
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # its errors arrive as exceptions
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(names, feed)))


def start_torch(model: Path, threads: int, outputs: Sequence[str | None]) -> Run:
    """Run a program eagerly. It may be the twin of an ONNX file, so where names differ, places in order count."""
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

    def run(feed: Feed) -> Feed:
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
