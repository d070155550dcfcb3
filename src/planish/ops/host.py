"""Operators that run in Python, between two stretches of native code."""

from dataclasses import dataclass

import numpy as np

from planish.ir.graph import Op
from planish.ir.types import STRING, Array, TensorType


class HostOp(Op):
    """Its `reference` is also its implementation. It may raise InputError.

    A size of a result that depends on data is a bare symbol that the operator `binds`.
    """


@dataclass(frozen=True)
class Strings(HostOp):
    """A constant of strings."""

    elements: tuple[str, ...]
    shape: tuple[int, ...]

    def infer(self) -> TensorType:
        return TensorType(STRING, self.shape)

    def reference(self) -> Array:
        return np.array(self.elements, STRING).reshape(self.shape)
