"""Sequences and optionals as a graph's inputs and outputs."""

from collections.abc import Sequence

from planish.errors import UnsupportedError
from planish.frontends.onnx.flattening import Item, Structure
from planish.ir.convention import MOST_AXES, ROW_WIDTH, Kind, Parcel, shown
from planish.ir.dims import Dim
from planish.ir.graph import Graph, Value, builder
from planish.ir.types import BOOL, I64, DType, TensorType


def plain_parcel(name: str, tensor: Value) -> Parcel:
    return Parcel(name, "tensor", False, tensor.dtype, tuple(map(shown, tensor.shape)), 1)


def add_packed_input(
    graph: Graph, name: str, kind: Kind, optional: bool, dtype: DType, shape: Sequence[Dim] | None
) -> tuple[Parcel, Item]:
    """A named size ties nothing together here: it may differ from piece to piece."""
    if shape and len(shape) > MOST_AXES:
        raise UnsupportedError(f"the tensors of input {name!r} have {len(shape)} axes, and {MOST_AXES} is the most")
    patterns = None if shape is None else (tuple(size if isinstance(size, int) else None for size in shape),)
    types = [
        *[TensorType(BOOL, ())] * optional,
        TensorType(dtype, (builder().fresh_symbol().dim,)),
        TensorType(I64, (builder().fresh_symbol().dim, ROW_WIDTH)),
    ]
    tensors = [graph.add_input(_part_name(name, index), type) for index, type in enumerate(types)]
    parcel = Parcel(name, kind, optional, dtype, None if shape is None else tuple(map(shown, shape)), None)
    return parcel, Structure(kind, optional, dtype, None, patterns).rebuild(iter(tensors))


def add_output(graph: Graph, name: str, item: Item) -> Parcel:
    if isinstance(item, Value):
        graph.add_output(name, item)
        return plain_parcel(name, item)
    structure = Structure.of(item)
    for index, tensor in enumerate(structure.flatten(item)):
        graph.add_output(_part_name(name, index), tensor)
    shape = None
    if structure.patterns and len(structure.patterns) == 1:
        shape = tuple("?" if size is None else shown(size) for size in structure.patterns[0])
    pieces = None if structure.ranks is None else len(structure.ranks)
    return Parcel(name, structure.kind, structure.optional, structure.dtype, shape, pieces)


def _part_name(name: str, index: int) -> str:
    """Only dumps show it. Tensors find their parcels by position."""
    return f"{name} (part {index})"
