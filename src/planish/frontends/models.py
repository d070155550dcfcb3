"""Whatever `compile` takes as a model, handed to the front end for its kind."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, TypeAlias

from planish.errors import InputError, UnsupportedError
from planish.frontends.input_shapes import DimsOption, ShapesOption, Size
from planish.interface.calls import feeds_of
from planish.ir.graph import Graph

# By input. None stands for a size or a rank that is not stated.
DeclaredShapes: TypeAlias = Mapping[str, Sequence[Size] | None]


def import_model(
    model: Any,
    samples: Sequence[Any] | None,
    shapes: ShapesOption | None,
    dims: DimsOption | None,
    fallback: bool,
    is_ragged: bool = False,
    unrolls: bool = False,
) -> tuple[Graph, list[Mapping[str, Any]]]:
    """Read a model as a graph, and its samples as feeds. `unrolls` spells out PyTorch's recurrent layers in time."""
    if not isinstance(samples, list | tuple | None):
        hint = "Pass samples=[feed], where a feed is a dict from input names to arrays."
        raise InputError(f"samples is a list of feeds, not a {type(samples).__name__}.", hint)
    if is_pytorch(model):
        from planish.frontends.torch import import_torch

        graph = import_torch(model, samples or (), shapes, dims, fallback, unrolls)
    else:
        from planish.frontends.onnx import import_onnx

        graph = import_onnx(model, shapes, dims, keeps_axes=is_ragged)  # tokens are packed by their axes
    return graph, feeds_of(graph.interface, samples or ())


def declared_shapes(model: Any) -> DeclaredShapes:
    """Read the shapes that a model's file states for its inputs."""
    if is_pytorch(model):
        with warnings.catch_warnings(action="ignore"):  # a build repeats them
            return {port.name: port.shape for port in import_model(model, None, None, None, True)[0].interface.inputs}
    from planish.frontends.onnx.declarations import declared
    from planish.frontends.onnx.reading import ModelFile
    from planish.frontends.onnx.scope import inputs_of

    return {value.name: declared(value.type).shape for value in inputs_of(ModelFile(model).model.graph)}


def is_pytorch(model: Any) -> bool:
    if isinstance(model, str | os.PathLike) and str(os.fspath(model)).lower().endswith(".pt2"):
        if find_spec("torch") is None:
            raise UnsupportedError("reading a .pt2 file needs PyTorch.", "Install it: pip install 'planish[torch]'")
        return True
    if (torch := sys.modules.get("torch")) is None:
        return False
    program = getattr(sys.modules.get("planish.frontends.torch.program"), "Program", ())
    return isinstance(model, (torch.nn.Module, torch.export.ExportedProgram, program))
