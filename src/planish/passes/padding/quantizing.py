"""Dynamic quantisation takes one range over the whole padded batch. Here each row gets its own, as it would alone."""

from collections.abc import Mapping
from dataclasses import dataclass

from planish import ops
from planish.ir import dims
from planish.ir.graph import Graph, Node, Value
from planish.ir.rewrite import rebuild
from planish.ir.types import I8, U8
from planish.ops.build import GraphBuilder, broadcast, reduce, reshape
from planish.passes.padding.axes import Axes, remaining_shape, resized
from planish.passes.padding.packing import arranged, rows_first
from planish.passes.padding.tokens import Tokens


@dataclass(frozen=True)
class RowRanges:
    """A graph whose `extremes` reduce each row's tokens. It means nothing unless they leave the padding out."""

    graph: Graph
    extremes: set[Value]
    scaled: set[Value]  # the tokens that meet a range


def with_row_ranges(graph: Graph, mask: Value) -> RowRanges | None:
    """None if no tokens are quantised dynamically, or if a range does anything besides scaling and shifting tokens."""
    tokens, users = Tokens(graph, mask), graph.users()
    found = {node.output: axes for node in graph.nodes if (axes := _extreme_of_tokens(node, tokens, users))}
    figures, readers = set(found), {}  # scales, zero points and what else is made of ranges without tokens
    for node in graph.nodes:
        if figures.isdisjoint(node.reads()):
            continue
        if isinstance(node.op, ops.Pointwise) and (axes := tokens.axes_in(node.output)):
            readers[node] = axes
        elif isinstance(node.op, ops.Pointwise) or (isinstance(node.op, ops.Reshape) and node.output.type.size == 1):
            figures.add(node.output)
        else:
            return None
    if not found or not figures.isdisjoint(graph.outputs):
        return None
    renamed: dict[Value, Value] = {}
    extremes: dict[Value, Value] = {}
    scaled: set[Value] = set()

    def by_token(x: Value, y: Value, axes: Axes) -> Value:
        """A figure for each token of y."""
        if x in extremes:
            shape, own = resized(y.shape, axes, {None: 1})
            shape = tuple(size if parts else 1 for size, parts in zip(shape, own))
            return arranged(broadcast(extremes[x], mask.shape), shape, own)
        if x not in figures:
            return renamed[x]
        assert x.op
        operands = [by_token(operand, y, axes) for operand in x.operands]
        return operands[0] if isinstance(x.op, ops.Reshape) else x.op(*operands)

    def visit(node: Node, inputs: tuple[Value, ...]) -> list[Value] | None:
        renamed.update(zip(node.inputs, inputs))
        if isinstance(node.op, ops.Reduce) and node.output in found:
            extremes[node.output] = _by_row(node.op, inputs[0], found[node.output], mask)
        elif node in readers:
            scaled.add(result := node.op(*(by_token(x, node.output, readers[node]) for x in node.inputs)))
            return [result]
        return None

    return RowRanges(rebuild(graph, GraphBuilder(), visit), set(extremes.values()), scaled)


def _by_row(op: ops.Reduce, x: Value, axes: Axes, mask: Value) -> Value:
    """Reduce a value to [batch, 1]."""
    x = reshape(rows_first(x, axes), (*mask.shape, dims.product(remaining_shape(x.shape, axes))))
    return reduce(op.combiner, reduce(op.combiner, x, [2], keep_axes=False), [1])


def _extreme_of_tokens(node: Node, tokens: Tokens, users: Mapping[Value, list[Node | None]]) -> Axes | None:
    """The axes of its operand, if a node finds one end of the range by which some tokens are rounded to bytes."""
    if not isinstance(node.op, ops.Reduce) or node.op.combiner not in ("min", "max") or node.output.type.size != 1:
        return None
    x = node.inputs[0]
    x = x.operands[0] if isinstance(x.op, ops.Reduce) else x
    for user in filter(None, users[x]):
        if user.op == ops.Elementwise("div") and user.inputs[1].type.size == 1 and _is_rounded(user.output, users):
            return tokens.axes_in(node.inputs[0]) if _is_made_of(user.inputs[1], node.output) else None
    return None


def _is_rounded(x: Value, users: Mapping[Value, list[Node | None]]) -> bool:
    for step in ops.Elementwise("round"), ops.Elementwise("add"):
        if len(users[x]) != 1 or not (user := users[x][0]) or user.op != step:
            return False
        x = user.output
    return all(user and user.op in (ops.Cast(U8), ops.Cast(I8)) for user in users[x])


def _is_made_of(scale: Value, extreme: Value) -> bool:
    return scale is extreme or any(_is_made_of(x, extreme) for x in scale.operands if x.type.size == 1)
