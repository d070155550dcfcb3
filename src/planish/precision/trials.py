"""Builds that exist only to be measured."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from planish.codegen import Build, Trial
from planish.errors import InputError, PluginError
from planish.interface.feeds import within
from planish.ir import dims
from planish.ir.graph import Graph, Node, Op, Value, builder
from planish.ir.interface import Role, with_role
from planish.ir.rewrite import rebuild
from planish.ir.types import F32, FLOATS, I8, TensorType
from planish.numerics import is_real, pieces, relative_error
from planish.ops import Conv, If
from planish.ops.build import GraphBuilder, apply, as_value, broadcast, cast, concat, reduce, reshape, sliced
from planish.passes.plugins import restrict_plugins
from planish.passes.quantization.layers import ChannelRanges, Mix, Mode, weights_of

_SWITCHES = "#switches"

# Builds a node in a mode, from its operator and operands.
Layer: TypeAlias = Callable[[Node, Mode, Op, tuple[Value, ...]], Value]


class Baseline:
    """The results of the graph in float32, and what the first `calibrating` samples feed to some of its layers.

    `silent` has the layers that get only zeros or no rows, and `ranges` those that may be fitted to what they get.
    """

    def __init__(self, build: Build, layers: Iterable[Node], calibrating: int) -> None:
        self.build, graph = build, build.graph
        users = graph.users()
        # An output cannot come from inside a region.
        watched = [node for node in layers if node.output in users and weights_of(node) is not None]
        probes = [f"#probe {i}" for i in range(len(watched))]
        with GraphBuilder(graph.copy()) as extended:
            for name, node in zip(probes, watched):
                extended.add_output(name, _statistics(node))
        with suppress(PluginError):  # one that offers only lower types is its own baseline
            extended = restrict_plugins(extended, "f32", build.device.kind)
        trial = Trial(build.of(extended))
        self.results = [_run(trial, feed, number) for number, feed in enumerate(build.feeds)]
        self.output_names = [port.name for port in graph.interface.outputs]
        self.ranges: dict[Node, ChannelRanges] = {}
        self.silent = set(watched)
        for node, name in zip(watched, probes):
            seen = [array for results in self.results[:calibrating] for array in pieces(results[name])]
            if not seen:  # ragged batches without rows
                continue
            lows, highs, sums, counts = np.concatenate([x.reshape(-1, *x.shape[-2:]) for x in seen]).swapaxes(0, 1)
            if (lows >= 0).all() and (highs <= 0).all():
                continue
            self.silent.remove(node)
            # Shared weights must not be fitted to one layer.
            if len(users[node.inputs[1]]) == 1 and np.isfinite(sums).all():
                rows = int(counts[:, 0].sum())
                self.ranges[node] = ChannelRanges(lows.min(axis=0), highs.max(axis=0), (sums / rows).sum(axis=0), rows)

    def errors_of(self, lowered: Build) -> list[dict[str, float]]:
        """Measure the error of each sample's outputs, on the very build that the engine will be."""
        trial = Trial(lowered if lowered.device.runs_here else self.build.of(lowered.graph))
        return [
            _errors(trial, feed, {name: results[name] for name in self.output_names})
            for feed, results in zip(self.build.feeds, self.results)
        ]


class PrecisionProbe:
    """One build that runs any mix: each layer is a branch on an element of a further input.

    Labels and flags flip too rarely for a few samples to show it, so the floats that decide them count as outputs too.
    So does the next state, since every run starts from the first.
    """

    def __init__(self, build: Build, layer: Layer, modes: Mapping[Node, Sequence[Mode]]) -> None:
        self.modes, self.feeds, graph = modes, build.feeds, build.graph.copy()
        self._wanted: dict[int, dict[str, Any]] = {}
        self._known: dict[tuple[bytes, int], float] = {}
        places = {node: place for place, node in enumerate(modes)}
        into = GraphBuilder()
        whole, switches = into.graph, len(graph.inputs)
        graph.add_input(_SWITCHES, TensorType(I8, (len(modes),)))

        def visit(node: Node, inputs: tuple[Value, ...]) -> list[Value] | None:
            if node not in places:
                return None
            switch = reshape(sliced(whole.inputs[switches], 0, places[node], 1), ())

            def from_setting(setting: int) -> Value:
                if setting == 0:
                    return node.op(*inputs)
                with builder().region() as then:
                    then.outputs = [layer(node, modes[node][setting - 1], node.op, inputs)]
                with builder().region() as otherwise:
                    otherwise.outputs = [from_setting(setting - 1)]
                return If(then, otherwise, (node.output.type,), ())(apply("eq", switch, setting))

            return [from_setting(len(modes[node]))]

        for i, value in enumerate([*_outputs_in(graph, "state"), *_deciding_floats(graph)]):
            graph.add_output(f"#counts {i}", value)
        self._trial = Trial(build.of(rebuild(graph, into, visit)))

    def error(self, mix: Mix, samples: Iterable[int]) -> float:
        """Measure the worst error of any output on any of the samples."""
        settings = np.array([own.index(mix[node]) + 1 if node in mix else 0 for node, own in self.modes.items()], I8)
        worst = 0.0
        for number in samples:
            feed = self.feeds[number]
            if number not in self._wanted:
                self._wanted[number] = _run(self._trial, {**feed, _SWITCHES: np.zeros_like(settings)}, number)
            if (key := (settings.tobytes(), number)) not in self._known:
                errors = _errors(self._trial, {**feed, _SWITCHES: settings}, self._wanted[number])
                self._known[key] = max(errors.values(), default=0)
            worst = max(worst, self._known[key])
        return worst


def untested_layers(baseline: Baseline, mix: Mix) -> list[Node]:
    """List the layers of whose error the samples say nothing: they get only zeros or no rows, or are never run."""
    outputs = pieces([results[name] for results in baseline.results for name in baseline.output_names])
    if not any(np.isfinite(y).any() if is_real(y) else y.size for y in outputs):
        return list(mix)
    untested = baseline.silent.intersection(mix)
    regions = baseline.build.graph.regions()
    if inner := {node: [mix[node]] for region in regions for node in region.nodes if node in mix}:
        # Rounding may happen to change nothing. Doubling does so only if no output depends on the layers.
        probe = PrecisionProbe(baseline.build, lambda node, mode, op, inputs: op(*inputs) * 2, inner)
        for layers in ({node: mix[node] for node in region.nodes if node in mix} for region in regions):
            if layers and not probe.error(layers, range(len(baseline.results))):
                untested.update(layers)
    return [node for node in mix if node in untested]


def _run(trial: Trial, feed: Mapping[str, Any], number: int) -> dict[str, Any]:
    with within(f"samples[{number}]"):
        return trial.run(feed)


def _errors(trial: Trial, feed: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, float]:
    try:
        got = trial.run(feed)
    except InputError:  # float32 took this feed, so it is the rounding that led to a bad index or size
        return dict.fromkeys(wanted, math.inf)
    return {name: relative_error(got[name], result) for name, result in wanted.items()}


def _statistics(layer: Node) -> Value:
    """Compute four figures for each channel of a layer's input: the least, the greatest, the sum and the count."""
    x = cast(layer.inputs[0], F32)
    axis = 1 if isinstance(layer.op, Conv) else x.rank - 1
    others, row = [other for other in range(x.rank) if other != axis], (1, x.shape[axis])
    count = as_value(dims.product(x.shape[other] for other in others), F32)
    figures = reduce("min", x, others), reduce("max", x, others), reduce("add", x, others)
    return concat([*(reshape(figure, row) for figure in figures), broadcast(count, row)], 0)


def _deciding_floats(graph: Graph) -> list[Value]:
    """Find the nearest floats behind the outputs of other types."""
    pending = [y for y in _outputs_in(graph, "plain", "tokens", "state") if y.dtype not in FLOATS]
    seen, found = set(pending), []
    while pending:
        value = pending.pop()
        if value.dtype not in FLOATS:
            read = dict.fromkeys(value.node.reads() if value.node else ())  # by its regions too
            pending += [operand for operand in read if operand not in seen]
            seen.update(read)
        elif value.operands:
            found.append(value)
    return found


def _outputs_in(graph: Graph, *roles: Role) -> list[Value]:
    values = dict(zip(graph.output_names, graph.outputs))
    return [values[port.tensors[0]] for port in with_role(graph.interface.output_ports, *roles) if port.is_tensor]
