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
from planish.ir.types import F32, FLOATS, I8, Array, TensorType
from planish.numerics import is_real, pieces, relative_error
from planish.ops import Conv, If
from planish.ops.build import GraphBuilder, apply, cast, gather, iota, move_axis, reduce, reshape, sliced
from planish.ops.views import fixed
from planish.passes.plugins import restrict_plugins
from planish.passes.quantization.integers import Seen
from planish.passes.quantization.layers import Mix, Mode, weights_of

_SWITCHES = "#switches"
# The numbers that are kept of what all layers get, and the bounds on the rows of each.
_MOST_SEEN, _ROWS_SEEN = 1 << 26, (256, 2048)
# A prime above any number of rows. Its multiples meet each once, and keep in step with no sequence or line of pixels.
_SCATTER = 2654435761

# Builds a node in a mode, from its operator and operands.
Layer: TypeAlias = Callable[[Node, Mode, Op, tuple[Value, ...]], Value]


class Baseline:
    """The results of the graph in float32, and what the samples feed to some of its layers.

    `silent` has the layers that get only zeros or no rows from the first `testing` samples. `seen` has those that may
    be fitted to what they get from the first `fitting`.
    """

    def __init__(self, build: Build, layers: Iterable[Node], testing: int, fitting: int) -> None:
        self.build, graph = build, build.graph
        users = graph.users()
        # An output cannot come from inside a region.
        watched = [node for node in layers if node.output in users and weights_of(node) is not None]
        # Shared weights must not be fitted to one layer.
        fitted = [node for node in watched if fitting and len(users[node.inputs[1]]) == 1]
        channels = sum(_channels(node) for node in fitted)
        quota = math.ceil(min(max(_MOST_SEEN // max(channels, 1), _ROWS_SEEN[0]), _ROWS_SEEN[1]) / max(fitting, 1))
        with GraphBuilder(graph.copy()) as extended:
            for i, node in enumerate(watched):
                extended.add_output(
                    f"#peak {i}", reduce("max", apply("abs", cast(node.inputs[0], F32)), range(node.inputs[0].rank))
                )
            for i, node in enumerate(fitted):
                extended.add_output(f"#rows {i}", _some_rows(node, quota))
        with suppress(PluginError):  # one that offers only lower types is its own baseline
            extended = restrict_plugins(extended, "f32", build.device.kind)
        trial = Trial(build.of(extended))
        self.output_names = [port.name for port in graph.interface.outputs]
        self.results: list[dict[str, Any]] = []
        self.silent = set(watched)
        taken: dict[Node, list[Array]] = {node: [] for node in fitted}
        for number, feed in enumerate(build.feeds):
            results = _run(trial, feed, number)
            self.results.append({name: results[name] for name in self.output_names})
            for i, node in enumerate(watched if number < testing else ()):
                if not all((peak <= 0).all() for peak in pieces(results[f"#peak {i}"])):
                    self.silent.discard(node)
            for i, node in enumerate(fitted if number < fitting else ()):
                if parts := [x.reshape(-1, _channels(node)) for x in pieces(results[f"#rows {i}"])]:
                    rows = np.concatenate(parts)  # a ragged batch may have given a quota for each of its rows
                    taken[node].append(rows[np.arange(min(len(rows), quota)) * _SCATTER % max(len(rows), 1)])
        self.seen: dict[Node, Seen] = {}
        for node in fitted:
            if (parts := taken.pop(node)) and (rows := np.concatenate(parts)).any() and np.isfinite(rows).all():
                self.seen[node] = Seen(rows, checked=fitting < len(build.feeds))

    def errors_of(self, lowered: Build) -> list[dict[str, float]]:
        """Measure the error of each sample's outputs, on the very build that the engine will be."""
        trial = Trial(lowered if lowered.device.runs_here else self.build.of(lowered.graph))
        return [_errors(trial, feed, results) for feed, results in zip(self.build.feeds, self.results)]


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


def _channels(layer: Node) -> int:
    shape = fixed(layer.inputs[1].shape)
    return shape[1] * layer.op.groups if isinstance(layer.op, Conv) else shape[-2]


def _some_rows(layer: Node, most: int) -> Value:
    """Pick rows or pixels from all over a layer's input."""
    x = cast(layer.inputs[0], F32)
    x = move_axis(x, 1, -1) if isinstance(layer.op, Conv) else x
    count = dims.product(x.shape[:-1])
    picked = apply("rem", iota(dims.minimum(count, most)) * _SCATTER, dims.maximum(count, 1))
    return gather(reshape(x, (count, x.shape[-1])), 0, picked, clamps=True)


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
