"""Operators that take graphs, or other operators: branches, loops, and custom operators that write in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import pick, scalar
from planish.frontends.torch.mutation import functionalized
from planish.frontends.torch.scalars import as_tensor, number_in
from planish.frontends.torch.tensors import Complex
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import BOOL
from planish.ops.build import cast
from planish.ops.regions import branch, for_each, repeat

if TYPE_CHECKING:
    from planish.frontends.torch.scope import Scope


def _carried(items: Sequence[Any]) -> list[Value]:
    """Only tensors pass into and out of regions."""
    return [x if isinstance(x, Value) else x.parts if isinstance(x, Complex) else as_tensor(x) for x in items]


def _restored(tensors: Sequence[Value], traced: Sequence[Any]) -> list[Any]:
    return [
        number_in(x) if not hasattr(like, "shape") else Complex(x) if like.is_complex() else x
        for x, like in zip(tensors, traced)
    ]


def _flag(item: Any) -> Value:
    return cast(scalar("the condition", *_carried([item])), BOOL)


def cond(scope: Scope, node: Any, condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> list[Any]:
    traced = node.meta["val"]
    present = [place for place, like in enumerate(traced) if like is not None]

    def arm(module: Any) -> Callable[[], list[Value]]:
        return lambda: _carried([x for x in scope.run(module, operands) if x is not None])

    joined = _restored(branch(_flag(condition), arm(then), arm(otherwise)), [traced[place] for place in present])
    return list(map(dict(zip(present, joined)).get, range(len(traced))))


def while_loop(scope: Scope, node: Any, test: Any, body: Any, first: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
    traced = node.meta["val"]

    def tested(state: Sequence[Any]) -> list[Value]:
        return [_flag(*scope.run(test, [*state, *fixed])), *_carried(state)]

    def one_round(_: Dim, __: Value, *state: Value) -> list[Value]:
        return tested(scope.run(body, [*_restored(state, traced), *fixed]))

    return _restored(repeat(tested(first), one_round)[1:], traced)


def scan(
    scope: Scope, node: Any, body: Any, first: Sequence[Any], scanned: Sequence[Any], fixed: Sequence[Any]
) -> list[Any]:
    traced = node.meta["val"]
    if not all(isinstance(x, Value) for x in scanned):
        raise UnsupportedError("a loop over complex numbers is not supported")

    def one_round(index: Dim, *state: Value) -> list[Value]:
        return _carried(scope.run(body, [*_restored(state, traced), *(pick(x, 0, index) for x in scanned), *fixed]))

    return _restored(for_each(scanned[0].shape[0], _carried(first), one_round), traced)


def map_rows(scope: Scope, node: Any, body: Any, scanned: Sequence[Any], fixed: Sequence[Any]) -> list[Any]:
    return scan(scope, node, body, [], scanned, fixed)


def with_effects(scope: Scope, node: Any, token: None, target: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """A token keeps effects in order, which the order of a graph's nodes does anyway."""
    if not isinstance(target, torch._ops.OpOverload):
        raise UnsupportedError(f"the side effects of {target} are not supported")
    return [token, *scope.call(target, args, kwargs, node, list(node.meta["val"][1:]))]


HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "map_impl": map_rows,
    "with_effects": with_effects,
    "auto_functionalized": functionalized,
    "auto_functionalized_v2": functionalized,
}
