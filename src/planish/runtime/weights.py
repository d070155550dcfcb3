"""Packing a weight as its kernel reads it, and unpacking it."""

from collections.abc import Iterator

import numpy as np

from planish.ir.types import Array
from planish.ir.weights import Packing, Weight


def pack(weight: Weight, place: Array) -> None:
    """Write a weight into bytes that are zero."""
    packing = weight.packing
    source = weight.payload.array.reshape(packing.shape)
    for matrix in packing.transforms:  # each product puts its new axis last, so they come round in order
        source = np.tensordot(source, np.array(matrix, source.dtype), (source.ndim - len(packing.transforms), 1))
    for plain, packed in _parts(packing, source, place):
        packed[...] = plain


def unpack(packing: Packing, place: Array) -> Array:
    """Give the weight in the packing's own shape and type. Transforms cannot be undone."""
    assert not packing.transforms
    weight = np.empty(packing.shape, packing.dtype)
    for plain, packed in _parts(packing, weight, place):
        plain[...] = packed
    return weight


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
