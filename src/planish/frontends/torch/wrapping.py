"""The module that is exported in a model's place. It spells out the side effects that export would drop."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from planish.frontends.torch.conditions import Conditions
from planish.frontends.torch.program import WRAPPED
from planish.frontends.torch.stand_ins import StandingIn
from planish.interface.arguments import Arguments, items_of
from planish.ir.pytree import Leaf, Path, PyTree


@dataclass
class Edits:
    """What the traced call did to the containers among its arguments."""

    assigned: list[Path] = field(default_factory=list)
    removed: list[Path] = field(default_factory=list)


class Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes the inputs as one list, so that nothing depends on how export names the parts of a signature.

    Gives the model's result, and a dict of what the model has put into its arguments.
    """

    def __init__(self, module: Any, spec: Any, leaves: Sequence[PyTree], positional: Sequence[str]) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        self.spec, self.leaves, self.positional, self.edits = spec, leaves, positional, Edits()
        self.conditions = Conditions()  # on sizes, that the traced call met

    @property
    def model(self) -> Any:
        return self.get_submodule(WRAPPED)

    def arguments(self, inputs: Sequence[Any]) -> Arguments:
        rest = iter(inputs)
        leaves = [next(rest) if isinstance(leaf, Leaf) else leaf for leaf in self.leaves]
        arguments: Arguments = pytree.tree_unflatten(leaves, self.spec)
        return arguments

    def by_name(self, arguments: Arguments) -> dict[str, Any]:
        return dict(zip(self.positional, arguments[0])) | arguments[1]

    def forward(self, inputs: list[Any]) -> Any:
        args, kwargs = arguments = self.arguments(inputs)
        buffers, before = _buffers(self), list(containers(self.by_name(arguments)))[1:]
        with _DataInPlace(), StandingIn(), self.conditions.noting(torch._guards.detect_fake_mode(inputs).shape_env):
            result = self.model(*args, **kwargs)
        assigned, removed = dict[Path, Any](), list[Path]()
        for path, container, old in before:
            new = items_of(container)
            assigned |= {(*path, key): item for key, item in new.items() if old.get(key, old) is not item}
            removed += [(*path, key) for key in reversed(old) if key not in new]
        self.edits.assigned, self.edits.removed = list(assigned), removed
        named = {".".join(map(str, (*path, "updated"))): item for path, item in assigned.items()}
        return _with_assignments_in_place(self, buffers, (result, named), inputs)


def containers(item: Any, path: Path = ()) -> Iterator[tuple[Path, Any, dict[Any, Any]]]:
    """Each container within a tree of arguments, outer ones first, with its path and what it holds now."""
    if not pytree.tree_is_leaf(item):
        items = items_of(item)
        yield path, item, items
        for key, part in items.items():
            yield from containers(part, (*path, key))


class _DataInPlace(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Export drops `x.data = y`, so it becomes a write to x, and loses track of `x.data`, so it becomes a view."""

    def __torch_function__(self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__ and _is_alike(*args):
            args[0].copy_(args[1])
            return None
        return function(*args, **kwargs or {})


def _is_alike(old: Any, new: Any) -> bool:
    if old is None or new is None or (old.dtype, old.dim()) != (new.dtype, new.dim()):
        return False
    return bool(statically_known_true(sym_eq(old.shape, new.shape)))


def _buffers(module: Any) -> dict[str, Any]:
    return {f"{path}.{name}": x for path, part in module.named_modules() for name, x in part._buffers.items()}


def _with_assignments_in_place(module: Any, before: Mapping[str, Any], result: Any, inputs: Sequence[Any]) -> Any:
    """Export drops `self.buffer = x` in every module but the outermost, so it becomes a write to the old buffer.

    One that gets another shape or type cannot be state. It is put back, and a trial tells whether that matters.
    """
    assigned = {name: x for name, x in _buffers(module).items() if x is not before.get(name)}
    kept = {name: x.clone() for name, x in assigned.items() if _is_alike(before.get(name), x)}
    if kept:  # results and new values may be views of the old buffers
        copies = {id(x): x.clone() for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)}
        copies |= {id(x): x for x in inputs}
        result = pytree.tree_map_only(torch.Tensor, lambda x: copies[id(x)], result)
    for name in assigned:
        path, _, key = name.rpartition(".")
        buffers = module.get_submodule(path)._buffers
        if name in before:
            buffers[key] = before[name].copy_(kept[name]) if name in kept else before[name]
        else:
            del buffers[key]
    return result
