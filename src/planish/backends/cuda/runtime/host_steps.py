"""Serving a host step in the middle of a run on a GPU."""

import numpy as np

from planish.backends.cpu.runtime.host_calls import at_node
from planish.backends.cuda.plan import GpuView
from planish.backends.cuda.runtime import tensors
from planish.backends.cuda.runtime.context import Context
from planish.backends.cuda.runtime.machine import TorchTensor
from planish.errors import InputError, PluginError
from planish.ir import dims, records
from planish.ir.dims import Dim, Evaluator, Polynomial, Symbol
from planish.ir.graph import Op
from planish.ir.tensors import dense_strides
from planish.ir.types import STRING, TensorType
from planish.ops.plugins import PluginCall
from planish.runtime.executable import HostCall
from planish.runtime.strings import StringTable


def call_host(call: HostCall, context: Context, symbols: dict[Symbol, int], strings: StringTable) -> None:
    sizes = Evaluator(symbols)
    op = records.replace(call.op, Polynomial, sizes.__getitem__)
    try:
        if isinstance(op, PluginCall):
            _call_plugin(op, call, context, sizes)
        else:
            _call_reference(op, call, context, symbols, strings)
    except (InputError, PluginError) as error:
        message = f"{error.message.removesuffix('.')}{at_node(call.sources)}."
        raise type(error)(message, error.hint) from error.__cause__


def _dense(context: Context, sizes: Evaluator, slot: int, offset: Dim, type: TensorType) -> TorchTensor:
    return context.view(GpuView(slot, offset, type.dtype, type.shape, dense_strides(type.shape)), sizes)


def _call_plugin(op: PluginCall, call: HostCall, context: Context, sizes: Evaluator) -> None:
    """It works on the GPU's memory, and on the run's stream, so nothing is copied and nobody waits."""
    context.reserve({slot: sizes[type.size] * type.dtype.itemsize for slot, type in call.results}, keep=True)
    outputs = [_dense(context, sizes, slot, 0, type) for slot, type in call.results]
    op.call([_dense(context, sizes, *operand) for operand in call.operands], outputs, context.machine.stream())


def _call_reference(op: Op, call: HostCall, context: Context, symbols: dict[Symbol, int], strings: StringTable) -> None:
    """The operands are copied to the host, and the results back."""
    operands = []
    for slot, offset, type in call.operands:
        array = tensors.to_host(_dense(context, Evaluator(symbols), slot, offset, type), type.dtype)
        operands.append(strings.decode(array) if type.dtype == STRING else array)
    with np.errstate(all="ignore"):
        given = op.reference(*operands)
    results = {}
    for (slot, type), result in zip(call.results, given if isinstance(given, tuple) else [given], strict=True):
        array = strings.encode(np.asarray(result, type.dtype))
        for size, actual in zip(type.shape, array.shape):
            if isinstance(symbol := dims.as_atom(size), Symbol) and symbol in call.op.binds:
                symbols[symbol] = actual
        assert array.shape == Evaluator(symbols).shape(type.shape), f"{call.op} gave the shape {array.shape} for {type}"
        results[slot] = tensors.raw(array)
    context.reserve({slot: contents.size for slot, contents in results.items()}, keep=True)
    for slot, contents in results.items():
        context.machine.upload(context.memory[slot][: contents.size], contents)
