"""Packing a weight as its kernel reads it, and unpacking it."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from planish.cache.members import Block, Member
from planish.ir.types import F32, U8, Array
from planish.ir.weights import Packing, Weight
from planish.system.files import drop_pages


def packed(weight: Weight) -> Array:
    """Give a weight as its kernel reads it, once that is put into row-major order."""
    packing, array = weight.packing, weight.payload.array
    source = array.reshape(packing.shape)
    if not (packing.panel_width or packing.transforms) and packing.dtype == array.dtype:
        return source.transpose(packing.order)
    for matrix in packing.transforms:  # each product puts its new axis last, so they come round in order
        source = np.tensordot(source, np.array(matrix, source.dtype), (source.ndim - len(packing.transforms), 1))
    place = np.zeros(packing.packed_bytes, U8)
    for plain, part in _parts(packing, source, place):
        part[...] = plain
    for factors in _factors(packing):
        np.ndarray(packing.packed_shape, packing.dtype, place)[...] *= factors
    drop_pages(array)
    return place


def packed_in_memory(weights: Sequence[Weight]) -> list[Array]:
    members = {str(number): Member(x.packing.packed_bytes, partial(packed, x)) for number, x in enumerate(weights)}
    return list(Block(members).in_memory().values())


def unpack(packing: Packing, place: Array) -> Array:
    """Give the weight in the packing's own shape and type. Transforms cannot be undone."""
    assert not packing.transforms
    weight = np.empty(packing.shape, packing.dtype)
    for factors in reversed(list(_factors(packing))):
        place = np.ndarray(packing.packed_shape, packing.dtype, place) / factors
    for plain, part in _parts(packing, weight, place):
        plain[...] = part
    return weight


def _factors(packing: Packing) -> Iterator[Array]:
    """The depths' and the columns', shaped to broadcast over the panels."""
    if packing.factors:
        (panels, *depth, width), (depths, columns) = (
            packing.packed_shape,
            (np.frombuffer(x, F32) for x in packing.factors),
        )
        yield depths.reshape(*depth, 1)
        yield np.pad(columns, (0, -len(columns) % width), constant_values=1).reshape(panels, *[1] * len(depth), width)


def _parts(packing: Packing, weight: Array, place: Array) -> Iterator[tuple[Array, Array]]:
    """Cover a weight with views, each with the view of the packed bytes that holds the same elements."""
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
