"""Finding an engine's inputs among the arguments of a call, as its `Signature` lays them out."""

from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

from planish.errors import InputError
from planish.interface.pytrees import check_order, collect
from planish.ir.pytree import Container, Leaf, Path, Signature

Feed = dict[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def arguments_in(sample: Any) -> Arguments:
    """Read a sample as the positional and keyword arguments of a call."""
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return (tuple(sample) if isinstance(sample, list | tuple) else (sample,)), {}


def given_inputs(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Feed:
    """Make a feed of a call's arguments. Missing inputs are left for the run to report, since some are optional."""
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
        check_order("the keywords", signature.ordered, kwargs)
    found: Feed = {}
    for name, tree in signature.parameters:
        if name in arguments:
            collect(tree, arguments[name], name, found)
        elif not isinstance(tree, Leaf) and name not in signature.defaulted:
            raise InputError(f"the argument {name!r} is missing.", _listed(signature))
    return found


def _listed(signature: Signature) -> str:
    texts = [name if isinstance(tree, Leaf | Container) else f"{name}={tree!r}" for name, tree in signature.parameters]
    if signature.positional < len(texts):
        texts.insert(signature.positional, "*")
    return f"It is called as engine({', '.join(texts)})."


def items_of(container: Any) -> dict[Any, Any]:
    """List what a container holds, by its keys, positions or attributes."""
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
    """Change the containers among a call's arguments. The paths lead through them as they were."""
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
