"""A whole program: its inputs with their sizes, its outputs, and its state."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from planish.errors import ModelError, UnsupportedError, warn
from planish.frontends.input_shapes import DimsOption, ShapesOption, Size, resolve_input_shapes
from planish.frontends.torch import scalars
from planish.frontends.torch.exporting import export
from planish.frontends.torch.guards import require_guards
from planish.frontends.torch.program import Program, program_of
from planish.frontends.torch.scope import Scope, Weight
from planish.frontends.torch.tensors import Complex, dtype_of
from planish.frontends.torch.tracing import forgetting_traces, tracing
from planish.ir import dims
from planish.ir.dims import SIZE_LIMIT, Dim, Shape, Symbol
from planish.ir.graph import Graph, Value
from planish.ir.payload import Payload
from planish.ir.rewrite import drop_dead_nodes
from planish.ir.types import F64, I64, TensorType
from planish.notes import note_users_code
from planish.ops.build import GraphBuilder, cast, dims_of
from planish.ops.checks import escaped, require, require_equal
from planish.ops.fallback import TorchOp

_OWN_NAMESPACES = {"aten", "prims", "higher_order"}


def import_torch(
    model: Any,
    samples: Sequence[Any],
    shapes: ShapesOption | None,
    dims: DimsOption | None,
    fallback: bool,
    unrolls: bool = False,
) -> Graph:
    if isinstance(model, torch.nn.Module):
        with forgetting_traces():
            model = export(getattr(model, "_orig_mod", model), samples, shapes, dims)  # what torch.compile wraps
    elif isinstance(model, str | os.PathLike):
        with forgetting_traces():
            with tracing(f"cannot read {os.fspath(model)!r} as an exported program"), open(model, "rb") as file:
                model = torch.export.load(file)
            graphs = (each.graph for each in model.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
            if {getattr(node.target, "namespace", "aten") for each in graphs for node in each.nodes} - _OWN_NAMESPACES:
                note_users_code()
            model = program_of(model)
    program = model if isinstance(model, Program) else program_of(model)
    scope = Scope(unrolls=unrolls)
    with GraphBuilder() as graph:
        placeholders = _add_inputs(graph, program, scope, shapes, dims)
        require_guards(program, placeholders, scope.symbols)
        _add_outputs(graph, program, scope.run(program.module, list(placeholders.values())))
    _report_fallbacks(drop_dead_nodes(graph), scope.fallbacks, fallback)
    return graph


def _report_fallbacks(graph: Graph, reasons: Mapping[str, str], allowed: bool) -> None:
    used = dict.fromkeys(node.op.name for node in graph.walk() if isinstance(node.op, TorchOp))
    listed = "; ".join(f"{name} ({reasons[name]})" for name in used)
    if used and not allowed:
        hint = "Allow that with fallback=True, or write a plugin for a custom operator."
        raise UnsupportedError(f"these operators would have to run in PyTorch: {listed}.", hint)
    if used:
        warn(f"these operators run in PyTorch, as host steps: {listed}.")


def _add_inputs(
    graph: Graph, program: Program, scope: Scope, shapes: ShapesOption | None, limits: DimsOption | None
) -> dict[str, Any]:
    """What each placeholder stands for."""
    traced = {node.name: node.meta.get("val") for node in program.module.graph.find_nodes(op="placeholder")}
    tensors = {name: traced[key] for key, name in program.inputs.items() if isinstance(traced[key], torch.Tensor)}
    resolved = _resolved_shapes(tensors, program, shapes, limits)
    found: dict[str, Any] = {}
    sizes: list[tuple[str, Any, Dim]] = []
    integers: dict[str, tuple[str, Any, Dim]] = {}
    for key, name in program.inputs.items():
        if name in tensors:
            _expect_plain(f"input {name!r}", traced[key])
            found[key] = graph.add_input(name, TensorType(dtype_of(traced[key].dtype), resolved[name]))
            sizes += [
                (f"axis {i} of input {name!r}", *pair) for i, pair in enumerate(zip(traced[key].shape, resolved[name]))
            ]
        elif isinstance(traced[key], torch.SymFloat):
            found[key] = scalars.Real(graph.add_input(name, TensorType(F64, ())))
        else:
            integers[key] = f"input {name!r}", traced[key], _integer_input(graph, name, _range(program, traced[key]))
    # An integer that is also a tensor's size is spelled as that size, so that equal shapes look equal.
    _bind_symbols([*sizes, *integers.values()], program, scope, limits or {})
    found |= {key: scope.size_of(traced[key]) for key in traced if key not in found and key not in program.fixed}
    for key, held in program.fixed.items():
        if key in program.state:
            name = program.state[key][0]
            _expect_plain(name, held)
            initial = Payload(Weight.of(name, held).array.copy())
            found[key] = graph.add_input(name, TensorType(dtype_of(held.dtype), tuple(held.shape)), "state", initial)
        else:
            found[key] = Weight.of(key, held) if isinstance(held, torch.Tensor) else held
    return {key: found[key] for key in traced}


def _expect_plain(name: str, tensor: Any) -> None:
    if tensor.is_nested:
        hint = "Export it on a dense stand-in with dynamic sizes. The engine takes nested tensors all the same."
        raise UnsupportedError(f"{name} was traced as a nested tensor", hint)
    if tensor.is_complex() or tensor.layout != torch.strided:
        raise UnsupportedError(f"{name} is complex or sparse", "Pass torch.view_as_real or to_dense of it.")


def _formula(size: Any) -> Any:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def _range(program: Program, size: Any) -> tuple[int, int]:
    low, high = program.ranges.get(str(size if isinstance(size, sympy.Expr) else _formula(size)), (-math.inf, math.inf))
    return int(max(low, -SIZE_LIMIT)), int(min(high, SIZE_LIMIT))


def _resolved_shapes(
    tensors: Mapping[str, Any], program: Program, shapes: ShapesOption | None, limits: DimsOption | None
) -> dict[str, Shape]:
    """A dynamic size is named after the first axis that has it, unless `shapes` names one of those axes."""
    labels: dict[Any, str] = {}
    for name, given in shapes.items() if isinstance(shapes, Mapping) else ():
        if name in tensors and isinstance(given, Sequence):
            labels |= {_formula(a): b for a, b in zip(tensors[name].shape, given) if isinstance(b, str)}

    def declared(name: str, axis: int, size: Any) -> Size:
        formula = _formula(size)
        return int(formula) if formula.is_Integer else labels.setdefault(formula, f"{name}_{axis}")

    resolved = resolve_input_shapes(
        {name: [declared(name, *pair) for pair in enumerate(x.shape)] for name, x in tensors.items()}, shapes, limits
    )
    # Export's ranges become the symbols' own, and sizes that it found equal become one symbol.
    same: dict[Any, Symbol] = {}
    merged: dict[Symbol, Symbol] = {}
    bounds: dict[Symbol, tuple[int, int]] = {}
    for name, x in tensors.items():
        for axis, (size, ours) in enumerate(zip(x.shape, resolved[name])):
            if not isinstance(symbol := dims.as_atom(ours), Symbol):
                continue
            if (formula := _formula(size)).is_Integer:
                hint = "Export it with that axis dynamic, or pass the module itself."
                raise ModelError(
                    f"shapes frees axis {axis} of input {name!r}, but the program fixes it at {size}", hint
                )
            kept = merged.setdefault(symbol, same.setdefault(formula, symbol))
            low, high = _range(program, size) if formula.is_symbol else (0, SIZE_LIMIT)
            low = 1 if low == 2 else low  # a check refuses a size of 1 in better words, since dims= cannot allow it
            least, most = bounds.get(kept, (0, SIZE_LIMIT))
            least, most = bounds[kept] = max(low, least, symbol.low), min(high, most, symbol.high)
            if least > most:
                raise ModelError(f"dims leaves no size for {symbol}, which the program allows from {low} to {high}")
    narrowed = {symbol: Symbol(kept.name, *bounds[kept]).dim for symbol, kept in merged.items()}
    return {name: tuple(dims.substitute(size, narrowed) for size in shape) for name, shape in resolved.items()}


def _integer_input(graph: Graph, name: str, bounds: tuple[int, int]) -> Dim:
    x = graph.add_input(name, TensorType(I64, ()))
    number = scalars.number_in(x)
    assert isinstance(number, int | dims.Polynomial)
    _require_within(f"input {name!r}", number, *bounds)
    return dims_of(x, *bounds)[0]


def _require_within(what: str, size: Dim, low: int, high: int) -> None:
    for margin, side, limit in ((size - low, "at least", low), (high - size, "at most", high)):
        require(margin, f"{escaped(what)} is {{}}, but the program was exported for {side} {{}}", size, limit)


def _bind_symbols(sizes: Sequence[tuple[str, Any, Dim]], program: Program, scope: Scope, limits: DimsOption) -> None:
    """Solve the inputs' sizes for PyTorch's symbols. A derived size, such as 16*h, is linear in its one symbol."""
    for what, size, ours in sorted(sizes, key=lambda entry: not _formula(entry[1]).is_symbol):
        formula = _formula(size)
        for symbol in formula.free_symbols:
            step, start = formula.coeff(symbol), formula.subs(symbol, 0)
            if symbol.name not in scope.symbols and step.is_Integer and start.is_Integer and step > 0:
                scope.symbols[symbol.name] = (ours - int(start)) // int(step)
                low, high = (int(step) * end + int(start) for end in _range(program, symbol))
                _require_within(what, ours, max(low, -SIZE_LIMIT), min(high, SIZE_LIMIT))
                if symbol.name in program.doubtful and str(ours) not in limits:
                    least, allowing = low + int(step), escaped(f"dims={ {str(ours): (low, high, high)} }")
                    message = f"{escaped(what)} is {{}}, but the program was exported for at least {least}"
                    require(
                        ours - least, f"{message}, as far as it records. To allow that, build with {allowing}", ours
                    )
    for what, size, ours in sizes:
        subject, formula = escaped(what), escaped(str(size))
        message = f"{subject} is {{}}, but the program was exported for {formula}, which is {{}} here"
        require_equal(ours, scope.size_of(size), message)


def _add_outputs(graph: Graph, program: Program, results: Sequence[Any]) -> None:
    for position, name in program.outputs.items():
        if isinstance(result := results[position], Complex):
            raise UnsupportedError(f"output {name!r} is complex", "Return torch.view_as_real of it.")
        graph.add_output(name, result if isinstance(result, Value) else scalars.as_tensor(result))
    for name, position in program.state.values():
        old, new = graph.inputs[graph.input_names.index(name)], results[position]
        if new.shape != old.shape:
            raise UnsupportedError(f"{name} changes from {old.type} to {new.type}, but state must keep its shape")
        graph.add_output(name, cast(new, old.dtype), "state")
    graph.interface = replace(graph.interface, source_signature=program.signature)
