"""Element types and the types of values. Element types are NumPy's own."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from planish.ir import records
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
ORDERED: tuple[DType, ...] = (BOOL, *NUMBERS)

# These can only be moved around. Each narrow one takes a byte, and is worked on through its bits.
_NARROW_NAMES = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn"
_NARROW_NAMES += " float6_e2m3fn float6_e3m2fn"
NARROW_FLOATS: tuple[DType, ...] = tuple(np.dtype(getattr(ml_dtypes, name)) for name in _NARROW_NAMES.split())
NARROW_INTEGERS: tuple[DType, ...] = tuple(np.dtype(getattr(ml_dtypes, n)) for n in ("int4", "uint4", "int2", "uint2"))
STRING = np.dtype(object)

DTYPES: tuple[DType, ...] = (*ORDERED, *NARROW_FLOATS, *NARROW_INTEGERS, STRING)
# For the types that Arrow and NumPy's files lack, one that holds all of their values.
WIDER = {BF16: F32, **dict.fromkeys(NARROW_FLOATS, F32), **dict.fromkeys(NARROW_INTEGERS, I8)}


@records.stored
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


def working_dtype(dtype: DType) -> DType:
    """Give the type in which kernels compute with this one."""
    return F32 if dtype in HALVES else dtype


def raw(array: Array) -> Array:
    """Give an array's bytes in row-major order, without a copy if they lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(U8)
