"""Fold a loop into the kernel whose result only it reads, so that the result never reaches memory."""

from collections import Counter
from dataclasses import replace

from planish.ir import dims, records
from planish.ir.program import Allocate, Block, Instruction, Require, buffers_of, walk, with_blocks
from planish.ir.schedule import Schedule, Work
from planish.ir.tensors import Apply, Buffer, Load, Store, Tensor, inverse
from planish.lowering.candidates import GenericKernels
from planish.lowering.fusion import is_unwieldy
from planish.lowering.layouts import has_many_channels
from planish.ops import Cast, Windowed


def fuse_epilogues(schedule: Schedule, generic: GenericKernels) -> None:
    mentions = Counter(buffer for instruction in walk(schedule.body) for buffer in buffers_of(instruction))
    mentions.update(schedule.outputs)

    def fuse_block(block: Block) -> Block:
        result: list[Instruction] = []
        allocations: dict[Buffer, Allocate] = {}
        producers: dict[Buffer, Work] = {}
        absorbed: set[int] = set()
        for instruction in (with_blocks(each, fuse_block) for each in block):
            match instruction:
                case Allocate(buffer, keeps=False):
                    allocations[buffer] = instruction
                case Work(generic.loop):
                    read = buffers_of(instruction)
                    for buffer in [buffer for buffer in reversed(producers) if buffer in read]:
                        fused = _fused(producers[buffer], instruction)
                        if fused and not (generic.transposes and _scatters(producers[buffer], fused)):
                            absorbed |= {id(producers.pop(buffer)), id(allocations[buffer])}
                            instruction = fused
                            break
            if isinstance(instruction, Work) and _has_epilogue(instruction, generic):
                written = instruction.results[0].load.buffer
                if mentions[written] == 3 and written in allocations:  # allocated, written here, and read once
                    producers[written] = instruction
            result.append(instruction)
        return tuple(instruction for instruction in result if id(instruction) not in absorbed)

    schedule.body = fuse_block(schedule.body)


def _has_epilogue(work: Work, generic: GenericKernels) -> bool:
    """A loop counts too. The copy that a reshape takes is one, and its reader may well want another layout."""
    return (work.node is not None or work.kernel == generic.loop) and isinstance(work.results[0].expr, Store)


def _scatters(producer: Work, fused: Work) -> bool:
    """Whether a window's kernel would store its channels one by one, and they are enough for a loop to transpose."""
    before, after = producer.results[0], fused.results[0]
    if not (producer.node and isinstance(producer.node.op, Windowed)):
        return False
    return before.strides[1] == 1 != after.strides[1] and has_many_channels(before.shape)


def fuse_conversions(schedule: Schedule, generic: GenericKernels) -> None:
    """Let a kernel store its result in a second type too, where a loop would only convert it."""

    def fuse_block(block: Block) -> Block:
        result: list[list[Instruction]] = []
        producers: dict[Buffer, list[Instruction]] = {}  # the items of `result` whose buffers are still as they left
        for instruction in (with_blocks(each, fuse_block) for each in block):
            match instruction, result[-1:]:
                case Work(generic.loop, results=(Tensor(expr=Store(to, Apply(Cast(), _, (Load(source),)))),)), [
                    [Allocate(buffer, keeps=False) as allocation]
                ] if buffer == to.buffer and source in producers and buffer not in schedule.outputs:
                    (producer,) = place = producers[source]
                    assert isinstance(producer, Work) and isinstance(instruction, Work)
                    if buffer not in buffers_of(producer) and (fused := _fused(producer, instruction, keeps=True)):
                        place[:] = allocation, fused
                        del producers[source], result[-1]
                        continue
            result.append([instruction])
            if isinstance(instruction, Work):
                for written in instruction.results:
                    producers.pop(written.load.buffer, None)
                if instruction.kernel != generic.ordered_loop and isinstance(instruction.results[0].expr, Store):
                    producers[instruction.results[0].load.buffer] = result[-1]
            elif not isinstance(instruction, Allocate | Require):
                producers.clear()
        return tuple(instruction for item in result for instruction in item)

    schedule.body = fuse_block(schedule.body)


def _fused(producer: Work, reader: Work, keeps: bool = False) -> Work | None:
    """Make the reader the producer's epilogue, if it meets each element exactly once. With `keeps`, both store."""
    (made,), (wanted,) = producer.results, reader.results
    buffer = made.load.buffer
    load, *others = {load for load in records.find(wanted, Load) if load.buffer == buffer}
    read = Tensor(wanted.shape, load)
    if others or not read.is_view or load.position.offset != made.load.position.offset:
        return None
    if wanted.load.buffer == buffer or dims.product(read.shape) != dims.product(made.shape):
        return None
    made_order, read_order = made.dense_order(), read.dense_order()
    if made_order is None or read_order is None:
        return None
    in_memory_order = wanted.transpose(read_order).reshape(made.transpose(made_order).shape)
    if in_memory_order is None:
        return None
    assert isinstance(made.expr, Store)
    value = made.expr if keeps else made.expr.value
    aligned = in_memory_order.transpose(inverse(made_order))
    result = records.replace(aligned, Load, lambda load: value if load.buffer == buffer else load)
    if is_unwieldy(result.expr):
        return None
    return replace(producer, results=(result,), sources=tuple(dict.fromkeys(producer.sources + reader.sources)))
