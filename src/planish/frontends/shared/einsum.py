"""Einsum, as matrix products of two operands at a time, from the left."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from planish.frontends.long_sizes import with_short_sizes
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ops.build import broadcast, gather, iota, matmul, reduce, reshape, transpose
from planish.ops.checks import broadcast_shapes, expect, require_equal

# A letter, or the position from the end among the axes that an ellipsis stands for.
Label = str | int


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: Sequence[Label]

    @property
    def sizes(self) -> dict[Label, Dim]:
        return dict(zip(self.labels, self.value.shape))

    def arranged(self, labels: Iterable[Label]) -> Value:
        return transpose(self.value, map(self.labels.index, labels))

    def diagonal(self) -> _Term:
        """Take the diagonal across axes with one label, so that each label appears once."""
        for label, count in Counter(self.labels).items():
            if count > 1:
                order = sorted(range(self.value.rank), key=lambda axis: self.labels[axis] != label)
                x = transpose(self.value, order)
                for size in x.shape[1:count]:
                    require_equal(x.shape[0], size, "there is no diagonal across sizes {} and {}")
                labels = [self.labels[axis] for axis in order[count - 1 :]]
                return _Term(gather(x, 0, *[iota(x.shape[0])] * count, clamps=True), labels).diagonal()
        return self

    def summed_except(self, needed: Collection[Label]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        kept = [label for label in self.labels if label in needed]
        return _Term(reduce("add", self.value, axes, keep_axes=False), kept)


def einsum(*operands: Value, equation: str) -> Value:
    inputs, output = _parse(equation, [x.rank for x in operands])
    result, *rest = (_Term(x, labels).diagonal() for x, labels in zip(operands, inputs))
    while rest:
        other = rest.pop(0)
        needed = {*output, *(label for term in rest for label in term.labels)}
        a, b = result.summed_except({*needed, *other.labels}), other.summed_except({*needed, *result.labels})
        result = _contract(a, b, needed)
        result = _Term(with_short_sizes(result.value), result.labels) if rest else result
    return result.summed_except(output).arranged(output)


def _contract(a: _Term, b: _Term, needed: Collection[Label]) -> _Term:
    shared = {label: broadcast_shapes((n,), (b.sizes[label],))[0] for label, n in a.sizes.items() if label in b.sizes}
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))

    def matrices(term: _Term, first: list[Label], second: list[Label]) -> Value:
        sizes = term.sizes | {label: shared[label] for label in inner}
        order = [*batch, *first, *second]
        x = broadcast(term.arranged(order), (sizes[label] for label in order))
        sides = (dims.product(sizes[label] for label in side) for side in (first, second))
        return reshape(x, (*x.shape[: len(batch)], *sides))

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    product = matmul(left, right) if inner else left * right
    shape = (*product.shape[:-2], *(a.sizes[label] for label in rows), *(b.sizes[label] for label in columns))
    return _Term(reshape(product, shape), [*batch, *rows, *columns])


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and of the result's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in [*terms, right])
    expect(valid and len(terms) == len(ranks), f"{equation!r} is not an equation for {len(ranks)} operand(s)")

    def labels(term: str, unnamed: int) -> list[Label]:
        before, ellipsis, after = term.partition("...")
        return [*before, *range(-unnamed if ellipsis else 0, 0), *after]

    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    inputs = list(map(labels, terms, unnamed))
    expect(list(map(len, inputs)) == list(ranks), f"{equation!r} does not fit operands of {list(ranks)} axes")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    output = labels(right, max(unnamed))
    valid = len(set(output)) == len(output) and set(output) <= {label for term in inputs for label in term}
    expect(valid, f"the result of {equation!r} repeats a letter, or has one that no operand has")
    return inputs, output
