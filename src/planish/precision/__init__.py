"""Choosing the precision of each layer, and measuring what that costs in accuracy."""

import logging
import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from planish.backends.choosing import find_device
from planish.errors import AccuracyError, InputError, ModelError, PlanishError
from planish.ir.dumps import dump, dumping
from planish.ir.graph import Graph, Node
from planish.ir.text import format_graph
from planish.ops.plugins import Plugin
from planish.options import thread_count
from planish.passes.quantization.lowering import Lowering, Mix, Mode, modes_for
from planish.precision.comparing import has_nan
from planish.precision.search import Search, error_shares
from planish.precision.speeds import Speeds
from planish.precision.trials import Baseline, Switchboard, untested_layers
from planish.workshop import Workshop

_log = logging.getLogger("planish")

_USUAL_TOLERANCE = 1e-2
# The shares of the tolerance that "auto" uses up. The rest is for inputs that it has not seen, and more so with a lone
# sample, which cannot be held back.
_IN_SEARCH, _ON_ONE_SAMPLE, _IN_LAST_CHECK = 0.5, 0.4, 0.75
_MOST_LAST_CHECKS = 3
_MOST_BLAMED = 3


def choose_precision(
    graph: Graph, workshop: Workshop, precision: str, tolerance: float | None, keep_f32: Sequence[str]
) -> Graph:
    """The graph to build and to save, with its `accuracy` filled in if that was measured."""
    _check_options(workshop, precision, tolerance)
    patterns = _patterns(graph, keep_f32)
    device = workshop.device
    if precision != "f32":
        free = (node for node in graph.walk() if not any(_matches(node, pattern) for pattern in patterns))
        modes = {node: own for node in free if (own := modes_for(node, device.products, device.kind == "cuda"))}
        if precision == "auto":
            workshop.allows_tf32 = not patterns  # a tactic knows nothing of them
            graph = _fastest_within(graph, workshop, modes, _USUAL_TOLERANCE if tolerance is None else tolerance)
        else:
            mix = {node: mode for node, own in modes.items() for mode in own if mode == precision}
            graph = _lowered(graph, workshop, mix, tolerance)
    if dumping():
        dump("precision.txt", format_graph(graph))
    return graph


def _check_options(workshop: Workshop, precision: str, tolerance: object) -> None:
    is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and 0 <= float(tolerance) < math.inf):  # type: ignore[arg-type]
        raise PlanishError(f"tolerance must be a finite number that is not negative, not {tolerance!r}.")
    if precision == "f32":
        return
    if not workshop.feeds and (precision == "auto" or tolerance is not None):
        asker = 'precision="auto"' if precision == "auto" else "a tolerance"
        raise InputError(f"{asker} needs samples to measure the error on.", hint="Pass real inputs as samples=[feed].")
    for number, feed in enumerate(workshop.feeds):
        for name, given in feed.items():
            if has_nan(given):
                raise InputError(f"in samples[{number}], input {name!r} holds NaN, so no error can be measured on it.")


def _patterns(graph: Graph, keep_f32: object) -> list[str]:
    patterns = [keep_f32] if isinstance(keep_f32, str) else () if keep_f32 is None else keep_f32
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(pattern, str) for pattern in patterns):
        raise PlanishError(f"keep_f32 must be a list of patterns for the names of nodes, not {keep_f32!r}.")
    for pattern in patterns:
        if not any(_matches(node, pattern) for node in graph.walk()):
            hint = "A pattern must match a whole name, with * for any text. The names are in `engine.steps`."
            raise ModelError(f"keep_f32 has {pattern!r}, which matches no node that runs.", hint)
    return list(patterns)


def _matches(node: Node, pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in node.sources)


def _measuring(workshop: Workshop) -> Workshop:
    """A graph means the same on every device, so this processor can measure for a target that does not run here."""
    if workshop.device.runs_here:
        return workshop
    return Workshop(find_device("cpu", None, thread_count(None)), workshop.usual_sizes, workshop.feeds)


def _lowered(graph: Graph, workshop: Workshop, mix: Mix, tolerance: float | None) -> Graph:
    products, feeds = workshop.device.products, workshop.feeds
    # A plugin may take the permission to use lower types too.
    if not feeds or not (mix or any(isinstance(node.op, Plugin) for node in graph.walk())):
        return Lowering(products, {}).apply(graph, mix) if mix else graph
    _log.info("Measuring the error")
    measuring = _measuring(workshop)
    baseline = Baseline(graph, measuring, mix, len(feeds))
    lowering = Lowering(products, baseline.ranges)
    lowered = lowering.apply(graph, mix)
    if untested := untested_layers(graph, baseline, mix):
        if tolerance is None:
            return lowered  # with no accuracy, which would flatter it
        names = "; ".join(map(_layer_name, untested[:_MOST_BLAMED])) + "; and more" * (len(untested) > _MOST_BLAMED)
        raise AccuracyError(
            f"the samples cannot show that the tolerance is kept, since they give only zeros or nothing to {names}.",
            hint='Pass real inputs as samples, name such layers in keep_f32=, or let precision="auto" choose.',
        )
    errors = baseline.errors_of(lowered)
    lowered.accuracy = _worst(errors)
    name, error = max(lowered.accuracy, key=lambda pair: pair[1], default=("", 0))
    if tolerance is None or error <= tolerance:
        return lowered
    worst_sample = max(range(len(feeds)), key=lambda number: errors[number][name])
    message = f"output {name!r} has a relative error of {error:.2g} on samples[{worst_sample}], "
    message += f"but the tolerance is {tolerance:g}."
    if not mix:
        raise AccuracyError(f"{message} Only plugins were lowered.", hint="Allow a larger tolerance.")
    _log.info("Finding the layers that are to blame")
    board = Switchboard(graph, measuring, lowering.layer, {node: [mode] for node, mode in mix.items()})
    shares = error_shares(board, mix, [worst_sample], len(mix))
    blamed = sorted(shares, key=lambda node: -shares[node])[:_MOST_BLAMED]
    alone = "; ".join(f"{_layer_name(node)} ({math.sqrt(shares[node]):.2g})" for node in blamed)
    raise AccuracyError(
        f"{message} The layers most to blame, with the error that each causes alone: {alone}.",
        hint='Name them in keep_f32=, allow a larger tolerance, or let precision="auto" choose.',
    )


def _layer_name(node: Node) -> str:
    return " + ".join(map(repr, node.sources)) or f"a {type(node.op).__name__} without a name"


def _fastest_within(graph: Graph, workshop: Workshop, modes: dict[Node, list[Mode]], tolerance: float) -> Graph:
    """The last quarter of the samples has no say in calibration or in the search, and only checks the result."""
    _log.info("Timing the layers in each precision")
    count, measuring = len(workshop.feeds), _measuring(workshop)
    searched = count - math.ceil(count / 4) or 1
    baseline = Baseline(graph, measuring, list(modes), searched)
    lowering = Lowering(workshop.device.products, baseline.ranges)
    tested = {node: own for node, own in modes.items() if node not in baseline.silent}
    speeds = Speeds(graph, workshop, lowering, tested)
    if speeds.gains:
        _log.info("Searching for the fastest mix within the tolerance")
        board = Switchboard(graph, measuring, lowering.layer, {node: list(own) for node, own in speeds.gains.items()})
        search = Search(graph, board, speeds, searched)
        target = tolerance * (_IN_SEARCH if count > 1 else _ON_ONE_SAMPLE)
        for _ in range(_MOST_LAST_CHECKS):
            mix, expected = search.fastest_within(target)
            if not mix:
                break
            lowered = lowering.apply(graph, mix)
            lowered.accuracy = _worst(baseline.errors_of(lowered))
            if (error := max(error for _, error in lowered.accuracy)) <= _IN_LAST_CHECK * tolerance:
                return lowered
            target = expected * max(_IN_SEARCH * tolerance / error, 0.1)
    workshop.allows_tf32 = False  # the error of what follows is not measured
    return replace(graph, accuracy=tuple((name, 0.0) for name in baseline.output_names))


def _worst(errors: Sequence[dict[str, float]]) -> tuple[tuple[str, float], ...]:
    return tuple((name, max(own[name] for own in errors)) for name in errors[0])
