"""Where an exported program depends on how its tensors lie in memory, which an engine's values do not show."""

import copy
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from planish.errors import UnsupportedError
from planish.frontends.torch.operators.layouts import NEEDS_STRIDES, base_of, dense_order
from planish.ir.pytree import MemoryLayout


def with_separate_tensors(exported: Any) -> Any:
    """Gives a program whose tensors can be written to one by one, which PyTorch needs to remove its side effects.

    A tensor that has several names is read by one of them.
    """
    exported = copy.copy(exported)
    exported._state_dict, exported._constants = dict(exported.state_dict), dict(exported.constants)
    written = {base_of(node.args[0]) for node in exported.graph.nodes if _writes_first_operand(node)}
    earlier: dict[int, list[tuple[Any, Any]]] = {}  # by storage
    pairs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs)
    for node, spec in sorted(pairs, key=lambda pair: (pair[0] not in written, not pair[0].users)):
        table = exported.state_dict if spec.target in exported.state_dict else exported.constants
        if not _has_memory(x := table.get(spec.target)):
            continue
        sharing = earlier.setdefault(x.untyped_storage().data_ptr(), [])
        twin = next((other for other, y in sharing if y.dtype == x.dtype and y.is_set_to(x)), None)
        if twin is not None:
            node.replace_all_uses_with(twin)
        if sharing and not node.users:
            unread = torch.empty_like(x)
            table[spec.target] = torch.nn.Parameter(unread, False) if isinstance(x, torch.nn.Parameter) else unread
            continue
        if any(other in written and _overlap(x, y) for other, y in sharing):
            message = f"the model changes a tensor that shares its memory with {spec.target.rpartition('.')[2]!r}"
            raise UnsupportedError(message, "Keep one buffer, and take its views in forward.")
        sharing.append((node, x))
    exported.graph_module.recompile()
    return exported


def _writes_first_operand(node: Any) -> bool:
    formals = node.target._schema.arguments if isinstance(node.target, torch._ops.OpOverload) else ()
    is_written = bool(formals and formals[0].alias_info and formals[0].alias_info.is_write)
    return is_written and bool(node.args) and isinstance(node.args[0], torch.fx.Node)


def _has_memory(x: Any) -> bool:
    is_plain = isinstance(x, torch.Tensor) and type(x.data) is torch.Tensor
    return is_plain and x.layout == torch.strided and bool(x.data_ptr())


def _overlap(a: Any, b: Any) -> bool:
    def span(x: Any) -> tuple[int, int]:
        last = int(np.dot([size - 1 for size in x.shape], x.stride()))
        return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize

    return bool(max(span(a)[0], span(b)[0]) < min(span(a)[1], span(b)[1]))


def read_layouts(exported: Any, inputs: Mapping[str, str]) -> tuple[MemoryLayout, ...]:
    """The traced layouts of the inputs whose memory an operator such as `as_strided` reads, or that of their images."""
    strided = {node for reader in _memory_readers(exported.graph) for node in _laid_out_by(reader.args[0])}
    shifted = read_by_offset(exported.graph)
    layouts = []
    for node in exported.graph.find_nodes(op="placeholder"):
        if node in strided and node.name in inputs:
            order, offset = dense_order(node.meta["val"]), node.meta["val"].storage_offset()
            offset = (offset if isinstance(offset, int) else offset.node.hint) if node in shifted else None
            layouts.append(MemoryLayout(inputs[node.name], None if order is None else tuple(order), offset))
    return tuple(layouts)


def read_by_offset(graph: Any) -> set[Any]:
    """The nodes whose memory is read at places that count from the start of its storage."""

    def has_offset(node: Any) -> bool:
        given = dict(zip((formal.name for formal in node.target._schema.arguments), node.args)) | node.kwargs
        return given.get("storage_offset") is not None or "offset" in node.target.name()

    return {base_of(node.args[0]) for node in _memory_readers(graph) if has_offset(node)}


def _memory_readers(graph: Any) -> list[Any]:
    calls = (node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    return [node for node in calls if node.target.name().startswith(NEEDS_STRIDES)]


def _laid_out_by(node: Any) -> Iterator[Any]:
    """The node, and those whose strides it takes over: through views, copies, and work on single elements."""
    seen, pending = {node}, [node]
    while pending:
        yield (node := pending.pop())
        op = node.target
        inherits = op is operator.getitem or (
            isinstance(op, torch._ops.OpOverload)
            and op is not torch.ops.aten.contiguous.default
            and (torch.Tag.pointwise in op.tags or any(result.alias_info for result in op._schema.returns))
        )
        new = {x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor | list)} - seen
        seen, pending = (seen | new, [*pending, *new]) if inherits else (seen, pending)
