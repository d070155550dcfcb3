"""Memory in the public kernel language. An index is checked when the kernel runs, unless it is known to be valid."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from planish.backends.cpu.halves import convert, widen
from planish.backends.cpu.kernels.registry import working_dtype
from planish.backends.cpu.language import Int, Lanes, Pointer, Val, dot, larger, select
from planish.errors import PluginError
from planish.ir import dims
from planish.ir.dims import Dim, Shape
from planish.ir.tensors import IndexFault, dense_strides
from planish.ir.types import I64, DType
from planish.ir.variants import Layout
from planish.ops.variants import form_shape
from planish.plugin.kernel_values import (
    Facts,
    Number,
    Trace,
    Value,
    as_index,
    assigned,
    code_of,
    converted,
    dim_of,
    kind_of,
    lanes_of,
    plain,
)
from planish.plugin.tensors import logical_order


@dataclass(frozen=True)
class Memory:
    trace: Trace
    start: Pointer
    fault: IndexFault
    output: int | None = None  # its number
    is_scratch: bool = False


class KernelTensor:
    """`x[i, j]` reads or writes a number, or a vector if an index is one. 16-bit floats are read as float32.

    It takes an index for each axis of `shape`, unless the format cuts the channels into blocks: then
    [..., block, H, W, channel].
    """

    def __init__(self, memory: Memory, shape: Shape, layout: Layout = Layout.LINEAR) -> None:
        self._memory, self._trace, self._shape, self._layout = memory, memory.trace, shape, layout
        self._stored = form_shape(shape, layout)
        order, strides = logical_order(len(shape), layout), dense_strides(self._stored)
        self._sizes = self._stored if order is None else shape
        self._strides = strides if order is None else tuple(strides[axis] for axis in order)

    @property
    def shape(self) -> tuple[Any, ...]:
        """A size is an int if it is fixed. One that depends on data is at its upper bound."""
        return tuple(map(self._trace.size, self._shape))

    @property
    def dtype(self) -> DType:
        return self._memory.start.dtype

    @property
    def format(self) -> str:
        """The layout's name."""
        return self._layout

    @property
    def ndim(self) -> int:
        return len(self._shape)

    def numel(self) -> Any:
        return self._trace.size(dims.product(self._shape))

    def reshape(self, *sizes: Value | int) -> KernelTensor:
        """Its memory, in the order in which it lies and with any padding, as other axes. One size may be -1."""
        given = [dim_of(self._trace.integer(size, "a size")) for size in sizes]
        known, total = [size for size in given if size is not None and size != -1], dims.product(self._stored)
        rest = dims.exact_quotient(total, dims.product(known)) if total != 0 else 0
        shape = tuple(size for size in (rest if size == -1 else size for size in given) if size is not None)
        negative = any(isinstance(size, int) and size < 0 for size in shape)
        if len(shape) < len(given) or negative or dims.product(shape) != total:
            shown = ", ".join("?" if size is None else str(size) for size in given)
            raise PluginError(f"{self} cannot be reshaped to [{shown}] at every size that it may have.")
        return KernelTensor(self._memory, shape)

    def __getitem__(self, index: Any) -> Value:
        lanes, place, where = self._locate(index)
        val = place.gather(where) if isinstance(where, Val) else place[where]
        return Value(self._trace, widen(val), Facts(lanes))

    def __setitem__(self, index: Any, number: Number) -> None:
        memory, trace = self._memory, self._trace
        if memory.output is not None:
            trace.written.add(memory.output)
            trace.writes_serially |= trace.parallel_block not in trace.blocks
        elif not memory.is_scratch:
            raise PluginError("an input is written to, but inputs are read-only.")
        lanes, place, where = self._locate(index)
        val = convert(assigned(trace, number, working_dtype(self.dtype), lanes), self.dtype)
        if isinstance(where, Val):
            assert lanes
            place.scatter(where, val, lanes)
        else:
            place[where] = val

    def __iter__(self) -> None:
        raise PluginError("a tensor of a kernel cannot be iterated over.", hint="Index it in a k.loop.")

    def _locate(self, index: Any) -> tuple[Lanes | None, Pointer, Lanes | Val | int]:
        """The access is at an address, in lanes from there on, or at an offset from there for each lane."""
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != len(self._sizes):
            raise PluginError(f"{self} takes {len(self._sizes)} indices, not {len(indices)}.")
        code = self._trace.code
        checked = list(map(self._checked, indices, self._sizes))
        self._trace.accesses += self._trace.rounds
        lanes, strides = lanes_of(*checked), code.dims(self._strides)
        moving = [axis for axis, i in enumerate(checked) if lanes_of(i)]
        if lanes and len(moving) == 1 and self._strides[moving[0]] == 1:
            vector = checked[moving[0]]
            if isinstance(vector, Value) and (first := vector.facts.first) is not None:
                checked[moving[0]] = first
                return lanes, self._memory.start + dot(list(map(code_of, checked)), strides), replace(lanes, start=0)
        offset = dot(list(map(code_of, checked)), strides)
        if lanes is None:
            return None, self._memory.start + offset, 0
        return lanes, self._memory.start, lanes.where(code.value(offset, I64, lanes.width), 0)

    def _checked(self, index: Any, size: Dim) -> Value | int:
        if isinstance(index, slice | type(...)) or kind_of(index := plain(index)) not in "iu":
            raise PluginError(f"an index is an integer or a vector of them, not {index!r}.")
        number = as_index(index) if isinstance(index, Value) else self._trace.size(size + index if index < 0 else index)
        if (dim := dim_of(number)) is not None:
            margin = dims.both(dim, size - 1 - dim)
            if dims.provably(margin):
                return number
            if isinstance(index, int) and isinstance(size, int) and size:
                raise PluginError(f"index {index} is outside an axis of size {size}, in {self}.")
        elif isinstance(number, Value) and number.facts.below is not None and dims.provably(size - number.facts.below):
            return number
        self._emit_check(number, size)
        return number

    def _emit_check(self, index: Value | int, size: Dim) -> None:
        code, lanes = self._trace.code, lanes_of(index)
        if lanes and isinstance(index, Value) and index.facts.first is not None:
            first = code.value(code_of(index.facts.first))
            count: Int = lanes.width if lanes.count is None else lanes.count
            fails = (first < 0) | (first > code.dim(size) - count)
            culprit = select(first < 0, first, first + (count - 1))
        else:
            val = converted(self._trace, index, I64)
            outside = (val < 0) | (val >= code.dim(size))
            outside = lanes.where(outside, False) if lanes else outside
            fails, culprit = outside.fold(lambda a, b: a | b), select(outside, val, -(2**63))
        with code.when(fails):
            code.report(replace(self._memory.fault, size=size), culprit.fold(larger))
            code.finish()

    def __repr__(self) -> str:
        return f"the tensor {self.dtype.name}[{', '.join(map(str, self._shape))}] in {self._layout}"
