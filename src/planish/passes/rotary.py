"""Rotary positions in one loop. As models spell them, the two halves of each head are first copied to change places."""

import numpy as np

from planish.ir.graph import Value
from planish.ops import Concat, Slice
from planish.ops.build import reshape, sliced
from planish.ops.folding import constant
from planish.passes.patterns import call
from planish.passes.rules import Declined, Outcome, rewrite


@rewrite(lambda x, cos, sin, join, upper, lower: x * cos + join(call("neg", upper(x)), lower(x)) * sin)
def swap_halves_in_place(
    x: Value, cos: Value, sin: Value, join: Concat, upper: Slice, lower: Slice, result: Value
) -> Outcome:
    """With an axis for the two halves, the swap is a view that walks that axis backwards."""
    last, half = x.rank - 1, lower.size
    if (join, lower, upper) != (Concat(last), Slice(last, 0, half), Slice(last, half, half)):
        return None
    if any(y.shape[-1:] != (2 * half,) for y in (x, cos, sin)):
        return Declined("the factors do not have two halves")
    x, cos, sin = (reshape(y, (*y.shape[:-1], 2, half)) for y in (x, cos, sin))
    signed = sin * constant(np.array([[-1], [1]]).astype(x.dtype))
    return reshape(x * cos + sliced(x, -2, 1, 2, step=-1) * signed, result.shape)
