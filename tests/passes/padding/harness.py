"""Hold a graph without padding to the padded one, on masks of every kind."""

import numpy as np
from engines import HOST, assert_close, build, graph_of, random, tensor
from passes.harness import optimized_and_verified

from planish.ir import dims
from planish.ir.types import BOOL, F32, FLOATS, I64
from planish.ir.verify import verify
from planish.ops import Attention, MatMul
from planish.ops.build import cast, gather, matmul, reshape, where
from planish.ops.folding import array_of, constant
from planish.ops.interpreter import interpret
from planish.passes import optimize
from planish.passes.padding import remove_padding

WIDTH, HEADS, WORDS = 8, 2, 20
LOWEST = float(np.finfo(F32).min)
MASK, IDS = tensor("b", "t", dtype=I64), tensor("b", "t", dtype=I64)

UNEVEN = [
    [1, 1, 1, 1, 1, 1],
    [1, 1, 0, 0, 0, 0],
    [0, 0, 0, 1, 1, 1],
    [0, 0, 0, 0, 0, 0],
    [0, 1, 0, 1, 1, 0],
    [1, 0, 0, 0, 0, 0],
]
ODD = [[2, 1, 0, 0], [0, -1, -1, 0], [1, 1, 1, 0]]
MASKS = [UNEVEN, ODD, [[1]], [[0]], [[0, 0, 0]] * 2, [[1], [0], [1]], np.zeros((0, 3))]


def small(*shape, seed=1, dtype=F32):
    return constant((random(shape, seed=seed) * 0.4).astype(dtype))


def embed(ids, dtype=F32):
    return gather(small(WORDS, WIDTH, dtype=dtype), 0, ids)


def dense(x, seed=1):
    return matmul(x, small(WIDTH, WIDTH, seed=seed, dtype=x.dtype))


def by_key(x):
    return reshape(x, (x.shape[0], 1, 1, x.shape[1]))


def by_query(x):
    return reshape(x, (x.shape[0], 1, x.shape[1], 1))


def by_token(x, dtype=F32):
    return cast(reshape(x, (*x.shape, 1)), dtype)


def additive(mask, lowest=LOWEST):
    return (1 - cast(by_key(mask), F32)) * lowest


def chosen(flags, lowest=LOWEST):
    return where(cast(flags, BOOL), 0.0, lowest)


def attend(x, bias=None, keep=None, seed=0, **options):
    q, k, v = (reshape(dense(x, seed + i), (*x.shape[:2], HEADS, WIDTH // HEADS)) for i in range(3))
    masks = constant(0, x.dtype) if bias is None else bias, constant(True) if keep is None else keep
    return x + reshape(Attention(0.5, **options)(q, k, v, *masks), x.shape)


def encode(ids, bias=None, keep=None, **options):
    """Two layers, so that what a kept position wrongly became in the first would show in the second."""
    return attend(attend(embed(ids), bias, keep, **options), bias, keep, seed=3, **options)


def unpadded(function, *types):
    """The first input is the mask."""
    graph = optimize(graph_of(function, *(types or (MASK, IDS))))
    result = remove_padding(graph, "x0")
    verify(result.graph)
    assert [y.type for y in result.graph.outputs] == [y.type for y in graph.outputs]
    assert (result.graph.input_names, result.graph.output_names) == (graph.input_names, graph.output_names)
    assert result.packed == (result.graph is not graph)
    return graph, result


def feed_for(graph, mask):
    mask = np.asarray(mask).astype(graph.inputs[0].dtype)
    sizes = dict(zip(map(dims.as_atom, graph.inputs[0].shape), mask.shape))
    feed = {"x0": mask}
    for seed, (name, x) in enumerate(zip(graph.input_names[1:], graph.inputs[1:])):
        array = random([dims.evaluate(size, sizes) for size in x.shape], x.dtype, seed)
        feed[name] = array if x.dtype in (BOOL, *FLOATS) else np.abs(array)
    return feed


def check(function, *types, masks=MASKS, compiled=False, tolerance=1e-4):
    """Compares the values, also after another round of optimising, and gives the pass's result."""
    graph, result = unpadded(function, *types)
    again = optimized_and_verified(result.graph)
    engine = build(again, HOST, threads=2) if compiled else None
    for mask in masks:
        feed = feed_for(graph, mask)
        want = interpret(graph, feed)
        for name in result.token_outputs:
            want[name] = want[name].copy()
            want[name][feed["x0"] == 0] = 0
        for got in [interpret(result.graph, feed), engine.run(feed) if engine else interpret(again, feed)]:
            for name in want:
                assert_close(got[name], want[name], tolerance, f"{name} under {mask}")
    return result


def products_with_weights(graph):
    """How many are packed, and how many are padded."""
    tokens = dims.symbols(graph.inputs[0].shape[1])
    nodes = [node for node in graph.walk() if isinstance(node.op, MatMul) and array_of(node.inputs[1]) is not None]
    sizes = [dims.symbols(*node.output.shape) for node in nodes]
    packed = sum(any(symbol.origin == "data" for symbol in symbols) for symbols in sizes)
    return packed, sum(not tokens.isdisjoint(symbols) for symbols in sizes)


def assert_packed(function, *types, **options):
    result = check(function, *types, **options)
    packed, padded = products_with_weights(result.graph)
    assert (result.packed, result.notes, padded) == (True, [], 0) and packed
    return result


def kept_under(result, mask):
    probe = result.graph.with_outputs([result.kept])
    return interpret(probe, feed_for(result.graph, mask))["0"].astype(int).tolist()
