"""What each node means: a plugin, a function of the model's own, a converter, or the body that ONNX defines."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import onnx
from onnx import FunctionProto, NodeProto
from onnx.defs import OpSchema

from planish.errors import ModelError, UnsupportedError
from planish.frontends.onnx import operators  # noqa: F401 (fills the registry)
from planish.frontends.onnx.reading import check_text
from planish.frontends.onnx.registry import Converter, find_converter
from planish.frontends.plugins import has_plugin

Opsets: TypeAlias = Mapping[str, int]

# A few lines of functions that each call the last one twice are more nodes than any memory holds.
_MOST_NODES = 1_000_000
_MOST_LEVELS = 64
# A loop's body is converted again whenever its sizes turn out to vary, so each level can double the work.
_MOST_LOOP_LEVELS = 8
_LOOPS = ("Loop", "Scan", "SequenceMap")


@dataclass
class _Extent:
    """How many and how deeply nested some nodes are, with each call of a function written out."""

    nodes: int = 0
    levels: int = 0  # of subgraphs and calls
    loop_levels: int = 0

    def include(self, inner: "_Extent", is_loop: bool = False) -> None:
        self.nodes += inner.nodes
        self.levels = max(self.levels, inner.levels + 1)
        self.loop_levels = max(self.loop_levels, inner.loop_levels + is_loop)
        self.check()

    def check(self) -> None:
        if self.nodes > _MOST_NODES:
            raise UnsupportedError(f"with its functions written out, the model has more than {_MOST_NODES:,} nodes")
        if self.levels > _MOST_LEVELS:
            raise UnsupportedError(f"the model nests functions and subgraphs more than {_MOST_LEVELS} deep")
        if self.loop_levels > _MOST_LOOP_LEVELS:
            raise UnsupportedError(f"the model nests loops more than {_MOST_LOOP_LEVELS} deep")


def domain_of(item: NodeProto | FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def plugin_name(node: NodeProto) -> str:
    """What a plugin for the node would be registered as."""
    named = (a.s.decode(errors="replace") for a in node.attribute if a.name == "plugin_namespace")
    return f"{next(named, '') or domain_of(node)}::{node.op_type}"


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> Opsets:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def name_of(node: NodeProto, position: int) -> str:
    return node.name or f"{node.op_type}_{position}"


def schema_of(node: NodeProto, opsets: Opsets) -> OpSchema | None:
    return _schema(domain_of(node), node.op_type, opsets.get(domain_of(node), 1))


@cache
def _schema(domain: str, name: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # the latter for names that are not text, and absurd opsets
        return None


def _best_version(versions: Sequence[int], opset: int) -> int:
    """Choose among a schema's bodies. They differ only in the opset that they use, so a newer one serves too."""
    return max((version for version in versions if version <= opset), default=min(versions))


# onnx's type stubs leave out what a schema says about its bodies, hence Any.


def has_standard_body(schema: Any) -> bool:
    return bool(schema.has_function)


def _has_tailored_body(schema: Any) -> bool:
    return bool(schema.has_context_dependent_function)


def standard_body(schema: Any, opset: int) -> FunctionProto:
    version = _best_version(schema.function_opset_versions, opset)
    body: FunctionProto = FunctionProto.FromString(schema.get_function_with_opset_version(version))
    return body


def tailored_body(schema: Any, opset: int, node: NodeProto, types: Iterable[onnx.TypeProto]) -> FunctionProto:
    """Ask ONNX for a body that depends on the node's attributes and on its operands' types."""
    version = _best_version(schema.context_dependent_function_opset_versions, opset)
    try:
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [type.SerializeToString() for type in types]
        )
    except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(str(error)) from None
    body: FunctionProto = FunctionProto.FromString(data)
    if not body.node:
        raise UnsupportedError("ONNX defines no body for these attributes and operand types")
    return body


class Library:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions: dict[tuple[str, str, str], FunctionProto] = {
            (domain_of(body), body.name, body.overload): body for body in model.functions
        }

    def find(self, node: NodeProto, opsets: Opsets) -> Converter | FunctionProto | OpSchema | str | None:
        """Find what converts a node. A schema stands for the body that it defines, and a string for a plugin."""
        domain, plugin = domain_of(node), plugin_name(node)
        if has_plugin(plugin):
            return plugin
        if plugin != f"{domain}::{node.op_type}":  # it asks for a plugin, whatever else has its name
            return None
        if local := self._functions.get((domain, node.op_type, node.overload)):
            return local
        if converter := find_converter(domain, node.op_type, opsets.get(domain, 1)):
            return converter
        schema = schema_of(node, opsets)
        return schema if schema and (has_standard_body(schema) or _has_tailored_body(schema)) else None

    def refuse_unsupported(self, nodes: Iterable[NodeProto], opsets: Opsets) -> None:
        """Name every missing operator at once, so that nobody discovers them one build at a time."""
        missing: dict[str, list[str]] = {}
        self._survey(nodes, opsets, missing, {})
        if missing:
            lines = [
                f"  {operator}: {len(names)} node{'s' if len(names) > 1 else ''} "
                f"({', '.join(map(repr, names[:3]))}{', ...' if len(names) > 3 else ''})"
                for operator, names in missing.items()
            ]
            heading = "the model has operators that planish does not support"
            if any("." in operator or "::" in operator for operator in missing):
                heading += " (for a plugin, import its module first, or name it with --plugin)"
            raise UnsupportedError("\n".join([f"{heading}:", *lines]))

    def _survey(
        self,
        nodes: Iterable[NodeProto],
        opsets: Opsets,
        missing: dict[str, list[str]],
        functions: dict[int, _Extent | None],
        level: int = 0,
    ) -> _Extent:
        """Measure some nodes, and note the `missing` operators. `functions` has None for those under way."""
        _Extent(levels=level).check()
        extent = _Extent()
        for position, node in enumerate(nodes):
            check_text(node.op_type, node.domain, node.name)
            extent.nodes += 1
            for attribute in node.attribute:
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    inner = self._survey(graph.node, opsets, missing, functions, level + 1)
                    extent.include(inner, node.op_type in _LOOPS)
            meaning = self.find(node, opsets)
            if isinstance(meaning, FunctionProto):
                if (key := id(meaning)) not in functions:
                    functions[key], own = None, {**opsets, **opsets_of(meaning)}
                    functions[key] = self._survey(meaning.node, own, missing, functions, level + 1)
                if (called := functions[key]) is None:
                    raise ModelError(f"the function {meaning.name!r} calls itself")
                extent.include(called)
            elif meaning is None or (isinstance(meaning, OpSchema) and not self._is_complete(meaning, opsets)):
                operator = f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type
                if plugin_name(node) != f"{domain_of(node)}::{node.op_type}":
                    operator = plugin_name(node)
                missing.setdefault(operator, []).append(name_of(node, position))
        return extent

    def _is_complete(self, schema: OpSchema, opsets: Opsets) -> bool:
        if not has_standard_body(schema):
            return True  # a tailored body can be judged only once the operands' types are known
        body = standard_body(schema, opsets.get(schema.domain, 1))
        missing: dict[str, list[str]] = {}
        self._survey(body.node, {**opsets, **opsets_of(body)}, missing, {})
        return not missing
