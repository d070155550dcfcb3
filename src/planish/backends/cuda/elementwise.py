"""The elementwise operators as Triton text. Operands are names, so they may be repeated."""

import math

import numpy as np

from planish.backends.cuda.writing import KernelWriter, literal, type_name
from planish.ir.graph import Op
from planish.ir.types import BOOL, F32, FLOATS, HALVES, INTEGERS, DType, working_dtype
from planish.ops import Bitcast, Cast, Elementwise

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "eq": "==", "lt": "<", "le": "<="}
_C_NAMES = {"rem": "fmod", "round": "rint"}


def emit_elementwise(k: KernelWriter, op: Op, given: DType, dtype: DType, *operands: str) -> str:
    """Apply an operator that gives `dtype`. `given` is the type of its last operand."""
    match op:
        case Cast():
            return convert(k, operands[0], given, dtype)
        case Bitcast():
            return k.let(f"{operands[0]}.to({type_name(dtype)}, bitcast=True)")
        case Elementwise("where"):
            return k.let(f"tl.where({', '.join(operands)})")
        case Elementwise(function):
            wide = working_dtype(given)
            result = apply(k, function, wide, *(convert(k, x, given, wide) for x in operands))
            return result if dtype == BOOL else convert(k, result, wide, dtype)
    raise AssertionError(f"{op} does not work element by element")


def convert(k: KernelWriter, x: str, given: DType, dtype: DType) -> str:
    if given == dtype:
        return x
    if (given in HALVES and dtype != F32) or (dtype in HALVES and given not in FLOATS):
        return convert(k, convert(k, x, given, F32), F32, dtype)
    if dtype == BOOL:
        return k.let(f"{x} != {literal(0, given)}")
    if given not in FLOATS or dtype not in INTEGERS:
        return k.let(f"cast({x}, {type_name(dtype)})")
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    under, over = k.let(f"{x} <= {literal(low, given)}"), k.let(f"{x} >= {literal(high, given)}")
    inside = k.let(f"cast(tl.where({under} | {over} | ({x} != {x}), {literal(0, given)}, {x}), {type_name(dtype)})")
    return k.let(f"tl.where({under}, {literal(low, dtype)}, tl.where({over}, {literal(high, dtype)}, {inside}))")


def apply(k: KernelWriter, function: str, dtype: DType, *operands: str) -> str:
    if function in _SIGNS:
        return k.let(f" {_SIGNS[function]} ".join(operands))
    kind = _of_flags if dtype == BOOL else _of_floats if dtype in FLOATS else _of_integers
    return k.let(kind(k, function, dtype, operands[0], operands[-1]))


def _of_flags(k: KernelWriter, function: str, dtype: DType, a: str, b: str) -> str:
    return {"not": f"{a} == {literal(0, dtype)}", "min": f"{a} & {b}", "max": f"{a} | {b}"}[function]


def _of_floats(k: KernelWriter, function: str, dtype: DType, a: str, b: str) -> str:
    """Spell a function of floats. Triton's own division and root are approximate, which would spoil an index."""
    one = literal(1, dtype)
    match function:
        case "div":
            return f"tl.div_rn({a}, {b})" if dtype == F32 else f"{a} / {b}"
        case "sqrt":
            return f"tl.sqrt_rn({a})" if dtype == F32 else f"tl.sqrt({a})"
        case "min" | "max":
            return f"tl.{function}imum({a}, {b}, propagate_nan=tl.PropagateNan.ALL)"
        case "neg":
            return f"{a} * {literal(-1, dtype)}"
        case "abs":
            return f"tl.abs({a})"
        case "sigmoid":
            return f"{one} / ({one} + libdevice.exp({a} * {literal(-1, dtype)}))"
        case "gelu" if dtype == F32:  # erfc would be better in the far tail, at twice the cost
            return f"{a} * {literal(0.5, dtype)} * ({one} + libdevice.erf({a} * {literal(math.sqrt(0.5), dtype)}))"
        case "gelu":
            return f"{a} * {literal(0.5, dtype)} * libdevice.erfc({a} * {literal(-math.sqrt(0.5), dtype)})"
        case "pow" | "rem":
            return f"libdevice.{_C_NAMES.get(function, function)}({a}, {b})"
    return f"libdevice.{_C_NAMES.get(function, function)}({a})"


def _of_integers(k: KernelWriter, function: str, dtype: DType, a: str, b: str) -> str:
    signed, bits = dtype.kind == "i", 8 * dtype.itemsize
    zero, one, top = (literal(number, dtype) for number in (0, 1, bits - 1))
    ones = literal(-1 if signed else 2**bits - 1, dtype)
    match function:
        case "neg":
            return f"{zero} - {a}"
        case "abs":
            return f"tl.where({a} < {zero}, {zero} - {a}, {a})"
        case "not":
            return f"{a} ^ {ones}"
        case "min" | "max":
            return f"tl.{function}imum({a}, {b})"
        case "div" | "rem":  # LLVM leaves these two divisors undefined
            flips = k.let(f"{b} == {ones}" if signed else literal(0, BOOL))
            safe = k.let(f"tl.where(({b} == {zero}) | {flips}, {one}, {b})")
            whole = _quotient(k, a, safe, dtype) if signed else k.let(f"{a} // {safe}")
            quotient = f"tl.where({b} == {zero}, {zero}, tl.where({flips}, {zero} - {a}, {whole}))"
            return quotient if function == "div" else f"{a} - {whole} * {safe}"
        case "shl" | "shr":
            valid = k.let(f"({b} >= {zero}) & ({b} <= {top})")
            shifted = f"{a} {'<<' if function == 'shl' else '>>'} tl.where({valid}, {b}, {top})"
            # An arithmetic shift by the most that is allowed has pushed everything out already.
            return shifted if signed and function == "shr" else f"tl.where({valid}, {shifted}, {zero})"
    assert function == "pow"
    is_unit = f"({a} == {one}) | ({a} == {ones})"
    result, square = k.let(f"tl.where({b} < {zero}, tl.where({is_unit}, {one}, {zero}), {one})"), a
    for bit in range(bits):
        result = k.let(f"tl.where((({b} >> {literal(bit, dtype)}) & {one}) != {zero}, {result} * {square}, {result})")
        square = k.let(f"{square} * {square}")
    return result


def _quotient(k: KernelWriter, a: str, b: str, dtype: DType) -> str:
    """Divide by magnitudes. Triton takes a range that is divided to be positive, and gives neighbours one quotient."""
    x, y = (f"tl.abs({operand}).to(tl.u{dtype.name}, bitcast=True)" for operand in (a, b))
    size, zero = k.let(f"({x} // {y}).to({type_name(dtype)}, bitcast=True)"), literal(0, dtype)
    return k.let(f"tl.where(({a} ^ {b}) < {zero}, {zero} - {size}, {size})")
