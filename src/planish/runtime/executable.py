"""A program with its code for one target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from planish.ir.interface import Interface
from planish.ir.program import Program
from planish.ir.types import TensorType
from planish.ir.weights import Weight


class Code(Protocol):
    """What a back end makes of a program: a stored record, which only that back end's runner looks into."""

    @property
    def size(self) -> int:
        """The bytes of its kernels."""


@dataclass(frozen=True)
class Executable:
    """What a runner is made from. Nothing may keep it, since its weights may be a mapping of the model's file."""

    target: str
    inputs: tuple[tuple[str, TensorType], ...]
    outputs: tuple[tuple[str, TensorType], ...]
    weights: tuple[Weight, ...]
    code: Code
    # Gives the program, and may be kept. One from a file is decoded at the first call, which most loads never make.
    program: Callable[[], Program]
    interface: Interface
    accuracy: tuple[tuple[str, float], ...] = ()
