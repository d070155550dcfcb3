"""Loops whose number of rounds is known before they start."""

from typing import NamedTuple

from planish.ir import dims
from planish.ir.dims import Call, Dim, Symbol
from planish.ir.graph import Node, Value
from planish.ops.control import While, sizes_taken
from planish.ops.folding import elements_of


class Counted(NamedTuple):
    round: Symbol  # which counts from 0
    rounds: Dim


def counted(node: Node) -> Counted | None:
    """Recognise a loop that goes on for as long as its round is below a size from outside, as `for_each` makes it."""
    if not isinstance(loop := node.op, While) or not loop.symbols:
        return None
    round, state = loop.symbols[0], [x.type for x in loop.body.inputs]
    first, following = (
        sizes_taken(loop.symbols, state, [x.type for x in xs]).get(round) for xs in (node.inputs, loop.body.outputs)
    )
    starts, goes_on = _margin(node.inputs[0]), _margin(loop.body.outputs[0])
    if (first, following) != (0, round.dim + 1) or starts is None or goes_on is None:
        return None
    count = goes_on + round.dim + 1
    inner = {*loop.symbols, *(symbol for each in loop.body.walk() for symbol in each.op.binds)}
    agrees = starts == _unclamped(count) or (starts == 1 and dims.provably(count - 1))
    return Counted(round, dims.maximum(count, 0)) if agrees and inner.isdisjoint(dims.symbols(count)) else None


def _margin(flag: Value) -> Dim | None:
    elements = elements_of(flag)
    return None if elements is None else _unclamped(elements.flat[0])


def _unclamped(size: Dim) -> Dim:
    """Strip min(1, ...) and max(0, ...), which leave a size positive or not."""
    match dims.as_atom(size):
        case Call("min", 1, inner) | Call("min", inner, 1) | Call("max", 0, inner) | Call("max", inner, 0):
            return _unclamped(inner)
    return size


def least_over(condition: Dim, loop: Counted) -> Dim | None:
    """Give a condition's least value in all rounds, of which there must be some, if it is the first's or the last's."""
    if isinstance(call := dims.as_atom(condition), Call) and call.function == "min":
        left, right = least_over(call.left, loop), least_over(call.right, loop)
        return None if left is None or right is None else dims.minimum(left, right)
    slopes = _slopes(condition, loop.round)
    return None if len(slopes) > 1 else dims.substitute(condition, {loop.round: loop.rounds - 1 if -1 in slopes else 0})


def _slopes(size: Dim, round: Symbol) -> set[int]:
    """Find whether a size may rise (1) or fall (-1) from round to round."""
    found: set[int] = set()
    for monomial, factor in dims.terms(size):
        if round in dims.symbols(dims.Polynomial(((monomial, 1),))):
            match monomial:
                case (Symbol(),):
                    own = {1}
                case (Call("min" | "max", left, right),):
                    own = _slopes(left, round) | _slopes(right, round)
                case _:
                    own = {1, -1}
            found |= own if factor > 0 else {-slope for slope in own}
    return found
