"""Running a module beside its export, for the two things that export assumes and keeps no guard for.

It answers `size == 1` with no, and it takes inputs to be laid out like its examples.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils import _pytree as pytree

from planish.errors import ModelError


def missing_guards(module: Any, exported: Any, names: Sequence[str], samples: Sequence[list[Any]]) -> list[str]:
    """For the axes on which a size of 1 would give a wrong result. `module` takes each sample as one list."""
    traced = cache(lambda: exported.module(check_guards=False))
    ties = _tied_axes(exported, len(names))
    dense = {i: inputs for i, inputs in enumerate(samples) if not any(getattr(x, "is_nested", False) for x in inputs)}
    for number, inputs in dense.items():
        has_one = any(inputs[i].shape[axis] == 1 for tied in ties for i, axis in tied)
        is_strided = any(isinstance(x, torch.Tensor) and not x.is_contiguous() for x in inputs)
        if (has_one or is_strided) and not _agree(module, traced(), inputs):
            if has_one:
                hint = "Build one engine from such samples alone and another from the rest, or use torch.compile."
                raise ModelError(f"the module treats the size of 1 in samples[{number}] differently from others.", hint)
            hint = "An engine works on contiguous copies. Pass such samples if that is what you mean."
            raise ModelError(f"what the module does depends on the strides of samples[{number}].", hint)
    guards = []
    for tied in ties if dense else ():
        inputs = list(min(dense.values(), key=lambda sample: sum(torch.as_tensor(x).numel() for x in sample)))
        for i, axis in tied:
            inputs[i] = inputs[i].narrow(axis, 0, min(inputs[i].shape[axis], 1))
        if not _agree(module, traced(), inputs):
            i, axis = tied[0]
            guards.append(f"L['inputs'][{i}].size()[{axis}] != 1")
            message = f"the module treats a size of 1 on axis {axis} of {names[i]!r} differently from larger ones"
            warnings.warn(f"{message}, so the engine will refuse it.", stacklevel=7)
    return guards


def _tied_axes(exported: Any, count: int) -> list[list[tuple[int, int]]]:
    """The inputs and axes of each dynamic size. The inputs are the last placeholders."""
    placeholders = list(exported.graph.find_nodes(op="placeholder"))
    ties: dict[Any, list[tuple[int, int]]] = {}
    for number, node in enumerate(placeholders[len(placeholders) - count :]):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                ties.setdefault(size.node.expr, []).append((number, axis))
    return list(ties.values())


def _agree(module: Any, traced: Any, inputs: list[Any]) -> bool:
    results = []
    for model, layout in (module, torch.preserve_format), (traced, torch.contiguous_format):
        own = [x.clone(memory_format=layout) if isinstance(x, torch.Tensor) else x for x in inputs]
        try:
            with torch.no_grad(), torch.random.fork_rng([]), _unchanged(model):
                leaves = pytree.tree_leaves([model(own), own])
                results.append([torch.as_tensor(x).clone() for x in leaves if not isinstance(x, str | None)])
        except Exception:  # the model's own code, which then has no right result; or the engine refuses this size too
            return True
    return len(results[0]) == len(results[1]) and all(map(_is_close, *results))


def _is_close(a: Any, b: Any) -> bool:
    """A size of 1 may take another kernel, which rounds otherwise."""
    if a.shape != b.shape or not a.is_floating_point():
        return a.shape == b.shape and bool(a.is_complex() or a.equal(b))
    tolerance = 1e-4 if a.element_size() >= 4 and a.is_cpu else 3e-2
    a, b = a.double(), b.double()
    finite = a.isfinite() & b.isfinite()
    if not torch.allclose(a[~finite], b[~finite], equal_nan=True):
        return False
    return bool((a - b)[finite].norm() <= tolerance * a[finite].norm() + 1e-6)


@contextmanager
def _unchanged(model: Any) -> Iterator[None]:
    """Its buffers and plain attributes are put back."""
    tables = [(table, dict(table)) for part in model.modules() for table in (vars(part), part._buffers)]
    held = [x for _, table in tables for x in table.values() if isinstance(x, torch.Tensor)]
    contents = [(x, x.clone()) for x in held]
    try:
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)
        for x, before in contents:
            if not x.equal(before):
                x.copy_(before)
