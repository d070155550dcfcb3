"""The builder's folding, dead code, the verifier and the text form."""

import numpy as np
import pytest

from planish.ir.dims import Symbol
from planish.ir.graph import Value, builder
from planish.ir.rewrite import rebuild
from planish.ir.text import format_graph
from planish.ir.types import BOOL, F32, I8, I64, TensorType
from planish.ir.verify import InvalidGraph, verify
from planish.ops import Broadcast, Cast, If, Iota
from planish.ops.build import GraphBuilder, broadcast, cast, concat, dims_of, gather, iota, reshape, transpose
from planish.ops.folding import array_of, constant, sizes

N = Symbol("n").dim


@pytest.fixture
def graph():
    with GraphBuilder() as graph:
        graph.add_input("x", TensorType(F32, (N, 6)))
        yield graph


def kinds(graph):
    return [type(node.op).__name__ for node in graph.walk()]


def test_constants_fold_but_never_grow(graph):
    assert array_of(constant([1, 2], F32) * 3).tolist() == [3, 6]
    assert isinstance(broadcast(constant(1, F32), (100, 100)).op, Broadcast)
    assert isinstance(cast(constant(np.zeros(1000, I8)), F32).op, Cast)


def test_what_changes_nothing_is_not_made(graph):
    (x,) = graph.inputs
    assert cast(transpose(reshape(x, (N, 6)), (0, 1)), F32) is x


def test_equal_nodes_are_made_once(graph):
    (x,) = graph.inputs
    assert x * 2 is x * 2
    assert x * 0.0 is not x * -0.0


def test_a_shape_computation_leaves_nothing_to_run(graph):
    (x,) = graph.inputs
    rows = gather(sizes(x.shape), 0, constant([0])) * 2
    graph.add_output("y", reshape(x, dims_of(concat([rows, constant([3])], 0))))
    assert graph.outputs[0].shape == (2 * N, 3)
    assert kinds(rebuild(graph, GraphBuilder())) == ["Reshape"]


def test_checks_and_needed_bindings_outlive_dead_code(graph):
    (x,) = graph.inputs
    counts = [dims_of(graph.add_input(name, TensorType(I64, (1,))), low=0)[0] for name in ("used", "unused")]
    reshape(-x, [12])
    graph.add_output("y", iota(counts[0]))
    swept = rebuild(graph, GraphBuilder())
    verify(swept)
    assert kinds(swept) == ["Bind", "Check", "Iota"]
    assert swept.input_names == ["x", "used", "unused"]


def add_branches(graph):
    (x,) = graph.inputs
    with builder().standing_for("negate"):
        captured = -x
    with builder().region() as then:
        _ = x * x
        then.outputs = [captured + x]
    with builder().region() as otherwise:
        otherwise.outputs = [x]
    graph.add_output("y", If(then, otherwise, (x.type,), ())(graph.add_input("a flag", TensorType(BOOL, ()))))
    return then


def test_the_text_of_a_swept_graph_with_regions(graph):
    add_branches(graph)
    lines = format_graph(rebuild(graph, GraphBuilder())).splitlines()
    assert lines[:2] == [
        "graph(%x: float32[n, 6], %'a flag': bool[]):",
        "  %2: float32[n, 6] = Elementwise<neg>(%x)  # 'negate'",
    ]
    assert lines[2].startswith("  %3: float32[n, 6] = If<")
    assert lines[3:] == [
        "    graph():",
        "      %4: float32[n, 6] = Elementwise<add>(%2, %x)",
        "      return %4",
        "    graph():",
        "      return %x",
        "  return %3",
    ]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda graph, then: graph.nodes.reverse(), "before it is made"),
        (lambda graph, then: graph.add_output("z", then.outputs[0]), "never made"),
        (lambda graph, then: graph.add_output("z", Value(TensorType(F32, ()))), "never made"),
        (lambda graph, then: graph.outputs.clear(), "one name each"),
        (lambda graph, then: setattr(graph.nodes[0].output, "type", TensorType(F32, (N, 5))), "shape rule"),
        (lambda graph, then: Iota(Symbol("m").dim)(), "unbound"),
    ],
)
def test_the_verifier_finds_damage(graph, damage, message):
    then = add_branches(graph)
    verify(graph)
    damage(graph, then)
    with pytest.raises(InvalidGraph, match=message):
        verify(graph)


def test_the_verifier_finds_a_symbol_bound_twice(graph):
    dims_of(graph.add_input("count", TensorType(I64, (1,))))
    graph.nodes.append(graph.nodes[-1])
    with pytest.raises(InvalidGraph, match="second time"):
        verify(graph)
