"""A graph as people read it."""

from collections.abc import Iterator

from planish.ir import records
from planish.ir.graph import Graph, Value


def format_graph(graph: Graph, sources: bool = True) -> str:
    names: dict[Value, str] = {}

    def define(value: Value, name: str = "") -> str:
        names[value] = f"%{name if name.isidentifier() else repr(name) if name else len(names)}"
        return f"{names[value]}: {value.type}"

    def lines(graph: Graph, indent: str) -> Iterator[str]:
        labels = graph.input_names or [""] * len(graph.inputs)
        yield f"{indent}graph({', '.join(map(define, graph.inputs, labels))}):"
        for node in graph.nodes:
            results = ", ".join(map(define, node.outputs)) + " = " if node.outputs else ""
            attributes = records.fields(node.op).values()
            settings = ", ".join(str(item) for item in attributes if not isinstance(item, Graph))
            operands = ", ".join(names[value] for value in node.inputs)
            comment = f"  # {', '.join(map(repr, node.sources))}" if sources and node.sources else ""
            yield f"{indent}  {results}{type(node.op).__name__}{f'<{settings}>' * bool(settings)}({operands}){comment}"
            for region in node.regions:
                yield from lines(region, indent + "    ")
        yield f"{indent}  return {', '.join(names[value] for value in graph.outputs)}"

    return "\n".join(lines(graph, ""))
