"""The one guess at a size that is not known while building. It steers choices, and no result relies on it."""

from collections.abc import Collection, Mapping

from planish.ir import dims
from planish.ir.dims import Dim, Symbol

# Between the usual length of a text and the usual side of a picture, and still 8 after a network's five halvings.
GUESSED_SIZE = 256


def likely_size(dim: Dim, usual: Mapping[Symbol, int] | None = None, batches: Collection[Symbol] = ()) -> int:
    """Evaluate a dimension with each symbol at its `usual` value, or else at a guess, which for a batch is 1."""
    guesses = {s: min(max(1 if s in batches else GUESSED_SIZE, s.low), s.high) for s in dims.symbols(dim)}
    return dims.evaluate(dim, {**guesses, **(usual or {})})
