"""Attention, found by walking back from softmax(...) @ v to the product of queries and keys."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from planish.errors import InputError
from planish.ir import dims
from planish.ir.dims import Dim, Shape
from planish.ir.graph import Node, Value
from planish.ir.types import BOOL, F32, F64, HALVES, Array
from planish.ops import Attention, Broadcast, Cast, Elementwise, Gather, HostOp, MatMul, Reshape, Softmax, Transpose
from planish.ops.build import broadcast, matmul, reshape, transpose
from planish.ops.folding import Opaque, array_of, constant
from planish.passes.arrangement import Arrangement
from planish.passes.broadcasts import aligned, unbroadcast, unexpanded
from planish.passes.patterns import Hole, Match, call, scalar_of
from planish.passes.rules import Declined, Outcome, readers, rewrite

_WEIGHTS = Hole("weights", Value)
_NAN_TO_ZERO = call("where", call("eq", _WEIGHTS, _WEIGHTS), _WEIGHTS, 0)
# Either operand of a sum may hold the scores, so the search branches; no model masks more often than this.
_MOST_STEPS = 10
# A bias is worked out while building if it has at most so many elements, and takes at most so many steps in a row.
_LARGEST_BIAS, _DEEPEST_BIAS = 1 << 20, 64


@dataclass(frozen=True)
class _Mask:
    value: Value
    applied: Value  # the scores right after it, whose axes it lines up with
    inverted: bool = False  # a subtracted bias, or flags that say where to fill
    factor: float = 1  # of a bias that is scaled together with the product


@dataclass(frozen=True)
class _Scores:
    """where(all keeps, scale * product + all biases, fill), and the values on the way there."""

    path: tuple[Value, ...]  # the product first
    scale: float = 1
    biases: tuple[_Mask, ...] = ()
    keeps: tuple[_Mask, ...] = ()
    fill: float = -math.inf
    cap: float = 0  # once the scaled product has been through tanh, the factor of that. `scale` is then what went in.


@rewrite(lambda q, k, scale: (q @ k) * scale, exclusive=True)
def scale_queries_by_head(q: Value, k: Value, scale: Array, result: Value) -> Outcome:
    """(q @ k) * s -> (q * s) @ k, for a learnt temperature of each head, which attention has no place for."""
    is_by_head = scale.size > 1 and scale.shape[-2:] == (1, 1) and scale.ndim <= q.rank
    if not is_by_head or result.dtype not in (F32, F64) or q.dtype != result.dtype or array_of(k) is not None:
        return None
    if not 2.0**-10 < np.abs(scale).min() <= np.abs(scale).max() < 2.0**10:
        return Declined("the scaled queries might leave their range")
    return matmul(q * constant(scale), k)


@rewrite(lambda weights, v: weights @ v)
def attention(weights: Value, v: Value, result: Value) -> Outcome:
    """softmax(where(keep, q @ k * scale + bias, fill)) @ v"""
    after = _back_through_conversions(weights)
    guard = next(_NAN_TO_ZERO.matches(after[-1], Match()), None)
    checked = guard.covered[1:] if guard else ()
    if guard:
        after += _back_through_conversions(guard.holes["weights"])
    softmax = after[-1]
    if not isinstance(softmax.op, Softmax):
        return None
    if softmax.op.axis != softmax.rank - 1:
        return Declined("the softmax is not over the keys")
    scores = next(_readings(softmax.operands[0], _MOST_STEPS), None)
    if scores is None:
        return Declined("the scores are not a product that is scaled, then biased, then filled")
    path = [*scores.path, *after]
    if any(readers(value) > (3 if guard and value is guard.holes["weights"] else 1) for value in [*path, *checked]):
        return Declined("the scores or the weights have another reader")
    if len(scores.biases) > 1:
        since_biased = scores.path[scores.path.index(scores.biases[-1].applied) :]
        if all(stage.dtype != v.dtype for stage in since_biased):
            return Declined(f"the sum of the biases may not fit {v.dtype}")

    def as_given(x: Value) -> Value:
        """Skip a cast of halves to float32, since attention widens them itself."""
        return x.operands[0] if x.op == Cast(F32) and x.operands[0].dtype == v.dtype else x

    factors = list(map(as_given, path[0].operands))
    scores = replace(scores, biases=tuple(replace(mask, value=as_given(mask.value)) for mask in scores.biases))
    operands = [*factors, *(mask.value for mask in scores.biases)]
    on_the_way = (v.dtype, F32) if v.dtype in HALVES else (v.dtype,)  # a softmax of halves is often taken in float32
    if any(x.dtype != v.dtype for x in operands) or any(x.dtype not in on_the_way for x in path):
        return Declined("the element type changes on the way")

    # Without a reshape on the way, broadcasting lines everything up with the result. With one, nothing may repeat.
    reshaped = any(isinstance(value.op, Reshape) for value in path)
    queries, keys = weights.shape[-2:]
    count = dims.product(result.shape[:-2])
    if reshaped and any(x.shape[-2:] != (queries, keys) or dims.product(x.shape[:-2]) != count for x in path):
        return Declined("a reshape changes the rows of scores")
    if 0 in (count, queries, keys):
        return Declined("it is empty")

    def leading(stage: Value) -> Shape:
        return (stage if reshaped else result).shape[:-2]

    (q, q_scale), (k, k_scale) = map(_unscaled, factors)
    scale = scores.scale * q_scale * k_scale * (scores.cap or 1)
    if not np.finfo(F32).tiny < abs(scale) < np.finfo(F32).max:
        return Declined(f"the scale is {scale}")
    batch, heads = _batch_and_heads([leading(stage) for stage in [*path, result]], q)

    def operand(x: Value, stage: Value, matrix: Shape, order: tuple[int, ...]) -> Value:
        return transpose(broadcast(_by_head(x, leading(stage), batch, heads), (batch, heads, *matrix)), order)

    def mask(each: _Mask) -> Value:
        value = unexpanded(_by_head(each.value, leading(each.applied), batch, heads))
        value = value if each.factor == 1 else value * each.factor
        return value if not each.inverted else ~value if value.dtype == BOOL else -value

    attended = Attention(scale, scores.fill, zeroes_nan=guard is not None, cap=scores.cap)(
        operand(q, path[0], (queries, q.shape[-1]), (0, 2, 1, 3)),
        operand(k, path[0], (k.shape[-2], keys), (0, 3, 1, 2)),
        operand(v, result, v.shape[-2:], (0, 2, 1, 3)),
        reduce(operator.add, map(mask, scores.biases)) if scores.biases else constant(0, v.dtype),
        reduce(operator.and_, map(mask, scores.keeps)) if scores.keeps else constant(True),
    )
    return reshape(transpose(attended, (0, 2, 1, 3)), result.shape)


def _is_conversion(x: Value) -> bool:
    return isinstance(x.op, Reshape | Cast) and x.rank > 1 and x.operands[0].rank > 1


def _back_through_conversions(x: Value) -> list[Value]:
    return [x, *_back_through_conversions(x.operands[0])] if _is_conversion(x) else [x]


def _readings(x: Value, steps: int) -> Iterator[_Scores]:
    """The ways to read `x` as scores."""

    def before(operand: Value) -> Iterator[_Scores]:
        for scores in _readings(operand, steps - 1) if steps else ():
            yield replace(scores, path=(*scores.path, x))

    if isinstance(x.op, MatMul):
        yield _Scores((x,))
    elif _is_conversion(x):
        narrows = x.dtype.itemsize < x.operands[0].dtype.itemsize
        yield from (s for s in before(x.operands[0]) if not narrows or (s.path[0].dtype == F32 and not s.keeps))
    elif isinstance(x.op, Broadcast) and x.operands[0].rank == x.rank:  # all that is left of a mask that hides nothing
        yield from before(x.operands[0])
    elif scaling := _as_scaled(x):
        for s in (s for s in before(scaling[0]) if not s.keeps and (abs(scaling[1]) <= 1 or not s.biases)):
            s = replace(s, biases=tuple(replace(bias, factor=bias.factor * scaling[1]) for bias in s.biases))
            yield replace(s, cap=s.cap * scaling[1]) if s.cap else replace(s, scale=s.scale * scaling[1])
    elif x.op == Elementwise("tanh"):
        yield from (replace(s, cap=1) for s in before(x.operands[0]) if not (s.biases or s.keeps or s.cap))
    elif x.op in (Elementwise("add"), Elementwise("sub")):
        subtracts = x.op == Elementwise("sub")
        for operand, bias in [x.operands, x.operands[::-1]][: 2 - subtracts]:
            mask = _Mask(bias, x, subtracts)
            yield from (replace(s, biases=(*s.biases, mask)) for s in before(operand) if not s.keeps)
    elif x.op == Elementwise("where"):
        flags, if_true, if_false = x.operands
        for operand, filler, inverted in [(if_true, if_false, False), (if_false, if_true, True)]:
            if (fill := scalar_of(filler)) is not None and fill < math.inf:
                for s in before(operand):
                    if not s.keeps or s.fill == fill:
                        yield replace(s, keeps=(*s.keeps, _Mask(flags, x, inverted)), fill=fill)


def _as_scaled(x: Value) -> tuple[Value, float] | None:
    """y and s, if x is y * s for an ordinary number s."""
    if x.op in (Elementwise("mul"), Elementwise("div")):
        divides = x.op == Elementwise("div")
        for y, factor in [x.operands, x.operands[::-1]][: 2 - divides]:
            if (number := scalar_of(factor)) and math.isfinite(number) and y.type == x.type:
                return y, 1 / number if divides else number
    return None


def _unscaled(x: Value) -> tuple[Value, float]:
    """Queries or keys without their scale, which may lie behind views."""
    if scaling := _as_scaled(x):
        y, factor = _unscaled(scaling[0])
        return y, factor * scaling[1]
    if isinstance(x.op, Reshape | Transpose | Broadcast):
        y, factor = _unscaled(x.operands[0])
        return x if y is x.operands[0] else x.op(y), factor
    return x, 1


def _batch_and_heads(leading_shapes: list[Shape], q: Value) -> tuple[Dim, Dim]:
    """Split the leading axes into batch and heads: as the model does, so that the views around attention cancel."""
    leading = max(leading_shapes, key=len)
    if len(leading) > 1:
        return dims.product(leading[:-1]), leading[-1]
    arrangement = Arrangement.behind(q)
    parts = arrangement.axes[0] if q.shape[:-2] == leading else ()
    if leading and parts and arrangement.reorders and isinstance(parts[-1].size, int):
        return dims.product(part.size for part in parts[:-1]), parts[-1].size
    return dims.product(leading), 1


def _by_head(x: Value, leading: Shape, batch: Dim, heads: Dim) -> Value:
    """Turn leading axes that broadcast to `leading` into two that broadcast to batch and heads."""
    shape = aligned(x.shape, len(leading) + 2)
    own, matrix = shape[:-2], shape[-2:]
    if dims.product(own) == 1:
        return reshape(x, (1, 1, *matrix))
    if leading[-1] == heads and dims.product(own[:-1]) == 1:
        return reshape(x, (1, own[-1], *matrix))
    if leading[-1] == heads:
        return reshape(broadcast(x, (*leading[:-1], own[-1], *matrix)), (batch, own[-1], *matrix))
    return reshape(broadcast(x, (*leading, *matrix)), (batch, heads, *matrix))


@rewrite(lambda attend, q, k, v, bias, keep: attend(q, k, v, bias, keep))
def unexpand_masks(attend: Attention, q: Value, k: Value, v: Value, bias: Value, keep: Value) -> Outcome:
    masks = unbroadcast(bias), unbroadcast(keep)
    return attend(q, k, v, *masks) if masks != (bias, keep) else None


@rewrite(lambda attend, q, k, v, bias, keep: attend(q, k, v, bias, keep))
def look_up_bias_once(attend: Attention, q: Value, k: Value, v: Value, bias: Value, keep: Value) -> Outcome:
    """A vision model's table of relative positions gives the same bias in every run. Folding would not enlarge it."""
    nodes = _fixed_work(bias)
    if bias.dtype in HALVES or not any(isinstance(node.op, Gather) for node in nodes):
        return None
    arrays: dict[Value, Array] = {}
    try:
        with np.errstate(all="ignore"):
            for node in nodes:
                arrays[node.output] = np.asarray(node.op.reference(*(arrays[x] for x in node.inputs)))
    except InputError as error:
        return Declined(error.message)
    return attend(q, k, v, constant(np.ascontiguousarray(arrays[bias])), keep)


def _fixed_work(value: Value) -> list[Node]:
    """The nodes behind a value, each after its operands, if they are few and small and the same in every run."""
    found: dict[Node, None] = {}

    def visit(x: Value, depth: int) -> bool:
        if not (node := x.node) or len(node.outputs) > 1 or not depth or not dims.provably(_LARGEST_BIAS - x.type.size):
            return False
        if node.op.has_effect or node.op.symbols_read or node.regions or isinstance(node.op, Opaque | HostOp):
            return False
        if node not in found and not all(visit(operand, depth - 1) for operand in node.inputs):
            return False
        found[node] = None
        return True

    return list(found) if visit(value, _DEEPEST_BIAS) else []


@rewrite(lambda attend, q, k, v, bias, keep: attend(q, k, v, bias, keep))
def share_heads(attend: Attention, q: Value, k: Value, v: Value, bias: Value, keep: Value) -> Outcome:
    """Heads of keys and values that are repeated for a group of queries are read in place."""
    keys, values = _without_repeated_heads(k), _without_repeated_heads(v)
    if keys is None or values is None or keys.shape[2] != values.shape[2]:
        return None
    return attend(q, keys, values, bias, keep)


def _without_repeated_heads(x: Value) -> Value | None:
    if isinstance(x.op, Broadcast) and x.operands[0].shape[2:] == x.shape[2:]:  # as when a mask names sizes its own way
        inner = _without_repeated_heads(x.operands[0])
        return None if inner is None else broadcast(inner, (*x.shape[:2], *inner.shape[2:]))
    arrangement = Arrangement.behind(x)
    batch, tokens, heads, width = arrangement.axes
    expanded = arrangement.source
    if not heads or not isinstance(expanded.op, Broadcast):
        return None
    (axis, *splits), repeats = heads[-1]
    source = expanded.operands[0]
    if splits or not isinstance(repeats, int) or not repeats or aligned(source.shape, expanded.rank)[axis] != 1:
        return None
    once = broadcast(source, dims.shape_with(expanded.shape, axis, 1))
    return Arrangement(once, (batch, tokens, heads[:-1], width)).build()
