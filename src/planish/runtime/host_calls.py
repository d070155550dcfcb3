"""Serving a host step: an operator that runs in Python, on the memory of a run."""

from collections.abc import Sequence

import numpy as np

from planish.errors import InputError
from planish.ir import dims, records
from planish.ir.dims import Polynomial, Symbol
from planish.ir.types import I64, STRING, DType
from planish.runtime.context import Context
from planish.runtime.executable import HostCall
from planish.runtime.strings import StringTable


def call_host(call: HostCall, context: Context, strings: StringTable) -> None:
    known, operands = context.symbols(), []
    for slot, offset, type in call.operands:
        array = context.view(slot, dims.evaluate(offset, known), native_dtype(type.dtype), context.evaluate(type.shape))
        operands.append(strings.decode(array) if type.dtype == STRING else array.copy())
    try:
        with np.errstate(all="ignore"):
            results = records.replace(call.op, Polynomial, lambda dim: dims.evaluate(dim, known)).reference(*operands)
    except InputError as error:
        raise InputError(f"{error.message}{at_node(call.sources)}.", error.hint) from None
    for (slot, type), result in zip(call.results, results if isinstance(results, tuple) else [results], strict=True):
        array = strings.encode(np.asarray(result, type.dtype))
        for size, actual in zip(type.shape, array.shape):
            if isinstance(symbol := dims.as_atom(size), Symbol) and symbol in call.op.binds:
                context.frame[context.layout.symbol(symbol)] = actual
        assert array.shape == context.evaluate(type.shape), f"{call.op} gave the shape {array.shape} for {type}"
        context.reserve(slot, array.nbytes)
        context.view(slot, 0, array.dtype, array.shape)[...] = array


def native_dtype(dtype: DType) -> DType:
    return I64 if dtype == STRING else dtype


def at_node(sources: Sequence[str]) -> str:
    return f" (at node {sources[0]!r})" if sources else ""
