"""Which of their variants and implementations plugins may use."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import cast

from planish.errors import PluginError, prefixing
from planish.ir.graph import Graph, Node, Value, builder
from planish.ir.types import BF16, F16, ORDERED, DType, TensorType
from planish.ir.variants import Variant
from planish.ops.build import replace_nodes
from planish.ops.plugins import Plugin

_ALLOWED = {"f16": (F16,), "bf16": (BF16,)}


def restrict_plugins(graph: Graph, precision: str | None, device: str) -> Graph:
    """Without a precision, as for the graph of a saved engine, the types stay as they were allowed before."""

    def restricted(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        op, place = cast(Plugin, node.op), f"node {node.sources[0]!r}: " if node.sources else ""
        with prefixing(f"{place}the plugin {op.label!r} ", PluginError):
            variants = _within(op, precision) if precision else op.variants
            return builder().add(replace(op, variants=variants, native=_runs_natively(op, device)), inputs)

    return replace_nodes(graph, graph.nodes_of(Plugin), restricted)


def _within(op: Plugin, precision: str) -> tuple[Variant, ...]:
    def allowed(precision: str) -> tuple[Variant, ...]:
        return tuple(v for v in op.variants if not _lowers(v, op.use.tensors, _ALLOWED.get(precision, ())))

    if variants := allowed(precision):
        return variants
    if precision in ("auto", "int8"):
        return op.variants
    offered, own = (", ".join(t.name for t in ts) for ts in (op.variants[0].types, (x.dtype for x in op.use.tensors)))
    raise PluginError(
        f"offers only lower types, such as ({offered}) for ({own}), and precision={precision!r} does not allow them.",
        hint=f"Build with precision={next(filter(allowed, _ALLOWED), 'auto')!r}, or offer the model's own types too.",
    )


def _runs_natively(op: Plugin, device: str) -> bool:
    definition = op.use.definition
    if device not in definition.native:
        obstacle = f"has no @aot_impl for {device!r}"
    elif any(output.alias is not None for output in op.use.outputs):
        obstacle = "has an aliased output, which an @aot_impl cannot have"
    elif strays := [x.dtype for x in op.use.tensors if x.dtype not in ORDERED]:
        obstacle = f"has a tensor of {strays[0]}, which an @aot_impl cannot compute with"
    else:
        return op.native or not definition.runs_in_python
    if not definition.runs_in_python:
        raise PluginError(f"{obstacle}, and it has no @impl.")
    return False


def _lowers(variant: Variant, tensors: Sequence[TensorType], allowed: Collection[DType] = ()) -> bool:
    """Whether it holds some tensor in a type that loses something, and is not among those allowed."""
    return any(
        dtype != tensor.dtype and dtype.itemsize <= tensor.dtype.itemsize and dtype not in allowed
        for dtype, tensor in zip(variant.types, tensors)
    )
