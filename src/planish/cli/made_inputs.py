"""Inputs for timing an engine when the user gives none."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from planish.errors import InputError
from planish.frontends.input_shapes import DimsOption, ShapesOption
from planish.ir.dims import Dim, Symbol, as_atom
from planish.ir.types import BOOL, FLOATS, Array, DType
from planish.runtime.engine_file import EngineFile

_CHANNELS, _PICTURE_SIDE, _TEXT_LENGTH = 3, 224, 128


def make_feed(engine: Path, shapes: ShapesOption, dims: DimsOption) -> dict[str, Array]:
    """A size is the first of these: what `shapes` says, what `dims` says, the engine's usual one, a common one."""
    graph, usual = EngineFile.open(engine).graph()
    types = {name: value.type for name, value in zip(graph.input_names, graph.inputs)}
    if graph.convention:
        types = {parcel.name: types[parcel.name] for parcel in graph.convention.inputs}
    symbols = {dim: atom for type in types.values() for dim in type.shape if isinstance(atom := as_atom(dim), Symbol)}
    _expect_known("--shapes", shapes, "inputs", types)
    _expect_known("--dims", dims, "named dimensions", {symbol.name: dim for dim, symbol in symbols.items()})

    sizes: dict[Dim, int] = {dim: usual[symbol] for dim, symbol in symbols.items() if symbol in usual}
    sizes |= {dim: dims[symbol.name][1] for dim, symbol in symbols.items() if symbol.name in dims}
    for name, shape in shapes.items():
        if len(shape) != types[name].rank:
            raise InputError(f"--shapes gives {name!r} {len(shape)} axes, but it is {types[name]}.")
        sizes |= {dim: size for dim, size in zip(types[name].shape, shape) if isinstance(size, int)}

    def size_of(name: str, axis: int, dim: Dim) -> int:
        # A size that was asked for is kept even if it cannot fit, so that the engine says why.
        if name in shapes and isinstance(asked := shapes[name][axis], int):
            return asked
        if isinstance(dim, int):
            return dim
        common = _common_size(axis, types[name].rank)
        return sizes.setdefault(dim, int(min(max(common, symbols[dim].low), symbols[dim].high)))

    random = np.random.default_rng(0)
    return {
        name: _values(name, type.dtype, [size_of(name, axis, dim) for axis, dim in enumerate(type.shape)], random)
        for name, type in types.items()
    }


def _expect_known(option: str, given: Mapping[str, object], what: str, known: Mapping[str, object]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"{option} mentions {unknown}, but the engine's {what} are {list(known)}.")


def _common_size(axis: int, rank: int) -> int:
    if axis == 0:
        return 1
    if rank == 4:
        return _CHANNELS if axis == 1 else _PICTURE_SIDE
    return _TEXT_LENGTH if rank < 4 else _CHANNELS if axis == 1 else 16


def _values(name: str, dtype: DType, shape: list[int], random: np.random.Generator) -> Array:
    """Masks hide nothing, lengths and counts are 1, ids fit any table of two rows, and floats have a logarithm."""
    if dtype == BOOL or "mask" in name.lower() or (dtype not in FLOATS and len(shape) < 2):
        return np.ones(shape, dtype)
    return np.asarray(random.uniform(0.01, 1, shape) if dtype in FLOATS else random.integers(0, 2, shape)).astype(dtype)
