"""The tuner: which nodes are measured, in what order and for how long."""

import logging
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

from planish.cache.digests import release
from planish.codegen import Build, Trial, Tuning
from planish.errors import PlanishError, log, warn
from planish.ir.dims import Symbol
from planish.ir.graph import Graph, Node, Value
from planish.ir.types import Array
from planish.ir.variants import Variant
from planish.ops.variants import Configurable
from planish.ops.views import fixed
from planish.tuning.cache import TimingCache
from planish.tuning.choice import Form, choose
from planish.tuning.probing import Probe
from planish.tuning.problems import Problem, conversion_of, made_up, problem_of, sized, text_of
from planish.tuning.timer import race
from planish.tuning.trials import Verdict, judge

# A conversion of more elements is timed on a part.
_MOST_CONVERTED = 1 << 23


@dataclass(frozen=True)
class Effort:
    is_full: bool  # or else only the promising candidates of built-in operators are tried
    least_operations: float  # in all nodes of one problem together; less is not worth a build's time
    most_operations: int  # in a problem as it is timed
    seconds_per_variant: float
    seconds_in_all: float  # for the built-in operators; a plugin's author wants every candidate tried


EFFORTS = {"quick": Effort(False, 1e8, 10**9, 0.04, 6.0), "full": Effort(True, 1e6, 4 * 10**9, 0.3, math.inf)}


@dataclass
class _Contest:
    """The nodes that are the same problem, and have the same variants."""

    problem: Problem
    variants: tuple[Variant, ...]
    nodes: list[Node] = field(default_factory=list)

    @property
    def is_plugin(self) -> bool:
        return isinstance(self.problem.node.op, Configurable)

    @property
    def weight(self) -> float:
        return math.inf if self.is_plugin else self.problem.operations * self.problem.scale * len(self.nodes)

    @property
    def label(self) -> str:
        op = self.problem.node.op
        return op.label if isinstance(op, Configurable) else type(op).__name__


def tune(build: Build, allows_lossy: bool = False) -> Build:
    """Choose a variant for each node by timing. Only whoever measures the error may allow lossy ones."""
    tuner = Tuner.of(build, allows_lossy)
    return replace(build, tuning=tuner.choose() if tuner else Tuning())


class Tuner:
    def __init__(self, build: Build, cache: TimingCache, allows_lossy: bool = False) -> None:
        self._build, self._cache, self._allows_lossy = build, cache, allows_lossy
        self._level = "full" if build.options.tune == "full" else "quick"
        self._effort = EFFORTS[self._level]
        self._has_reported = False

    @staticmethod
    def of(build: Build, allows_lossy: bool = False) -> "Tuner | None":
        """None if nothing may be timed."""
        if build.options.tune == "off" or not build.device.identity:
            return None
        if not build.times_kernels and not any(isinstance(x.op, Configurable) for x in build.graph.walk()):
            return None
        folder = build.cache.folder if build.cache else None
        return Tuner(build, TimingCache(build.timing_cache, build.device.identity, release(), folder), allows_lossy)

    def choose(self) -> Tuning:
        graph, deadline = self._build.graph, time.perf_counter() + self._effort.seconds_in_all
        variants = {node: listed for node in graph.walk() if (listed := self._variants(node))}
        undecided = {node: listed for node, listed in variants.items() if len(listed) > 1}
        if not undecided:
            return Tuning()
        probe, vetted = Probe(self._build), dict[Node, tuple[Variant, ...]]()
        probe.learn(undecided)
        contests = self._contests(undecided, probe)
        verdicts = self._verdicts(contests, probe, deadline)
        seconds = {node: {listed[0]: 0.0} for node, listed in variants.items()}
        for number, contest in enumerate(contests.values()):
            if number in verdicts and (sound := _sound(contest, verdicts[number], probe.has_sample)):
                seconds.update(dict.fromkeys(contest.nodes, sound))
                if contest.is_plugin and probe.has_sample:
                    vetted.update(dict.fromkeys(contest.nodes, tuple(sound)))
        return Tuning(choose(graph, seconds, partial(self._conversion_seconds, probe.sizes)), vetted)

    def race(self, graphs: Sequence[Graph]) -> list[float]:
        """The seconds of whole graphs of fixed sizes, built by rule."""
        subject = f"{self._level} race of\n{text_of(graphs)}"
        if (times := self._cache.get(subject)) is None:
            rivals = []
            for graph in graphs:
                trial, arrays = Trial(self._build.of(graph)), [made_up(x.type) for x in graph.inputs]
                trial.runner.run(arrays)
                rivals.append(partial(trial.seconds, arrays, conversions=True))
            times = self._cache.put(subject, race(rivals, self._effort.seconds_per_variant))
        return list(times)

    def _variants(self, node: Node) -> tuple[Variant, ...]:
        """The rule's own, and those that may take its place."""
        if isinstance(node.op, Configurable):
            return node.op.variants
        listed = list(self._build.device.backend.candidates(node, self._build.usual_sizes))
        others = [x for x in listed[1:] if x.is_worth_timing and self._build.times_kernels]
        rivals = (x for x in others if x.method == listed[0].method and (self._allows_lossy or not x.is_lossy))
        return tuple(
            x.variant(node) for x in (*listed[:1], *(x for x in rivals if x.is_promising or self._effort.is_full))
        )

    def _contests(self, variants: Mapping[Node, tuple[Variant, ...]], probe: Probe) -> dict[str, _Contest]:
        """By their subject in the cache, the most important first."""
        contests: dict[str, _Contest] = {}
        for node, listed in variants.items():
            problem = None
            with suppress(PlanishError):  # the sizes may be guesses, which need not suit it
                problem = problem_of(node, probe.sizes, self._effort.most_operations)
            if problem:
                subject = f"{self._level} {problem.text} times {problem.scale:.2g} as {', '.join(map(str, listed))}"
                # A plugin's check is only as good as its data.
                subject += f" on {probe.digest}" if isinstance(node.op, Configurable) else ""
                contests.setdefault(subject, _Contest(problem, listed)).nodes.append(node)
        ranked = sorted(contests.items(), key=lambda item: -item[1].weight)
        return {subject: contest for subject, contest in ranked if contest.weight >= self._effort.least_operations}

    def _verdicts(self, contests: Mapping[str, _Contest], probe: Probe, deadline: float) -> dict[int, list[Verdict]]:
        """By the contest's number, for those that the cache has or that there is time for."""
        plugins = [node for contest in contests.values() if contest.is_plugin for node in contest.nodes]
        real_values = cache(partial(probe.values, [x for node in plugins for x in node.inputs]))
        # A build that ran out of time says so, or the next one would carry on and give another engine.
        plan = "\n".join(["what was judged of", *contests])
        judged: list[int] | None = self._cache.get(plan)
        verdicts: dict[int, list[Verdict]] = {}
        for number, (subject, contest) in enumerate(contests.items()):
            if judged is not None and number not in judged and not contest.is_plugin:
                continue
            with suppress(MemoryError):  # the engine itself may never see such sizes
                # A plugin may read a file or a library that has changed, so every build checks it.
                checked = self._judge(contest, real_values, None) if contest.is_plugin else []
                faults = {place: why for place, why in enumerate(checked) if isinstance(why, str)}
                known = self._cache.get(subject := f"{subject} without {list(faults)}")
                if known is None and (contest.is_plugin or time.perf_counter() < deadline):
                    self._report(f"Tuning {number + 1} of {len(contests)}: {contest.label}")
                    known = self._cache.put(
                        subject, self._judge(contest, real_values, self._effort.seconds_per_variant)
                    )
                if known is not None:
                    verdicts[number] = [faults.get(place, verdict) for place, verdict in enumerate(known)]
        self._report("")
        if contests:
            self._cache.put(plan, list(verdicts))
        return verdicts

    def _judge(
        self, contest: _Contest, real_values: Callable[[], Mapping[Value, Array]], seconds: float | None
    ) -> list[Verdict]:
        problem = contest.problem

        def case(node: Node) -> list[Array]:
            real = real_values() if contest.is_plugin else {}
            given = (node.inputs[number] for number in problem.operand_numbers)
            return [
                real[x] if x in real else made_up(own.type, not contest.is_plugin)
                for x, own in zip(given, problem.graph.inputs)
            ]

        cases = list(map(case, contest.nodes if contest.is_plugin else contest.nodes[:1]))
        return judge(self._build, problem, contest.variants, cases, seconds)

    def _conversion_seconds(self, sizes: Mapping[Symbol, int], value: Value, made: Form, wanted: Form) -> float:
        type, scale = sized(value, sizes), 1.0
        while (shape := fixed(type.shape)) and math.prod(shape) > _MOST_CONVERTED:
            axis = shape.index(max(shape))
            type = type.with_shape(*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])
            scale *= shape[axis] / (shape[axis] // 2)
        return self.race([conversion_of(type, made, wanted)])[0] * scale

    def _report(self, progress: str) -> None:
        """An empty line ends the report. Whoever listens to the log shows it; else a long wait must not be mute."""
        if progress:
            log.info(progress)
        if self._level == "full" and not log.isEnabledFor(logging.INFO) and (progress or self._has_reported):
            print(f"\r{progress:60}", end="" if progress else "\r", file=sys.stderr, flush=True)
        self._has_reported = bool(progress)


def _sound(contest: _Contest, verdicts: Sequence[Verdict], has_sample: bool) -> dict[Variant, float]:
    """The seconds, at the real size, of the variants that were not dropped. Warns of the others."""
    sound, advice = {}, " The inputs were made up: give samples." * (contest.is_plugin and not has_sample)
    where = f" at node {contest.nodes[0].sources[0]!r}" if contest.nodes[0].sources else ""
    for variant, verdict in zip(contest.variants, verdicts):
        if isinstance(verdict, str):
            warn(f"{contest.label}{where}: {variant} is dropped, because {verdict}.{advice}")
        else:
            sound[variant] = verdict * contest.problem.scale
    return sound
