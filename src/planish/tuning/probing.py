"""Running part of a graph on a sample, to see the sizes and the values that only a run can tell."""

import hashlib
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from planish.codegen import Build, Trial
from planish.errors import PlanishError
from planish.interface.flattening import flatten
from planish.ir import dims, records
from planish.ir.caching import cached_property
from planish.ir.dims import Symbol
from planish.ir.graph import Graph, Node, Value
from planish.ir.rewrite import drop_dead_nodes
from planish.ir.size_hints import likely_size
from planish.ir.types import Array
from planish.ops import Check, ShapeTensor, While
from planish.ops.build import GraphBuilder
from planish.ops.interpreter import interpret
from planish.ops.variants import Configurable
from planish.tuning.problems import made_up, sized

# Up to this much arithmetic, the reference interpreter is done before a build would be.
_INTERPRETED_OPERATIONS = 4e9


class Probe:
    """`sizes` has a value for every symbol: a usual one, else one from the middle sample, else a guess."""

    def __init__(self, build: Build) -> None:
        self._build, self._graph = build, build.graph
        graph, usual_sizes, feeds = build.graph, build.usual_sizes, build.feeds
        batches = records.symbols_in(tuple(x.shape[0] for x in graph.inputs if x.rank > 1))
        self.sizes = {symbol: likely_size(symbol.dim, batches=batches) for symbol in graph.symbols()} | dict(
            usual_sizes
        )
        dense = [feed for feed in feeds if all(map(_is_dense, feed.values()))]
        middle = statistics.median_high(map(_elements, dense)) if dense else None
        sample = next((feed for feed in dense if _elements(feed) == middle), None)
        self._feed = {} if sample is None else dict(zip(graph.input_names, flatten(graph.interface, sample)))
        plugins = [node.op for node in graph.walk() if isinstance(node.op, Configurable)]
        if plugins:  # which are timed on that very sample
            self._adopt_sample()
        for op in plugins:
            self.sizes.update((s, max(dims.evaluate(guess, self.sizes), 0)) for s, guess in zip(op.binds, op.usual))

    @property
    def has_sample(self) -> bool:
        return bool(self._feed)

    @cached_property
    def digest(self) -> str:
        """Of the sample."""
        arrays = [np.asarray(given) for given in self._feed.values()]
        contents = b"".join(repr(x.tolist()).encode() if x.dtype.hasobject else x.tobytes() for x in arrays)
        return hashlib.sha256(contents).hexdigest()

    def learn(self, nodes: Iterable[Node]) -> None:
        """Replace the guesses for their operands' sizes that depend on data, unless a loop or a branch binds them."""
        symbols = records.symbols_in(tuple(x.type for node in nodes for x in node.inputs))
        wanted = [symbol for node in self._graph.nodes for symbol in node.op.binds if symbol in symbols]
        if wanted:
            self._adopt_sample()
            with GraphBuilder() as extra:
                listed = ShapeTensor(tuple(symbol.dim for symbol in wanted), (len(wanted),), np.dtype(np.int64))()
            if found := self._run([listed], extra):
                self.sizes.update(zip(wanted, found[0].tolist()))

    def values(self, wanted: Sequence[Value]) -> dict[Value, Array]:
        """Those that can be had: not the ones in loops and branches, and none if the run fails."""
        outermost = {*self._graph.inputs, *(y for node in self._graph.nodes for y in node.outputs)}
        wanted = [value for value in dict.fromkeys(wanted) if value in outermost]
        return dict(zip(wanted, self._run(wanted, Graph())))

    def _adopt_sample(self) -> None:
        """Medians that were taken one size at a time need not fit any one sample."""
        for name, x in zip(self._graph.input_names, self._graph.inputs):
            for size, actual in zip(x.shape, np.shape(self._feed[name]) if name in self._feed else ()):
                if isinstance(symbol := dims.as_atom(size), Symbol):
                    self.sizes[symbol] = actual

    def _run(self, outputs: Sequence[Value], extra: Graph) -> list[Array]:
        whole = self._graph
        # Effects keep nodes alive. Only a check on sizes that are computed anyway is worth that.
        working = [node for node in whole.nodes if not node.op.has_effect or node.outputs or node.op.binds]
        part = drop_dead_nodes(replace(whole, nodes=[*working, *extra.nodes]).with_outputs(outputs))
        kept = set(part.nodes)
        bound = whole.input_symbols.union(*(node.op.binds for node in kept))
        checks = {node for node in whole.nodes if isinstance(node.op, Check) and node.op.symbols_read <= bound}
        part.nodes = [node for node in [*whole.nodes, *extra.nodes] if node in kept or node in checks]
        work = sum(dims.evaluate(node.operations, self.sizes) for node in part.walk())
        simple = not any(isinstance(node.op, Configurable) or node.regions for node in part.nodes)
        if not self._feed and part.nodes_of(While):
            return []  # on made-up inputs, a loop may never end
        with suppress(PlanishError, MemoryError):  # made-up inputs need not suit the model
            arrays = list(map(self._input, whole.input_names, whole.inputs))
            if simple and work < _INTERPRETED_OPERATIONS:
                return list(interpret(part, dict(zip(part.input_names, arrays))).values())
            return Trial(self._build.of(part)).runner.run(arrays)
        return []

    def _input(self, name: str, x: Value) -> Array:
        return self._feed[name] if self._feed else made_up(sized(x, self.sizes), varied=False)


def _is_dense(given: Any) -> bool:
    """Whether NumPy sees it as one array: a Ragged batch or a tensor on a GPU is not."""
    with suppress(Exception):
        return None not in getattr(given, "shape", ()) and np.asarray(given).ndim >= 0
    return False


def _elements(feed: Mapping[str, Any]) -> int:
    return sum(np.asarray(given).size for given in feed.values())
