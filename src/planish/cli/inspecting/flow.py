"""Which step of a program reads which, and how much memory lies between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from planish.cli.inspecting.report import Vertex
from planish.interface.text import port_text, type_text
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.interface import Interface, with_role
from planish.ir.program import Allocate, Block, Branch, CallHost, Program, Repeat, RunStep, Swap, walk
from planish.ir.types import TensorType


def buffer_bytes(program: Program, sizes: Mapping[Symbol, int]) -> tuple[int, bool]:
    """Sum the slots for temporaries, and tell whether some are left out because their sizes are not known."""
    slots: dict[int, int] = defaultdict(int)
    unknown = False
    for each in walk(program.body):
        if isinstance(each, Allocate) and (slot := each.buffer.slot) >= program.ports:
            size = dims.product(each.shape) * each.buffer.dtype.itemsize
            if dims.symbols(size) <= sizes.keys():
                slots[slot] = max(slots[slot], dims.evaluate(size, sizes))
            else:
                unknown = True
    return sum(slots.values()), unknown


_Writers: TypeAlias = dict[int, list[int]]  # the vertices that have written what each slot holds


def vertices(program: Program, interface: Interface, sizes: Mapping[Symbol, int]) -> list[Vertex]:
    """List the inputs, steps and outputs, each with those that it reads. The results' shapes are for those sizes."""
    given = {name: slot for slot, name in enumerate(interface.input_tensors)}
    made = {name: slot for slot, name in enumerate(interface.output_tensors, len(interface.input_tensors))}
    found: list[Vertex] = []

    def trace(block: Block, writers: _Writers, within: tuple[str, ...], deciding: list[int]) -> None:
        """Add a vertex for each step. The first of a branch or a loop also reads those that decide whether it runs."""
        first = len(found)
        for instruction in block:
            match instruction:
                case Allocate(buffer, keeps=False):
                    writers[buffer.slot] = []
                case RunStep(step, reads, results):
                    read = _written(writers, reads) + (deciding if len(found) == first else [])
                    for slot, _ in results:  # a kernel may fill only a part of its slot, and a host step takes it anew
                        earlier = [] if isinstance(instruction, CallHost) else _written(writers, [slot])
                        writers[slot] = [*earlier, len(found)]
                    types = ", ".join(_type_at(sizes, y) for _, y in results)
                    found.append(Vertex("step", program.steps[step].name, types, step, tuple(read), within))
                case Swap(one, other):
                    writers[one.slot] = writers[other.slot] = _written(writers, [one.slot, other.slot])
                case Branch(condition, then, otherwise):
                    decide, others = _written(writers, [condition.load.buffer.slot]), dict(writers)
                    trace(then, others, (*within, "then"), decide)
                    trace(otherwise, writers, (*within, "else"), decide)
                    for slot, own in others.items():
                        writers[slot] = list(dict.fromkeys([*own, *_written(writers, [slot])]))
                case Repeat(condition, body):
                    trace(body, writers, (*within, "loop"), _written(writers, [condition.load.buffer.slot]))

    writers: _Writers = {}
    for port in with_role(interface.input_ports, "plain", "tokens", "mask", "state"):
        writers.update({given[name]: [len(found)] for name in port.all_tensors})
        found.append(Vertex("input", port.name, port_text(port)))
    trace(program.body, writers, (), [])
    for port in with_role(interface.output_ports, "plain", "tokens", "state"):
        read = _written(writers, [made[name] for name in port.all_tensors])
        found.append(Vertex("output", port.name, port_text(port), reads=tuple(read)))
    return _reordered(found)


def _type_at(sizes: Mapping[Symbol, int], type: TensorType) -> str:
    shape = [dims.evaluate(dim, sizes) if dims.symbols(dim) <= sizes.keys() else "?" for dim in type.shape]
    return type_text(type.dtype, shape)


def _written(writers: _Writers, slots: Sequence[int]) -> list[int]:
    return [vertex for slot in slots for vertex in writers.get(slot, ())]


def _reordered(found: Sequence[Vertex]) -> list[Vertex]:
    """Order vertices so that lines are short: an input just before its first reader, an output after its writer."""
    roles = "input", "step", "output"
    inputs, steps, outputs = ([i for i, vertex in enumerate(found) if vertex.role == role] for role in roles)
    # An output stands with its last writer, or else at the end.
    anchors = {i: max((x for x in found[i].reads if found[x].role == "step"), default=len(found)) for i in outputs}
    read = {i for vertex in found for i in vertex.reads}
    order = [i for i in inputs if i not in read]
    for i in sorted([*steps, *outputs], key=lambda i: anchors.get(i, i)):
        order += [*(x for x in found[i].reads if found[x].role == "input"), i]
    rows = {i: row for row, i in enumerate(dict.fromkeys(order))}
    return [replace(found[i], reads=tuple(dict.fromkeys(rows[x] for x in found[i].reads))) for i in rows]
