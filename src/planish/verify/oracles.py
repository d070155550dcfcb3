"""What says how a model's results should be."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from planish.errors import PlanishError, PluginError
from planish.interface.runnable import Runnable
from planish.ir.graph import Graph, Node, Value
from planish.ir.types import Array
from planish.ops.build import replace_nodes
from planish.ops.interpreter import interpret
from planish.ops.plugins import Plugin
from planish.verify.rivals import Run


def _in_python(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
    """Replace a plugin by its Python function."""
    plugin = cast(Plugin, node.op)
    if not plugin.use.definition.runs_in_python:
        raise PluginError(f"the plugin {plugin.label!r} has no @impl, which the reference needs.")
    return replace(plugin, native=False).configured(plugin.variants[0], *inputs)


def reference(graph: Graph) -> Run:
    """Run a graph in plain NumPy."""
    plain = replace_nodes(graph, graph.nodes_of(Plugin), _in_python)

    def run(arrays: list[Array]) -> list[Array]:
        return list(interpret(plain, dict(zip(plain.input_names, arrays))).values())

    return guarded("the reference", lambda: Runnable(plain.interface, run).run)


def guarded(name: str, start: Callable[[], Run]) -> Run:
    """Start an oracle, so that whatever it raises is laid on it by name."""
    with _blaming(name):
        return _blaming(name)(start())


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # other runtimes have errors of their own
        raise PlanishError(f"{name} failed: {' '.join(str(error).split())}") from error
