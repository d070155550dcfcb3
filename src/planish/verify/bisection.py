"""Finding a node whose result is wrong while those of its operands are right.

Making every value an output would stop all fusion, and with it most faults. So each trial builds the nodes up to one
value and no further: everything before that value is fused and rewritten as it is in the whole.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache

from planish.numerics import Difference


def first_divergence(
    needs: Sequence[Collection[int]], variable: Collection[int], wrong: int, trial: Callable[[int], Difference | None]
) -> tuple[int, Difference | None]:
    """Find such a node among those that `wrong`, whose result is known to be wrong, depends on.

    Nodes are numbered in order, and `needs` has those that each reads.
    Only `variable` nodes are worth halving on. A trial gives None if it cannot be made.
    """
    trial, cones = cache(trial), _cones(needs)
    worthwhile = sum(1 << node for node in variable)

    def differs(node: int) -> bool:
        return (verdict := trial(node)) is not None and verdict.differs

    while True:
        suspects = cones[wrong] & worthwhile & ~(1 << wrong)
        while suspects:
            if differs(node := _halving(suspects, cones)):
                wrong, suspects = node, suspects & cones[node] & ~(1 << node)
            else:
                suspects &= ~(cones[node] if trial(node) else 1 << node)
        # An error can vanish on one path and live on another, so no operand is taken on trust.
        earlier = next(filter(differs, sorted(needs[wrong])), None)
        if earlier is None:
            return wrong, trial(wrong)
        wrong = earlier


def _cones(needs: Sequence[Collection[int]]) -> list[int]:
    """List each node with all that it depends on, as a set of bits."""
    cones: list[int] = []
    for node, operands in enumerate(needs):
        cones.append(1 << node)
        for operand in operands:
            cones[node] |= cones[operand]
    return cones


def _halving(suspects: int, cones: Sequence[int]) -> int:
    """Choose the suspect whose trial settles most, however it ends."""
    count = suspects.bit_count()
    nodes = (node for node in range(suspects.bit_length()) if suspects >> node & 1)
    return min(nodes, key=lambda node: abs(2 * (cones[node] & suspects).bit_count() - count - 1))
