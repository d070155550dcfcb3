"""Deciding what is computed packed: wishes travel from the outputs back to the inputs, and a padded one prevails."""

from collections.abc import Callable, Collection
from functools import cache
from itertools import starmap
from typing import TypeAlias

from planish import ops
from planish.ir import records
from planish.ir.graph import Graph, Node, Value
from planish.ir.types import FLOATS, STRING
from planish.ops.reductions import identity
from planish.passes.padding.attention import WholeRows, attention_axes, whole_rows
from planish.passes.padding.axes import (
    IN_REGION,
    Axes,
    Blocked,
    Role,
    along_own_token,
    keys_as_tokens,
    no_roles,
    operand_axes,
    remaining_shape,
    roles,
)
from planish.passes.padding.readers import Attending, Picking, Pooling, Reader, find_reader
from planish.passes.padding.rows import repeated
from planish.passes.padding.tokens import Tokens, leading_axes

# Anything else would be stored for every pair of kept tokens, which is far more than the padded batch has.
_PAIRWISE = (ops.View, ops.Pointwise, ops.Gather)
# What masks and indices are computed with. `leaks` can tell whether these notice padding; all others are layers.
_CHEAP = (*_PAIRWISE, ops.Concat, ops.Scatter, ops.Reduce, ops.Scan, ops.ArgSort)

# Why a value is wanted padded. There is no reason where it has no tokens anyway.
Reasons: TypeAlias = tuple[str, ...]


class PaddingPlan:
    """Which nodes work on packed tokens, which stay padded and why, and which lead from the one to the other."""

    def __init__(self, graph: Graph, mask: Value, row_ranges: Collection[Value] = ()) -> None:
        self.tokens = Tokens(graph, mask)
        self.token_outputs = {y for y in graph.outputs if y.dtype != STRING and self.tokens.lead(y)}
        self.packed: dict[Node, dict[Axes, list[Axes]]] = {}  # for the axes of each packed result, its operands'
        # Products that run in the padded shape, and are right only at kept positions; likewise with their axes.
        self.spread: dict[Node, tuple[Axes, list[Axes]]] = {}
        self.padded: set[Node] = set()
        self.readers: dict[Node, Reader] = {}
        self.early: set[Node] = set()  # what decides which positions are kept
        self.whole_rows = WholeRows.NONE
        self.notes: dict[str, None] = {}

        self._wanted_packed: dict[Value, dict[Axes, None]] = {}
        self._wanted_padded: dict[Value, Reasons] = {}
        self._prove = cache(whole_rows)  # the layers share their masks
        self._row_ranges = row_ranges
        self._input_symbols = graph.input_symbols
        self._from_inputs = _downstream(graph, set(graph.inputs), lambda node: False)
        self._from_layers = _downstream(graph, set(), self._is_layer)

        for name, y in zip(graph.output_names, graph.outputs):
            if y in self.token_outputs:
                self._want(y, leading_axes(y), ())
            else:
                reason = f"the output {name!r} does not begin with the batch and the tokens, but is {y.type}"
                self._want_padded(y, (reason,) if self.tokens.are_in(y) else ())
        for node in reversed(graph.nodes):
            self._decide(node)

    @property
    def saves_work(self) -> bool:
        """Whether more is packed than views and arithmetic on indices."""
        return any(
            self._is_layer(node) or (not isinstance(node.op, ops.View) and _is_wide(node.output, axes))
            for node, forms in self.packed.items()
            for axes in forms
        )

    def _decide(self, node: Node) -> None:
        reasons = tuple(reason for y in node.outputs for reason in self._wanted_padded.get(y, ()))
        stays = node.op.has_effect or bool(node.op.binds) or any(y in self._wanted_padded for y in node.outputs)
        try:
            if stays and not self._add_reader(node):
                self._keep_padded(node, reasons or self._reasons_of_its_own(node))
            elif forms := [axes for y in node.outputs for axes in self._wanted_packed.get(y, ())]:
                self._pack(node, forms)
        except Blocked as blocked:
            self.readers.pop(node, None)
            self._keep_padded(node, reasons or (_blame(node, str(blocked)),))

    def _pack(self, node: Node, forms: list[Axes]) -> None:
        if len(forms) > 1 and self._is_layer(node):
            raise Blocked("is read with the tokens along different axes")
        if operands := self._spread_axes(node, forms[0]):
            self.spread[node] = forms[0], operands
            for x, axes in zip(node.inputs, operands):
                self._want_operand(node, x, axes if self.can_spread(x, axes) else no_roles(x.rank))
            return
        if any(Role.KEY in roles(axes) for axes in forms) and not isinstance(node.op, _PAIRWISE):
            reason = "makes a mask of attention that cannot be computed one score at a time"
            if any(Role.ROW in roles(axes) for axes in forms):
                self.notes[_blame(node, reason)] = None
            raise Blocked(reason)
        self.packed[node] = {axes: self._operand_axes(node, axes) for axes in forms}
        for operands in self.packed[node].values():
            for x, axes in zip(node.inputs, operands):
                if node.op.factors and roles(axes) == {Role.ROW}:
                    for source in repeated(x, axes):
                        self._want_operand(node, source, no_roles(source.rank))
                else:
                    self._want_operand(node, x, axes)

    def _spread_axes(self, node: Node, axes: Axes) -> list[Axes] | None:
        """The axes of a product's operands, if it has no packed form although it mixes no positions."""
        if not node.op.factors:
            return None
        operands = operand_axes(node, axes)
        by_row = [(x, own) for x, own in zip(node.inputs, operands) if roles(own) == {Role.ROW}]
        if any(self.tokens.are_in(x) and not repeated(x, own) for x, own in by_row):
            return None
        if isinstance(node.op, ops.Attention):
            return None if self.tokens.are_in(node.inputs[1]) else operands
        return operands if Role.KEY in roles(axes) or not all(starmap(repeated, by_row)) else None

    def can_spread(self, x: Value, axes: Axes) -> bool:
        """Whether a padded value can be made from the packed one, and that saves any work."""
        found = {part for parts in without_lone_key(axes) for part in parts if part.role}
        return x in self._from_layers and found == {part for parts in leading_axes(self.tokens.mask) for part in parts}

    def _operand_axes(self, node: Node, axes: Axes) -> list[Axes]:
        mask = self.tokens.mask
        if isinstance(node.op, ops.Attention):
            operands = attention_axes(node, axes, mask)
            self.whole_rows |= self._prove(
                node.op, tuple(zip(node.inputs, operands))[3:], node.inputs[0].shape[3], mask
            )
        else:
            operands = operand_axes(node, axes)
        is_indexed = isinstance(node.op, ops.Gather) and roles(operands[0]) and any(map(roles, operands[1:]))
        if is_indexed and not along_own_token(node, axes):
            raise Blocked("picks other positions")
        by_row = [(x, own) for x, own in zip(node.inputs, operands) if roles(own) == {Role.ROW}]
        if node.op.factors and not isinstance(node.op, ops.Attention):
            if not all(starmap(repeated, by_row)):
                raise Blocked("multiplies whole rows of the batch, as attention does in a form that is not recognised")
        elif by_row and not isinstance(node.op, _PAIRWISE):
            raise Blocked("has an operand that all tokens of a row share")
        return operands

    def _add_reader(self, node: Node) -> bool:
        if len(node.outputs) != 1 or node in self.early:
            return False
        reader: Reader | None = None
        if isinstance(node.op, ops.Reduce) and node.output in self._row_ranges:
            (x,) = node.inputs
            reader = Pooling(((x, leading_axes(x)),), identity(node.op.combiner, x.dtype))
        elif node.output in self._from_layers or self._reduces_features(node):
            reader = find_reader(node, self.tokens)
        if reader is None:
            return False
        if isinstance(reader, Picking):
            behind = _upstream(*node.inputs[1:])
            known_at_once = records.symbols_in((node.op, *(each.op for each in behind))) <= self._input_symbols
            if not known_at_once or any(each.regions for each in behind):
                raise Blocked("picks positions that are not known until later")
            self.early |= behind
            for index in node.inputs[1:]:
                self._want_padded(index, (_blame(node, "picks positions that depend on all of them"),))
        if isinstance(reader, Attending):
            self.whole_rows |= reader.whole_rows
            for x in node.inputs[0], *node.inputs[3:]:
                self._want_padded(x, (_blame(node, "reads padded positions"),) if self.tokens.are_in(x) else ())
        self.readers[node] = reader
        for x, axes in reader.sources:
            self._want(x, axes, ())
        return True

    def _reduces_features(self, node: Node) -> bool:
        """Whether it reduces more than one number for each token. Only counting the tokens is cheap."""
        axes = self.tokens.axes_in(node.inputs[0]) if isinstance(node.op, ops.Reduce) else None
        return axes is not None and _is_wide(node.inputs[0], axes)

    def _keep_padded(self, node: Node, reasons: Reasons) -> None:
        self.padded.add(node)
        if self._is_layer(node) and any(map(self.tokens.are_in, (*node.outputs, *node.reads()))):
            self.notes.update(dict.fromkeys(reasons))
        for x in node.reads():
            # Past a value without tokens, whatever makes it has to answer for itself.
            self._want_padded(x, reasons if self.tokens.are_in(x) else ())

    def _reasons_of_its_own(self, node: Node) -> Reasons:
        if not any(map(self.tokens.are_in, node.reads())):
            return ()
        return (_blame(node, IN_REGION if node.regions else "reads padded positions"),)

    def _want_operand(self, node: Node, x: Value, axes: Axes) -> None:
        self._want(x, axes, (_blame(node, "reads other positions than its own"),) if self.tokens.are_in(x) else ())

    def _want(self, x: Value, axes: Axes, otherwise: Reasons) -> None:
        axes = without_lone_key(axes)
        same_for_all_rows = roles(axes) == {Role.TOKEN} and x not in self._from_inputs
        if Role.TOKEN not in roles(axes) or same_for_all_rows:
            self._want_padded(x, otherwise)
        else:
            self._wanted_packed.setdefault(x, {})[axes] = None

    def _want_padded(self, x: Value, reasons: Reasons) -> None:
        self._wanted_padded[x] = tuple(dict.fromkeys((*self._wanted_padded.get(x, ()), *reasons)))

    def _is_layer(self, node: Node) -> bool:
        """Whether a node does real work, which is worth a note and must not be computed twice."""
        embeds = isinstance(node.op, ops.Gather) and node.output.dtype in FLOATS
        embeds = embeds and node.inputs[0].rank > len(node.inputs) - 1 and node.inputs[0] not in self._from_inputs
        return (embeds or not isinstance(node.op, _CHEAP)) and not self._from_inputs.isdisjoint(node.outputs)


def without_lone_key(axes: Axes) -> Axes:
    """Call a key a token where there is no query beside it, since the packed vector is the same."""
    return axes if Role.TOKEN in roles(axes) else keys_as_tokens(axes)


def _is_wide(x: Value, axes: Axes) -> bool:
    return any(size != 1 for size in remaining_shape(x.shape, axes))


def _blame(node: Node, reason: str) -> str:
    kind = node.op.function if isinstance(node.op, ops.Elementwise) else type(node.op).__name__
    return f"node {node.sources[-1]!r} ({kind}) {reason}" if node.sources else f"a node ({kind}) {reason}"


def _downstream(graph: Graph, values: set[Value], starts: Callable[[Node], bool]) -> set[Value]:
    for node in graph.nodes:
        if starts(node) or not values.isdisjoint(node.reads()):
            values.update(node.outputs)
    return values


def _upstream(*values: Value) -> set[Node]:
    found: set[Node] = set()
    pending = list(values)
    while pending:
        if (node := pending.pop().node) and node not in found:
            found.add(node)
            pending += node.inputs
    return found
