"""Holding engines to eager PyTorch."""

import copy

import torch
from torch.utils import _pytree as pytree

import planish

DYNAMIC = torch.export.Dim.DYNAMIC


def rand(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def module_of(function):
    """With the function's own signature."""
    return type("Model", (torch.nn.Module,), {"forward": staticmethod(function)})()


def built(model, *samples, **options):
    model = module_of(model) if type(model).__name__ == "function" else model
    return planish.compile(model, samples=samples, tune="off", **options)


def exported(function, example, *dynamic_shapes):
    return torch.export.export(module_of(function), example, dynamic_shapes=dynamic_shapes or None)


def assert_same(got, want, tolerance=1e-5):
    assert pytree.tree_structure(got) == pytree.tree_structure(want)
    for number, pair in enumerate(zip(pytree.tree_leaves(got), pytree.tree_leaves(want))):
        assert type(pair[0]) is type(pair[1])
        torch.testing.assert_close(
            *pair, rtol=10 * tolerance, atol=tolerance, equal_nan=True, msg=lambda text, n=number: f"result {n}: {text}"
        )


def check(function, *samples, also=(), tolerance=1e-5, **options):
    """Build from the samples, with no host step. Then compare on them, and on further arguments."""
    engine = built(function, *samples, **{"fallback": False, **options})
    for arguments in [*samples, *also]:
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        with torch.no_grad():
            assert_same((engine(*ours), ours), (function(*theirs), theirs), tolerance)
    return engine
