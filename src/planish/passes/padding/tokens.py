"""Finding the batch's rows and tokens among the axes of a value."""

from collections.abc import Iterator
from itertools import permutations

from planish.ir import dims
from planish.ir.graph import Graph, Value
from planish.passes.padding.axes import Axes, Blocked, Part, Role, axes_of, operand_axes, roles


class Tokens:
    """Finds the token axis by its symbolic size. A fixed size may be a width too, so it is traced back to an input."""

    def __init__(self, graph: Graph, mask: Value) -> None:
        self.mask = mask
        self.batch, self.length = mask.shape
        self.inputs = [x for x in graph.inputs if x.shape[:2] == mask.shape]
        self._traced = {(x, leading_axes(x)): True for x in self.inputs}

    def lead(self, x: Value) -> bool:
        """Whether the first two axes are the rows and the tokens."""
        return x.shape[:2] == self.mask.shape and self._confirms(x, leading_axes(x))

    def axes_in(self, x: Value) -> Axes | None:
        """Find the rows and the tokens, each on an axis of its own or both on one."""
        return next((axes for axes in self._candidates(x) if self._confirms(x, axes)), None)

    def are_in(self, x: Value) -> bool:
        """Whether a value has the tokens, even cut, extended or merged with something else."""
        if isinstance(self.length, int):
            return self.axes_in(x) is not None
        return not dims.symbols(self.length).isdisjoint(dims.symbols(*x.shape))

    def _candidates(self, x: Value) -> Iterator[Axes]:
        row, token = Part(Role.ROW, self.batch), Part(Role.TOKEN, self.length)
        for first, second in permutations(range(x.rank), 2):
            if (x.shape[first], x.shape[second]) == self.mask.shape:
                yield axes_of(x.shape, {first: Role.ROW, second: Role.TOKEN})
        for axis, size in enumerate(x.shape):
            if size == self.batch * self.length:
                parts = (token,) if self.batch == 1 else (row, token)
                yield tuple(parts if other == axis else () for other in range(x.rank))

    def _confirms(self, x: Value, axes: Axes) -> bool:
        if not isinstance(self.length, int):
            return True
        paths: list[tuple[tuple[Value, Axes], ...]] = [((x, axes),)]
        seen = {(x, axes)}
        while paths:
            path = paths.pop()
            if (known := self._traced.get(path[-1])) is None:
                steps = [step for step in _steps_back(*path[-1]) if step not in seen]
                seen.update(steps)
                paths += [(*path, step) for step in steps]
            elif known:
                self._traced.update(dict.fromkeys(path, True))
                return True
        self._traced.update(dict.fromkeys(seen, False))
        return False


def leading_axes(x: Value) -> Axes:
    return axes_of(x.shape, {0: Role.ROW, 1: Role.TOKEN})


def _steps_back(x: Value, axes: Axes) -> list[tuple[Value, Axes]]:
    if x.node is None:
        return []
    try:
        return [(y, own) for y, own in zip(x.operands, operand_axes(x.node, axes)) if Role.TOKEN in roles(own)]
    except Blocked:  # what mixes positions still tends to leave its axes where they are
        places = [axis for axis, parts in enumerate(axes) if parts]
        return [(y, axes) for y in x.node.reads() if y.rank == x.rank and all(y.shape[i] == x.shape[i] for i in places)]
