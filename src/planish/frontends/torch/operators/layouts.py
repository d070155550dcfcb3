"""Operators that look at how PyTorch lays a tensor out in memory. They follow the layout that it had when traced."""

import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from planish.errors import UnsupportedError
from planish.frontends.shared.basics import position_in
from planish.frontends.torch.operators.common import Dims, filled, untransposed
from planish.frontends.torch.operators.slicing import extent
from planish.frontends.torch.registry import Site, aten
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import I64
from planish.ops import Scatter
from planish.ops.build import concat, gather, iota, known, reshape, sliced, transpose
from planish.ops.checks import require

NEEDS_STRIDES = "aten::as_strided", "aten::resize", "aten::sym_stride", "aten::sym_storage", "aten::sym_is_contiguous"


def dense_order(traced: Any) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, if the elements lie without gaps or overlaps."""
    order = [axis for axis, size in enumerate(traced.shape) if statically_known_true(size == 1)]
    step = 1
    while rest := [axis for axis in range(traced.dim()) if axis not in order]:
        axis = next((axis for axis in reversed(rest) if statically_known_true(traced.stride(axis) == step)), None)
        if axis is None:
            return list(range(traced.dim())) if statically_known_true(traced.numel() == 0) else None
        order.insert(0, axis)
        step *= traced.shape[axis]
    return order


def base_of(node: Any) -> Any:
    """The node whose memory this one is a view of, or itself."""
    maker = node.args[0] if node.target is operator.getitem else node
    is_view = getattr(maker.target, "is_view", False) or maker.target is torch.ops.aten._unsafe_view.default
    return base_of(maker.args[0]) if is_view else node


def storage(node: Any, site: Site) -> tuple[Value, list[int], Dim]:
    """The tensor's elements as they lie in memory, the order of its axes there, and where they begin."""
    x, traced = site.look_up(node), node.meta["val"]
    if (order := dense_order(traced)) is None:
        raise UnsupportedError("it reads the memory of a tensor whose elements have gaps or overlap")
    return reshape(transpose(x, order), [x.type.size]), order, site.size_of(traced.storage_offset())


def from_storage(elements: Value, shape: Dims, order: list[int]) -> Value:
    """Undoes `storage`."""
    return untransposed(reshape(elements, (shape[axis] for axis in order)), order)


def places_in(shape: Dims, strides: Dims, start: Dim, length: Dim) -> Value:
    """Where each element of a view lies among so many."""
    last = start + dims.total((size - 1) * stride for size, stride in zip(shape, strides))
    inside = dims.either(dims.both(start, length - 1 - last), -dims.product(shape))
    message = "a view of {} with strides {} leaves its tensor's {} elements"
    if known(dims.negation(inside)):  # it may still lie in a storage of which an input is only a part
        raise UnsupportedError(message.format(tuple(shape), tuple(strides), length))
    require(inside, message, tuple(shape), tuple(strides), length)
    steps = (iota(size, len(shape) - 1 - axis) * stride for axis, (size, stride) in enumerate(zip(shape, strides)))
    return sum(steps, filled((), start, I64))


def _start(offset: Dim | None, site: Site) -> Dim:
    return site.size_of(site.node.args[0].meta["val"].storage_offset()) if offset is None else offset


@aten("as_strided as_strided_copy")
def as_strided(x: Value, shape: Dims, strides: Dims, offset: Dim | None, *, site: Site) -> Value:
    elements, _, first = storage(base_of(site.node.args[0]), site)
    if elements.dtype != x.dtype:
        raise UnsupportedError("it reads the memory of a tensor of another type")
    return gather(elements, 0, places_in(shape, strides, _start(offset, site) - first, elements.shape[0]), clamps=True)


@aten("as_strided_scatter")
def as_strided_scatter(x: Value, source: Value, shape: Dims, strides: Dims, offset: Dim | None, *, site: Site) -> Value:
    elements, order, first = storage(site.node.args[0], site)
    places = places_in(shape, strides, _start(offset, site) - first, elements.shape[0])
    return from_storage(Scatter(0)(elements, source, places), x.shape, order)


@aten("resize")
def resize(x: Value, shape: Dims, *, memory_format: Any, site: Site) -> Value:
    if memory_format not in (None, torch.contiguous_format):
        raise UnsupportedError("only a resize to the contiguous layout is supported")
    elements, count = storage(site.node.args[0], site)[0], dims.product(shape)
    return reshape(sliced(concat([elements, filled([count], 0, x.dtype)], 0), 0, 0, count), shape)


@aten("sym_stride.int")
def stride(_: Value, axis: int, *, site: Site) -> Dim:
    return site.size_of(site.node.args[0].meta["val"].stride(axis))


@aten("sym_storage_offset")
def storage_offset(_: Value, *, site: Site) -> Dim:
    return _offset_of(site.node.args[0], site)


def _offset_of(node: Any, site: Site) -> Dim:
    """Where a slice begins at a position from data, PyTorch has only a new symbol for its offset."""
    if node.target not in (torch.ops.aten.select.int, torch.ops.aten.slice.Tensor):
        return site.size_of(node.meta["val"].storage_offset())
    x, axis, start = site.look_up((*node.args, 0, 0)[:3])
    length, selects = x.shape[axis], node.target is torch.ops.aten.select.int
    first = position_in(start, length) if selects else dims.minimum(extent(length, start, None, 1)[0], length)
    return _offset_of(node.args[0], site) + first * site.size_of(node.args[0].meta["val"].stride(axis))
