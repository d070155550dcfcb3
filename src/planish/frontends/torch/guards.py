"""The conditions on which a program was exported, as checks of every run. Their text is read, never run."""

import ast
import contextlib
import re
from collections.abc import Mapping
from typing import Any

from planish.frontends.torch import scalars
from planish.frontends.torch.program import Program
from planish.frontends.torch.scope import Weight
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.pytree import Path


class _AboutStrides(Exception):
    """A guard speaks of an input's strides, which an engine's signature checks where they matter."""


def require_guards(program: Program, placeholders: Mapping[str, Any], symbols: Mapping[str, Dim]) -> None:
    def source(node: ast.expr) -> Any:
        path: Path = ()
        while not isinstance(node, ast.Name):
            match node:
                case ast.Subscript(inner, ast.Constant(str() | int() as key)) | ast.Attribute(inner, key):
                    node, path = inner, (key, *path)
                case _:
                    return None
        # The parts of *args and **kwargs have names of their own.
        spellings = [path, ("_".join(map(str, path[:2])), *path[2:]), path[1:]]
        return next((placeholders[program.sources[each]] for each in spellings if each in program.sources), None)

    def look_up(node: ast.expr) -> Any:
        match node:
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size"), []), ast.Constant(int(axis))):
                return x.shape[axis] if isinstance(x := source(tensor), Value) and axis < x.rank else None
            case ast.Subscript(ast.Call(ast.Attribute(_, "stride"))) | ast.Call(ast.Attribute(_, "storage_offset")):
                raise _AboutStrides
            case ast.Name(name):
                return symbols.get(name)
        return None if isinstance(found := source(node), Value | Weight) else found

    for guard in program.guards:
        with contextlib.suppress(_AboutStrides):
            shown = re.sub(r"L\['(\w+)'\]", r"\1", guard)
            for path, key in program.sources.items():
                if key in program.inputs and len(path) == 2:
                    shown = shown.replace(f"{path[0]}[{path[1]!r}]", program.inputs[key])
            scalars.demand(scalars.evaluate(guard, look_up), f"it was exported on the condition {shown}")
