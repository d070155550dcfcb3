"""Operators without a converter: a plugin of the same name, or else a host step in PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from planish.errors import UnsupportedError
from planish.frontends.plugins import apply_plugin, has_plugin
from planish.frontends.torch.scalars import Flag, Real, as_tensor, number_in
from planish.frontends.torch.tensors import Complex, dtype_of
from planish.ir.dims import Dim, Polynomial, Symbol
from planish.ir.graph import Value, builder
from planish.ir.types import BOOL, F64, I64, DType
from planish.ops.fallback import NO_RESULTS, TorchName, TorchOp, TorchOperand
from planish.ops.folding import constant


def through_plugin(schema: Any, arguments: Mapping[str, Any]) -> tuple[Value, ...] | None:
    if schema.is_mutable or not has_plugin(schema.name):
        return None
    operands, attributes = [], {}
    for formal in schema.arguments:
        given = arguments[formal.name]
        if "Tensor" not in str(formal.type):
            attributes[formal.name] = list(given) if isinstance(given, list) else given
        elif given is not None:
            operands += given if isinstance(given, list) else [given]
    return apply_plugin(schema.name, operands, attributes)


def in_pytorch(
    target: Any, arguments: Mapping[str, Any], traced: Any, size_of: Callable[[Any], Dim], serial: int
) -> Any:
    """`traced` is what the call gave while it was traced, followed by the arguments that it changes, if any."""
    operands: list[Value] = []

    def operand(x: Value, form: str) -> TorchOperand:
        operands.append(x)
        return TorchOperand(len(operands) - 1, form)

    def stored(item: Any) -> Any:
        match item:
            case list() | tuple():
                return tuple(map(stored, item))
            case Value():
                return operand(item, "tensor")
            case Complex(parts):
                return operand(parts, "complex")
            case Real() | Flag():
                return operand(as_tensor(item), "number")
            case complex():
                return operand(constant([item.real, item.imag]), "complex number")
            case None | bool() | int() | float() | str() | Polynomial():
                return item
        if isinstance(item, torch.device):
            return TorchName("cpu")
        if isinstance(item, torch.dtype | torch.layout | torch.memory_format):
            return TorchName(str(item).removeprefix("torch."))
        raise UnsupportedError(f"an argument of type {type(item).__name__} cannot be kept in an engine")

    def size(traced_size: Any) -> Dim | Symbol:
        try:
            return size_of(traced_size)
        except UnsupportedError:  # it depends on data
            return builder().fresh_symbol()

    def described(item: Any) -> tuple[DType, tuple[Dim | Symbol, ...]]:
        if isinstance(item, Value):
            return item.dtype, item.shape
        if isinstance(item, bool | torch.SymBool):
            return BOOL, ()
        if isinstance(item, int | torch.SymInt):
            return I64, ()
        if isinstance(item, float | torch.SymFloat):
            return F64, ()
        if not isinstance(item, torch.Tensor):
            raise UnsupportedError("only tensors and numbers can pass between the steps of an engine")
        if item.layout != torch.strided or item.is_nested:
            raise UnsupportedError("only dense tensors can pass between the steps of an engine")
        return dtype_of(item.dtype), (*map(size, item.shape), *[2] * item.is_complex())

    leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(traced) if leaf is not None]
    changes = tuple(name for name in changed_by(target) if arguments.get(name) is not None)
    pure = target.namespace == "aten" and bool(leaves) and torch.Tag.nondeterministic_seeded not in target.tags
    named = tuple((name, stored(item)) for name, item in arguments.items())
    op = TorchOp(target.name(), named, tuple(map(described, leaves)) or NO_RESULTS, changes, pure, serial)
    results = iter(builder().add(op, operands))

    def ours(item: Any) -> Any:
        if item is None:
            return None
        if isinstance(item, Value):
            return next(results)
        if not isinstance(item, torch.Tensor):
            return number_in(next(results))
        return Complex(next(results)) if item.is_complex() else next(results)

    return torch.utils._pytree.tree_map(ours, traced)


def changed_by(target: Any) -> list[str]:
    return [formal.name for formal in target._schema.arguments if formal.alias_info and formal.alias_info.is_write]
