"""Taking a call's arguments apart along a pytree, and putting its results together along one."""

import collections
import json
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from planish.errors import InputError
from planish.ir.pytree import Container, Leaf, PyTree


def collect(tree: PyTree, given: Any, path: str, found: dict[str, Any]) -> None:
    """Check that an argument has a tree's structure and constants, and add its leaves to a feed."""
    if isinstance(tree, Leaf):
        found[tree.name] = given
    elif isinstance(tree, Container):
        for key, item, part in zip(tree.keys or range(len(tree.items)), tree.items, _parts(tree, given, path)):
            collect(item, part, f"{path}[{key!r}]", found)
    elif type(given) is not type(tree) or (given != tree and repr(given) != repr(tree)):  # NaN is itself here
        shown = repr(given) if isinstance(given, int | float | str | None) else f"a {type(given).__name__}"
        hint = "An argument that is not a tensor, or a dynamic integer, is fixed when building."
        raise InputError(f"the argument {path} is {shown}, but this engine was built for {tree!r}.", hint)


def _parts(container: Container, given: Any, path: str) -> Sequence[Any]:
    if container.kind == "dict" and isinstance(given, Mapping):
        if set(given).difference(container.spare) != set(container.keys):
            raise InputError(f"the argument {path} has the keys {list(given)}, but must have {list(container.keys)}.")
        if container.is_ordered:
            check_order(f"the keys of the argument {path}", container.keys, given)
        return [given[key] for key in container.keys]
    if container.kind != "dict" and isinstance(given, list | tuple):
        parts = given
    elif origin_of(type(given)) == container.origin and (node := _registered(container.origin)):
        parts, context = node.flatten_fn(given)
        if context_text(context) != container.context:
            raise InputError(f"the argument {path} is laid out as {context}, but must be as {container.context}.")
    else:
        raise InputError(
            f"the argument {path} is a {type(given).__name__}, but must be a {container.origin or container.kind}."
        )
    if len(parts) != len(container.items):
        raise InputError(f"the argument {path} has {len(parts)} items, but must have {len(container.items)}.")
    return parts


def check_order(what: str, keys: Sequence[Any], given: Mapping[Any, Any]) -> None:
    if (order := [key for key in given if key in keys]) != [key for key in keys if key in given]:
        raise InputError(
            f"{what} come in the order {order}, but the model depends on it, and was built for {list(keys)}."
        )


def filled(tree: PyTree, outputs: Mapping[str, Any]) -> Any:
    """Make the structure that a tree stands for, with an output in the place of each leaf."""
    if isinstance(tree, Leaf):
        output = outputs[tree.name]
        return output.tolist() if tree.number else output
    if not isinstance(tree, Container):
        return tree
    items = [filled(item, outputs) for item in tree.items]
    if tree.origin and (node := _registered(tree.origin)):
        return node.unflatten_fn(items, json.loads(tree.context))
    if tree.kind == "dict":
        return dict(zip(tree.keys, items))
    if tree.keys:
        return tuple.__new__(_named_tuple(tree), items)
    return items if tree.kind == "list" else tuple(items)


def _named_tuple(container: Container) -> Any:
    """Find the program's own class without running any of its code, or else make one with the same fields."""
    for kind in reversed(tuple.__subclasses__()):
        if vars(kind).get("_fields") == container.keys:
            for candidate in (kind, *kind.__subclasses__()):
                if origin_of(candidate) == container.origin:
                    return candidate
    return _plain_named_tuple(container.keys)


@cache
def _plain_named_tuple(keys: tuple[str, ...]) -> Any:
    return collections.namedtuple("Outputs", keys, rename=True)


def origin_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def context_text(context: Any) -> str | None:
    """Write a container's context as JSON, unless that cannot give it back as it is."""
    try:
        text = json.dumps(context)
    except (TypeError, ValueError):
        return None
    return text if json.loads(text) == context else None


def _registered(origin: str) -> Any:
    """Find how to take apart and make a class that this program has itself registered as a container."""
    nodes = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})
    return nodes.get(_classes(len(nodes)).get(origin)) if nodes else None


@cache
def _classes(count: int) -> dict[str, type]:
    """List the registered classes by origin. `count` keeps the cache from outliving a new registration."""
    nodes = sys.modules["torch.utils._pytree"].SUPPORTED_NODES
    return {origin_of(kind): kind for kind in nodes if isinstance(kind, type)}
