"""Replace each operator that has variants by the one that was chosen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planish.ir.graph import Graph, Node, Value, builder
from planish.ir.rewrite import rebuild
from planish.ir.variants import Variant
from planish.ops.build import GraphBuilder, replace_nodes
from planish.ops.variants import Configurable


def configure_plugins(graph: Graph, chosen: Mapping[Node, Variant]) -> tuple[Graph, Mapping[Node, Variant]]:
    """Also gives what is chosen for the built-in operators, by the nodes of the new graph."""
    if not graph.nodes_of(Configurable):
        return graph, chosen
    moved: dict[Node, Variant] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if isinstance(node.op, Configurable):
            return node.op.configured(chosen.get(node, node.op.variants[0]), *inputs)
        if node not in chosen:
            return None
        result = node.op(*inputs)
        if result.node and result.op == node.op:
            moved[result.node] = chosen[node]
        return (result,)

    return rebuild(graph, GraphBuilder(), visit), moved


def with_vetted_variants(graph: Graph, vetted: Mapping[Node, tuple[Variant, ...]]) -> Graph:
    """The graph with only those variants left to its plugins."""

    def narrowed(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        op: Any = node.op
        return builder().add(replace(op, variants=vetted[node]), inputs)

    return replace_nodes(graph, vetted, narrowed)
