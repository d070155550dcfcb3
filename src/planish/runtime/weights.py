"""Packing an engine's weights into one block of memory, each as its kernel reads it, and unpacking them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from planish import system
from planish.ir.program import Packing, Weight
from planish.ir.types import Array

# Each packing thread holds one plain weight, and memory bandwidth is soon used up.
_MOST_THREADS = 4


def pack_weights(weights: Sequence[Weight], threads: int) -> list[Array]:
    sizes = [math.prod(weight.packing.packed_shape) * weight.packing.dtype.itemsize for weight in weights]
    starts = [0, *itertools.accumulate(size + -size % system.CACHE_LINE for size in sizes)]
    block = system.allocate(starts[-1])
    places = [block[start : start + size] for start, size in zip(starts, sizes)]
    try:
        with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as workers:
            list(workers.map(_pack, weights, places))
    except RuntimeError:  # no thread can be started, for lack of memory or because the interpreter is ending
        list(map(_pack, weights, places))
    return places


def _pack(weight: Weight, place: Array) -> None:
    packing = weight.packing
    source = weight.payload.array.reshape(packing.shape)
    for matrix in packing.mixes:  # each product puts its new axis last, so they come round in order
        source = np.tensordot(source, np.array(matrix, source.dtype), (source.ndim - len(packing.mixes), 1))
    for plain, packed in _parts(packing, source, place):
        packed[...] = plain


def unpack(packing: Packing, place: Array) -> Array:
    """The weight in the packing's own shape and type. Mixes cannot be undone."""
    assert not packing.mixes
    weight = np.empty(packing.shape, packing.dtype)
    for plain, packed in _parts(packing, weight, place):
        plain[...] = packed
    return weight


def _parts(packing: Packing, weight: Array, place: Array) -> Iterator[tuple[Array, Array]]:
    """Views that cover a weight, each with the view of the packed bytes that holds the same elements."""
    weight = weight.transpose(packing.order)
    packed = np.ndarray(packing.packed_shape, packing.dtype, place)
    if not (width := packing.panel_width):
        yield weight, packed
        return
    packed = packed.reshape(*packed.shape[:-1], width, packing.interleave)
    whole, left = divmod(weight.shape[-1], width)
    for turn in range(packing.interleave):
        rows = weight[..., turn :: packing.interleave, :]
        panels = np.moveaxis(packed[..., : rows.shape[-2], :, turn], packing.batch_axes, -2)
        yield rows[..., : whole * width].reshape(*rows.shape[:-1], whole, width), panels[..., :whole, :]
        if left:
            yield rows[..., whole * width :], panels[..., whole, :left]
