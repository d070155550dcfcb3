"""The search for a fault in planish's own graph, for PyTorch's models and for engines that come without a model."""

from collections.abc import Callable, Sequence

from planish import ops, pipeline
from planish.codegen import Build, Trial
from planish.errors import PlanishError, log
from planish.ir.graph import Graph, Value
from planish.ir.rewrite import drop_dead_nodes
from planish.numerics import Difference, Standard, compare
from planish.verify.bisection import first_divergence
from planish.verify.oracles import reference
from planish.verify.report import Divergence


def search_graph(build: Build, stage: str, standard: Standard) -> Divergence | None:
    """Find the node that goes wrong on a build's one feed. Each part goes through the pipeline from `stage` on."""
    graph, (feed,) = build.graph, build.feeds

    def verdicts(values: Sequence[Value]) -> list[Difference]:
        part = drop_dead_nodes(graph.with_outputs(values))
        wanted = reference(part)(feed)
        got = Trial(pipeline.run(build.of(part), stage, stop_after="tune")).run(feed)
        return [compare(got[name], wanted[name], standard) for name in got]

    wrong = [y for y, verdict in zip(graph.outputs, verdicts(graph.outputs)) if verdict.differs and y.node]
    if not wrong:
        return None
    # Some faults need a second reader of a value, and so another output.
    beside = [] if verdicts(wrong[:1])[0].differs else [y for y in graph.outputs if y is not wrong[0]]
    return _bisect(graph, wrong[0], lambda values: verdicts([*values, *beside])[: len(values)])


def _bisect(graph: Graph, wrong: Value, verdicts: Callable[[Sequence[Value]], list[Difference]]) -> Divergence | None:
    numbers = {y: number for number, node in enumerate(graph.nodes) for y in node.outputs}
    needs = [{numbers[x] for x in node.reads() if x in numbers} for node in graph.nodes]
    variable = [
        number for number, node in enumerate(graph.nodes) if not isinstance(node.op, ops.Constant | ops.ShapeTensor)
    ]

    def trial(number: int) -> Difference | None:
        log.info("Trying the graph up to %s", ", ".join(map(repr, graph.nodes[number].sources)))
        try:
            return max(verdicts(graph.nodes[number].outputs))
        except PlanishError:
            return None

    number, verdict = first_divergence(needs, variable, numbers[wrong], trial)
    node = graph.nodes[number]
    operator = node.op.function if isinstance(node.op, ops.Elementwise) else type(node.op).__name__
    return Divergence(node.sources, operator, verdict) if verdict and verdict.differs else None
