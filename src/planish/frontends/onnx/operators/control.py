"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from planish.errors import ModelError
from planish.frontends.onnx.flattening import Item, as_tensor, choose, iterate
from planish.frontends.onnx.reading import dtype_of
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, flip, integer, pick, scalar
from planish.frontends.shared.cutting import pad_with
from planish.ir import dims
from planish.ir.dims import SIZE_LIMIT, Dim
from planish.ir.graph import Value
from planish.ir.types import BOOL
from planish.ops.build import axis_of, concat, move_axis, reshape, settled, sliced
from planish.ops.checks import expect, require, require_equal
from planish.ops.folding import constant, sizes
from planish.ops.regions import empty, for_each, forbid, holds, truth

if TYPE_CHECKING:
    import onnx

    from planish.frontends.onnx.scope import Subgraph

# A loop of up to this many rounds is spelled out where that keeps a length or a rank known.
_MOST_UNROLLED = 16


def _flag(item: Item) -> Value:
    condition = as_tensor("the condition", item)
    expect(condition.dtype == BOOL, f"the condition must be boolean, but is {condition.type}")
    return scalar("the condition", condition)


@onnx_op("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Item, ...]:
    return tuple(choose(_flag(condition), then_branch, else_branch))


@onnx_op("Loop", tensors_only=False)
def loop(trips: Item | None = None, condition: Item | None = None, *first: Item, body: Subgraph) -> tuple[Item, ...]:
    """Convert a Loop. As in onnxruntime, the body's condition counts even where the node has none of its own."""
    limit = SIZE_LIMIT if trips is None else integer("the trip count", as_tensor("the trip count", trips))
    limit = dims.clamp(limit, 0, SIZE_LIMIT)
    allowed = constant(True) if condition is None else _flag(condition)
    declared = body.proto.input[:2]
    expect(len(declared) == 2 and len(body.proto.output) > len(first), "the body has too few inputs or outputs")
    index_shape, flag_shape = ([1] * len(value.type.tensor_type.shape.dim) for value in declared)
    always_goes_on = truth(allowed) is True

    def one_round(index: Dim, _: Item, *state: Item) -> list[Item]:
        nonlocal always_goes_on
        goes_on, *results = body(reshape(sizes(index), index_shape), reshape(constant(True), flag_shape), *state)
        goes_on = _flag(goes_on)
        always_goes_on &= truth(goes_on) is True
        return [goes_on if limit == SIZE_LIMIT else goes_on & holds(limit - index - 2), *results]

    def unrolled() -> list[Any] | None:
        if not isinstance(limit, int) or limit > _MOST_UNROLLED or not truth(start):
            return None
        state: list[Any] = [start, *first]
        collected: list[list[Value]] = []
        while truth(state[0]):
            results = one_round(len(collected), *state)
            state = results[: len(state)]
            collected.append([as_tensor("what is collected", x) for x in results[len(state) :]])
        stacks = (concat([reshape(x, (1, *x.shape)) for x in pieces], 0) for pieces in zip(*collected))
        return None if truth(state[0]) is None else [*state, *stacks]

    start = constant(False) if limit == 0 else allowed & holds(limit - 1)
    try:
        _, *last = iterate([start, *first], one_round, unrolled)
    except ModelError as error:
        forbid(start, error)
        return *first, *map(_nothing_collected, body.proto.output[1 + len(first) :])
    state, stacks = last[: len(first)], last[len(first) :]
    if always_goes_on:
        stacks = [reshape(stack, (settled(limit), *stack.shape[1:])) for stack in stacks]
    return *(first if truth(start) is False else state), *stacks


def _nothing_collected(declared: onnx.ValueInfoProto) -> Value:
    tensor = declared.type.tensor_type
    return reshape(empty(dtype_of(tensor.elem_type)), (0, *(max(dim.dim_value, 0) for dim in tensor.shape.dim)))


def _one_each(name: str, given: Ints | None, count: int) -> Ints:
    expect(given is None or len(given) == count, f"{name} must have {count} entries")
    return given or [0] * count


def _directed(name: str, values: Sequence[Value], directions: Ints | None) -> list[Value]:
    chosen = _one_each(name, directions, len(values))
    expect(set(chosen) <= {0, 1}, f"{name} must hold only 0 and 1")
    return [flip(x, 0) if backwards else x for x, backwards in zip(values, chosen)]


def _state_count(operands: Sequence[Value], num_scan_inputs: int) -> int:
    expect(0 < num_scan_inputs <= len(operands), f"cannot scan {num_scan_inputs} of {len(operands)} operands")
    return len(operands) - num_scan_inputs


def _common_length(scanned: Sequence[Value], axis: int) -> Dim:
    length = scanned[0].shape[axis_of(axis, scanned[0].rank)]
    for x in scanned:
        length = require_equal(length, x.shape[axis_of(axis, x.rank)], "cannot scan axes of {} and {} together")
    return length


def _scan(first: Sequence[Value], scanned: Sequence[Value], body: Subgraph) -> list[Value]:
    def one_round(index: Dim, *state: Value) -> list[Value]:
        return [as_tensor("a result of the body", y) for y in body(*state, *(pick(x, 0, index) for x in scanned))]

    return for_each(_common_length(scanned, 0), first, one_round)


@onnx_op("Scan", since=8)
def scan_8(
    sequence_lens: Value | None = None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints | None = None,
) -> tuple[Value, ...]:
    """Convert the first Scan, whose operands begin with a batch axis. What lies past a row's own length is zero."""
    count = _state_count(operands, num_scan_inputs)
    batch = _common_length(operands if sequence_lens is None else [*operands, sequence_lens], 0)
    longest = _common_length(operands[count:], 1)

    def one_row(row: Dim) -> list[Value]:
        length = longest if sequence_lens is None else integer("sequence_lens", pick(sequence_lens, 0, row))
        require(dims.both(length, longest - length), "sequence_lens holds {}, outside 0..{}", length, longest)
        own = [pick(x, 0, row) for x in operands]
        scanned = _directed("directions", [sliced(x, 0, 0, length) for x in own[count:]], directions)
        last = _scan(own[:count], scanned, body)
        return [*last[:count], *(pad_with(constant(0, y.dtype), y, 0, 0, longest - length) for y in last[count:])]

    return tuple(for_each(batch, [], one_row))


@onnx_op("Scan", since=9)
def scan_9(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Value, ...]:
    count = _state_count(operands, num_scan_inputs)
    axes = _one_each("scan_input_axes", scan_input_axes, num_scan_inputs)
    scanned = [move_axis(x, axis, 0) for x, axis in zip(operands[count:], axes)]
    last = _scan(operands[:count], _directed("scan_input_directions", scanned, scan_input_directions), body)
    stacks = _directed("scan_output_directions", last[count:], scan_output_directions)
    axes = _one_each("scan_output_axes", scan_output_axes, len(stacks))
    return *last[:count], *(move_axis(y, 0, axis) for y, axis in zip(stacks, axes))
