"""Buffers whose lives do not overlap share a slot of memory."""

from collections.abc import Mapping

from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.program import Allocate, Block, Repeat, blocks_of, buffers_of, walk
from planish.ir.schedule import Schedule
from planish.ir.size_hints import likely_size
from planish.ir.tensors import Buffer


def assign_slots(schedule: Schedule, usual_sizes: Mapping[Symbol, int]) -> None:
    """Give each buffer a slot, by best fit at the likely sizes, and drop the weights that nothing reads."""
    lives = _lives(schedule.body)
    schedule.weights = {weight: buffer for weight, buffer in schedule.weights.items() if buffer in lives}
    fixed = [*schedule.inputs, *schedule.outputs, *schedule.weights.values()]
    schedule.slots = {buffer: slot for slot, buffer in enumerate(fixed)}
    shapes = {step.buffer: step.shape for step in walk(schedule.body) if isinstance(step, Allocate)}
    capacity: list[int] = []
    busy_until: list[int] = []
    for buffer, (birth, death) in lives.items():
        if buffer in schedule.slots:
            continue
        size = likely_size(dims.product(shapes.get(buffer, (0,))), usual_sizes) * buffer.dtype.itemsize
        free = [slot for slot, end in enumerate(busy_until) if end < birth]
        if free:
            # The least growth, then the least waste, then the one that is most likely still in cache.
            slot = min(free, key=lambda s: (max(size - capacity[s], 0), capacity[s] - size, -busy_until[s]))
            capacity[slot], busy_until[slot] = max(capacity[slot], size), death
        else:
            slot = len(capacity)
            capacity.append(size)
            busy_until.append(death)
        schedule.slots[buffer] = len(fixed) + slot


def _lives(body: Block) -> dict[Buffer, tuple[int, int]]:
    """The first and the last instruction that touch each buffer, in order of birth."""
    lives: dict[Buffer, tuple[int, int]] = {}
    now = 0

    def visit(block: Block) -> None:
        nonlocal now
        for instruction in block:
            start = now = now + 1
            for buffer in buffers_of(instruction):
                lives[buffer] = lives.get(buffer, (now, now))[0], now
            for inner in blocks_of(instruction):
                visit(inner)
            if isinstance(instruction, Repeat):  # what a loop reads from outside must outlast its every round
                lives.update({b: (birth, now) for b, (birth, death) in lives.items() if birth < start <= death})

    visit(body)
    return lives
