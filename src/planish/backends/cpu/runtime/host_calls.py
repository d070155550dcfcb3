"""Serving a host step: an operator that runs in Python, on the memory of a run."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from planish.backends.cpu.runtime.context import Context
from planish.errors import InputError, PluginError
from planish.ir import dims, records
from planish.ir.dims import Polynomial, Symbol
from planish.ir.types import I64, STRING, U8, Array, DType
from planish.ops.plugins import PluginCall
from planish.runtime.executable import HostCall
from planish.runtime.strings import StringTable


def call_host(call: HostCall, context: Context, strings: StringTable, owners: Sequence[Array | None] = ()) -> None:
    """`owners` are the arrays behind the first slots, whose memory is not the context's own."""
    known, operands = context.symbols(), []
    op = records.replace(call.op, Polynomial, lambda dim: dims.evaluate(dim, known))
    if isinstance(op, PluginCall):
        return _call_plugin(op, call, context, known, owners)
    for slot, offset, type in call.operands:
        array = context.view(slot, dims.evaluate(offset, known), native_dtype(type.dtype), context.evaluate(type.shape))
        operands.append(strings.decode(array) if type.dtype == STRING else array.copy())
    try:
        with np.errstate(all="ignore"):
            results = op.reference(*operands)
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


def _call_plugin(
    op: PluginCall, call: HostCall, context: Context, known: Mapping[Symbol, int], owners: Sequence[Array | None]
) -> None:
    def lend(slot: int, offset: int, dtype: DType, shape: tuple[int, ...]) -> Array:
        """A plugin may keep what it is given, so each array keeps its memory alive, or else is a copy."""
        owner = owners[slot] if slot < len(owners) else context.memory_of(slot)
        if owner is None or 0 in shape:
            return context.view(slot, offset, dtype, shape).copy()
        return np.ndarray(shape, dtype, owner.reshape(-1).view(U8), offset * dtype.itemsize)

    def sizes(shape: dims.Shape) -> tuple[int, ...]:
        return tuple(dims.evaluate(size, known) for size in shape)

    inputs = [lend(slot, dims.evaluate(offset, known), x.dtype, sizes(x.shape)) for slot, offset, x in call.operands]
    outputs = []
    for slot, y in call.results:
        shape = sizes(y.shape)
        context.reserve(slot, math.prod(shape) * y.dtype.itemsize)
        outputs.append(lend(slot, 0, y.dtype, shape))
    try:
        op.call(inputs, outputs)
    except PluginError as error:
        message = f"{error.message.removesuffix('.')}{at_node(call.sources)}."
        raise type(error)(message, error.hint) from error.__cause__


def native_dtype(dtype: DType) -> DType:
    return I64 if dtype == STRING else dtype


def at_node(sources: Sequence[str]) -> str:
    return f" (at node {sources[0]!r})" if sources else ""
