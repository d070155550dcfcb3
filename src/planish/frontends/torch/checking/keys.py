"""Export takes dicts to have its examples' keys, in their order. This finds how far a module depends on that."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from planish.frontends.torch.checking.trials import Trial
from planish.frontends.torch.wrapping import containers
from planish.interface.arguments import Arguments, edit, item_at
from planish.ir.pytree import Container, Path, PyTree, Signature

_MOST_ORDERS = 24


def with_orders(trial: Trial, signature: Signature) -> Signature:
    """Marks the dicts whose order matters, and the keywords if the module takes them as such a dict."""

    def matters(path: Path, keys: Sequence[Any]) -> bool:
        orders = _other_orders(tuple(keys))[: _MOST_ORDERS if trial.is_cheap(trial.sizes_of(trial.small)) else 2]
        return any(_minds(trial, partial(reorder, path, order)) for order in orders)

    def reorder(path: Path, order: Sequence[Any], arguments: Arguments) -> None:
        held = item_at(trial.flat.by_name(arguments), path) if path else arguments[1]
        for key in order:
            held[key] = held.pop(key)

    usual, formal = trial.flat.arguments(trial.small), inspect.signature(trial.flat.model.forward).parameters
    keywords = [name for name in usual[1] if name not in formal]
    for path, held, items in containers(trial.flat.by_name(usual)):
        if path and isinstance(held, dict) and matters(path, list(items)):
            signature = _with_container(signature, path, is_ordered=True)
    return replace(signature, ordered=tuple(keywords)) if matters((), keywords) else signature


def _minds(trial: Trial, arrange: Callable[[Arguments], None]) -> bool:
    return not trial.passes(lambda x: trial.compare(trial.outcome(x), trial.first_outcome(x, arrange)), trial.small)


def _other_orders(keys: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The most different ones first."""
    turned = [keys[first:] + keys[:first] for first in range(len(keys))]
    orders = [keys[::-1], *turned, *itertools.islice(itertools.permutations(keys), _MOST_ORDERS)]
    return [order for order in dict.fromkeys(orders) if order != keys]


def with_spare_keys(trial: Trial, signature: Signature) -> Signature:
    """Lets a dict come back with the keys that the module has added to it, unless the module then reads them."""
    fresh, used = trial.flat.by_name(trial.flat.arguments(trial.small)), list[Arguments]()
    dicts = {path: held for path, held, _ in containers(fresh) if isinstance(held, dict)}
    added = [path for path in trial.flat.edits.assigned if path[-1] not in dicts.get(path[:-1], path[-1:])]

    def carry_over(arguments: Arguments) -> None:
        edit(trial.flat.by_name(arguments), (), [(path, item_at(trial.flat.by_name(used[0]), path)) for path in added])

    if not added:
        return signature
    trial.first_outcome(trial.varied(trial.small), used.append)
    if not _minds(trial, carry_over):
        for path in dict.fromkeys(path[:-1] for path in added):
            signature = _with_container(signature, path, spare=tuple(each[-1] for each in added if each[:-1] == path))
    return signature


def _with_container(signature: Signature, path: Path, **fields: Any) -> Signature:
    def changed(tree: PyTree, rest: Path) -> PyTree:
        if not isinstance(tree, Container) or not rest:
            return replace(tree, **fields) if isinstance(tree, Container) else tree
        pairs = zip(tree.keys if tree.kind == "dict" else range(len(tree.items)), tree.items)
        return replace(tree, items=tuple(changed(item, rest[1:]) if key == rest[0] else item for key, item in pairs))

    parameters = ((name, changed(tree, path[1:]) if name == path[0] else tree) for name, tree in signature.parameters)
    return replace(signature, parameters=tuple(parameters))
