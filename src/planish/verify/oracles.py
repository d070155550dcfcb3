"""What says how a model's results should be."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from planish.errors import PlanishError, PluginError
from planish.interface.runnable import Runnable
from planish.ir.graph import Graph, Node, Value
from planish.ir.rewrite import rebuild
from planish.ir.types import Array
from planish.ops.build import GraphBuilder
from planish.ops.interpreter import interpret
from planish.ops.plugins import Plugin
from planish.verify.report import Feed
from planish.verify.rivals import Run


def _interpretable(graph: Graph) -> Graph:
    """Replace each plugin by its Python function."""
    if not any(isinstance(node.op, Plugin) for node in graph.walk()):
        return graph

    def visit(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if not isinstance(plugin := node.op, Plugin):
            return None
        if not plugin.use.definition.runs_in_python:
            raise PluginError(f"the plugin {plugin.label!r} has no @impl, which the reference needs.")
        return replace(plugin, native=False).configured(plugin.variants[0], *inputs)

    return rebuild(graph, GraphBuilder(), visit)


def reference(graph: Graph) -> Run:
    """Run a graph in plain NumPy."""
    plain = _interpretable(graph)

    def run(arrays: list[Array]) -> list[Array]:
        return list(interpret(plain, dict(zip(plain.input_names, arrays))).values())

    return guarded("the reference", lambda: Runnable(plain.interface, run).run)


def guarded(name: str, start: Callable[[], Run]) -> Run:
    """Start an oracle, so that whatever it raises is laid on it by name."""
    with _blaming(name):
        run = start()

    def oracle(feed: Feed) -> Feed:
        with _blaming(name):
            return run(feed)

    return oracle


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # other runtimes have errors of their own
        raise PlanishError(f"{name} failed: {' '.join(str(error).split())}") from error
