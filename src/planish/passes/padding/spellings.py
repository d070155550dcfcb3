"""Rules that respell the biases of attention, so that each score can be followed back to its own query and key."""

from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ops import Attention, Reshape, Slice
from planish.ops.build import broadcast, gather, iota, known, settled
from planish.passes.rules import Declined, Outcome, rewrite


@rewrite(lambda x, turn, drop, back, cut: cut(back(drop(turn(x)))))
def shift_as_gather(x: Value, turn: Reshape, drop: Slice, back: Reshape, cut: Slice, result: Value) -> Outcome:
    """The relative shift of Transformer-XL, which reads a matrix as if its rows were one shorter: x[i, c - i + j]."""
    rank = x.rank
    if rank < 2 or (drop.axis, cut.axis, drop.step, cut.step) != (rank - 2, rank - 1, 1, 1):
        return None
    if back.shape[:-1] != x.shape[:-1] or turn.shape[: rank - 2] != x.shape[:-2]:
        return None
    # The reshape is checked to keep the size, so this is the width of x, however that is spelled.
    rows, columns = x.shape[-2], back.shape[-1] + 1
    if settled(dims.product(turn.shape[rank - 2 :])) != settled(rows * columns):
        return None
    first = drop.start * dims.product(turn.shape[rank - 1 :]) + cut.start
    if not known(first - rows + 1) or not known(columns - first - cut.size):
        return Declined("a row may run into its neighbour")
    return gather(x, rank - 2, iota(rows, 1), iota(cut.size) - iota(rows, 1) + first, clamps=True)


@rewrite(lambda attend, q, k, v, bias, keep: attend(q, k, v, bias, keep))
def expand_doubtful_masks(attend: Attention, q: Value, k: Value, v: Value, bias: Value, keep: Value) -> Outcome:
    """Spell out the broadcast of a size that may turn out to be 1, as that of a slice of a stored table may."""
    scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1]

    def sure(size: Dim, wanted: Dim) -> Dim:
        return size if size == 1 or dims.never_broadcasts(size, wanted) else wanted

    masks = [broadcast(x, map(sure, x.shape, scores[4 - x.rank :])) for x in (bias, keep)]
    return attend(q, k, v, *masks) if masks != [bias, keep] else None
