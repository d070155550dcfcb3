"""PyTorch's pytrees as the plain records of an interface."""

from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch.utils import _pytree as pytree

from planish.errors import UnsupportedError
from planish.interface.pytrees import context_text, origin_of
from planish.ir.pytree import Container, Path, PyTree


def tree_of(spec: Any, leaf: Callable[[Path], PyTree], path: Path = ()) -> PyTree:
    """`leaf` is called for each leaf in order."""
    if spec.is_leaf():
        return leaf(path)
    kind: Literal["tuple", "list", "dict"] = "list" if spec.type is list else "tuple"
    keys, origin, context = (), "", context_text(spec.context)
    if spec.type is namedtuple:
        keys, origin, context = spec.context._fields, origin_of(spec.context), "null"
    elif spec.type not in (tuple, list):
        found = _keys_in(spec.context, spec.num_children)
        if found is None and issubclass(spec.type, Mapping):
            raise UnsupportedError(f"the keys of a dict must be strings or integers, but are {spec.context}")
        kind, keys = ("tuple", ()) if found is None else ("dict", found)
        origin = origin_of(spec.type) if spec.type is not dict and context else ""
    labels = keys or range(spec.num_children)
    items = tuple(tree_of(child, leaf, (*path, label)) for label, child in zip(labels, spec.children()))
    return Container(kind, items, keys, origin, context if origin and context else "null")


def leaves_by_path(tree: Any) -> dict[Path, Any]:
    (leaves, spec), paths = pytree.tree_flatten(tree), list[Path]()
    tree_of(spec, paths.append)
    return dict(zip(paths, leaves))


def _keys_in(context: Any, count: int) -> Any:
    """A mapping's context is its keys, and those of a dataclass or a defaultdict have them as one of two parts."""
    for part in [context, *(context if isinstance(context, list | tuple) else ())]:
        if isinstance(part, list) and len(part) == count and all(type(key) in (str, int) for key in part):
            return tuple(part)
    return None
