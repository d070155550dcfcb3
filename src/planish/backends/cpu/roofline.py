"""Native routines that do nothing but use up one resource, so that its limit can be timed, or empty the caches."""

from planish.backends.cpu.language import Function, Lanes, Library, Pointer, Val, fma
from planish.ir.types import F32, I32, I64
from planish.system import CACHE_LINE


def emit_roofline(library: Library) -> None:
    _emit_multiply(library)
    _emit_read(library)
    _emit_evict(library)


def _emit_multiply(library: Library) -> None:
    """multiply(rounds) gives the number of operations that it has done."""
    target = library.target
    f = Function(library, "multiply", 1, exported=True)
    (rounds,), lanes = f.parameters, target.lanes(F32)
    factor = (1 / (rounds.to(F32) + 2)).spread(lanes)
    totals = [f.variable(chain, F32, lanes) for chain in range(target.tile_rows * target.tile_vectors)]
    for _ in f.loop(rounds):
        for total in totals:
            total.value = fma(total.value, factor, factor)
    used = sum((total.value for total in totals), factor).fold(Val.__add__) < 0  # never, but LLVM cannot know
    f.finish(rounds * (2 * lanes * len(totals)) + used.to(I64))


def _emit_read(library: Library) -> None:
    """read(address, bytes, rounds)"""
    f = Function(library, "read", 3, exported=True)
    (start, size, rounds), lanes = f.parameters, 4 * CACHE_LINE // I32.itemsize
    total = f.variable(0, I32, lanes)
    for _ in f.loop(rounds):
        for at in f.loop(size // I32.itemsize - lanes + 1, step=lanes):
            total.value = total.value + Pointer.at(start, I32)[Lanes(at, lanes)]
    f.finish(total.value.fold(Val.__add__).to(I64))


def _emit_evict(library: Library) -> None:
    f = Function(library, "evict", 2, exported=True)
    start, size = f.parameters
    for at in f.loop(size, step=CACHE_LINE):
        f.evict(Pointer.at(start + at, I64))
    f.stack(1).exchange(0)  # waits for them all
    f.finish()
