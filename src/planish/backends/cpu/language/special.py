"""Instructions that only some processors have. Each dot product has a portable twin, so any schedule runs anywhere."""

from collections.abc import Sequence

from planish.backends.cpu.language.memory import Pointer, Variable
from planish.backends.cpu.language.values import (
    Val,
    c_function,
    constant,
    fma,
    joined,
    select,
    type_suffix,
    type_text,
    vector,
)
from planish.ir.types import BF16, F16, F32, I8, I16, I32, U8, U16, U32

TABLE_SIZE = 16


def _has(x: Val, *features: str) -> bool:
    return x.body.module.features.issuperset(features)


def _bits(x: Val) -> int:
    return x.width * x.dtype.itemsize * 8


def _has_vnni(x: Val) -> bool:
    return _has(x, "avx512vnni") or (_has(x, "avxvnni") and _bits(x) <= 256)


def _call(name: str, like: Val, *arguments: Val | str) -> Val:
    return Val(like.body, like.body.call(name, like.type, *map(str, arguments)), like.dtype, like.width)


def sum_of_products(total: Val, a: Val, b: Val) -> Val:
    """The twin of every integer dot product: each lane gains the products of the integers that share it."""
    size = a.dtype.itemsize * 8

    def part(x: Val, low: int) -> Val:
        return ((x.bits_as(I32 if x.is_signed else U32) << (32 - size - low)) >> (32 - size)).bits_as(I32)

    return sum((part(a, low) * part(b, low) for low in range(0, 32, size)), total)


def dot_pairs(total: Val, a: Val, b: Val) -> Val:
    """Each int32 lane gains the two products of its int16 pairs."""
    assert a.dtype == b.dtype == I16
    bits = _bits(total)
    if _has_vnni(total):
        return _call(f"llvm.x86.avx512.vpdpwssd.{bits}", total, total, a, b)
    instructions = {
        128: ("x86_64", "sse2.pmadd.wd"),
        256: ("avx2", "avx2.pmadd.wd"),
        512: ("avx512bw", "avx512.pmaddw.d.512"),
    }
    feature, name = instructions[bits]
    if _has(total, feature):
        return _kept_apart(total + _call(f"llvm.x86.{name}", total, a, b))
    return sum_of_products(total, a, b)


def _kept_apart(x: Val) -> Val:
    """LLVM would regroup and reorder a chain of integer operations, and then lack the registers for it."""
    return x.derived(f'call {x.type} asm sideeffect "", "=v,0"({x})')


def dot_quads(total: Val, a: Val, b: Val) -> Val:
    """Each int32 lane gains the four products of its bytes. Nothing saturates."""
    assert a.dtype in (U8, I8) and b.dtype == I8
    if a.dtype == U8 and _has_vnni(total):
        return _call(f"llvm.x86.avx512.vpdpbusd.{_bits(total)}", total, total, a, b)
    if a.dtype == I8 and _has(total, "dotprod"):
        return _call(f"llvm.aarch64.neon.sdot.{type_suffix(I32, 4)}.{type_suffix(I8, 16)}", total, total, a, b)
    return sum_of_products(total, a, b)


def dot_small_quads(total: Val, a: Val, b: Val) -> Val:
    """`dot_quads` without VNNI. It saturates unless the products of each pair add up to an int16."""
    assert (a.dtype, b.dtype) == (U8, I8)
    feature, name = {256: ("avx2", "avx2.pmadd.ub.sw"), 512: ("avx512bw", "avx512.pmaddubs.w.512")}[_bits(total)]
    if not _has(total, feature):
        return sum_of_products(total, a, b)
    ones = constant(total.body, 1, I16, 2 * total.width)
    return dot_pairs(total, _kept_apart(_call(f"llvm.x86.{name}", ones, a, b)), ones)


def dot_signed_quads(total: Val, a: Val, b: Val) -> Val:
    """`dot_quads` of signed bytes without VNNI: b takes a's sign, so it must not be -128. Nothing saturates."""
    assert a.dtype == b.dtype == I8
    signed = _call("llvm.x86.avx2.psign.b", b, b, a) if _bits(b) == 256 and _has(b, "avx2") else select(a < 0, -b, b)
    return dot_small_quads(total, abs(a).bits_as(U8), signed)


def dot_bfloats(total: Val, a: Val, b: Val) -> Val:
    """Each float32 lane gains the two products of its bfloat16 pairs, the upper one first."""
    assert a.dtype == b.dtype == BF16
    if _has(total, "avx512bf16"):
        return _call(f"llvm.x86.avx512bf16.dpbf16ps.{_bits(total)}", total, total, _bfloats(a), _bfloats(b))
    for upper in (True, False):
        total = fma(half_of_pairs(a, upper), half_of_pairs(b, upper), total)
    return total


def dot_squares(total: Val, a: Val, b: Val) -> Val:
    """Each operand holds two vectors of 8 bytes. Lane 2i + j of four gains the dot product of a's i-th and b's j-th."""
    assert total.width == 4 and (a.dtype, b.dtype) in ((I8, I8), (U8, I8), (BF16, BF16))
    if a.dtype == BF16 and _has(total, "bf16"):
        return _call("llvm.aarch64.neon.bfmmla", total, total, _bfloats(a), _bfloats(b))
    if a.dtype != BF16 and _has(total, "i8mm"):
        name = "smmla" if a.dtype == I8 else "usmmla"
        return _call(f"llvm.aarch64.neon.{name}.{type_suffix(I32, 4)}.{type_suffix(I8, 16)}", total, total, a, b)
    for word in range(2):
        rows = a.bits_as(U32).shuffle([word, word, 2 + word, 2 + word]).bits_as(a.dtype)
        columns = b.bits_as(U32).shuffle([word, 2 + word] * 2).bits_as(b.dtype)
        total = (dot_bfloats if a.dtype == BF16 else dot_quads)(total, rows, columns)
    return total


def _bfloats(x: Val) -> str:
    return f"{_as('bfloat', x)} " + x.body.compute(f"bitcast {x} to {_as('bfloat', x)}")


def half_of_pairs(x: Val, upper: bool) -> Val:
    """Every other bfloat16 as a float32, in one instruction."""
    words = x.bits_as(U32)
    return (words & 0xFFFF0000 if upper else words << 16).bits_as(F32)


def _as(scalar: str, x: Val) -> str:
    return scalar if x.width == 1 else f"<{x.width} x {scalar}>"


def has_half_conversions(x: Val) -> bool:
    return _has(x, "f16c") or _has(x, "aarch64")


def from_half(x: Val) -> Val:
    half = x.body.compute(f"bitcast {x} to {_as('half', x)}")
    return x.derived(f"fpext {_as('half', x)} {half} to {type_text(F32, x.width)}", F32)


def to_half(x: Val) -> Val:
    half = x.body.compute(f"fptrunc {x} to {_as('half', x)}")
    return x.derived(f"bitcast {_as('half', x)} {half} to {type_text(U16, x.width)}", F16)


def can_scale(x: Val) -> bool:
    return _has(x, "avx512f") and x.width == 16 and x.body.module.vector_bytes == 64


def scaled(x: Val, exponent: Val) -> Val:
    """x * 2**exponent in float32, rounded once."""
    return _call("llvm.x86.avx512.mask.scalef.ps.512", x, x, exponent, x, "i16 -1", "i32 4")


def can_permute(memory: Pointer, lanes: Val) -> bool:
    fits = memory.dtype == F32 and 4 * lanes.width <= lanes.body.module.vector_bytes
    return fits and _has(lanes, {8: "avx2", 16: "avx512f"}.get(lanes.width, "none"))


def permuted(x: Val, lanes: Val) -> Val:
    return _call("llvm.x86.avx2.permps" if x.width == 8 else "llvm.x86.avx512.permvar.sf.512", x, x, lanes)


def has_tables(x: Val) -> bool:
    """Whether a register holds a table. That must not hang on the width of x, or its bits would."""
    return _has(x, "avx512f") and x.body.module.vector_bytes == 4 * TABLE_SIZE


def looked_up(table: Sequence[float], index: Val) -> Val:
    """The float32 entries that the lowest bits of each lane name."""
    entries, width = vector(index.body, table, F32), index.width
    whole = index.spread(TABLE_SIZE) if width == 1 else index
    parts = [
        permuted(entries, whole.shuffle([min(start + lane, width - 1) for lane in range(TABLE_SIZE)]))
        for start in range(0, width, TABLE_SIZE)
    ]
    return joined(parts).shuffle(range(width))


def c_function_unless(is_right: Val, guess: Val, name: str, *operands: Val) -> Val:
    """The guess, but the C library's result in the rare lanes where it is not right."""
    body, result = guess.body, Variable(guess)
    lane, again, done = Variable(constant(body, 0, I32)), body.new_label(), body.new_label()
    body.end_block(f"br {(~is_right).any()}, label %{again}, label %{done}")
    body.place(again)
    at = lane.value
    scalars = [x if x.width == 1 else x.derived(f"extractelement {x}, {at}", width=1) for x in operands]
    is_due = vector(body, range(guess.width), I32).equals(at) & ~is_right
    result.value, lane.value = select(is_due, c_function(name, *scalars), result.value), at + 1
    body.end_block(f"br {at < guess.width - 1}, label %{again}, label %{done}")
    body.place(done)
    mended: Val = result.value
    return mended
