"""Rules that shorten chains of reshapes, transpositions, slices and concatenations."""

from dataclasses import replace

from planish.ir import dims
from planish.ir.graph import Value
from planish.ops import Concat, Conv, Reshape, Slice, Transpose
from planish.ops.build import concat, matmul, reshape, sliced, transpose
from planish.passes.arrangement import Arrangement
from planish.passes.broadcasts import unbroadcast
from planish.passes.patterns import is_filled_with
from planish.passes.rules import Declined, Outcome, readers, rewrite


@rewrite(lambda x, inner, outer: outer(inner(x)))
def merge_reshapes(x: Value, inner: Reshape, outer: Reshape) -> Outcome:
    return outer(x)


@rewrite(lambda x, inner, outer: outer(inner(x)))
def merge_transpositions(x: Value, inner: Transpose, outer: Transpose) -> Outcome:
    return transpose(x, (inner.order[axis] for axis in outer.order))


@rewrite(lambda last: last(...))
def shorten_arrangement(last: Reshape | Transpose, result: Value) -> Outcome:
    """Shorten a mixed chain to at most a reshape, a transposition and a reshape."""
    arrangement = Arrangement.behind(result)
    moves_only_ones = isinstance(last, Transpose) and not arrangement.reorders
    return arrangement.build() if moves_only_ones or len(arrangement.shortest_chain()) < arrangement.length else None


@rewrite(lambda x, inner, outer: outer(inner(x)))
def merge_slices(x: Value, inner: Slice, outer: Slice) -> Outcome:
    if inner.axis != outer.axis:
        return None
    return sliced(x, inner.axis, inner.start + outer.start * inner.step, outer.size, inner.step * outer.step)


@rewrite(lambda join, cut: cut(join(...)))
def slice_one_piece(join: Concat, cut: Slice, result: Value) -> Outcome:
    """concat(x, y)[i:j] -> x[i:j]"""
    if cut.axis != join.axis or cut.step != 1:
        return None
    start = cut.start
    for piece in result.operands[0].operands:
        length = piece.shape[cut.axis]
        if dims.provably(start) and dims.provably(length - start - cut.size):
            return sliced(piece, cut.axis, start, cut.size)
        start -= length
    return Declined("the slice may span several pieces")


@rewrite(lambda join: join(...))
def flatten_concat(join: Concat, result: Value) -> Outcome:
    """concat(concat(x, y), z) -> concat(x, y, z), with no empty pieces."""
    pieces: list[Value] = []
    for piece in result.operands:
        if piece.shape[join.axis] != 0:
            pieces += piece.operands if piece.op == join and readers(piece) <= 1 else [piece]
    return join(*pieces) if pieces and tuple(pieces) != result.operands else None


@rewrite(lambda join: join(...))
def rejoin_slices(join: Concat, result: Value) -> Outcome:
    """concat(x[:h], x[h:], y) -> concat(x, y)"""
    pieces = [result.operands[0]]
    for piece in result.operands[1:]:
        first, second = pieces[-1].op, piece.op
        if (
            isinstance(first, Slice)
            and isinstance(second, Slice)
            and pieces[-1].operands == piece.operands
            and first.axis == join.axis
            and second == replace(first, start=first.start + first.size * first.step, size=second.size)
        ):
            pieces[-1] = replace(first, size=first.size + second.size)(*piece.operands)
        else:
            pieces.append(piece)
    return concat(pieces, join.axis) if len(pieces) < len(result.operands) else None


@rewrite(lambda conv, join, weights: conv(join(...), weights))
def pad_in_window(conv: Conv, join: Concat, weights: Value, result: Value) -> Outcome:
    """conv(concat(zeros, x, zeros)) -> conv(x): a window reads zeros outside its input anyway."""
    pieces = result.operands[0].operands
    kept = [i for i, piece in enumerate(pieces) if not is_filled_with(unbroadcast(piece), 0)]
    if join.axis < 2 or not kept or kept[-1] - kept[0] + 1 == len(pieces):
        return None
    window, axis = list(conv.window), join.axis - 2
    added = dims.total(piece.shape[join.axis] for piece in pieces[: kept[0]])
    window[axis] = replace(window[axis], before=window[axis].before + added)
    return replace(conv, window=tuple(window))(join(*pieces[kept[0] : kept[-1] + 1]), weights)


@rewrite(lambda rows, weights, bias, outer: outer((rows @ weights) | (rows @ weights + bias)), exclusive=True)
def multiply_unflattened(rows: Value, weights: Value, outer: Reshape, bias: Value | None = None) -> Outcome:
    """reshape(reshape(x) @ W + b) -> x @ W + b"""
    if not isinstance(rows.op, Reshape) or weights.rank != 2 or outer.shape[-1:] != weights.shape[1:]:
        return None
    if bias is not None and bias.type.size != (bias.shape or [1])[-1]:
        return Declined("the bias differs from row to row")
    if dims.product(outer.shape[:-1]) != dims.product(rows.shape[:-1]) or len(outer.shape) < 2:
        return Declined("the reshape may not keep the rows")
    product = matmul(reshape(rows, (*outer.shape[:-1], rows.shape[-1])), weights)
    return product if bias is None else product + reshape(bias, bias.shape[-1:])
