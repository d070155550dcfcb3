"""The microkernel that pairs. Of each three steps of the depth, two are a pair and one is plain.

Its left operand is a copy, [groups, rows, GROUP] words, so one address serves all rows.
"""

from dataclasses import dataclass

from planish.backends.cpu.kernels.microkernel import Call, Tile
from planish.backends.cpu.language import Function, Int, Lanes, Library, Pointer, Val, Variable, fma
from planish.backends.cpu.language.special import dot_pairs
from planish.ir.types import I16, U8
from planish.system import CACHE_LINE

# A group of the depth is so many triples and a last plain step. What is left after the whole groups is plain too.
TRIPLES, GROUP = 5, 16
# A lone row has so many sums side by side, so that none waits for the one before it.
_CHAINS = 4


@dataclass(frozen=True)
class PairedTile(Tile):
    """Its operands are vectors of words in the type of its sums. An int32 stands for two int16."""

    def add(self, a: Val, b: Val) -> Val:
        return (a.bits_as(self.dot.left) + b.bits_as(self.dot.left)).bits_as(self.dtype)

    def multiply_add(self, total: Val, a: Val, b: Val) -> Val:
        return fma(a, b, total) if total.is_float else dot_pairs(total, a.bits_as(I16), b.bits_as(I16))

    def plain_row(self, library: Library) -> Function:
        """plain_row(row, panel, out, words) multiplies one row of a copy without pairing."""

        def generate() -> Function:
            f = Function(library, "row", 4, effort="light")
            (row, panel, out), words = (Pointer.at(x, self.dtype) for x in f.parameters[:3]), f.parameters[3]
            chains = [[f.variable(0, self.dtype, self.lanes) for _ in range(self.vectors)] for _ in range(_CHAINS)]

            def add(start: Int, count: int) -> None:
                xs, ws = row + ((start & -GROUP) * self.rows + (start & GROUP - 1)), panel + start * self.width
                for d, totals in enumerate(chains[:count]):
                    for v, total in enumerate(totals):
                        w = ws[Lanes(d * self.width + v * self.lanes, self.lanes)]
                        total.value = self.multiply_add(total.value, xs[d].spread(self.lanes), w)

            for start in f.loop(words & -_CHAINS, step=_CHAINS):
                add(start, _CHAINS)
            for start in f.loop(words, words & -_CHAINS):
                add(start, 1)
            for v, (first, *others) in enumerate(zip(*chains)):
                out[Lanes(v * self.lanes, self.lanes)] = sum((each.value for each in others), first.value)
            f.finish()
            return f

        return library.shared((PairedTile.plain_row, self), generate)

    @property
    def _most_lines(self) -> int:
        return -(-self._bytes_per_prefetch // CACHE_LINE)

    @property
    def _bytes_per_prefetch(self) -> int:
        return -(-GROUP * self.width * self.dtype.itemsize // TRIPLES)

    def _sweep(
        self,
        f: Function,
        call: Call,
        sums: list[list[Variable]],
        left: list[Pointer],
        right: Variable,
        ahead: Variable,
        rest: int | None,
    ) -> None:
        def steps(x: Pointer, count: int) -> None:
            panel = Pointer.at(right.value, self.dtype)
            *pair, plain = (
                [panel[Lanes(d * self.width + v * self.lanes, self.lanes)] for v in range(len(sums[0]))]
                for d in range(count)
            )
            for r, totals in enumerate(sums):
                if pair:
                    x0, x1 = (x[r * GROUP + d].spread(self.lanes) for d in range(2))
                    for total, w0, w1 in zip(totals, *pair):
                        total.value = self.multiply_add(total.value, self.add(x0, w1), self.add(x1, w0))
                    f.keep_order()
                x2 = x[r * GROUP + count - 1].spread(self.lanes)
                for total, w2 in zip(totals, plain):
                    total.value = self.multiply_add(total.value, x2, w2)
                f.keep_order()
            right.value = (panel + count * self.width).address

        copy, whole = left[0].viewed_as(self.dtype), call.steps & -GROUP
        for start in f.loop(whole, step=GROUP):
            group = copy + start * self.rows
            for d in f.loop(3 * TRIPLES, step=3):
                self._prefetch(f, call, ahead)
                steps(group + d, 3)
            steps(group + 3 * TRIPLES, 1)
        for d in f.loop(call.steps - whole):
            steps(copy + (whole * self.rows + d), 1)

    def _prefetch(self, f: Function, call: Call, ahead: Variable) -> None:
        if not isinstance(step := call.upcoming_step, Val):
            return
        place = Pointer.at(ahead.value, U8)
        ahead.value = ahead.value + step
        place.prefetch()
        with f.when(step > CACHE_LINE):
            for at in f.loop(step, CACHE_LINE, CACHE_LINE):
                (place + at).prefetch()
