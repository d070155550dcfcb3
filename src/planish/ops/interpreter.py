"""The reference interpreter: slow, obviously right, and the oracle for passes and kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from planish.ir import dims, records
from planish.ir.dims import Polynomial, Symbol
from planish.ir.graph import Graph, Node, Value
from planish.ir.types import Array
from planish.ops.control import If, While


def interpret(graph: Graph, feed: Mapping[str, Any]) -> dict[str, Array]:
    """Run a graph in NumPy, on a feed that has the graph's own types."""
    outputs = _Interpreter().run(graph, [np.asarray(feed[name]) for name in graph.input_names])
    return dict(zip(graph.output_names, outputs))


class _Interpreter:
    def __init__(self) -> None:
        self.arrays: dict[Value, Array] = {}
        self.sizes: dict[Symbol, int] = {}

    def run(self, graph: Graph, inputs: Sequence[Array], rebinding: Sequence[Symbol] = ()) -> list[Array]:
        self.define(graph.inputs, inputs, rebinding)
        for node in graph.nodes:
            self.define(node.outputs, self.results(node), node.op.binds)
        return [self.arrays[value] for value in graph.outputs]

    def results(self, node: Node) -> Sequence[Array]:
        operands = [self.arrays[value] for value in node.inputs]
        match node.op:
            case If(then, otherwise):
                return self.run(then if operands[0] else otherwise, [])
            case While(body, symbols):
                while operands[0]:
                    operands = self.run(body, operands, symbols)
                return operands
        op = records.replace(node.op, Polynomial, lambda dim: dims.evaluate(dim, self.sizes))
        with np.errstate(all="ignore"):
            results = op.reference(*operands)
        if isinstance(results, dict):
            self.sizes.update(results)
            return ()
        return results if isinstance(results, tuple) else [np.asarray(results)]

    def define(self, values: Sequence[Value], arrays: Sequence[Array], rebinding: Sequence[Symbol]) -> None:
        for value, array in zip(values, arrays, strict=True):
            for size, actual in zip(value.shape, array.shape):
                if isinstance(atom := dims.as_atom(size), Symbol) and (atom in rebinding or atom not in self.sizes):
                    self.sizes[atom] = actual
            expected = value.dtype, tuple(dims.evaluate(size, self.sizes) for size in value.shape)
            assert (array.dtype, array.shape) == expected, f"{value} is {array.dtype}{array.shape}, not {expected}"
            self.arrays[value] = array
