"""Whatever `compile` takes as a model, handed to the front end for its kind."""

from collections.abc import Mapping, Sequence
from typing import Any

from planish.errors import InputError
from planish.frontends.input_shapes import DimsOption, ShapesOption
from planish.ir.graph import Graph


def import_model(
    model: Any, samples: Sequence[Any] | None, shapes: ShapesOption | None, dims: DimsOption | None, fallback: bool
) -> tuple[Graph, list[Mapping[str, Any]]]:
    """Also gives the samples as feeds."""
    from planish.frontends.onnx import import_onnx

    if not isinstance(samples, list | tuple | None):
        hint = "Pass samples=[feed], where a feed is a dict from input names to arrays."
        raise InputError(f"samples is a list of feeds, not a {type(samples).__name__}.", hint)
    return import_onnx(model, shapes, dims), list(samples or ())
