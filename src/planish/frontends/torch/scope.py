"""Converting the nodes of an FX graph in order, while keeping track of what each stands for."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils._sympy.printers import PythonPrinter

from planish.errors import ModelError, UnsupportedError, prefixing
from planish.frontends.torch import scalars
from planish.frontends.torch.control import HIGHER_ORDER
from planish.frontends.torch.fallback import in_pytorch, through_plugin
from planish.frontends.torch.operators import CONVERTERS
from planish.frontends.torch.operators.layouts import NEEDS_STRIDES
from planish.frontends.torch.program import WRAPPED
from planish.frontends.torch.registry import Site
from planish.frontends.torch.stand_ins import ORIGINALS
from planish.frontends.torch.tensors import Complex, contents, dtype_of
from planish.ir.dims import Dim, Polynomial
from planish.ir.graph import Value, builder
from planish.ir.types import ORDERED, Array
from planish.ops.build import cast, reshape
from planish.ops.folding import constant


@dataclass(frozen=True)
class Weight:
    """Becomes a constant wherever it is read, since a value of one region means nothing in the next."""

    array: Array
    is_complex: bool

    @staticmethod
    def of(name: str, tensor: Any) -> Weight:
        return Weight(contents(name, tensor), tensor.is_complex())


@dataclass(frozen=True)
class Scope:
    symbols: dict[str, Dim] = field(default_factory=dict)  # by PyTorch's names for them
    fallbacks: dict[str, str] = field(default_factory=dict)  # the reason for each operator that runs in PyTorch
    serials: Iterator[int] = field(default_factory=itertools.count)
    values: dict[Any, Any] = field(default_factory=dict)
    unrolls: bool = False

    def run(self, module: Any, inputs: Sequence[Any]) -> list[Any]:
        """Append a graph module's nodes, and give its outputs."""
        inner = replace(self, symbols=dict(self.symbols), values={})
        for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            inner._define(node, given)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                inner.values[node] = Weight.of(node.target, held) if isinstance(held, torch.Tensor) else held
            elif node.op not in ("placeholder", "output"):
                name, target = _name_of(node), getattr(node.target, "__name__", node.target)
                with prefixing(f"node {name!r} ({target}): "), builder().standing_for(name):
                    inner._define(node, inner._convert(node))
        results = inner.look_up(module.graph.output_node().args[0])
        return list(results) if isinstance(results, list | tuple) else [results]

    def look_up(self, argument: Any) -> Any:
        def one(node: Any) -> Any:
            if not isinstance(found := self.values[node], Weight):
                return found
            return Complex(constant(found.array)) if found.is_complex else constant(found.array)

        return torch.fx.node.map_arg(argument, one)

    def size_of(self, size: Any) -> Dim:
        """Raises UnsupportedError for one that depends on a symbol which nothing has defined yet."""
        if isinstance(size, int):
            return size
        formula = PythonPrinter().doprint(size.node.expr)
        found = scalars.evaluate(
            formula, lambda node: self.symbols.get(node.id) if isinstance(node, ast.Name) else None
        )
        assert isinstance(found, int | Polynomial)
        return found

    def site(self, node: Any) -> Site:
        return Site(node, self.look_up, self.size_of, self.symbols, self.unrolls)

    def _define(self, node: Any, result: Any) -> None:
        self.values[node] = result
        self._learn(node.meta.get("val"), result)

    def _learn(self, traced: Any, ours: Any) -> None:
        if isinstance(traced, torch.SymInt) and isinstance(ours, int | Polynomial):
            if traced.node.expr.is_symbol:
                self.symbols.setdefault(traced.node.expr.name, ours)
        elif isinstance(traced, torch.Tensor) and isinstance(ours, Value | Complex):
            self._learn(tuple(traced.shape), (ours.parts if isinstance(ours, Complex) else ours).shape)
        elif isinstance(traced, list | tuple) and isinstance(ours, list | tuple):
            for pair in zip(traced, ours):
                self._learn(*pair)

    def _convert(self, node: Any) -> Any:
        target, args, kwargs = node.target, self.look_up(node.args), self.look_up(node.kwargs)
        if target is operator.getitem:
            return args[0][args[1]] if args[1] < len(args[0]) else None
        if isinstance(target, torch._ops.OpOverload):
            return self.call(target, args, kwargs, node, node.meta.get("val"))
        name = getattr(target, "__name__", "")
        if isinstance(target, torch._ops.HigherOrderOperator) and name in HIGHER_ORDER:
            return HIGHER_ORDER[name](self, node, *args, **kwargs)
        is_arithmetic = getattr(target, "__module__", None) in ("_operator", "math", "builtins", "torch")
        if is_arithmetic and (function := scalars.function_name(name)) and not _tensors(args):
            return scalars.compute(function, *args)
        raise UnsupportedError("this is not an operator that can be compiled, or run in PyTorch by its name")

    def call(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any], node: Any, traced: Any) -> Any:
        target = ORIGINALS.get(target, target)
        name, schema = target.name(), target._schema
        arguments = {formal.name: formal.default_value for formal in schema.arguments}
        arguments |= dict(zip(arguments, args)) | dict(kwargs)
        if name in ("aten::view_as_real", "aten::view_as_complex"):
            return args[0].parts if isinstance(args[0], Complex) else Complex(args[0])
        reason = "it has no converter"
        try:
            if name in CONVERTERS:
                first = traced[0] if isinstance(traced, list | tuple) and traced else traced
                if not name.startswith(("aten::sym_", "aten::_assert")):
                    _check_types(list(arguments.values()), traced)
                dtype = dtype_of(first.dtype) if isinstance(first, torch.Tensor) else None
                with np.errstate(all="ignore"):
                    results = CONVERTERS[name](schema, arguments, dtype, self.site(node))
                return _as_traced(results, traced, node)
        except UnsupportedError as error:
            reason = error.message
        if name.startswith(NEEDS_STRIDES):  # a host step sees other strides than the model did
            raise UnsupportedError(reason)
        if target.namespace != "aten" and (results := through_plugin(schema, arguments)) is not None:
            return _as_traced(results, traced, node)
        if target.namespace == "aten" and _lacks_a_cpu_kernel(name):
            raise UnsupportedError(f"{reason}, and PyTorch has no kernel for the CPU that could stand in")
        self.fallbacks.setdefault(name, reason)
        given = {*list(arguments)[: len(args)], *kwargs}
        arguments = {key: item for key, item in arguments.items() if key in given}
        return in_pytorch(target, arguments, traced, self.size_of, next(self.serials))


def _lacks_a_cpu_kernel(name: str) -> bool:
    """Whether an operator is only another device's. A host step runs on the CPU."""
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    return bool(torch._C._dispatch_has_kernel(name) and not has_kernel(name, "CPU"))


def _name_of(node: Any) -> str:
    """With the path of the innermost module, as in "encoder.layer.0.dense/linear_3"."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    path = paths[-1].removeprefix(WRAPPED).lstrip(".") if paths else ""
    return f"{path}/{node.name}" if path else str(node.name)


def _tensors(items: Any) -> list[Any]:
    """Complex numbers count too, since no arithmetic on Python's numbers takes them."""
    leaves = torch.utils._pytree.tree_leaves(items)
    return [item for item in leaves if isinstance(item, Value | Complex | torch.Tensor | complex)]


def _check_types(*items: Any) -> None:
    for item in _tensors(items):
        if isinstance(item, Complex | complex) or (isinstance(item, torch.Tensor) and item.is_complex()):
            raise UnsupportedError("it works on complex numbers")
        if (dtype := item.dtype if isinstance(item, Value) else dtype_of(item.dtype)) not in ORDERED:
            raise UnsupportedError(f"it works on {dtype}")


def _as_traced(ours: Any, traced: Any, node: Any) -> Any:
    """With PyTorch's element types. Its shapes are not taken over, since they assume that no dynamic size is 1."""
    if isinstance(traced, list | tuple):
        ours = ours if isinstance(ours, list | tuple) else [ours]
        if any(
            user.target is not operator.getitem or (user.users and user.args[1] >= len(ours)) for user in node.users
        ):
            raise UnsupportedError("one of its further results is used")
        return [_as_traced(*pair, node) for pair in zip(ours, traced)]
    ours = ours[0] if isinstance(ours, list | tuple) else ours
    if not isinstance(traced, torch.Tensor):
        return ours
    if traced.dim() == 0:  # converters treat a tensor without axes as a vector of one
        ours = reshape(ours, ())
    pairs = zip(ours.shape, traced.shape)
    if ours.rank != traced.dim() or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        error = UnsupportedError if node.target.namespace == "aten" else ModelError
        raise error(f"its result would have the shape {ours.shape}, where PyTorch has {tuple(traced.shape)}")
    return cast(ours, dtype_of(traced.dtype))
