"""Running PyTorch's tracers: their errors and warnings, and what they would leave behind."""

import linecache
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from planish.errors import ModelError, PlanishError


@contextmanager
def tracing(what: str, hint: str = "") -> Iterator[None]:
    """PyTorch's tracers fail in every way that the model's own code can."""
    try:
        # One is about PyTorch's own code. The other is about state, and a trial tells whether that matters.
        with ignored_warnings(r"LeafSpec|The tensor attribute.* assigned during export"):
            yield
    except (PlanishError, MemoryError):
        raise
    except Exception as error:
        lines = str(error).strip().splitlines()[:12]
        raise ModelError(f"{what}: {type(error).__name__}: " + "\n  ".join(lines), hint) from error


@contextmanager
def ignored_warnings(pattern: str = "") -> Iterator[None]:
    """Ignores them on this thread only. `catch_warnings` would also undo what other threads do to the filters."""
    thread = threading.get_ident()
    matcher = SimpleNamespace(match=lambda text: threading.get_ident() == thread and re.search(pattern, text))
    filters, entry = cast(list[Any], warnings.filters), ("ignore", matcher, Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # somebody has reset them
            filters.remove(entry)


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raises a MemoryError where PyTorch's allocator fails, or a tensor's size overflows."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or re.search("allocate memory|overflow", str(error)):
            raise MemoryError from error
        raise


@contextmanager
def forgetting_traces() -> Iterator[None]:
    """Frees the source text of the graphs that this thread makes meanwhile, which PyTorch would keep for ever.

    It also empties the caches of `ShapeEnv`, whose keys keep every trace's sizes and fake tensors alive.
    """
    loader, thread, keys = torch.fx.graph_module._loader, threading.get_ident(), list[str]()

    def cache(*args: Any, **kwargs: Any) -> str:
        key: str = type(loader).cache(loader, *args, **kwargs)
        if threading.get_ident() == thread and key.startswith("<eval_with_key>"):
            keys.append(key)
        return key

    try:
        with mock.patch.object(loader, "cache", cache):
            yield
    finally:
        for key in keys:
            loader.eval_cache.pop(key, None)
            linecache.cache.pop(key, None)
        for method in vars(ShapeEnv).values():
            while method is not None and not hasattr(method, "cache_clear"):
                method = getattr(method, "__wrapped__", None)
            if method is not None:
                method.cache_clear()
