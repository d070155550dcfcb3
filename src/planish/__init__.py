"""An ahead-of-time inference compiler. The names here are its whole public surface."""

from planish.compiler import compile, load
from planish.errors import (
    AccuracyError,
    EngineFileError,
    InputError,
    ModelError,
    PlanishError,
    PluginError,
    UnsupportedError,
)
from planish.runtime.engine import Engine

__all__ = [
    "AccuracyError",
    "Engine",
    "EngineFileError",
    "InputError",
    "ModelError",
    "PlanishError",
    "PluginError",
    "UnsupportedError",
    "compile",
    "load",
]
