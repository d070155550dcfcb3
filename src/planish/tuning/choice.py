"""Choosing variants across a graph, with the conversions between them counted."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from planish import ops
from planish.ir.graph import Graph, Node, Value
from planish.ir.types import DType
from planish.ir.variants import Layout, Variant
from planish.lowering.layouts import same_axes
from planish.tuning.pbqp import cheapest

Form: TypeAlias = tuple[DType, Layout]
# A node's position among its inputs and outputs; or None, for whatever has the model's own type in LINEAR.
_End: TypeAlias = tuple[Node, int] | None


def choose(
    graph: Graph, seconds: Mapping[Node, Mapping[Variant, float]], conversion: Callable[[Value, Form, Form], float]
) -> dict[Node, Variant]:
    """Pick a variant for each timed node, so that the nodes and the conversions between them take the least time."""
    variants = {node: list(times) for node, times in seconds.items()}
    own = {node: np.array(list(times.values())) for node, times in seconds.items()}
    shared = []

    def forms(end: _End, value: Value) -> list[Form]:
        if end is None:
            return [(value.dtype, Layout.LINEAR)]
        return [(variant.types[end[1]], variant.layouts[end[1]]) for variant in variants[end[0]]]

    for value, maker, reader in dict.fromkeys(_handovers(graph, seconds)):
        made, wanted = forms(maker, value), forms(reader, value)
        if len(set(made)) == len(set(wanted)) == 1:
            continue
        matrix = np.array([[0.0 if a == b else conversion(value, a, b) for b in wanted] for a in made])
        if maker and reader:
            shared.append((maker[0], reader[0], matrix))
        elif end := maker or reader:
            own[end[0]] = own[end[0]] + matrix.ravel()
    return {node: variants[node][number] for node, number in cheapest(own, shared).items()}


def _handovers(graph: Graph, tuned: Mapping[Node, object]) -> Iterator[tuple[Value, _End, _End]]:
    """Yield each value that is wanted in some form, with its maker and reader. What keeps the axes passes a form on."""
    makers: dict[Value, dict[_End, None]] = {}

    def makers_of(value: Value) -> dict[_End, None]:
        return {} if isinstance(value.op, ops.Constant) else makers.get(value, {None: None})

    for node in graph.walk():
        if node not in tuned and (alike := [x for x in same_axes(node) if x.dtype == node.output.dtype]):
            # A long residual stream would tie everything to everything; its latest makers stand for the rest.
            makers[node.output] = dict.fromkeys([end for x in alike for end in makers_of(x)][-4:])
            continue
        for position, x in enumerate(node.inputs):
            yield from ((x, maker, (node, position) if node in tuned else None) for maker in makers_of(x))
        if node in tuned:
            makers.update((y, {(node, i): None}) for i, y in enumerate(node.outputs, len(node.inputs)))
    for y in graph.outputs:
        yield from ((y, maker, None) for maker in makers_of(y))
