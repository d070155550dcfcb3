"""Graphs are never edited. A pass rebuilds one node by node, and says what should differ."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from planish.ir import dims, records
from planish.ir.dims import Dim, Polynomial, Symbol
from planish.ir.graph import Builder, Graph, Node, Value
from planish.ir.interface import Interface, Port
from planish.ir.records import Record

# Given an old node and the new values of its inputs, builds its results; or gives None to keep the node.
Visitor: TypeAlias = Callable[[Node, tuple[Value, ...]], Sequence[Value] | None]


def rebuild(
    graph: Graph, into: Builder, visit: Visitor = lambda node, inputs: None, sizes: Mapping[Symbol, Dim] | None = None
) -> Graph:
    """Copy a graph through a builder, regions included, and drop what no output needs. `sizes` replaces symbols."""
    renamed: dict[Value, Value] = {}

    def resized(record: Record) -> Record:
        return records.replace(record, Polynomial, partial(dims.substitute, values=sizes)) if sizes else record

    def copy(old: Graph, new: Graph) -> Graph:
        new.inputs = [renamed.setdefault(value, Value(resized(value.type))) for value in old.inputs]
        for node in old.nodes:
            inputs = tuple(renamed[value] for value in node.inputs)
            with into.standing_for(*node.sources):
                results = visit(node, inputs)
                if results is None:
                    op = resized(node.op)
                    results = into.add(records.replace(op, Graph, copy_region) if node.regions else op, inputs)
            renamed.update(zip(node.outputs, results, strict=True))
        new.outputs = [renamed[value] for value in old.outputs]
        new.interface = _retyped(old.interface, new)
        return new

    def copy_region(old: Graph) -> Graph:
        with into.region() as new:
            return copy(old, new)

    with into as new:
        return drop_dead_nodes(copy(graph, new))


def _retyped(interface: Interface, graph: Graph) -> Interface:
    """Bring the ports up to date whose tensors' sizes are now spelled differently."""

    def retyped(ports: Sequence[Port], values: Mapping[str, Value], batches: Collection[int | str] | None) -> Any:
        # The tensor of a padded output has `WANTS_PACKED` in its sizes, which callers must not see.
        types = [values[port.tensors[0]].type if port.is_tensor and port.role != "tokens" else None for port in ports]
        return tuple(p.of_type(type, batches) if type and type.shape != p.dims else p for p, type in zip(ports, types))

    inputs, outputs = zip(interface.input_tensors, graph.inputs), zip(interface.output_tensors, graph.outputs)
    interface = replace(interface, input_ports=retyped(interface.input_ports, dict(inputs), None))
    return replace(interface, output_ports=retyped(interface.output_ports, dict(outputs), interface.batch_sizes))


def drop_dead_nodes(graph: Graph) -> Graph:
    """Keep effects, and the nodes whose results or symbols something kept refers to."""
    _sweep(graph, set(), set())
    return graph


def _sweep(graph: Graph, values: set[Value], symbols: set[Symbol]) -> None:
    values.update(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if node.op.has_effect or not values.isdisjoint(node.outputs) or not symbols.isdisjoint(node.op.binds):
            kept.append(node)
            values.update(node.inputs)
            symbols.update(node.op.symbols_read)
            for region in node.regions:
                _sweep(region, values, symbols)
    graph.nodes = kept[::-1]
