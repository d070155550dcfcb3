"""Which dynamic sizes of an exported program may be 1.

Export takes every such size to be at least 2, and records that as its range unless a named `Dim` says otherwise. It
keeps no trace of the `min` of `Dim.DYNAMIC` or `Dim.AUTO` up to 2, and a .pt2 file keeps no names. PyTorch itself lets
1 pass in all these cases.
"""

import re
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

# Of one element, these say so little that a model may well do something else there.
_STATISTICS = re.compile(r"(nan)?(mean|median|std|var)")


def declared_from_two(exported: Any, shape_env: Any) -> tuple[set[Any], set[Any]]:
    """Gives the symbols whose range is known to be declared without 1, and those whose range may well be.

    The latter have an upper bound that no guard explains, so that somebody has declared a range.
    """
    ranges, nodes = exported.range_constraints, exported.graph.nodes
    # For a derived size, such as 4*h, only its own range is the declared one.
    from_two = {
        symbol
        for symbol, span in ranges.items()
        if symbol.is_symbol and span.lower == 2
        if all(r.lower >= formula.subs(symbol, 2) for formula, r in ranges.items() if formula.free_symbols == {symbol})
    }
    formulas = (shape_env.source_to_var.get(name) for name in shape_env.source_name_to_debug_name)
    named = {s for formula in formulas if formula is not None for s in shape_env.replace(formula).free_symbols}
    kinds = [kind for node in nodes for _, kind in node.meta.get("nn_module_stack", {}).values()]
    if kinds and all(str(kind).startswith("torch.nn.modules.") for kind in kinds):  # these treat 1 like any size
        return from_two & named, set()
    # A placeholder's name is the path of its argument, as in "past_0" for L['past'][0].
    bounds = re.sub(r"[\W_]+", "_", " ".join(x for x in exported._guards_code if "<" in x or ">" in x) + " ").lower()
    bounded, explained, unnamed = set(), set(), set()
    has_names = any(shape_env.var_to_sources.values())
    for node, example in user_inputs(exported):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            symbols = {symbol for symbol in from_two & set(free_symbols(size)) if ranges[symbol].upper.is_Integer}
            bounded |= symbols
            explained |= symbols if f"_{node.name.strip('_')}_size_{axis}_" in bounds else set()
            # `Dim.DYNAMIC` leaves a mark on the example, which a file keeps.
            unnamed |= symbols if has_names or axis in getattr(example, "_specialize_on", ()) else set()
    for node in nodes:
        if isinstance(node.target, torch._ops.OpOverload) and _STATISTICS.match(node.target.__name__):
            unnamed -= _symbols_of(node.args[0]) - _symbols_of(node)
    return from_two & named, bounded - explained - unnamed - named


def user_inputs(exported: Any) -> list[tuple[Any, Any]]:
    """The placeholders for a call's arguments, each with its example, or with None if those were dropped."""
    specs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs)
    nodes = [node for node, spec in specs if spec.kind == torch.export.graph_signature.InputKind.USER_INPUT]
    return list(zip(nodes, [*torch.utils._pytree.tree_leaves(exported.example_inputs), *[None] * len(nodes)]))


def _symbols_of(node: Any) -> set[Any]:
    tensors = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    return {symbol for x in tensors if x is not None for symbol in free_symbols(x.shape)}
