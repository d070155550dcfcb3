"""The public kernel language: a small face on the one that the built-in kernels are written in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import planish.backends.cpu.kernels.plugin  # noqa: F401  (lets the back end choose what is generated here)
from planish.backends.cpu import language
from planish.backends.cpu.elementwise import apply
from planish.backends.cpu.halves import convert, widen
from planish.backends.cpu.kernels.registry import working_dtype
from planish.backends.cpu.language import Lanes, Val, ceil_div, larger, select
from planish.errors import PluginError
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.tensors import IndexFault, Tensor
from planish.ir.types import BOOL, F32, ORDERED, DType
from planish.ops.plugins import NativePluginCall
from planish.ops.reductions import identity
from planish.plugin.descriptors import dtype_of
from planish.plugin.kernel_tensors import KernelTensor, Memory
from planish.plugin.kernel_values import (
    Accumulator,
    Facts,
    Number,
    Trace,
    Value,
    Variable,
    binary,
    code_of,
    common_type,
    compute,
    converted,
    dim_of,
    kind_of,
    lanes_of,
    plain,
)
from planish.plugin.signatures import Hook

# These only decide how finely the work is shared out.
_CYCLES_PER_ACCESS = 4
_GUESSED_ROUNDS = 32

_COMBINERS: dict[str, Any] = {"sum": "add", "max": "max", "min": "min"}


def _function(name: str) -> Callable[[Kernel, Number], Value]:
    return lambda self, x: compute(self._trace, partial(apply, name), x, takes="f")


class _Loop(Iterable[Any]):
    """Each `for` over it generates a loop of its own, so it can be kept and used again, as a range can."""

    def __init__(self, rounds: Callable[[], Iterator[Any]]) -> None:
        self._rounds = rounds

    def __iter__(self) -> Iterator[Any]:
        return self._rounds()


def _computable(given: Any) -> DType:
    if (dtype := dtype_of(given)) not in ORDERED:
        raise PluginError(f"a kernel cannot compute with {dtype}.")
    return dtype


class Kernel:
    """Generates the code of an @aot_impl, whose function runs while the engine is built.

    Plain Python decides what is generated, so `range` unrolls and `if` picks. The loops and branches that come from
    here exist in the machine code. Their Python bodies may run a few times, and must not `break` or `return`.
    """

    def __init__(self, trace: Trace, fault: IndexFault) -> None:
        self._trace, self._code, self._fault = trace, trace.code, fault
        self._width = trace.code.target.lanes(F32)
        self._rehearsing = False
        self._items: Dim = 1
        self._share = trace.code.variable(0), trace.code.variable(0)  # the items that this call of the kernel takes

    def parallel(self, *sizes: Value | int, vectors: bool = False) -> Iterable[Any]:
        """Each index of these sizes, in any order, on all threads. With `vectors`, the last index is a vector.

        A kernel has at most one, and then writes its outputs only inside it. Without one, it runs on one thread.
        """
        return _Loop(partial(self._parallel, sizes, vectors))

    def loop(self, *bounds: Value | int) -> Iterable[Value]:
        """Like `range`, with a step that is known when building."""
        return _Loop(partial(self._loop, bounds))

    def vectors(self, *bounds: Value | int) -> Iterable[Value]:
        """The indices up to (stop) or in (start, stop), a vector at a time. Lanes beyond the end touch nothing."""
        return _Loop(partial(self._vectors, bounds))

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        """`with k.when(condition):` runs its body only where the condition holds."""
        if kind_of(condition := plain(condition)) != "b" or lanes_of(condition):
            raise PluginError(f"k.when takes one condition, not {condition!r}.", hint="For vectors, use k.select.")
        with self._code.when(converted(self._trace, condition, BOOL)), self._block():
            yield

    def select(self, condition: Value | bool, if_true: Number, if_false: Number) -> Value:
        """Lane by lane. Both sides are computed, so an index in either must be valid."""
        trace, sides = self._trace, [plain(if_true), plain(if_false)]
        if kind_of(condition := plain(condition)) != "b":
            raise PluginError(f"k.select takes a condition first, not {condition!r}.")
        (dtype, pliant), lanes = common_type(sides), lanes_of(condition, *sides)
        chosen = select(converted(trace, condition, BOOL), *(converted(trace, side, dtype) for side in sides))
        return Value(trace, chosen, Facts(lanes, pliant=pliant))

    def variable(self, first: Number, dtype: Any = None, like: Value | None = None) -> Variable:
        """A Python float makes it float32, and an int int64. It holds a vector if `first` or `like` is one."""
        own, pliant = common_type([first := plain(first)])
        held = working_dtype(_computable(dtype)) if dtype is not None else F32 if pliant else own
        return Variable(self._trace, first, held, lanes_of(first, 0 if like is None else plain(like)))

    def accumulator(self, kind: str = "sum", dtype: Any = np.float32) -> Accumulator:
        """For the "sum", "max" or "min" of what is added to it."""
        held = working_dtype(_computable(dtype))
        if kind not in _COMBINERS or held == BOOL:
            raise PluginError(f"an accumulator is a 'sum', 'max' or 'min' of numbers, not a {kind!r} of {held}.")
        return Accumulator(self._trace, _COMBINERS[kind], identity(_COMBINERS[kind], held), held, self._width)

    def scratch(self, *sizes: Value | int, dtype: Any = np.float32) -> KernelTensor:
        """A tensor of this thread's own. Each index of `parallel` must write what it reads there."""
        shape, held = tuple(self._size(size, "k.scratch") for size in sizes), _computable(dtype)
        if dims.provably(dims.product(shape) - dims.SIZE_LIMIT):
            raise PluginError(f"k.scratch of the shape {shape} is too large.")
        count = self._code.dim(dims.product(shape))
        with self._code.body.in_prologue():
            start = self._code.scratch(held, count)
        return KernelTensor(Memory(self._trace, start, self._fault, is_scratch=True), shape)

    def cast(self, x: Number, dtype: Any) -> Value:
        """A float rounds toward zero on its way to an integer. A 16-bit float is rounded, and held as float32."""
        own, _ = common_type([x := plain(x)])
        val = widen(convert(converted(self._trace, x, own), _computable(dtype)))
        return Value(self._trace, val, Facts(lanes_of(x)))

    def minimum(self, a: Number, b: Number) -> Any:
        return binary(self._trace, "min", a, b)

    def maximum(self, a: Number, b: Number) -> Any:
        return binary(self._trace, "max", a, b)

    exp, log, sqrt, tanh, sigmoid, erf = map(_function, ("exp", "log", "sqrt", "tanh", "sigmoid", "erf"))
    sin, cos, floor, ceil, round = map(_function, ("sin", "cos", "floor", "ceil", "round"))

    def _parallel(self, sizes: Sequence[Any], vectors: bool) -> Iterator[Any]:
        trace = self._trace
        if len(trace.blocks) > 1 or trace.parallel_block or not sizes:
            raise PluginError("k.parallel takes sizes, and comes once, outside every other loop and k.when.")
        shape = [self._size(size, "k.parallel") for size in sizes]
        steps = [*shape[:-1], dims.ceildiv(shape[-1], self._width if vectors else 1)]
        self._items, trace.parallel_block = dims.product(steps), object()

        def indices() -> Iterator[Callable[[], Any]]:
            code, (start, stop) = self._code, (bound.value for bound in self._share)
            for outer, first, last in code.runs(code.dims(steps), start, stop):
                places: Iterator[Lanes | language.Int] = (
                    code.vectors_between(first, last, self._width, code.dim(shape[-1]))
                    if vectors
                    else code.loop(last, first)
                )
                for place in places:
                    yield partial(whole_index, [*outer, place])

        def whole_index(places: list[Lanes | language.Int]) -> Any:
            trace.parallel_block = trace.blocks[-1]
            index = tuple(map(self._index, places, shape))
            return index if len(index) > 1 else index[0]

        yield from self._rounds(indices(), 1)

    def _loop(self, bounds: Sequence[Any]) -> Iterator[Value]:
        if not 1 <= len(bounds) <= 3 or not isinstance(step := plain((*bounds, 1, 1)[2]), int) or step == 0:
            raise PluginError("k.loop takes (stop), (start, stop) or (start, stop, step), where step is an int, not 0.")
        start, stop, below = self._bounds(bounds[:2], "k.loop")
        span = stop - start if step > 0 else start - stop
        counts = self._code.loop(ceil_div(larger(code_of(span), 0), abs(step)))
        makers = (partial(self._index, i * step + code_of(start), below if step > 0 else None) for i in counts)
        yield from self._rounds(makers, self._guess(span, abs(step)))

    def _vectors(self, bounds: Sequence[Any]) -> Iterator[Value]:
        if not 1 <= len(bounds) <= 2:
            raise PluginError("k.vectors takes (stop) or (start, stop).")
        start, stop, below = self._bounds(bounds, "k.vectors")
        makers = (
            partial(self._index, Lanes(lanes.start + code_of(start), lanes.width, lanes.count), below)
            for lanes in self._code.vectors(larger(code_of(stop - start), 0), self._width)
        )
        yield from self._rounds(makers, self._guess(stop - start, self._width))

    def _size(self, size: Any, user: str) -> Dim:
        if (dim := dim_of(self._trace.integer(size, f"a size for {user}"))) is None:
            raise PluginError(f"the sizes for {user} must follow from the shapes alone, by + - * and // by an int.")
        return dims.maximum(dim, 0)

    def _bounds(self, bounds: Sequence[Any], user: str) -> tuple[Any, Any, Dim | None]:
        """The start, the stop, and a size that the indices between them are valid for, if one is known."""
        start, stop = (self._trace.integer(bound, f"a bound of {user}") for bound in (0, *bounds)[-2:])
        is_index = isinstance(start, Value) and start.facts.below is not None
        never_negative = is_index or ((least := dim_of(start)) is not None and dims.provably(least))
        return start, stop, dim_of(stop) if never_negative else None

    @staticmethod
    def _guess(span: Value | int, step: int) -> Dim:
        return _GUESSED_ROUNDS if (dim := dim_of(span)) is None else dims.ceildiv(dims.maximum(dim, 0), step)

    def _index(self, place: Lanes | language.Int, below: Dim | None) -> Value:
        if not isinstance(place, Lanes):
            return Value(self._trace, self._code.value(place), Facts(below=below))
        first = self._index(place.start, below)
        steps: Val = Lanes(0, place.width).steps(self._code.body)
        return Value(self._trace, first.val + steps, Facts(place, first, below=below))

    @contextmanager
    def _block(self, rounds: Dim = 1) -> Iterator[None]:
        trace, block = self._trace, object()
        outer, trace.rounds = trace.rounds, trace.rounds * rounds
        trace.blocks.append(block)
        yield
        if trace.blocks.pop() is not block:
            raise _left_early()
        trace.rounds = outer

    def _rounds(self, indices: Iterator[Callable[[], Any]], count: Dim) -> Iterator[Any]:
        for number, index in enumerate(indices):
            with self._block(0 if number else count):
                yield index()
            if not self._rehearsing:
                # `total = total + x[i]` would silently start afresh in each round. One more, which never runs, meets
                # the value of this one and so refuses it.
                self._rehearsing = True
                with self._code.when(self._code.value(False, BOOL)), self._block(0):
                    yield index()
                self._rehearsing = False


def _left_early() -> PluginError:
    return PluginError("a loop of k is left by break or return, or is not run by a for.", hint="Use k.when instead.")


def generate(
    hook: Hook,
    attributes: Mapping[str, Any],
    call: NativePluginCall,
    code: language.Kernel,
    views: Sequence[Tensor],
    fault: IndexFault,
) -> None:
    """`views` are the inputs and then the outputs."""
    trace, inputs = Trace(code), len(call.use.inputs)
    k = Kernel(trace, fault)
    numbers = [*[None] * inputs, *range(len(views) - inputs)]
    tensors = [
        KernelTensor(Memory(trace, code.start_of(view), fault, number), type.shape, layout)
        for view, number, type, layout in zip(views, numbers, call.use.tensors, call.variant.layouts)
    ]
    # The work is shared out before it is done, but how much there is shows only once its code has been written.
    sharing, working, never = code.body.new_label(), code.body.new_label(), code.value(False, BOOL)
    code.jump_unless(never, sharing)
    code.body.place(working)
    returned = hook(k, *tensors[:inputs], **attributes, outputs=tuple(tensors[inputs:]), tactic=call.variant.tactic)
    code.finish()
    code.body.place(sharing)
    cycles = code.dim(trace.accesses * _CYCLES_PER_ACCESS + 1)
    for start, stop in code.parallel(code.dim(k._items), cycles):
        k._share[0].value, k._share[1].value = start, stop
    code.jump_unless(never, working)

    if len(trace.blocks) > 1:
        raise PluginError(f"in {hook.role}: {_left_early().message}", _left_early().hint)
    if returned is not None:
        raise PluginError(f"{hook.role} returned {returned!r}.", hint="It must write into its outputs instead.")
    if trace.parallel_block and trace.writes_serially:
        raise PluginError(f"{hook.role} writes an output outside k.parallel, which every thread would do.")
    if unwritten := [n for n, y in enumerate(views[inputs:]) if n not in trace.written and 0 not in y.shape]:
        raise PluginError(f"{hook.role} never writes output {unwritten[0]}.")
