"""Choosing the precision of each layer, and measuring what that costs in accuracy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from planish.backends.choosing import find_device
from planish.codegen import Build
from planish.errors import AccuracyError, InputError, ModelError, log, warn
from planish.ir.graph import Node
from planish.numerics import has_nan
from planish.ops.plugins import Plugin
from planish.options import thread_count
from planish.passes.quantization.layers import Mix, Mode, Quantizer, modes_for
from planish.precision.search import Search, error_shares
from planish.precision.speeds import Speeds
from planish.precision.trials import Baseline, PrecisionProbe, untested_layers
from planish.tuning.tuner import tune

_USUAL_TOLERANCE = 1e-2
# The shares of the tolerance that "auto" uses up: with nothing fitted to the samples, and in the finished engine. The
# rest is for inputs that it has not seen, and more so with a lone sample, which cannot be held back.
_UNFITTED, _FINISHED, _ON_ONE_SAMPLE = 0.67, 0.6, 0.4
# A search that must step back aims this far below its limit.
_RETREAT = 0.85
_MOST_LAST_CHECKS = 4
_MOST_BLAMED = 3
# An error that nobody has allowed, and that draws a warning.
_ALARMING = 5e-2


def choose_precision(build: Build) -> Build:
    """Lower the layers that the options allow. Where the error is measured, that is on the tuned build."""
    graph, options, device = build.graph, build.options, build.device
    if options.precision != "f32":
        _check_samples(build)
    for pattern in options.keep_f32:
        if not any(_matches(node, pattern) for node in graph.walk()):
            hint = "A pattern must match a whole name, with * for any text. The names are in `engine.steps`."
            raise ModelError(f"keep_f32 has {pattern!r}, which matches no node that runs.", hint)
    if options.precision == "f32":
        return build
    free = (node for node in graph.walk() if not any(_matches(node, pattern) for pattern in options.keep_f32))
    modes = {node: own for node in free if (own := modes_for(node, device.backend.products, device.kind == "cuda"))}
    if options.precision == "auto":
        return _fastest_within(build, modes, _USUAL_TOLERANCE if options.tolerance is None else options.tolerance)
    return _lowered(build, {node: mode for node, own in modes.items() for mode in own if mode == options.precision})


def _check_samples(build: Build) -> None:
    if not build.feeds and (build.options.precision == "auto" or build.options.tolerance is not None):
        asker = 'precision="auto"' if build.options.precision == "auto" else "a tolerance"
        raise InputError(f"{asker} needs samples to measure the error on.", hint="Pass real inputs as samples=[feed].")
    for number, feed in enumerate(build.feeds):
        for name, given in feed.items():
            if has_nan(given):
                raise InputError(f"in samples[{number}], input {name!r} holds NaN, so no error can be measured on it.")


def _matches(node: Node, pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in node.sources)


def _measuring(build: Build) -> Build:
    """A graph means the same on every device, so this processor can measure for a target that does not run here."""
    return build if build.device.runs_here else replace(build, device=find_device("cpu", None, thread_count(None)))


def _not_held_back(count: int) -> int:
    """The last quarter of the samples has no say in a build, so that its error is that of inputs never seen."""
    return count - math.ceil(count / 4) or 1


def _lowered(build: Build, mix: Mix) -> Build:
    graph, products, feeds, tolerance = build.graph, build.device.backend.products, build.feeds, build.options.tolerance
    # A plugin may take the permission to use lower types too.
    if not feeds or not (mix or graph.nodes_of(Plugin)):
        return build.of(Quantizer(products, {}).apply(graph, mix)) if mix else build
    log.info("Measuring the error")
    baseline = Baseline(_measuring(build), mix, len(feeds), _not_held_back(len(feeds)) * ("int8" in mix.values()))
    lowering = Quantizer(products, baseline.seen)
    lowered = build.of(lowering.apply(graph, mix))
    if untested := untested_layers(baseline, mix):
        if tolerance is None:
            return lowered  # with no accuracy, which would flatter it
        names = "; ".join(map(_layer_name, untested[:_MOST_BLAMED])) + "; and more" * (len(untested) > _MOST_BLAMED)
        raise AccuracyError(
            f"the samples cannot show that the tolerance is kept, since they give only zeros or nothing to {names}.",
            hint='Pass real inputs as samples, name such layers in keep_f32=, or let precision="auto" choose.',
        )
    errors = baseline.errors_of(lowered := tune(lowered))
    lowered = replace(lowered, accuracy=_worst(errors))
    name, error = max(lowered.accuracy, key=lambda pair: pair[1], default=("", 0))
    if tolerance is None and error > _ALARMING:
        warn(
            f"with precision={build.options.precision!r}, output {name!r} has a relative error of {error:.2g} on the "
            'samples. precision="auto" keeps a tolerance. To accept the error, give a tolerance= above it.'
        )
    if tolerance is None or error <= tolerance:
        return lowered
    worst_sample = max(range(len(feeds)), key=lambda number: errors[number][name])
    message = f"output {name!r} has a relative error of {error:.2g} on samples[{worst_sample}], "
    message += f"but the tolerance is {tolerance:g}."
    if not mix:
        raise AccuracyError(f"{message} Only plugins were lowered.", hint="Allow a larger tolerance.")
    log.info("Finding the layers that are to blame")
    probe = PrecisionProbe(baseline.build, lowering.layer, {node: [mode] for node, mode in mix.items()})
    shares = error_shares(probe, mix, [worst_sample], len(mix))
    blamed = sorted(shares, key=lambda node: -shares[node])[:_MOST_BLAMED]
    alone = "; ".join(f"{_layer_name(node)} ({math.sqrt(shares[node]):.2g})" for node in blamed)
    raise AccuracyError(
        f"{message} The layers most to blame, with the error that each causes alone: {alone}.",
        hint='Name them in keep_f32=, allow a larger tolerance, or let precision="auto" choose.',
    )


def _layer_name(node: Node) -> str:
    return " + ".join(map(repr, node.sources)) or f"a {type(node.op).__name__} without a name"


def _fastest_within(build: Build, modes: dict[Node, list[Mode]], tolerance: float) -> Build:
    """The search fits nothing to the samples, since inputs of another kind would lose what that gains."""
    log.info("Running the samples")
    graph, products, count = build.graph, build.device.backend.products, len(build.feeds)
    searched = _not_held_back(count)
    baseline = Baseline(_measuring(build), list(modes), searched, searched)
    unfitted, fitted = Quantizer(products, {}), Quantizer(products, baseline.seen)
    tested = {node: own for node, own in modes.items() if node not in baseline.silent}
    speeds = Speeds(build, unfitted, tested)
    if speeds.gains:
        log.info("Searching for the fastest mix within the tolerance")
        probe = PrecisionProbe(baseline.build, unfitted.layer, {node: list(own) for node, own in speeds.gains.items()})
        search = Search(graph, probe, speeds, searched)
        target, limit = tolerance * _UNFITTED, tolerance * (_FINISHED if count > 1 else _ON_ONE_SAMPLE)
        for _ in range(_MOST_LAST_CHECKS):
            mix, expected = search.fastest_within(target)
            if not mix:
                break
            # A lossy tactic knows nothing of the layers that are pinned.
            lowered = tune(build.of(fitted.apply(graph, mix)), allows_lossy=not build.options.keep_f32)
            lowered = replace(lowered, accuracy=_worst(baseline.errors_of(lowered)))
            if (error := max(error for _, error in lowered.accuracy) * search.hazard_of(mix)) <= limit:
                return lowered
            target = expected * max(_RETREAT * limit / error, 0.1)
    return replace(build, accuracy=tuple((name, 0.0) for name in baseline.output_names))


def _worst(errors: Sequence[dict[str, float]]) -> tuple[tuple[str, float], ...]:
    return tuple((name, max(own[name] for own in errors)) for name in errors[0])
