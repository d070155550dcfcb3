"""What a check has found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from planish.interface.feeds import Feed
from planish.numerics import Difference

if TYPE_CHECKING:
    from onnx import ModelProto

    from planish.verify.comparison import Comparison


@dataclass(frozen=True, eq=False)
class Outcome:
    """The comparison on one feed."""

    feed: Feed
    differences: dict[str, Difference]  # by output
    types: dict[str, str]  # of the engine's outputs, as text


@dataclass(frozen=True)
class Divergence:
    """A node whose result is wrong while those of its operands are right."""

    nodes: tuple[str, ...]  # several, where the model's own have been merged
    operator: str
    difference: Difference


@dataclass(frozen=True)
class Reproduction:
    """A part of a model that shows a fault when it is compiled with these keywords and run on this feed."""

    model: ModelProto
    feed: Feed
    options: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Report:
    """The result of `check`. It is true if the outputs match."""

    against: str
    tolerance: float
    outcomes: list[Outcome] = field(repr=False)  # for each feed
    _comparison: Comparison = field(repr=False)

    @property
    def worst(self) -> Outcome:
        return max(self.outcomes, key=lambda outcome: max(outcome.differences.values()))

    @property
    def match(self) -> bool:
        return not max(self.worst.differences.values()).differs

    def __bool__(self) -> bool:
        return self.match

    @property
    def outputs(self) -> dict[str, Difference]:
        """Each output's greatest difference on any feed."""
        return {name: max(outcome.differences[name] for outcome in self.outcomes) for name in self.worst.differences}

    def find_divergence(self) -> Divergence | None:
        """Find the first node that goes wrong, by building parts of the model. None if no part shows a mismatch."""
        return None if self.match else self._comparison.investigate(self.worst)[0]

    def reproduce(self) -> Reproduction | None:
        """Cut out the smallest part of an ONNX model that shows the mismatch. None if no fresh build shows one."""
        search = None if self.match else self._comparison.investigate(self.worst)[1]
        return search.smallest() if search else None
