"""Finding an engine's inputs among the arguments of a call, as its `Signature` lays them out."""

import json
import sys
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from functools import cache
from typing import Any

from planish.errors import InputError
from planish.ir.convention import Leaf, Nest, Path, Signature, Tree

Feed = dict[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def arguments_in(sample: Any) -> Arguments:
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return (tuple(sample) if isinstance(sample, list | tuple) else (sample,)), {}


def given_inputs(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Feed:
    """Inputs that are missing are left for the run to report, since some may be."""
    names = [name for name, _ in signature.parameters]
    if len(args) > signature.positional:
        message = f"this engine takes {signature.positional} positional argument(s), but was given {len(args)}."
        raise InputError(message, _listed(signature))
    arguments = dict(zip(names, args))
    for name, item in kwargs.items():
        if name in arguments or name not in names:
            problem = "is given twice" if name in arguments else "is not one that the engine was built with"
            raise InputError(f"the argument {name!r} {problem}.", _listed(signature))
        arguments[name] = item
    if signature.ordered:
        _check_order("the keywords", signature.ordered, kwargs)
    found: Feed = {}
    for name, tree in signature.parameters:
        if name in arguments:
            _collect(tree, arguments[name], name, found)
        elif not isinstance(tree, Leaf) and name not in signature.defaulted:
            raise InputError(f"the argument {name!r} is missing.", _listed(signature))
    return found


def _listed(signature: Signature) -> str:
    texts = [name if isinstance(tree, Leaf | Nest) else f"{name}={tree!r}" for name, tree in signature.parameters]
    texts[signature.positional : signature.positional] = ["*"] * (signature.positional < len(texts))
    return f"It is called as engine({', '.join(texts)})."


def _collect(tree: Tree, given: Any, path: str, found: Feed) -> None:
    if isinstance(tree, Leaf):
        found[tree.name] = given
    elif isinstance(tree, Nest):
        for key, item, part in zip(tree.keys or range(len(tree.items)), tree.items, _parts(tree, given, path)):
            _collect(item, part, f"{path}[{key!r}]", found)
    elif type(given) is not type(tree) or (given != tree and repr(given) != repr(tree)):  # NaN is itself here
        shown = repr(given) if isinstance(given, int | float | str | None) else f"a {type(given).__name__}"
        hint = "An argument that is not a tensor, or a dynamic integer, is fixed when building."
        raise InputError(f"the argument {path} is {shown}, but this engine was built for {tree!r}.", hint)


def _parts(nest: Nest, given: Any, path: str) -> Sequence[Any]:
    if nest.kind == "dict" and isinstance(given, Mapping):
        if set(given).difference(nest.spare) != set(nest.keys):
            raise InputError(f"the argument {path} has the keys {list(given)}, but must have {list(nest.keys)}.")
        if nest.is_ordered:
            _check_order(f"the keys of the argument {path}", nest.keys, given)
        return [given[key] for key in nest.keys]
    if nest.kind != "dict" and isinstance(given, list | tuple):
        parts = given
    elif origin_of(type(given)) == nest.origin and (node := registered(nest.origin)):
        parts, context = node.flatten_fn(given)
        if context_text(context) != nest.context:
            raise InputError(f"the argument {path} is laid out as {context}, but must be as {nest.context}.")
    else:
        raise InputError(f"the argument {path} is a {type(given).__name__}, but must be a {nest.origin or nest.kind}.")
    if len(parts) != len(nest.items):
        raise InputError(f"the argument {path} has {len(parts)} items, but must have {len(nest.items)}.")
    return parts


def _check_order(what: str, keys: Sequence[Any], given: Mapping[Any, Any]) -> None:
    if (order := [key for key in given if key in keys]) != [key for key in keys if key in given]:
        raise InputError(
            f"{what} come in the order {order}, but the model depends on it, and was built for {list(keys)}."
        )


def items_of(container: Any) -> dict[Any, Any]:
    """What a container holds, by its keys, positions or attributes."""
    if isinstance(container, Mapping | Sequence):
        return dict(container if isinstance(container, Mapping) else enumerate(container))
    return dict(getattr(container, "__dict__", ()))


def item_at(arguments: Mapping[str, Any], path: Path) -> Any:
    found: Any = arguments
    for key in path:
        found = items_of(found)[key]
    return found


def check_editable(arguments: Mapping[str, Any], signature: Signature) -> None:
    for path in (*signature.removes, *(path for path, _ in signature.assigns)):
        holder = item_at(arguments, path[:-1])
        if isinstance(holder, Mapping | Sequence) and not isinstance(holder, MutableMapping | MutableSequence):
            raise InputError(
                f"the model changes the argument {path[0]}, so no {type(holder).__name__} can stand in it."
            )


def edit(arguments: Mapping[str, Any], removed: Sequence[Path], assigned: Sequence[tuple[Path, Any]]) -> None:
    """Changes the containers among a call's arguments. The paths lead through them as they were."""
    holders: dict[Path, Any] = {path: item_at(arguments, path[:-1]) for path in (*removed, *dict(assigned))}
    for path in removed:
        del _entries(holders[path])[path[-1]]
    for path, item in assigned:
        if isinstance(holder := holders[path], Sequence) and path[-1] == len(holder):
            holders[path].append(item)
        else:
            _entries(holder)[path[-1]] = item


def _entries(container: Any) -> Any:
    return container if isinstance(container, Mapping | Sequence) else vars(container)


def origin_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def context_text(context: Any) -> str | None:
    """None for what JSON cannot give back as it is."""
    try:
        text = json.dumps(context)
    except (TypeError, ValueError):
        return None
    return text if json.loads(text) == context else None


def registered(origin: str) -> Any:
    """How to take apart and make a class that this program has itself registered as a container."""
    nodes = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})
    return nodes.get(_classes(len(nodes)).get(origin)) if nodes else None


@cache
def _classes(count: int) -> dict[str, type]:
    """`count` keeps the cache from outliving a new registration."""
    nodes = sys.modules["torch.utils._pytree"].SUPPORTED_NODES
    return {origin_of(kind): kind for kind in nodes if isinstance(kind, type)}
