"""Fold a loop into the kernel whose result only it reads, so that the result never reaches memory."""

from collections import Counter
from dataclasses import replace

from planish.ir import dims, records
from planish.ir.program import Allocate, Block, Branch, Instruction, Launch, Program, Repeat, buffers_of, walk
from planish.ir.tensors import Buffer, Load, Store, Tensor, inverse
from planish.lowering.candidates import Kernels
from planish.lowering.fusion import is_unwieldy


def fuse_epilogues(program: Program, backend: Kernels) -> None:
    mentions = Counter(buffer for instruction in walk(program.body) for buffer in buffers_of(instruction))
    mentions.update(program.outputs)

    def fuse_block(block: Block) -> Block:
        result: list[Instruction] = []
        allocations: dict[Buffer, Allocate] = {}
        producers: dict[Buffer, Launch] = {}
        absorbed: set[int] = set()
        for instruction in block:
            match instruction:
                case Branch(condition, then, otherwise):
                    instruction = Branch(condition, fuse_block(then), fuse_block(otherwise))
                case Repeat(condition, body):
                    instruction = Repeat(condition, fuse_block(body))
                case Allocate(buffer, keeps=False):
                    allocations[buffer] = instruction
                case Launch(backend.loop):
                    read = buffers_of(instruction)
                    for buffer in [buffer for buffer in reversed(producers) if buffer in read]:
                        if fused := _fused(producers[buffer], instruction):
                            absorbed |= {id(producers.pop(buffer)), id(allocations[buffer])}
                            instruction = fused
                            break
            if isinstance(instruction, Launch) and instruction.kernel not in (backend.loop, backend.ordered_loop):
                written = instruction.result.load.buffer
                if mentions[written] == 3 and written in allocations:  # allocated, written here, and read once
                    producers[written] = instruction
            result.append(instruction)
        return tuple(instruction for instruction in result if id(instruction) not in absorbed)

    program.body = fuse_block(program.body)


def _fused(producer: Launch, reader: Launch) -> Launch | None:
    """The producer with the reader as its epilogue, if the reader meets each element exactly once."""
    made, buffer = producer.result, producer.result.load.buffer
    load, *others = {load for load in records.find(reader.result, Load) if load.buffer is buffer}
    read = Tensor(reader.result.shape, load)
    if others or not read.is_view or load.position.offset != made.load.position.offset:
        return None
    if reader.result.load.buffer is buffer or dims.product(read.shape) != dims.product(made.shape):
        return None
    made_order, read_order = made.dense_order(), read.dense_order()
    if made_order is None or read_order is None:
        return None
    in_memory_order = reader.result.transpose(read_order).reshape(made.transpose(made_order).shape)
    if in_memory_order is None:
        return None
    assert isinstance(made.expr, Store)
    value = made.expr.value
    aligned = in_memory_order.transpose(inverse(made_order))
    result = records.replace(aligned, Load, lambda load: value if load.buffer is buffer else load)
    if is_unwieldy(result.expr):
        return None
    return replace(producer, result=result, sources=tuple(dict.fromkeys(producer.sources + reader.sources)))
