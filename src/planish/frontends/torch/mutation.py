"""Custom operators that write in place, as PyTorch wraps them to make a graph free of side effects."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import refuse_any
from planish.frontends.torch.fallback import changed_by
from planish.frontends.torch.operators.common import Dims, filled
from planish.frontends.torch.operators.layouts import from_storage, places_in, storage
from planish.frontends.torch.registry import Site
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import I64
from planish.ops import Scatter
from planish.ops.build import gather
from planish.ops.folding import constant

if TYPE_CHECKING:
    from planish.frontends.torch.scope import Scope


@dataclass(frozen=True)
class _View:
    """An argument that is written to, as a part of one of the call's whole tensors."""

    base: int
    shape: Dims
    strides: Dims
    offset: Dim  # from the start of the storage
    is_whole: bool


def functionalized(scope: Scope, node: Any, target: Any, **arguments: Any) -> Any:
    """Gives the operator's results, or None for none, and then the new values of the tensors that it changes."""
    if not isinstance(target, torch._ops.OpOverload):
        raise UnsupportedError(f"{target.name()} changes a tensor from outside it in place, which is not supported")
    if (bases := arguments.pop("_all_bases", None)) is None:
        return scope.call(target, (), arguments, node, node.meta.get("val"))
    site, traced, bases = scope.site(node), node.meta["val"], list(bases)
    results, traced_bases = traced[: len(traced) - len(bases)], traced[len(traced) - len(bases) :]
    views = {name: _views_of(name, arguments, site) for name in changed_by(target)}
    listed = [view for view in pytree.tree_leaves(views) if view]
    # A view that covers its tensor, and shares it with no other, needs no lookup.
    parts = [view for view in listed if not view.is_whole or sum(other.base == view.base for other in listed) > 1]
    memory = {view.base: storage(node.kwargs["_all_bases"][view.base], site) for view in parts}
    places, given = {}, {view: bases[view.base] for view in listed}
    for view in parts:
        elements, _, first = memory[view.base]
        places[view] = places_in(view.shape, view.strides, view.offset - first, elements.shape[0])
        given[view] = gather(elements, 0, places[view], clamps=True)
    arguments |= pytree.tree_map_only(_View, given.__getitem__, views)
    expected = [given[view] if view in parts else traced_bases[view.base] for view in listed]
    results, changed = scope.call(target, (), arguments, node, [results, expected])
    for view, new in zip(listed, changed):
        bases[view.base] = bases[view.base] if view in parts else new
    for base, (elements, order, _) in memory.items():
        writes = [(places[view], new) for view, new in zip(listed, changed) if view.base == base]
        bases[base] = from_storage(_written(elements, writes), bases[base].shape, order)
    return [*results, *bases]


def _views_of(name: str, arguments: dict[str, Any], site: Site) -> Any:
    """Takes an argument's description out of the keywords. Gives a view, None, or a list of these."""

    def take(field: str) -> Any:
        return arguments.pop(f"_{name}_{field}", None)

    if (length := take("length")) is not None:
        return [_views_of(f"{name}_{index}", arguments, site) for index in range(length)]
    if (base := take("base_index")) is None:
        return None
    if (offset := take("storage_offset")) is not None:
        return _View(base, tuple(take("size")), tuple(take("stride")), offset, False)
    traced = site.node.kwargs["_all_bases"][base].meta["val"]
    shape, strides = (tuple(map(site.size_of, sizes)) for sizes in (traced.shape, traced.stride()))
    if (axis := take("slice_dim")) is not None:
        start, end = take("slice_start"), take("slice_end")
        return _View(base, (*shape[:axis], end - start, *shape[axis + 1 :]), strides, start * strides[axis], False)
    take("alias")
    return _View(base, shape, strides, site.size_of(traced.storage_offset()), True)


def _written(elements: Value, writes: list[tuple[Value, Value]]) -> Value:
    """The operator has worked on a copy of each view, which is the same only if no two share an element."""
    counts = filled(elements.shape, 0, I64)
    for places, new in writes:
        elements, counts = Scatter(0)(elements, new, places), Scatter(0, "add")(counts, constant(1, I64), places)
    if len(writes) > 1:
        refuse_any(counts > 1, "the operator writes to views that overlap")
    return elements
