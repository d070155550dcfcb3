import logging

import numpy as np
from passes.harness import B, T, assert_becomes, graph_of, nodes_of, numbers, optimized, tensor, weights

from planish.ir.graph import Value, builder
from planish.ir.text import format_graph
from planish.ir.types import BOOL, I64
from planish.ops import Constant, Elementwise, If, MatMul, While
from planish.ops.build import apply, matmul, reshape
from planish.ops.folding import constant
from planish.passes import optimize
from planish.passes.rules import apply_rules, rewrite


def named(name, make):
    with builder().standing_for(name):
        return make()


def test_a_replacement_inherits_the_sources_of_what_it_replaces():
    def spelled(x):
        y = named("before", lambda: -x)
        erf = named("erf", lambda: apply("erf", y / 2**0.5))
        return named("product", lambda: y * (erf + 1) * 0.5)

    graph = optimized(spelled, tensor(B))
    assert [node.sources for node in graph.nodes] == [("before",), ("erf", "product")]


def test_a_replacement_of_another_type_is_declined_aloud(caplog):
    @rewrite(lambda x, y: x + y)
    def forget(x: Value, y: Value):
        return x

    with caplog.at_level(logging.DEBUG, "planish.passes"):
        graph = apply_rules(graph_of(lambda x, y: x + y, tensor(2, 1), tensor(3)), [forget])
    assert nodes_of(graph, Elementwise)
    assert "forget declined" in caplog.text and "float32[2, 1], not float32[2, 3]" in caplog.text


def test_a_reader_is_seen_through_a_node_that_vanishes():
    def spelled(x):
        y = matmul(x, weights(4, 4))
        return y * 1 * 2, y

    assert len(nodes_of(optimized(spelled, tensor(B, 4)), MatMul)) == 1


def branch(flag, then, otherwise):
    regions = []
    for make in (then, otherwise):
        with builder().region() as region:
            region.outputs = [make()]
        regions.append(region)
    return If(*regions, (region.outputs[0].type,), ())(flag)


def thrice(step, x):
    first = constant(True), constant(0, I64), x
    with builder().region() as body:
        _, count, state = body.inputs = [Value(value.type) for value in first]
        body.outputs = [count < 2, count + 1, step(state)]
    return builder().add(While(body, ()), first)[2]


def test_rules_reach_into_branches_and_loops():
    assert_becomes(
        lambda flag, x: branch(flag, lambda: x * 1, lambda: thrice(lambda y: matmul(y, weights(4, 4)) * 0.5, x)),
        lambda flag, x: branch(flag, lambda: x, lambda: thrice(lambda y: matmul(y, weights(4, 4) * 0.5), x)),
        tensor(dtype=BOOL),
        tensor(B, 4),
    )


def test_a_product_is_not_pulled_into_a_loop():
    def spelled(x):
        outside = matmul(x, weights(4, 4))
        return thrice(lambda y: y + outside * 0.5, x)

    assert [node for node in optimized(spelled, tensor(B, 4)).nodes if isinstance(node.op, MatMul)]


def test_siblings_merge_inside_a_region():
    def step(y):
        a, b = (reshape(matmul(y, weights(4, 4, seed=seed)), (B, 2, 2)) for seed in (1, 2))
        return reshape(a + b, (B, 4))

    assert len(nodes_of(optimized(lambda x: thrice(step, x), tensor(B, 4)), MatMul)) == 1


def test_the_given_graph_and_its_weights_are_left_alone():
    matrix = numbers(64, 64)
    graph = graph_of(lambda x: reshape(matmul(reshape(x, (B * T, 64)), constant(matrix)), x.shape), tensor(B, T, 64))
    text = format_graph(graph)
    (kept,) = nodes_of(optimize(graph), Constant)
    assert np.shares_memory(kept.op.payload.array, matrix)
    assert format_graph(graph) == text
