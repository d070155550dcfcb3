"""LSTM, GRU and RNN: for each layer, one product for the inputs of all time steps, and then a loop."""

from collections.abc import Callable, Sequence
from itertools import islice

from planish.frontends.shared.basics import pick, widen
from planish.frontends.shared.recurrence import Direction, sweep
from planish.frontends.torch.operators.sources import dropout
from planish.frontends.torch.registry import Site, aten
from planish.frontends.torch.scalars import Scalar
from planish.ir.graph import Value
from planish.ops.build import apply, concat, matmul, move_axis, reshape, sliced
from planish.ops.checks import expect, require_equal


def _gates(sums: Value, bias: Value | None, count: int) -> list[Value]:
    whole, width = widen(sums) if bias is None else widen(sums) + widen(bias), sums.shape[1] // count
    return [sliced(whole, 1, number * width, width) for number in range(count)]


@aten("_thnn_fused_lstm_cell")
def lstm_cell(
    given: Value, hidden: Value, cell: Value, given_bias: Value | None = None, hidden_bias: Value | None = None
) -> tuple[Value, Value]:
    sums = widen(given) + widen(hidden)
    enter, forget, news, leave = _gates(sums if given_bias is None else sums + widen(given_bias), hidden_bias, 4)
    cell = apply("sigmoid", forget) * widen(cell) + apply("sigmoid", enter) * apply("tanh", news)
    return apply("sigmoid", leave) * apply("tanh", cell), cell


@aten("_thnn_fused_gru_cell")
def gru_cell(
    given: Value, hidden: Value, state: Value, given_bias: Value | None = None, hidden_bias: Value | None = None
) -> tuple[Value]:
    ours, theirs = _gates(given, given_bias, 3), _gates(hidden, hidden_bias, 3)
    reset, update = (apply("sigmoid", a + b) for a, b in zip(ours[:2], theirs[:2]))
    news = apply("tanh", ours[2] + reset * theirs[2])
    return (news + update * (widen(state) - news),)


def _linear(x: Value, weights: Value, bias: Value | None = None) -> Value:
    product = matmul(x, move_axis(weights, 0, 1))
    return product if bias is None else product + bias


def _direction(
    cell: Callable[..., Sequence[Value]], x: Value, first: Sequence[Value], weights: Sequence[Value], reverse: bool
) -> Direction:
    """The weights are the input's and the state's, then maybe their biases, and then maybe a projection."""
    inward, recurrence, *rest = map(widen, weights)
    projection = rest.pop() if len(rest) % 2 else None
    given_bias, hidden_bias = rest or (None, None)

    def step(fed: Value, *state: Value) -> list[Value]:
        hidden, *others = cell(fed, _linear(state[0], recurrence, hidden_bias), state[-1])
        return [hidden if projection is None else _linear(hidden, projection), *others]

    return Direction(step, _linear(x, inward, given_bias), first, reverse)


@aten("lstm.input", lstm_cell)
@aten("gru.input", gru_cell)
@aten("rnn_tanh.input", lambda given, hidden, _: [apply("tanh", given + hidden)])
@aten("rnn_relu.input", lambda given, hidden, _: [apply("max", given + hidden, 0)])
def recurrent(
    cell: Callable[..., Sequence[Value]],
    x: Value,
    initial: Value | Sequence[Value],
    weights: Sequence[Value],
    _: bool,
    layers: int,
    chance: Scalar,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    site: Site,
) -> list[Value]:
    x, ways, rest = widen(move_axis(x, int(batch_first), 0)), 1 + bidirectional, iter(weights)
    states = [initial] if isinstance(initial, Value) else initial
    expect(all(state.rank == 3 for state in (x, *states)), "the input and the state must have 3 axes")
    for state in states:
        require_equal(state.shape[1], x.shape[1], "the state has {} rows, but the input has {}")
    states = [reshape(widen(state), (layers * ways, x.shape[1], state.shape[2])) for state in states]
    last = []
    for layer in range(layers):
        x = dropout(x, chance, True)[0] if layer and train and chance != 0 else x
        directions = []
        for way in range(ways):
            own = list(islice(rest, len(weights) // (layers * ways)))
            directions.append(_direction(cell, x, [pick(s, 0, layer * ways + way) for s in states], own, way == 1))
        results = sweep(directions, unrolls=site.unrolls)
        x = concat([y for y, *_ in results], 2)
        last += [[reshape(s, (1, *s.shape)) for s in final] for _, *final in results]
    return [move_axis(x, 0, int(batch_first)), *(concat(pieces, 0) for pieces in zip(*last))]
