"""How the inputs and outputs that users see map onto a graph's tensors, where some of them are not plain tensors.

Tensors that are *packed* travel as two: all their elements in one vector, and a table with a row for each.
A row holds the piece's start in the vector, its number of elements, its rank, and its sizes followed by zeros.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from planish.ir import dims, records
from planish.ir.dims import Dim, Symbol
from planish.ir.types import DType, TensorType

ROW_HEAD, ROW_WIDTH = 3, 16
MOST_AXES = ROW_WIDTH - ROW_HEAD

Kind: TypeAlias = Literal["tensor", "sequence"]
T = TypeVar("T")


@records.stored
@dataclass(frozen=True)
class Parcel:
    """One input or output. Its tensors are a flag if it is optional, and then its pieces, one by one or packed.

    A tensor is one piece, or none if it is absent.
    """

    name: str
    kind: Kind
    optional: bool
    dtype: DType
    shape: tuple[int | str, ...] | None  # of each piece, if they have one rank; only the fixed sizes are binding
    pieces: int | None  # None if they are packed

    @property
    def is_plain(self) -> bool:
        return (self.kind, self.optional, self.pieces) == ("tensor", False, 1)


@records.stored
@dataclass(frozen=True)
class Unpadding:
    """Of a graph that was built with a padding mask.

    If it takes a Ragged batch `at_once`, it has further tensors after those of its parcels. One is an input without
    elements, of the shape (1, 0) to ask for packed outputs or (0, 0) for padded ones. The others are outputs: flags for
    the positions that are packed, and then the packed rows of each of `outputs`.
    """

    mask: str
    inputs: tuple[str, ...]  # the others that begin with the mask's two axes
    outputs: tuple[str, ...]
    at_once: bool


@records.stored
@dataclass(frozen=True)
class Convention:
    inputs: tuple[Parcel, ...]
    outputs: tuple[Parcel, ...]
    unpadding: Unpadding | None = None


def plain_parcels(ports: Iterable[tuple[str, TensorType]]) -> tuple[Parcel, ...]:
    return tuple(Parcel(name, "tensor", False, type.dtype, tuple(map(shown, type.shape)), 1) for name, type in ports)


def shares(parcels: Sequence[Parcel], tensors: Sequence[T]) -> Iterator[tuple[Parcel, Sequence[T]]]:
    """Each parcel with those of the graph's tensors that are its own."""
    end = 0
    for parcel in parcels:
        start, end = end, end + parcel.optional + (2 if parcel.pieces is None else parcel.pieces)
        yield parcel, tensors[start:end]


def owners(convention: Convention | None, input_names: Sequence[str]) -> dict[str, str]:
    """The user's name for each input of the graph that is only part of what the user gives."""
    parts = shares(convention.inputs, input_names) if convention else ()
    return {name: parcel.name for parcel, names in parts for name in names if not parcel.is_plain}


def table_row(start: Dim, shape: Sequence[Dim]) -> list[Dim]:
    return [start, dims.product(shape), len(shape), *shape, *[0] * (MOST_AXES - len(shape))]


def shown(dim: Dim) -> int | str:
    atom = dims.as_atom(dim)
    return dim if isinstance(dim, int) else atom.name if isinstance(atom, Symbol) else str(dim)
