import pytest
from passes.harness import B, S, T, nodes_of, optimized, tensor, weights

from planish.frontends.shared.basics import pick
from planish.ops import MatMul, While
from planish.ops.build import apply, matmul
from planish.ops.regions import for_each


def products_in_loops(graph):
    return [sum(isinstance(x.op, MatMul) for x in node.op.body.nodes) for node in nodes_of(graph, While)]


def scan(xs, h, axis=0, time=lambda t: t, rounds=T, columns=4):
    def one_round(t, h):
        fed = matmul(pick(xs, axis, time(t)), weights(3, columns))
        return [apply("tanh", fed + h), fed]

    return for_each(rounds, [h], one_round)


@pytest.mark.parametrize("time", [lambda t: t, lambda t: T - 1 - t])
@pytest.mark.parametrize(("axis", "shape"), [(0, (T, B, 3)), (1, (B, T, 3))])
def test_the_product_of_every_slice_leaves_the_loop(axis, shape, time):
    graph = optimized(lambda xs, h: scan(xs, h, axis, time), tensor(*shape), tensor(B, 4))
    assert products_in_loops(graph) == [0]


def test_it_leaves_only_the_loop_whose_values_it_does_not_read():
    def model(xs, h):
        return for_each(S, [h], lambda s, h: scan(pick(xs, 0, s) * 2, h)[:1])

    assert products_in_loops(optimized(model, tensor(S, T, B, 3), tensor(B, 4))) == [0, 1]


def test_it_stays_if_it_would_do_more_work_or_take_much_memory():
    some = optimized(lambda xs, h: scan(xs, h, rounds=T // 2), tensor(T, B, 3), tensor(B, 4))
    wide = optimized(lambda xs, h: scan(xs, h, columns=50), tensor(T, B, 3), tensor(B, 50))
    assert products_in_loops(some) == products_in_loops(wide) == [1]
