"""Branches and loops written as Python functions. Which sizes vary, and so need symbols, is worked out here.

A function may be called more than once, and what it built may be thrown away, so it must do nothing but build.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from planish.errors import ModelError, UnsupportedError
from planish.ir import dims, records
from planish.ir.dims import Dim, Shape, Symbol
from planish.ir.graph import Graph, Value, builder
from planish.ir.types import BOOL, DType, TensorType
from planish.ops.build import broadcast, concat, dims_of, known, known_dims, reshape
from planish.ops.checks import escaped, expect, require
from planish.ops.control import If, While
from planish.ops.folding import constant, sizes

# Takes what the two branches gave, and says how each becomes a list of tensors and what to make of the joined list.
Reconcile: TypeAlias = Callable[
    [Any, Any], tuple[Callable[[], Sequence[Value]], Callable[[], Sequence[Value]], Callable[[list[Value]], list[Any]]]
]


def truth(condition: Value) -> bool | None:
    """The value of a boolean scalar, or None if only a run can tell."""
    (flag,) = known_dims(condition)
    return None if flag is None else True if known(flag - 1) else False if known(-flag) else None


def forbid(condition: Value, error: ModelError) -> None:
    """Stop every run in which the condition holds, with the reason why what comes next could not be built."""
    if truth(condition):
        raise error
    require(-dims_of(condition, 0, 1)[0], escaped(error.message))


def holds(condition: Dim) -> Value:
    """A condition on sizes as a boolean scalar."""
    return sizes(dims.indicator(condition), BOOL)


def known_so_far() -> Callable[[Dim], bool]:
    """Give a test of whether a size has only symbols that are older than this call, and so outside later regions."""
    now = builder().fresh_symbol().serial or 0
    return lambda size: all(symbol.serial is None or symbol.serial < now for symbol in dims.symbols(size))


def empty(dtype: DType) -> Value:
    """A vector without elements."""
    return constant(np.zeros(0, dtype))


def nothing(*shape: Dim) -> Value:
    """A tensor without elements, which carries sizes into or out of a region at no cost."""
    return broadcast(constant(False), (*shape, 0))


def branch(
    condition: Value,
    then: Callable[[], Sequence[Any]],
    otherwise: Callable[[], Sequence[Any]],
    reconcile: Reconcile = lambda a, b: (lambda: a, lambda: b, list),
) -> list[Any]:
    """What `then` or `otherwise` gives. A branch that contradicts the shapes stops the runs that take it."""
    expect(condition.type == TensorType(BOOL, ()), f"a condition must be a boolean scalar, not {condition.type}")
    if (taken := truth(condition)) is not None:
        return list(then() if taken else otherwise())
    graphs, results = [], []
    for arm, other in ((then, otherwise), (otherwise, then)):
        try:
            with builder().region() as graph:
                results.append(arm())
        except ModelError as error:
            forbid(condition if arm is then else ~condition, error)
            return list(other())
        graphs.append(graph)
    expect(len(results[0]) == len(results[1]), f"the branches give {len(results[0])} and {len(results[1])} values")
    *flatteners, finish = reconcile(*results)
    for graph, flatten in zip(graphs, flatteners):
        with builder().region() as ending:
            graph.outputs = list(flatten())
        graph.nodes += ending.nodes
    return finish(_join(condition, *graphs))


def _join(condition: Value, then: Graph, otherwise: Graph) -> list[Value]:
    pairs = list(zip(then.outputs, otherwise.outputs))
    differing = [(a, b) for a, b in dict.fromkeys(pairs) if a is not b]
    then.outputs, otherwise.outputs = [a for a, _ in differing], [b for _, b in differing]
    symbols: dict[tuple[Dim, Dim], Symbol] = {}
    types = tuple(_covering(a.type, b.type, symbols, "the branches give") for a, b in differing)
    joined = dict(zip(differing, builder().add(If(then, otherwise, types, tuple(symbols.values())), [condition])))
    return [joined.get(pair, pair[0]) for pair in pairs]


def _covering(a: TensorType, b: TensorType, symbols: dict[tuple[Dim, Dim], Symbol], subject: str) -> TensorType:
    """A type that fits both. Each pair of different sizes gets one symbol, so that equal ones stay provably equal."""
    expect(a.dtype == b.dtype, f"{subject} {a} and {b}, whose element types differ")
    if a.rank != b.rank:
        raise UnsupportedError(f"{subject} {a} and {b}, but the number of axes must be known when building")
    for pair in zip(a.shape, b.shape):
        if pair[0] != pair[1] and pair not in symbols:
            symbols[pair] = builder().fresh_symbol()
    return a.with_shape(*(symbols[pair].dim if pair in symbols else pair[0] for pair in zip(a.shape, b.shape)))


def repeat(first: Sequence[Value], body: Callable[..., Sequence[Value]]) -> list[Value]:
    """Run `body(round, *state)` for as long as the state's first tensor, a boolean scalar, is true.

    `round` is a dimension that counts from 0. The body gives the next state, and may give more tensors after it.
    The result is the last state, and then each of those others from all rounds, stacked on a new first axis.
    """
    types = [value.type for value in first]
    varying: set[Symbol] = set()
    rounds = builder().fresh_symbol()
    while True:
        with builder().region() as graph:
            graph.inputs = [Value(type) for type in types]
            results = list(body(rounds.dim, *graph.inputs))
            expect(len(results) >= len(first), f"a loop over {len(first)} values gives only {len(results)}")
            graph.outputs, extras = results[: len(first)], results[len(first) :]
        # Sizes are taken to stay, and equal ones to stay equal, until a round shows otherwise.
        symbols: dict[tuple[Dim, Dim], Symbol] = {}
        wider = [_covering(old, new.type, symbols, "rounds give") for old, new in zip(types, graph.outputs)]
        if _is_stable(types, graph.outputs, varying):
            return _close(graph, list(first), extras, rounds, varying)
        varying = {*symbols.values(), *(varying & records.symbols_in(tuple(wider)))}
        types = wider


def for_each(count: Dim, first: Sequence[Value], body: Callable[..., Sequence[Value]]) -> list[Value]:
    """`repeat` for `count` rounds, with no flag in the state."""
    _, *last = repeat([holds(count - 1), *first], lambda i, _, *state: [holds(count - i - 2), *body(i, *state)])
    return [*last[: len(first)], *(reshape(stack, (count, *stack.shape[1:])) for stack in last[len(first) :])]


def _is_stable(types: Sequence[TensorType], results: Sequence[Value], varying: set[Symbol]) -> bool:
    next_sizes: dict[Dim, Dim] = {}
    return all(
        new == (next_sizes.setdefault(old, new) if dims.as_atom(old) in varying else old)
        for type, result in zip(types, results)
        for old, new in zip(type.shape, result.shape)
    )


def _close(body: Graph, first: list[Value], extras: list[Value], rounds: Symbol, varying: set[Symbol]) -> list[Value]:
    """Add the count of rounds and the stacks to the state, and append the loop."""
    count, symbols = len(first), [rounds, *sorted(varying, key=str)]
    inner = {*symbols, *(symbol for node in body.nodes for symbol in node.op.binds)}

    def add_state(start: Value, shape: Shape, step: Callable[[Value], Value]) -> int:
        first.append(start)
        body.inputs.append(Value(start.type.with_shape(*shape)))
        with builder().region() as ending:
            body.outputs.append(step(body.inputs[-1]))
        body.nodes += ending.nodes
        return len(first) - 1

    def fresh() -> Dim:
        symbols.append(builder().fresh_symbol())
        return symbols[-1].dim

    def lasting(size: Dim) -> Dim:
        """The size as it is spelled after the loop. It is 0 if it takes a round to know it and there was none."""
        if inner.isdisjoint(dims.symbols(size)) and known(size):
            return size
        before = fresh()

        def step(_: Value) -> Value:
            message = "what a loop collects must keep its shape, but an axis of {} is followed by one of {}"
            require(dims.either(dims.equal(before, size), -rounds.dim), message, before, size)
            return nothing(size)

        add_state(nothing(0), (before, 0), step)
        return before

    def stack(piece: Value) -> tuple[int, Shape]:
        shape, start = tuple(map(lasting, piece.shape)), empty(piece.dtype)
        return add_state(start, (fresh(),), lambda old: concat([old, reshape(piece, [piece.type.size])], 0)), shape

    stacks = [stack(piece) for piece in extras]
    add_state(nothing(0), (rounds.dim, 0), lambda _: nothing(rounds.dim + 1))
    last = builder().add(While(body, tuple(symbols)), first)
    state = [first[i] if body.outputs[i] is body.inputs[i] else last[i] for i in range(count)]
    return [*state, *(reshape(last[place], (rounds.dim, *shape)) for place, shape in stacks)]
