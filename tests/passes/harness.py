"""A pass test gives the graph before and the graph after, as functions of the same inputs."""

import re

import numpy as np

from planish.ir import dims, records
from planish.ir.dims import Symbol
from planish.ir.graph import Graph, Value
from planish.ir.types import BOOL, F32, FLOATS, TensorType
from planish.ir.verify import verify
from planish.ops import Constant
from planish.ops.build import GraphBuilder
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.passes import PASSES

B, T, S = (Symbol(name).dim for name in "bts")


def tensor(*shape, dtype=F32):
    return TensorType(dtype, shape)


def numbers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(F32)


def weights(*shape, seed=0):
    return constant(numbers(*shape, seed=seed))


def graph_of(function, *types):
    with GraphBuilder() as graph:
        results = function(*(graph.add_input(f"x{i}", type) for i, type in enumerate(types)))
        for i, result in enumerate([results] if isinstance(results, Value) else results):
            graph.add_output(f"y{i}", result)
    return graph


def optimized_and_verified(graph):
    for run in PASSES.values():
        verify(graph := run(graph))
    return graph


def optimized(function, *types, tolerance=1e-4):
    """Verified after every pass, and compared with the original on ordinary, empty and non-finite inputs."""
    before = graph_of(function, *types)
    after = optimized_and_verified(before)
    assert [value.type for value in after.outputs] == [value.type for value in before.outputs]
    rng = np.random.default_rng(0)
    for sizes, odd in [((2, 3, 4), 0), ((3, 3, 3), 0), ((1, 1, 1), 0), ((0, 0, 0), 0), ((2, 3, 4), 0.03)]:
        bound = dict(zip(map(dims.as_atom, (B, T, S)), sizes))
        feed = {name: _draw(rng, type, bound, odd) for name, type in zip(before.input_names, types)}
        for got, wanted in zip(interpret(after, feed).values(), interpret(before, feed).values()):
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance, strict=True)
    return after


def assert_becomes(before, after, *types, **options):
    assert _spelling(optimized(before, *types, **options)) == _spelling(graph_of(after, *types))


def assert_stays(function, *types):
    assert_becomes(function, function, *types)


def nodes_of(graph, kind):
    return [node for node in graph.walk() if isinstance(node.op, kind)]


def _draw(rng, type, sizes, odd):
    shape = [dims.evaluate(size, sizes) for size in type.shape]
    if type.dtype not in FLOATS:
        return np.asarray(rng.random(shape) < 0.5 if type.dtype == BOOL else rng.integers(0, 3, shape), type.dtype)
    specials = rng.choice([np.nan, np.inf, -np.inf, -0.0], shape)
    return np.where(rng.random(shape) < odd, specials, rng.normal(size=shape)).astype(type.dtype)


def _spelling(graph):
    """The outputs as expressions, so that neither the order of the nodes nor the last digits matter."""

    def spell(value):
        if value.node is None:
            return f"x{graph.inputs.index(value)}" if value in graph.inputs else "state"
        if isinstance(value.op, Constant):
            return f"{value.type}{value.op.payload.array.ravel().tolist()}"
        op = records.replace(value.op, Graph, lambda region: [spell(output) for output in region.outputs])
        return f"{op}({', '.join(map(spell, value.operands))})"

    return [re.sub(r"\d+\.\d+(e-?\d+)?", lambda m: f"{float(m[0]):.4g}", spell(value)) for value in graph.outputs]
