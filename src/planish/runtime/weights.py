"""Packing an engine's weights into one block of memory, each as its kernel reads it."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from planish.ir.program import Weight
from planish.ir.types import Array
from planish.runtime import system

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
    source = source.transpose(packing.order)
    packed = place.view(packing.dtype).reshape(packing.packed_shape)
    if not (width := packing.panel_width):
        packed[...] = source
        return
    packed = packed.reshape(*packed.shape[:-1], width, packing.interleave)
    for turn in range(packing.interleave):
        rows = source[..., turn :: packing.interleave, :]
        _fill_panels(np.moveaxis(packed[..., : rows.shape[-2], :, turn], packing.batch_axes, -2), rows)


def _fill_panels(panels: Array, source: Array) -> None:
    width = panels.shape[-1]
    whole, left = divmod(source.shape[-1], width)
    panels[..., :whole, :] = source[..., : whole * width].reshape(*source.shape[:-1], whole, width)
    if left:
        panels[..., whole, :left] = source[..., whole * width :]
