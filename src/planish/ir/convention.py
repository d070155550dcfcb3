"""How the inputs and outputs that users see map onto a graph's tensors, where some of them are not plain tensors.

Tensors that are *packed* travel as two: all their elements in one vector, and a table with a row for each.
A row holds the piece's start in the vector, its number of elements, its rank, and its sizes followed by zeros.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from planish.ir import dims, records
from planish.ir.dims import Dim, Symbol
from planish.ir.payload import Payload
from planish.ir.types import DType, TensorType

ROW_HEAD, ROW_WIDTH = 3, 16
MOST_AXES = ROW_WIDTH - ROW_HEAD

Kind: TypeAlias = Literal["tensor", "sequence"]
Path: TypeAlias = tuple[str | int, ...]  # a parameter's name, and then a key for each container on the way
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
class Leaf:
    """The place of an input or output among a call's arguments or results."""

    name: str
    number: bool = False  # a Python number there, and a tensor without axes in the graph


@records.stored
@dataclass(frozen=True)
class Nest:
    """A container of arguments or results."""

    kind: Literal["tuple", "list", "dict"]
    items: tuple[Tree, ...]
    keys: tuple[str | int, ...] = ()  # of a dict, or the fields of a named tuple
    # The class that it had, as "module:name", and what PyTorch's pytrees need to make one, as JSON. Only a label:
    # nothing is imported for it, and where the program has no such container class, `kind` serves.
    origin: str = ""
    context: str = "null"
    is_ordered: bool = False  # whether the order of a dict's keys matters to the source
    spare: tuple[str | int, ...] = ()  # keys that the source adds to a dict, and never reads


# What is neither is a constant that the model was specialised for.
Tree: TypeAlias = Leaf | Nest | bool | int | float | str | None


@records.stored
@dataclass(frozen=True)
class MemoryLayout:
    """How an input must lie in memory, where the source looks at that. What is None does not matter."""

    input: str
    order: tuple[int, ...] | None  # of its axes from the outermost to the innermost, without gaps
    offset: int | None  # from the start of its storage


@records.stored
@dataclass(frozen=True)
class Signature:
    """How the source was called."""

    parameters: tuple[tuple[str, Tree], ...]
    positional: int  # how many of them, from the first on, may be given without their names
    defaulted: tuple[str, ...]  # the constants that may be left out
    result: Tree
    writes: tuple[tuple[str, str], ...] = ()  # each input that the source changes in place, and its new value's output
    from_torch: bool = False  # decides what kind of arrays a call without any gives
    ordered: tuple[str, ...] = ()  # the keywords whose order matters to the source
    layouts: tuple[MemoryLayout, ...] = ()
    # What the source takes out of the containers among its arguments, and what it puts into them.
    removes: tuple[Path, ...] = ()
    assigns: tuple[tuple[Path, Tree], ...] = ()


@records.stored
@dataclass(frozen=True)
class State:
    """An input that the engine feeds itself: first with `initial`, and then with what `output` was in the last run."""

    input: str
    output: str
    initial: Payload


@records.stored
@dataclass(frozen=True)
class Convention:
    inputs: tuple[Parcel, ...]
    outputs: tuple[Parcel, ...]
    unpadding: Unpadding | None = None
    signature: Signature | None = None
    state: tuple[State, ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether the parcels are the graph's very tensors."""
        return not self.unpadding and all(parcel.is_plain for parcel in self.inputs + self.outputs)


def default_signature(inputs: Sequence[Parcel], outputs: Sequence[Parcel]) -> Signature:
    """The inputs in order or by name, and one output or a tuple."""
    results = tuple(Leaf(parcel.name) for parcel in outputs)
    parameters = tuple((parcel.name, Leaf(parcel.name)) for parcel in inputs)
    return Signature(parameters, len(inputs), (), results[0] if len(results) == 1 else Nest("tuple", results))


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
