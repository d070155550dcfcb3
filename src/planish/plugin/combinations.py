"""The form in which plugins offer their types, layouts and tactics."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

import ml_dtypes
import numpy as np

from planish.errors import PluginError
from planish.ir.types import BF16, BOOL, F16, F32, FLOATS, I8, I32, I64, U8, DType, TensorType
from planish.ir.variants import Layout, Variant


class DataType(StrEnum):
    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"
    FP8 = "FP8"
    INT8 = "INT8"
    UINT8 = "UINT8"
    INT32 = "INT32"
    INT64 = "INT64"
    BOOL = "BOOL"


FP8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
DTYPE_OF: dict[DataType, DType] = dict(zip(DataType, (F32, F16, BF16, FP8, I8, U8, I32, I64, BOOL), strict=True))

Name = TypeVar("Name", DataType, Layout)


class CombinationError(PluginError, ValueError):
    """TensorRT raises ValueError here, so code that is written for it catches that."""


@dataclass(frozen=True)
class Combination:
    """Inputs come first, and then outputs."""

    types: tuple[DataType, ...]
    layouts: tuple[Layout, ...]
    tactics: tuple[int, ...]


class AutoTuneCombination:
    """Rows of types and layouts, with the tactics that each row has.

    A string has an item for each input and then each output, as in "FP32|FP16, FP32|FP16, FP32*FP16". Items with `|`
    move in step, items with `*` vary independently, and a plain item is fixed. One layout item serves all positions.
    """

    def __init__(
        self, io_types: str | None = None, layouts: str | None = None, tactics: Iterable[int] | None = None
    ) -> None:
        self._types = dict(enumerate(_items(io_types, DataType))) if io_types is not None else {}
        self._layouts = dict(enumerate(_items(layouts, Layout))) if layouts is not None else {}
        self._tactics: tuple[int, ...] = (0,)
        if self._types and len(self._layouts) not in (0, 1, len(self._types)):
            raise CombinationError(
                f"{layouts!r} has {len(self._layouts)} items, but {io_types!r} has {len(self._types)}.",
                hint="Give a layout for each type, or one for all.",
            )
        if len(self._layouts) == 1 and self._types:
            self._layouts = dict.fromkeys(self._types, self._layouts[0])
        _check_in_step(self._types.values())
        _check_in_step(self._layouts.values())
        if tactics is not None:
            self.tactics(tactics)

    def pos(self, pos: int | Iterable[int], io_types: str, layouts: str = "LINEAR") -> "AutoTuneCombination":
        """Give one item of types and one of layouts to a position, or to each of several."""
        positions = list(pos) if isinstance(pos, Iterable) else [pos]
        type_item, layout_item = _one_item(io_types, DataType), _one_item(layouts, Layout)
        for number, position in enumerate(positions):
            if not _is_whole(position) or position < 0:
                raise CombinationError(f"a position is a whole number from 0 on, not {position!r}.")
            if position in self._types or position in self._layouts or position in positions[:number]:
                raise CombinationError(f"position {position} has been set before.")
        _check_in_step([*self._types.values(), type_item])
        _check_in_step([*self._layouts.values(), layout_item])
        for position in map(int, positions):
            self._types[position], self._layouts[position] = type_item, layout_item
        return self

    def tactics(self, tactics: Iterable[int]) -> "AutoTuneCombination":
        """Positive integers. Without any, there is only tactic 0."""
        if not isinstance(tactics, Iterable):
            raise CombinationError(f"tactics are a list of positive integers, not {tactics!r}.")
        listed = list(tactics)
        if strays := [tactic for tactic in listed if not _is_whole(tactic) or tactic <= 0]:
            raise CombinationError(f"a tactic is a positive integer, not {strays[0]!r}.")
        self._tactics = tuple(dict.fromkeys(map(int, listed))) or (0,)
        return self

    @property
    def combinations(self) -> list[Combination]:
        """Each row of types with each row of layouts. A row is empty where nothing was said: see `variants_of`."""
        return self._rows_for(1)

    def _rows_for(self, tensors: int) -> list[Combination]:
        """A lone layout item without types serves that many tensors."""
        layouts = self._layouts
        if not self._types and len(layouts) == 1:
            layouts = dict.fromkeys(range(tensors), layouts[0])
        count = max([*self._types, *layouts], default=-1) + 1
        if self._types and (unset := [position for position in range(count) if position not in self._types]):
            raise CombinationError(f"position {unset[0]} is never set.", hint="Give it its types with .pos().")
        linear = _Item("LINEAR", (Layout.LINEAR,), False)
        type_rows = _rows([self._types[position] for position in sorted(self._types)])
        layout_rows = _rows([layouts.get(position, linear) for position in range(count)])
        return [Combination(*rows, self._tactics) for rows in itertools.product(type_rows, layout_rows)]


@dataclass(frozen=True)
class _Item:
    text: str
    choices: tuple[DataType | Layout, ...]
    in_step: bool


def _is_whole(number: object) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)


def _items(text: str, kind: type[Name]) -> list[_Item]:
    what = "type" if kind is DataType else "layout"
    if not isinstance(text, str):
        raise CombinationError(f'{what}s are given as a string, such as "{next(iter(kind))}", not as {text!r}.')
    items = []
    for number, item in enumerate(part.strip() for part in text.split(",")):
        place = f"item {number} of {text!r}, {item!r},"
        if "|" in item and "*" in item:
            raise CombinationError(f"{place} holds both | and *.", hint="Write two combinations instead.")
        names = [name.strip() for name in item.replace("*", "|").split("|")]
        if unknown := [name for name in names if name not in kind.__members__]:
            problem = f"names no {what}: {unknown[0]!r}" if unknown[0] else f"lacks a {what}"
            raise CombinationError(f"{place} {problem}.", hint=f"The {what}s are: {', '.join(kind)}.")
        items.append(_Item(item, tuple(map(kind, names)), "|" in item))
    return items


def _one_item(text: str, kind: type[Name]) -> _Item:
    item, *others = _items(text, kind)
    if others:
        raise CombinationError(f"{text!r} has {len(others) + 1} items, but a position takes one.")
    return item


def _check_in_step(items: Iterable[_Item]) -> None:
    stepping = [item for item in items if item.in_step]
    if odd := [item for item in stepping if len(item.choices) != len(stepping[0].choices)]:
        raise CombinationError(
            f"{odd[0].text!r} has {len(odd[0].choices)} alternatives, "
            f"but it moves in step with {stepping[0].text!r}, which has {len(stepping[0].choices)}."
        )


def _rows(items: Sequence[_Item]) -> list[tuple]:  # type: ignore[type-arg]
    steps = max((len(item.choices) for item in items if item.in_step), default=1)
    columns = (
        [item.choices[step : step + 1] if item.in_step else item.choices for item in items] for step in range(steps)
    )
    return list(dict.fromkeys(row for choices in columns for row in itertools.product(*choices)))


def variants_of(
    offers: Iterable[AutoTuneCombination], tensors: Sequence[TensorType], aliases: Sequence[tuple[int, int]] = ()
) -> tuple[Variant, ...]:
    """The rows that fit a node's inputs and outputs, each with the tactics that any offer has for it.

    An offer without types keeps the tensors' own. `aliases` are pairs of positions that share their memory.
    Raises PluginError, with the reasons, if no row is left.
    """
    tactics: dict[tuple[tuple[DType, ...], tuple[Layout, ...]], list[int]] = {}
    reasons = []
    for row in (row for offer in offers for row in offer._rows_for(len(tensors))):
        types = tuple(DTYPE_OF[name] for name in row.types) or tuple(tensor.dtype for tensor in tensors)
        layouts = row.layouts or (Layout.LINEAR,) * len(tensors)
        if len(types) != len(tensors) or len(layouts) != len(tensors):
            raise CombinationError(
                f"a row has {len(row.types or row.layouts)} items ({', '.join(row.types or row.layouts)}), "
                f"but there are {len(tensors)} inputs and outputs."
            )
        if misfits := list(filter(None, map(_misfit, itertools.count(), tensors, types, layouts))):
            reasons.append(misfits[0])
        elif apart := [(a, b) for a, b in aliases if (types[a], layouts[a]) != (types[b], layouts[b])]:
            reasons.append(f"position {apart[0][1]} is aliased to {apart[0][0]}, so they need one type and layout")
        else:
            tactics.setdefault((types, layouts), []).extend(row.tactics)
    if not tactics:
        raise PluginError(f"no combination fits: {'; '.join(dict.fromkeys(reasons)) or 'none is offered'}.")
    return tuple(Variant(*form, tactic) for form, listed in tactics.items() for tactic in dict.fromkeys(listed))


def _misfit(position: int, tensor: TensorType, dtype: DType, layout: Layout) -> str:
    if tensor.rank < layout.least_rank:
        return f"{layout} needs {layout.least_rank} axes or more, but position {position} is {tensor}"
    if dtype != tensor.dtype and not (dtype in FLOATS and tensor.dtype in FLOATS):
        reason = "no device converts to it" if dtype == FP8 and tensor.dtype in FLOATS else "only floats are converted"
        return f"position {position} is {tensor.dtype.name} and not {dtype.name}, and {reason}"
    return ""
