"""Functions and their control flow.

Plain Python runs while the code is generated, so `range` unrolls. The loops that come from a `Function` exist in the
machine code: their Python bodies run once, or twice where there is a tail, and must not `break`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from planish.backends.cpu.language.assembly import Body, Effort, Module
from planish.backends.cpu.language.memory import Lanes, Pointer, Variable
from planish.backends.cpu.language.values import Int, Number, Val, ceil_div, constant, smaller, type_text
from planish.backends.cpu.targets import Target
from planish.ir.types import BOOL, I32, I64, U64, DType


class Library:
    """The functions that become one image."""

    def __init__(self, target: Target) -> None:
        self.target, self.module = (
            target,
            Module(target.processor.architecture, target.processor.features, target.vector_bytes),
        )
        self._shared: dict[Hashable, Function] = {}

    def shared(self, key: Hashable, generate: Callable[[], Function]) -> Function:
        """A function that is generated once, however often it is asked for."""
        if key not in self._shared:
            self._shared[key] = generate()
        return self._shared[key]


class Marks:
    """Numbered places at which a function can be entered."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self.labels: list[str] = []

    @property
    def next(self) -> int:
        return len(self.labels)

    def place(self) -> int:
        self.labels.append(self._body.new_label())
        self._body.place(self.labels[-1])
        return self.next - 1


class Function:
    """Takes and returns 64-bit integers, which may be addresses."""

    def __init__(
        self, library: Library, name: str, parameters: int, exported: bool = False, effort: Effort = "full"
    ) -> None:
        self.library, self.target = library, library.target
        self.body = Body(library.module, name, parameters, exported, effort)
        self.parameters = [Val(self.body, f"%p{i}", I64) for i in range(parameters)]

    def value(self, number: Number, dtype: DType = I64, width: int = 1) -> Val:
        return number.spread(width) if isinstance(number, Val) else constant(self.body, number, dtype, width)

    def variable(self, first: Number, dtype: DType = I64, width: int = 1) -> Variable:
        return Variable(self.value(first, dtype, max(width, first.width if isinstance(first, Val) else 1)))

    def is_within(self, index: Int, size: Int) -> Val:
        """From 0 up to the size, in one comparison."""
        return (index if isinstance(index, Val) else self.value(index)).bits_as(U64) < self.value(size).bits_as(U64)

    def stack(self, count: int) -> Pointer:
        with self.body.in_prologue():
            return Pointer(self.body, self.body.compute(f"alloca i64, i64 {count}"), I64)

    def string(self, text: bytes) -> Pointer:
        """A few bytes and a zero, on the stack."""
        place = self.stack(len(text) // 8 + 1)
        for word in range(len(text) // 8 + 1):
            place[word] = int.from_bytes(text[8 * word : 8 * word + 8], "little", signed=len(text) >= 8 * word + 8)
        return place

    def table(self, words: Sequence[int]) -> Pointer:
        return Pointer(self.body, self.body.table(words), I64)

    def address_of(self, function: Function) -> Val:
        return Pointer(self.body, self.body.refer_to(function.body), I64).address

    def call(self, callee: Function | Val, *arguments: Int | Pointer) -> Val:
        """Call a finished function of this library, or the one at an address."""
        name = self.body.refer_to(callee.body) if isinstance(callee, Function) else Pointer.at(callee, I64).ref
        listed = ", ".join(map(str, self._words(arguments)))
        return Val(self.body, self.body.compute(f"call i64 {name}({listed})"), I64)

    def call_c(self, name: str, *arguments: Int | Pointer, gives: DType = I32) -> Val:
        """Call a function of the system that takes a fixed number of integers or pointers. Say I64 for a pointer."""
        return Val(self.body, self.body.call(name, type_text(gives), *map(str, self._words(arguments))), gives)

    def _words(self, arguments: Sequence[Int | Pointer]) -> list[Val]:
        return [x.address if isinstance(x, Pointer) else self.value(x).to(I64) for x in arguments]

    def finish(self, result: Int = 0) -> None:
        self.body.end_block(f"ret {self.value(result)}")

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""
        if self.target.processor.architecture == "x86_64":
            self.body.call("llvm.x86.sse2.pause", "void")
        else:
            self.body.call("llvm.aarch64.hint", "void", "i32 1")

    def fetch_afresh(self) -> None:
        """Forget the instructions that were fetched ahead. Arm asks for that before code that another core wrote."""
        if self.target.processor.architecture == "aarch64":
            self.body.call("llvm.aarch64.isb", "void", "i32 15")

    def keep_order(self) -> None:
        """No instruction is moved past this place."""
        self.body.do('call void asm sideeffect "", ""()')

    def evict(self, place: Pointer) -> None:
        """Drop a line from every cache."""
        processor = self.target.processor
        if processor.architecture != "x86_64":
            self.body.do(f'call void asm sideeffect "dc civac, $0", "r"({place})')
        elif "clflushopt" in processor.features:
            self.body.call("llvm.x86.clflushopt", "void", str(place))
        else:
            self.body.call("llvm.x86.sse2.clflush", "void", str(place))

    def jump_unless(self, condition: Val, label: str) -> None:
        onward = self.body.new_label()
        self.body.end_block(f"br {condition}, label %{onward}, label %{label}")
        self.body.place(onward)

    @contextmanager
    def when(self, condition: Val) -> Iterator[None]:
        after = self.body.new_label()
        self.jump_unless(condition, after)
        yield
        self.body.place(after)

    def either(self, condition: Val | bool) -> Iterator[bool]:
        """`for holds in f.either(condition):` generates the two sides of a branch, or the one that is known to run."""
        if not isinstance(condition, Val):
            yield condition
            return
        otherwise, after = self.body.new_label(), self.body.new_label()
        self.jump_unless(condition, otherwise)
        yield True
        self.body.end_block(f"br label %{after}")
        self.body.place(otherwise)
        yield False
        self.body.place(after)

    def provided(self, condition: Val | bool) -> Iterator[None]:
        """`for _ in f.provided(condition):` is `when`, but generates nothing for a condition that is known to fail."""
        return (None for holds in self.either(condition) if holds)

    def cases(self, selector: Val, choices: Sequence[int]) -> Iterator[int]:
        """Generates the body once per choice, and runs the one that equals the selector, if any."""
        labels, after = [self.body.new_label() for _ in choices], self.body.new_label()
        table = " ".join(f"i64 {choice}, label %{label}" for choice, label in zip(choices, labels))
        self.body.end_block(f"switch {selector}, label %{after} [{table}]")
        for choice, label in zip(choices, labels):
            self.body.place(label)
            yield choice
            self.body.end_block(f"br label %{after}")
        self.body.place(after)

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Val], None]]:
        """An endless loop. It gives a function that leaves the loop unless its argument holds."""
        top, after = self.body.new_label(), self.body.new_label()
        self.body.place(top)
        yield lambda condition: self.jump_unless(condition, after)
        self.body.end_block(f"br label %{top}")
        self.body.place(after)

    @contextmanager
    def resumable(self, mark: Val) -> Iterator[Marks]:
        """The code starts at the mark with that number. No value may be used across a mark, but the prologue's."""
        dispatch, marks = self.body.new_label(), Marks(self.body)
        self.body.end_block(f"br label %{dispatch}")
        marks.place()
        yield marks
        table = " ".join(f"i64 {number}, label %{label}" for number, label in enumerate(marks.labels))
        self.body.end_block("unreachable")
        self.body.place(dispatch)
        self.body.end_block(f"switch {mark}, label %{marks.labels[0]} [{table}]")

    def loop(self, stop: Int, start: Int = 0, step: Int = 1) -> Iterator[Int]:
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        counter = self.variable(start)
        with self.repeat() as go_on_while:
            index = counter.value
            go_on_while(index < stop)
            yield index
            counter.value = index + step

    def vectors(self, size: Int, width: int) -> Iterator[Lanes]:
        """Whole vectors, and then a masked one for what is left."""
        return self.vectors_between(0, ceil_div(size, width), width, size)

    def vectors_between(self, first: Int, last: Int, width: int, size: Int) -> Iterator[Lanes]:
        """Only the vectors numbered from `first` up to `last`."""
        whole, left = size // width, size % width if width > 1 else 0
        for number in self.loop(smaller(last, whole), first):
            yield Lanes(number * width, width)
        if isinstance(left, Val) or left:
            with self.when(self.value(last > whole, BOOL)):
                yield Lanes(whole * width, width, left)

    def runs(self, shape: Sequence[Int], start: Int, stop: Int) -> Iterator[tuple[list[Int], Int, Int]]:
        """Elements start to stop of a shape, as runs along its last axis: the other indices, the start and the stop."""
        if len(shape) == 1:
            yield [], start, stop
            return
        counter = self.variable(start)
        with self.repeat() as go_on_while:
            flat = counter.value
            go_on_while(flat < stop)
            *outer, first = unravel(flat, shape)
            last = smaller(shape[-1], first + (stop - flat))
            yield outer, first, last
            counter.value = flat + (last - first)

    def walk(self, shape: Sequence[Int], start: Int, stop: Int) -> Iterator[list[Int]]:
        """The index of each of the elements start to stop of a shape."""
        for outer, first, last in self.runs(shape, start, stop):
            for index in self.loop(last, first):
                yield [*outer, index]

    def grid(self, shape: Sequence[Int]) -> Iterator[list[Int]]:
        """Every index of a shape, as nested loops."""
        if not shape:
            yield []
            return
        for index in self.loop(shape[0]):
            for rest in self.grid(shape[1:]):
                yield [index, *rest]


def unravel(flat: Int, shape: Sequence[Int]) -> list[Int]:
    index: list[Int] = []
    for size in reversed(shape[1:]):
        index.append(flat % size)
        flat = flat // size
    return [flat, *reversed(index)] if shape else []


def times(factors: Sequence[Int]) -> Int:
    return factors[0] * times(factors[1:]) if factors else 1


def dot(index: Sequence[Int], strides: Sequence[Int]) -> Int:
    total: Int = 0
    for i, stride in zip(index, strides, strict=True):
        if not any(isinstance(x, int) and x == 0 for x in (i, stride)):
            total = total + i * stride
    return total
