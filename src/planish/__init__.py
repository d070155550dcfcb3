"""An ahead-of-time inference compiler. The names here are its whole public surface."""

import importlib
from typing import TYPE_CHECKING

from planish.compiler import compile, load
from planish.engine import Engine
from planish.errors import (
    AccuracyError,
    EngineFileError,
    InputError,
    ModelError,
    PlanishError,
    PluginError,
    UnsupportedError,
)
from planish.interface.ragged import Ragged

if TYPE_CHECKING:
    from planish import backend, plugin, ray, verify
    from planish.compat.session import (
        ExecutionMode,
        GraphOptimizationLevel,
        InferenceSession,
        SessionOptions,
        get_available_providers,
    )

__all__ = [
    "AccuracyError",
    "Engine",
    "EngineFileError",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "ModelError",
    "PlanishError",
    "PluginError",
    "Ragged",
    "SessionOptions",
    "UnsupportedError",
    "backend",
    "compile",
    "get_available_providers",
    "load",
    "plugin",
    "ray",
    "verify",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    """Loading and running an engine must not pay for importing the other doors, some of which import onnx."""
    if name in ("backend", "plugin", "ray", "verify"):
        return importlib.import_module(f"planish.{name}")
    if name in __all__:
        return getattr(importlib.import_module("planish.compat.session"), name)
    raise AttributeError(f"module 'planish' has no attribute {name!r}")
