"""Sequences and optionals."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx

from planish.errors import ModelError
from planish.frontends.onnx.declarations import declared
from planish.frontends.onnx.flattening import (
    Item,
    Maybe,
    as_optional,
    as_sequence,
    as_tensor,
    content,
    for_each_rank,
    iterate,
    piece_at,
)
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.onnx.sequences import Cut, Flat, Listed, Pieces, Unranked, alone, spelled_out
from planish.frontends.shared.basics import from_front, integer, size_list, with_axis
from planish.frontends.shared.cutting import split_into
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import I64, INTEGERS
from planish.ops import Broadcast, Scan
from planish.ops.build import axis_of, cast, concat, dims_of, move_axis, reduce, reshape
from planish.ops.checks import expect, require, require_equal
from planish.ops.folding import SMALL, array_of, constant, sizes
from planish.ops.regions import empty, for_each, holds

if TYPE_CHECKING:
    from planish.frontends.onnx.scope import Subgraph


@onnx_op("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Cut:
    axis = axis_of(axis, x.rank)
    whole = x.shape[axis]
    if split is None:
        return Cut(x, axis, whole, 1, keeps_axis=bool(keepdims))
    expect(split.dtype in INTEGERS and split.rank < 2, f"the split must be an integer or a list, but is {split.type}")
    if split.rank == 0:
        part = integer("the split", split)
        require(part - 1, "cannot split an axis of {} into parts of {}", whole, part)
        part = dims_of(split, low=1)[0]
        return Cut(x, axis, dims.ceildiv(whole, part), part)
    count = split.shape[0]
    if isinstance(split.op, Broadcast) and (same := array_of(split.operands[0])) is not None and same.size == 1:
        part = int(same.item())
        if part > 0:
            require_equal(count * part, whole, "{} parts of {} do not add up to the axis of {}", count, part, whole)
            return Cut(x, axis, count, part)
    if isinstance(count, int) and count <= SMALL:
        parts = size_list("the split", split)
        split_into(x, axis, parts)  # for its checks
        return Cut(x, axis, count, (sizes([dims.total(parts[:index]) for index in range(count)]), sizes(parts)))
    split = cast(split, I64)
    least, most, total = (dims_of(reduce(combiner, split, [0]))[0] for combiner in ("min", "max", "add"))
    require(least, "the split must not be negative, but holds {}", least)
    require(whole - most, "the split holds {}, which is more than the axis of {}", most, whole)
    require_equal(total, whole, "the {} sizes add up to {}, not to the axis of {}", count, total, whole)
    return Cut(x, axis, count, (Scan("add", 0)(split) - split, split))


@onnx_op("SequenceEmpty")
def sequence_empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Listed:
    return Listed(dtype_of(dtype), ())


@onnx_op("SequenceConstruct", tensors_only=False)
def sequence_construct(first: Item, *rest: Item) -> Pieces:
    sequence: Pieces = _single(first)
    for tensor in rest:
        sequence = sequence_insert(sequence, tensor)
    return sequence


def _single(item: Item) -> Listed | Flat:
    return alone(item if isinstance(item, Unranked) else as_tensor("a piece of a sequence", item))


def _place(position: Item, length: Dim, last: Dim) -> Dim:
    found = integer("the position", as_tensor("the position", position))
    for margin in (found + length, last - found):
        require(margin, "position {} is outside a sequence of {} tensors", found, length)
    return from_front(found, length)


@onnx_op("SequenceLength", tensors_only=False)
def sequence_length(sequence: Item) -> Value:
    return sizes(as_sequence("the input", sequence).length)


@onnx_op("SequenceAt", tensors_only=False)
def sequence_at(sequence: Item, position: Item) -> Value | Unranked:
    pieces = as_sequence("the input", sequence)
    return piece_at(pieces, _place(position, pieces.length, pieces.length - 1))


@onnx_op("SequenceInsert", tensors_only=False)
def sequence_insert(sequence: Item, tensor: Item, position: Item | None = None) -> Pieces:
    pieces, new = spelled_out(as_sequence("the input", sequence)), _single(tensor)
    expect(new.dtype == pieces.dtype, f"a sequence of {pieces.dtype} cannot hold a tensor of {new.dtype}")
    place = pieces.length if position is None else _place(position, pieces.length, pieces.length)
    if isinstance(pieces, Listed) and isinstance(new, Listed) and isinstance(place, int):
        return Listed(pieces.dtype, (*pieces.pieces[:place], *new.pieces, *pieces.pieces[place:]))
    return pieces.flat().inserted(place, new.flat())


@onnx_op("SequenceErase", tensors_only=False)
def sequence_erase(sequence: Item, position: Item | None = None) -> Pieces:
    pieces = spelled_out(as_sequence("the input", sequence))
    place = _place(constant(-1, I64) if position is None else position, pieces.length, pieces.length - 1)
    if isinstance(pieces, Listed) and isinstance(place, int):
        return Listed(pieces.dtype, (*pieces.pieces[:place], *pieces.pieces[place + 1 :]))
    return pieces.flat().erased(place)


@onnx_op("SequenceMap", tensors_only=False)
def sequence_map(sequence: Item, *others: Item, body: Subgraph) -> tuple[Item, ...]:
    operands = [as_sequence("the input", sequence), *map(content, others)]
    lengths = [x.length for x in operands if not isinstance(x, Value | Unranked)]
    length = lengths[0]
    for other in lengths:
        length = require_equal(length, other, "cannot map over sequences of {} and {} tensors together")

    def results_at(position: Dim) -> list[Item]:
        return body(*(x if isinstance(x, Value | Unranked) else piece_at(x, position) for x in operands))

    if isinstance(length, int) and 0 < length <= SMALL:
        return tuple(sequence_construct(*column) for column in zip(*map(results_at, range(length))))

    def one_round(position: Dim, _: Item, *so_far: Item) -> list[Item]:
        return [holds(length - position - 2), *map(sequence_insert, so_far, results_at(position))]

    first = [Listed(declared(value.type).dtype, ()) for value in body.proto.output]
    return tuple(first if length == 0 else iterate([holds(length - 1), *first], one_round)[1:])


@onnx_op("ConcatFromSequence", tensors_only=False)
def concat_from_sequence(sequence: Item, *, axis: int, new_axis: int = 0) -> Item:
    pieces = as_sequence("the input", sequence)
    require(pieces.length - 1, "there is nothing to concatenate: the sequence is empty")
    if isinstance(pieces, Cut):
        if pieces.keeps_axis and not new_axis and axis_of(axis, pieces.source.rank) == pieces.axis:
            return pieces.source
        if pieces.parts == 1:
            stack = move_axis(pieces.source, pieces.axis, 0)
            stack = with_axis(stack, pieces.axis + 1) if pieces.keeps_axis else stack
            return move_axis(stack, 0, axis) if new_axis else _joined_stack(stack, axis_of(axis, stack.rank - 1))
    if isinstance(pieces := spelled_out(pieces), Listed):
        return concat([with_axis(x, axis) if new_axis else x for x in pieces.pieces], axis)
    first = pieces.at(0)
    if isinstance(first, Value):
        return _joined_in_loop(pieces, first, axis, new_axis)
    joined: Item = for_each_rank(first, lambda like: [_joined_in_loop(pieces, like, axis, new_axis)])[0]
    return joined


def _joined_stack(stack: Value, axis: int) -> Value:
    count, *shape = stack.shape
    shape[axis] *= count
    return reshape(move_axis(stack, 0, axis), shape)


def _joined_in_loop(pieces: Cut | Flat, like: Value, axis: int, new_axis: int) -> Value:
    """Concatenate pieces by appending them along a first axis, which a loop does in place."""

    def turned(x: Value) -> Value:
        return with_axis(x, 0) if new_axis else move_axis(x, axis, 0)

    rest = turned(like).shape[1:]

    def append(position: Dim, so_far: Value) -> list[Value]:
        piece = pieces.at(position)
        if isinstance(piece, Unranked):
            require_equal(piece.rank, like.rank, "cannot concatenate tensors of {} and {} axes")
            piece = piece.only.read(0, (None,) * like.rank)
        size, *own = turned(piece).shape
        for a, b in zip(rest, own):
            require_equal(a, b, "cannot concatenate tensors of the shapes {} and {}", like.shape, piece.shape)
        return [concat([so_far, reshape(turned(piece), (size, *rest))], 0)]

    (whole,) = for_each(pieces.length, [reshape(empty(like.dtype), (0, *rest))], append)
    return move_axis(reshape(whole, (pieces.length, *rest)) if new_axis else whole, 0, axis)


@onnx_op("Optional", tensors_only=False)
def optional(item: Item | None = None, *, type: onnx.TypeProto | None = None) -> Maybe:
    if item is not None:
        return as_optional(item)
    if type is None:
        raise ModelError("an empty optional needs the attribute 'type'")
    absent = declared(type)
    return Maybe(constant(False), absent.kind, Listed(absent.dtype, ()))


@onnx_op("OptionalHasElement", tensors_only=False)
def optional_has_element(item: Item | None = None) -> Value:
    return constant(False) if item is None else as_optional(item).present


onnx_op("OptionalGetElement", tensors_only=False)(content)
