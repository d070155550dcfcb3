"""Element types and the types of values. Element types are NumPy's own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from planish.ir.dims import Dim, Shape, product

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

BOOL = np.dtype(np.bool_)
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BF16: DType = np.dtype(ml_dtypes.bfloat16)

HALVES: tuple[DType, ...] = (F16, BF16)
FLOATS: tuple[DType, ...] = (*HALVES, F32, F64)
INTEGERS: tuple[DType, ...] = (I8, I16, I32, I64, U8, U16, U32, U64)
NUMBERS = FLOATS + INTEGERS
DTYPES: tuple[DType, ...] = (BOOL, *NUMBERS)


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def with_shape(self, *shape: Dim) -> TensorType:
        return TensorType(self.dtype, shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"
