"""Build a graph from a function, compile it, and hold the engine to the reference interpreter."""

import dataclasses

import numpy as np

from planish import building, compiler, pipeline
from planish.backends.cpu.device import CpuDevice
from planish.backends.cpu.targets import TARGETS, find_target
from planish.cache.store import Cache
from planish.codegen import Build, Trial
from planish.ir.dims import Symbol
from planish.ir.payload import Payload
from planish.ir.rewrite import drop_dead_nodes
from planish.ir.types import BOOL, F32, FLOATS, TensorType
from planish.ir.verify import verify
from planish.lowering import lower
from planish.ops import DecisionTrees
from planish.ops.build import GraphBuilder
from planish.ops.folding import constant
from planish.ops.interpreter import interpret
from planish.options import BuildOptions
from planish.runtime.weights import packed_in_memory
from planish.serialization.storing import Draft

HOST = find_target(None)
# Every target's tiles and vector widths, in instructions that this processor has.
ALL_SCHEDULES = [
    dataclasses.replace(target, name=HOST.name, processor=HOST.processor, system=HOST.system)
    for target in TARGETS.values()
]
# Arm's dot products, and those of bytes, change a schedule only for narrow operands. So do tiles.
SCHEDULES = {
    name: x
    for name, x in zip(TARGETS, ALL_SCHEDULES)
    if x.dots[:1] != ("sdot",) and x.dots != ("vnni",) and not x.has_tiles
}


def build(graph, target=HOST, threads=2):
    return finished(Build(graph, CpuDevice(target, threads), BuildOptions(tune="off"), cache=Cache.find()))


def finished(build):
    """An engine of the graph as it is, without any pass."""
    building.add(pipeline.run(build, start="tune"), draft := Draft(build.options))
    target = build.device.target_name
    return compiler.start(draft.finish().packed_for(target).in_memory(), build.device, target)


def runner_of(executable, threads):
    return CpuDevice(HOST, threads).start(executable, packed_in_memory(executable.weights))


def candidates_of(node, target=HOST, sizes=None):
    return list(CpuDevice(target, 1).backend.candidates(node, sizes or {}))


def program_of(graph):
    return lower(graph, CpuDevice(HOST, 1).backend.generic, {}, lambda node: candidates_of(node)[0]).program


def trial_of(graph, node, candidate, target=HOST, threads=3):
    """With that candidate for the node, in the place of the rule's."""
    trial = Trial(
        Build(graph, CpuDevice(target, threads), cache=Cache.find()).of(graph, {node: candidate.variant(node)})
    )
    assert candidate.tactic in [step.tactic for step in trial.steps]
    return trial


def tensor(*shape, dtype=F32):
    """A string is a size that is known only at run time."""
    return TensorType(np.dtype(dtype), tuple(Symbol(size).dim if isinstance(size, str) else size for size in shape))


def random(shape, dtype=F32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if dtype == BOOL:
        return rng.random(shape) < 0.7
    return np.asarray(rng.normal(size=shape) if dtype in FLOATS else rng.integers(-9, 10, shape)).astype(dtype)


def awkward_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        return np.array([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -7.25, 300, 6e4, np.inf, -np.inf, np.nan]).astype(dtype)
    limits = np.iinfo(dtype)
    candidates = [0, 1, -1, 2, 3, -7, 7, 8, 31, 32, 63, 64, 100, limits.min, limits.max]
    return np.array([value for value in candidates if limits.min <= value <= limits.max], dtype)


def weights(*shape, dtype=F32, seed=1):
    return constant(random(shape, dtype, seed))


def graph_of(function, *types):
    with GraphBuilder() as graph:
        results = function(*(graph.add_input(f"x{i}", type) for i, type in enumerate(types)))
        for i, result in enumerate(results if isinstance(results, list | tuple) else [results]):
            graph.add_output(f"y{i}", result)
    verify(drop_dead_nodes(graph))
    return graph


def engine_of(function, *types, target=HOST, threads=2):
    return build(graph_of(function, *types), target, threads)


def feed_of(graph, sizes):
    shapes = [[size if isinstance(size, int) else sizes[str(size)] for size in x.shape] for x in graph.inputs]
    return {f"x{i}": random(shape, x.dtype, i) for i, (x, shape) in enumerate(zip(graph.inputs, shapes))}


def assert_close(got, want, tolerance=2e-5, message=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), message
    if want.dtype not in FLOATS:
        np.testing.assert_array_equal(got, want, err_msg=message)
        return
    tolerance = max(tolerance, {"float16": 4e-3, "bfloat16": 3e-2}.get(want.dtype.name, 0))
    wide = want.astype(np.float64)
    scale = np.abs(wide[np.isfinite(wide)]).max(initial=1e-30)
    np.testing.assert_allclose(got.astype(np.float64), wide, tolerance, tolerance * scale, err_msg=message)


def check(function, *types, sizes=({},), feeds=(), target=HOST, tolerance=2e-5):
    """Runs on random inputs of each of `sizes`, or on each list of arrays in `feeds`. Gives the engine."""
    graph = graph_of(function, *types)
    engine = build(graph, target, threads=2)
    given = [{f"x{i}": np.asarray(x, type.dtype) for i, (x, type) in enumerate(zip(feed, types))} for feed in feeds]
    for feed in given or [feed_of(graph, chosen) for chosen in sizes]:
        got, want = engine.run(feed), interpret(graph, feed)
        for name in want:
            assert_close(got[name], want[name], tolerance, f"{name} for {[x.shape for x in feed.values()]}")
    return engine


def check_variants(function, *types, sizes=({},), target=HOST, tolerance=2e-5, wanted=lambda variant: True):
    """Holds each variant that a timing may give the graph's one tunable node to the reference. Gives the outputs."""
    graph = graph_of(function, *types)
    ((node, candidates),) = ((node, listed) for node in graph.nodes if len(listed := candidates_of(node, target)) > 1)
    feeds = [feed_of(graph, chosen) for chosen in sizes]
    truths, outputs = [interpret(graph, feed)["y0"] for feed in feeds], {}
    for candidate in (each for each in candidates if each.method == candidates[0].method and wanted(each)):
        trial, variant = trial_of(graph, node, candidate, target), candidate.variant(node)
        outputs[variant] = [trial.run(feed)["y0"] for feed in feeds]
        for got, want in zip(outputs[variant], truths):
            assert_close(got, want, tolerance, f"{variant} for {want.shape}")
    return outputs


def random_trees(features, dtype, trees=9, forks=40, width=2, targets=3, aggregate="add"):
    """Forks lead to any later ones, and so share children."""
    rng, leaves = np.random.default_rng(forks), 20
    later = np.arange(forks)[:, None] + rng.integers(1, forks // 3 + 2, (forks, 2))
    tables = (
        rng.integers(-1, forks // 2, trees),
        rng.integers(features, size=forks),
        rng.normal(size=forks).round(1).astype(dtype),
        rng.random(forks) < 0.5,
        np.where(later < forks, later, ~(later % leaves)),
        rng.normal(size=(leaves, width)).astype(dtype),
        rng.integers(targets - width + 1, size=leaves),
    )
    return DecisionTrees(*map(Payload, tables), targets, aggregate)


def step_names(engine):
    return [step.name for step in engine.steps]
