"""Graphs and programs as people read them."""

from collections.abc import Iterator

import numpy as np

from planish.ir import records
from planish.ir.graph import Graph, Value
from planish.ir.program import Block, Branch, Repeat, RunStep, blocks_of
from planish.ir.schedule import Lowered
from planish.ir.tensors import Apply, Buffer, Literal, Load, Position, Store, Tensor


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
            yield f"{indent}  {results}{type(node.op).__name__}{settings and f'<{settings}>'}({operands}){comment}"
            for region in node.regions:
                yield from lines(region, indent + "    ")
        yield f"{indent}  return {', '.join(names[value] for value in graph.outputs)}"

    return "\n".join(lines(graph, ""))


def format_program(lowered: Lowered) -> str:
    def show(item: object) -> str:
        match item:
            case Buffer():
                return f"slot{item.slot}"
            case Load(buffer, position):
                return f"{show(buffer)}{show(position)}"
            case Position(strides, offset, lookups):
                return f"[{offset} + i.{strides}{''.join(f' + {x.stride}*{show(x.index)}' for x in lookups)}]"
            case Literal(dtype, bits):
                return str(np.frombuffer(bits, dtype)[0])
            case Apply(op, _, operands):
                return f"{'/'.join(map(str, records.fields(op).values()))}{show(operands)}"
            case Store(target, value):
                return f"{show(target)} = {show(value)}"
            case Tensor(shape, expr):
                return f"for i in {shape}: {show(expr)}"
            case tuple():
                return f"({', '.join(map(show, item))})"
        parts = records.fields(item)
        return f"{type(item).__name__}{show(tuple(parts.values()))}" if parts else str(item)

    def lines(block: Block, indent: str) -> Iterator[str]:
        for instruction in block:
            if isinstance(instruction, RunStep):
                work = lowered.work[instruction.step]
                action = work.node.op if work.node and not work.kernel else work.kernel
                yield f"{indent}{show(action)}  # {', '.join(map(repr, work.sources))}"
                yield from (f"{indent}    {show(tensor)}" for tensor in (*work.operands, *work.results))
            elif isinstance(instruction, Branch | Repeat):
                for inner, word in zip(blocks_of(instruction), (type(instruction).__name__, "Unless")):
                    yield f"{indent}{word} {show(instruction.condition.expr)}:"
                    yield from lines(inner, indent + "  ")
            else:
                yield indent + show(instruction)

    return "\n".join(lines(lowered.program.body, ""))
