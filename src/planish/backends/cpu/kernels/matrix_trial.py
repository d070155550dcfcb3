"""The trial that code with AMX carries: its microkernel against the twin, in a process that may crash.

Only if they agree does the calling process ask for the permission, which it could not give back.
"""

from functools import partial

from planish.backends.cpu.kernels.matrix_tile import DOTS, LINE_BYTES, STEP_BYTES, MatrixTile, Strip
from planish.backends.cpu.language import Function, Library, Pointer, select
from planish.backends.cpu.language.tiles import ROW_BYTES, STATE_BYTES, TILE_ROWS, TileUnit
from planish.backends.cpu.runtime.tile_trial import TRIAL, Verdict
from planish.backends.cpu.systems import system_calls
from planish.ir.types import BF16, I64, U8
from planish.system import STACK_BYTES

_STEPS = 3
_STRIDE = (_STEPS + 2) * ROW_BYTES
_LEFT_BYTES, _SUMS_BYTES = 2 * TILE_ROWS * _STRIDE, 2 * TILE_ROWS * LINE_BYTES
_OPERAND_WORDS = (_LEFT_BYTES + (_STEPS + 1) * STEP_BYTES) // 8
# Knuth's linear congruential generator.
_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407
# Four bfloats of either sign, between 2 and 8 and with five bits of fraction. Their sums are exact in any order, so a
# processor that only rounds otherwise than the manual says still passes.
_RANDOM_BITS, _SET_BITS = 0x80FC_80FC_80FC_80FC - 2**64, 0x4000_4000_4000_4000


def add_trial(library: Library) -> None:
    library.shared(TRIAL, partial(_trial, library))


def _trial(library: Library) -> Function:
    comparison, f = _comparison(library), Function(library, TRIAL, 0, exported=True, effort="none")
    calls = system_calls(f)
    with f.when((stack := calls.map(STACK_BYTES)).equals(0)):
        f.finish(Verdict.NOT_STARTED)
    verdict = calls.apart(comparison, Pointer.at(stack + STACK_BYTES, U8))
    calls.unmap(stack, STACK_BYTES)
    with f.when(verdict.differs(Verdict.PASSED)):
        f.finish(verdict)
    f.finish(select(calls.ask_for_tiles(), Verdict.PASSED, Verdict.REFUSED))
    return f


def _comparison(library: Library) -> Function:
    f = Function(library, "compare_tiles", 0, effort="none")
    with f.when(~system_calls(f).ask_for_tiles()):
        f.finish(Verdict.REFUSED)
    state, operands, random = f.stack(STATE_BYTES // 8), f.stack(_OPERAND_WORDS), f.variable(0)
    results, panel = [f.stack(_SUMS_BYTES // 8) for _ in range(2)], operands.address + _LEFT_BYTES
    for dot in DOTS:
        for word in f.loop(_OPERAND_WORDS):
            random.value = random.value * _MULTIPLIER + _INCREMENT
            bits = random.value ^ random.value >> 32
            operands[word] = bits & _RANDOM_BITS | _SET_BITS if dot.left == BF16 else bits
        for rows in f.loop(2 * TILE_ROWS + 1, TILE_ROWS, TILE_ROWS):
            strip = Strip(rows, operands.address, _STRIDE, _STEPS, panel, panel + _STEPS * STEP_BYTES, 0)
            for is_real, sums in zip((True, False), results):
                unit = TileUnit(f, state, is_real)
                unit.configure()
                MatrixTile(dot).multiply_strip(unit, strip._replace(out=sums.address))
                unit.release()
            for word in f.loop(rows * LINE_BYTES // I64.itemsize):
                with f.when(results[0][word].differs(results[1][word])):
                    f.finish(Verdict.DIFFERS)
    f.finish(Verdict.PASSED)
    return f
