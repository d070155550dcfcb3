"""A kernel: a function that the thread pool calls once per chunk of its work."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from planish.backends.cpu.language.functions import Function, Library, dot, times
from planish.backends.cpu.language.memory import Pointer
from planish.backends.cpu.language.values import Int, Val, larger, round_up, select, smaller
from planish.backends.cpu.runtime.frame import Status, Word
from planish.ir.dims import Atom, Dim, Symbol, symbols
from planish.ir.tensors import Buffer, IndexFault, Tensor
from planish.ir.types import I64, U8, DType

# A kernel that is called with this chunk answers how many chunks it has, or minus the status that the run must stop
# with. If it has next to nothing to do, it does that at once and answers 0.
COUNT_CHUNKS = -1

# Handing a chunk to another core costs about a microsecond, so a chunk should take several.
_LEAST_CYCLES_PER_CHUNK = 8000
# Enough that a thread that was held up can be helped out by the others.
_CHUNKS_PER_THREAD = 12
# A run can stop only between two chunks, so each should take no more than milliseconds.
_MOST_CYCLES_PER_CHUNK = 1 << 24
_LONG_CHUNK_CYCLES = 1 << 27  # as when a single item is a huge line to sort
_MOST_CHUNKS = 1 << 20  # so that a chunk's number times the items cannot overflow


def emit_dim(
    dim: Dim,
    read: Callable[[Symbol], Val],
    known: dict[Dim | Atom, Int],
    product: Callable[[Sequence[Int]], Int] = times,
) -> Int:
    """Branch-free code for a dimension."""

    def atom_value(atom: Atom) -> Int:
        if isinstance(atom, Symbol):
            return read(atom)
        a, b = emit_dim(atom.left, read, known, product), emit_dim(atom.right, read, known, product)
        chosen: Int
        match atom.function:
            case "min":
                chosen = smaller(a, b)
            case "max":
                chosen = larger(a, b)
            case "broadcast":
                chosen = select(a.equals(1) if isinstance(a, Val) else a == 1, b, a)
            case "floordiv" if isinstance(b, int):
                chosen = select(a < 0, a - (b - 1), a) // b
            case "floordiv":
                assert isinstance(b, Val)
                # Dividing by 0, or the least integer by -1, would kill the process. The former gives 0, as it does in
                # `dims.floordiv`: Python allocates the outputs, and must come to the same sizes.
                a, b = select(b < 0, -a, select(b > 0, a, 0)), larger(abs(b), 1)
                chosen = select(a < 0, a - (b - 1), a) // b
        return chosen

    if isinstance(dim, int):
        return dim
    if dim not in known:
        total: Int = 0
        for monomial, factor in dim.terms:
            for atom in monomial:
                if atom not in known:
                    known[atom] = atom_value(atom)
            total = total + product([factor, *(known[atom] for atom in monomial)])
        known[dim] = total
    return known[dim]


@dataclass(frozen=True)
class Scalar:
    """In an expression, a literal that the kernel is passed in its table."""

    dtype: DType
    number: int


@dataclass(frozen=True)
class Memo:
    """Which task a thread's scratch memory was last prepared for. The thread's next chunk often wants the same."""

    f: Function
    place: Pointer

    @property
    def is_empty(self) -> Val:
        return self.place[0] < 0

    def changes_to(self, index: Sequence[Int], shape: Sequence[Int]) -> Iterator[None]:
        """`for _ in memo.changes_to(index, shape):` runs unless the scratch is ready for that element of a shape."""
        number = dot(index, [times(shape[axis + 1 :]) for axis in range(len(shape))])
        with self.f.when(self.place[0].differs(number)):
            self.place[0] = number
            yield


class Kernel(Function):
    """Whatever comes before `parallel` runs again for every chunk, and may only compute sizes.

    It is called with the frame, a table, the chunk and the thread. For each argument, the table has the word of the
    frame that holds its buffer's address, and an offset. Then it has a word for each scalar.
    """

    def __init__(
        self,
        library: Library,
        name: str,
        arguments: Sequence[Buffer],
        written: Collection[Buffer],
        symbol_word: Callable[[Symbol], int],
        fault_number: Callable[[IndexFault], int],
    ) -> None:
        super().__init__(library, name, 4)
        frame, table, self._chunk, thread = self.parameters
        self._symbol_word, self._fault_number = symbol_word, fault_number
        self._dims: dict[Dim | Atom, Int] = {}
        self._bound: dict[Symbol, Val] = {}
        self._scratch_bytes: Int = 0
        self._memos: list[Pointer] = []
        with self.body.in_prologue():
            self._frame = Pointer.at(frame, I64)
            self._scratch = Pointer.at(self._frame[Word.SCRATCH] + thread * self._frame[Word.SCRATCH_PER_THREAD], U8)
            pairs = Pointer.at(table, I64)
            self._pointers = {
                buffer: Pointer.at(self._frame[pairs[2 * i]], buffer.dtype, buffer not in written) + pairs[2 * i + 1]
                for i, buffer in enumerate(arguments)
            }
            self._scalars = pairs + 2 * len(arguments)
            self.threads = self._frame[Word.THREADS]

    @contextmanager
    def binding(self, symbol: Symbol, value: Val) -> Iterator[None]:
        """Give a symbol that is not in the frame, such as a loop's counter, its value for a while."""
        self._bound[symbol] = value
        yield
        del self._bound[symbol]

    def dim(self, dim: Dim) -> Int:
        if (bound := self._bound) and not bound.keys().isdisjoint(symbols(dim)):
            return emit_dim(dim, lambda s: bound[s] if s in bound else self.value(self.dim(s.dim)), {})
        with self.body.in_prologue():
            return emit_dim(dim, lambda symbol: self._frame[self._symbol_word(symbol)], self._dims)

    def dims(self, dims: Sequence[Dim]) -> list[Int]:
        return [self.dim(dim) for dim in dims]

    def scalar(self, scalar: Scalar) -> Val:
        with self.body.in_prologue():
            return (self._scalars + scalar.number).viewed_as(scalar.dtype)[0]

    def memory(self, buffer: Buffer) -> Pointer:
        return self._pointers[buffer]

    def start_of(self, view: Tensor) -> Pointer:
        return self.memory(view.load.buffer) + self.dim(view.load.position.offset)

    def scratch(self, dtype: DType, count: Int) -> Pointer:
        """Memory of this thread's own, aligned to a cache line. Ask before `parallel`."""
        start = (self._scratch + self._scratch_bytes).viewed_as(dtype)
        self._scratch_bytes = self._scratch_bytes + round_up(count * dtype.itemsize, 64)
        return start

    def memo(self) -> Memo:
        """Each launch begins with nothing remembered. Ask before `parallel`."""
        self._memos.append(self.scratch(I64, 1))
        return Memo(self, self._memos[-1])

    def parallel(self, items: Int, cycles_per_item: Int) -> Iterator[tuple[Int, Int]]:
        """The start and stop of this call's share of the items. No result may depend on where the cuts fall."""
        frame, cycles = self._frame, self.value(items * cycles_per_item)
        shared = select(self.threads > 1, self.threads * _CHUNKS_PER_THREAD, 1)
        brief = smaller(cycles // _MOST_CYCLES_PER_CHUNK, _MOST_CHUNKS)
        chunks = larger(smaller(larger(smaller(shared, cycles // _LEAST_CYCLES_PER_CHUNK), brief), items), 1)
        with self.when(self._chunk.equals(COUNT_CHUNKS)):
            with self.when(frame[Word.SCRATCH_USED] < self._scratch_bytes):
                with self.when(frame[Word.SCRATCH_PER_THREAD] < self._scratch_bytes):
                    frame[Word.AMOUNT] = self._scratch_bytes
                    self.finish(-Status.NEEDS_SCRATCH)
                frame[Word.SCRATCH_USED] = self._scratch_bytes
            for memo in self._memos:  # this call is the first thread's
                for thread in self.loop(smaller(self.threads, chunks)):
                    (memo.viewed_as(U8) + thread * frame[Word.SCRATCH_PER_THREAD]).viewed_as(I64)[0] = -1
            with self.when((cycles >= _LEAST_CYCLES_PER_CHUNK) | (chunks > 1)):
                blocks = (cycles > chunks * _LONG_CHUNK_CYCLES) & frame[Word.MAY_BLOCK].equals(0)
                self.finish(select(blocks, -Status.LONG_CHUNKS, chunks))
        chunk = larger(self._chunk, 0)
        yield chunk * items // chunks, (chunk + 1) * items // chunks

    def report(self, fault: IndexFault, index: Val) -> None:
        """The run stops after this kernel."""
        self._frame[Word.FAULT] = self._fault_number(fault) + 1
        self._frame[Word.AMOUNT] = index
