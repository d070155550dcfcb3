"""Memory that touches a guard page, so that a kernel which strays by one byte kills the process."""

import ctypes
import math
import mmap
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from planish import codegen, lowering
from planish.backends.cpu.runtime.context import Context
from planish.backends.cpu.runtime.driver import Driver
from planish.system import address_of

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
_PAGE, _NO_ACCESS = mmap.PAGESIZE, 0


class Guards:
    """The guard follows the last byte of each buffer, or with `in_front` precedes the first."""

    def __init__(self, in_front=False):
        self.in_front = in_front

    def empty(self, shape, dtype):
        """Every bit is set, so that a float which was never written is NaN."""
        size = math.prod(shape) * dtype.itemsize
        span = -(-size // _PAGE) * _PAGE
        pages = np.frombuffer(mmap.mmap(-1, span + 2 * _PAGE, mmap.MAP_PRIVATE), np.uint8)
        pages[_PAGE : _PAGE + span] = 255
        for guard in (0, _PAGE + span):
            assert _protect(address_of(pages) + guard, _PAGE, _NO_ACCESS) == 0
        return np.ndarray(shape, dtype, pages, _PAGE if self.in_front else _PAGE + span - size)

    def copy(self, array):
        """It cannot be written either."""
        guarded = self.empty(array.shape, array.dtype)
        guarded[...] = array
        start = address_of(guarded)
        if array.size:
            assert _protect(start - start % _PAGE, array.nbytes + start % _PAGE, mmap.PROT_READ) == 0
        return guarded

    @contextmanager
    def everywhere(self, shares_slots=True):
        """For the inputs, outputs, packed weights, slots and scratch of the engines that are built and run meanwhile.

        A slot has room for the largest buffer that it has held. Without `shares_slots`, each buffer has its own, and
        each run new ones.
        """
        run, new_output = Driver._run, Driver._new_output
        pack_weights, assign_slots = codegen.packed_in_memory, lowering.assign_slots

        def guarded_run(driver, arrays, *rest):
            if not shares_slots:
                driver._idle.clear()
            return run(driver, [self.copy(array) for array in arrays], *rest)

        def guarded_output(driver, context, number, shape):
            array = self.empty(shape, new_output(driver, context, number, shape).dtype)
            context.frame[driver._output_words[number]] = address_of(array)
            return array

        def guarded_weights(*arguments):
            return [self.copy(weight) for weight in pack_weights(*arguments)]

        def grow_exactly(context, word, needed, copies, stagger, keep):
            old_address, old_capacity = context.frame[word : word + 2]
            memory = self.empty((needed * copies,), np.dtype(np.uint8))
            if keep:
                ctypes.memmove(address_of(memory), old_address, old_capacity)
            context._memory.pop(old_address, None)
            context._memory[address_of(memory)] = memory
            context.frame[word : word + 2] = [address_of(memory), needed]

        def own_slots(schedule, usual_sizes):
            assign_slots(schedule, usual_sizes)
            if not shares_slots:
                schedule.slots = {buffer: slot for slot, buffer in enumerate(schedule.slots)}

        with ExitStack() as stack:
            for owner, name, replacement in [
                (Driver, "_run", guarded_run),
                (Driver, "_new_output", guarded_output),
                (Context, "_grow", grow_exactly),
                (codegen, "packed_in_memory", guarded_weights),
                (lowering, "assign_slots", own_slots),
            ]:
                stack.enter_context(patch.object(owner, name, replacement))
            yield
