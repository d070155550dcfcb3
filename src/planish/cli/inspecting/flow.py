"""Which step of a program reads which, and how much memory lies between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from planish.cli.inspecting.report import Vertex
from planish.interface.text import port_text, type_text
from planish.ir import dims
from planish.ir.dims import Dim, Symbol
from planish.ir.interface import Interface, with_role
from planish.ir.program import Allocate, Block, Branch, CallHost, Program, Repeat, RunStep, Swap, walk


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


@dataclass(eq=False)
class _Point:
    """A vertex that has no number yet."""

    role: str
    name: str
    type: str = ""
    reads: list["_Point"] = field(default_factory=list)
    within: tuple[str, ...] = ()
    step: int | None = None


_Writers: TypeAlias = dict[int, list[_Point]]  # of what each slot holds


def vertices(program: Program, interface: Interface, sizes: Mapping[Symbol, int]) -> list[Vertex]:
    """List the inputs, steps and outputs, each with those that it reads. The results' shapes are for those sizes."""
    given = {name: slot for slot, name in enumerate(interface.input_tensors)}
    made = {name: slot for slot, name in enumerate(interface.output_tensors, len(interface.input_tensors))}
    writers: _Writers = {}
    inputs = []
    for port in with_role(interface.input_ports, "plain", "tokens", "mask", "state"):
        inputs.append(_Point("input", port.name, port_text(port)))
        writers.update({given[name]: inputs[-1:] for name in port.all_tensors})
    steps = _trace(program.body, writers, (), [])
    for point, run in zip(steps, (each for each in walk(program.body) if isinstance(each, RunStep))):
        point.name = program.steps[run.step].name
        point.type = ", ".join(type_text(y.dtype, [_size(dim, sizes) for dim in y.shape]) for _, y in run.results)
    outputs = [
        _Point("output", port.name, port_text(port), _written(writers, [made[name] for name in port.all_tensors]))
        for port in with_role(interface.output_ports, "plain", "tokens", "state")
    ]
    return _numbered(inputs, steps, outputs)


def _size(dim: Dim, sizes: Mapping[Symbol, int]) -> int | str:
    return dims.evaluate(dim, sizes) if dims.symbols(dim) <= sizes.keys() else "?"


def _written(writers: _Writers, slots: Sequence[int]) -> list[_Point]:
    return [point for slot in slots for point in writers.get(slot, ())]


def _trace(block: Block, writers: _Writers, within: tuple[str, ...], deciding: list[_Point]) -> list[_Point]:
    """Make a point for each step. The first of a branch or a loop also reads the steps that decide whether it runs."""
    points: list[_Point] = []
    for instruction in block:
        match instruction:
            case Allocate(buffer, keeps=False):
                writers[buffer.slot] = []
            case RunStep(step, reads, results):
                read = _written(writers, reads) + ([] if points else deciding)
                points.append(_Point("step", "", "", read, within, step))
                for slot, _ in results:  # a kernel may fill only a part of its slot, and a host step takes it anew
                    earlier = [] if isinstance(instruction, CallHost) else _written(writers, [slot])
                    writers[slot] = [*earlier, points[-1]]
            case Swap(first, second):
                writers[first.slot] = writers[second.slot] = _written(writers, [first.slot, second.slot])
            case Branch(condition, then, otherwise):
                decide, others = _written(writers, [condition.load.buffer.slot]), dict(writers)
                points += _trace(then, others, (*within, "then"), decide)
                points += _trace(otherwise, writers, (*within, "else"), decide)
                for slot, own in others.items():
                    writers[slot] = list(dict.fromkeys([*own, *_written(writers, [slot])]))
            case Repeat(condition, body):
                points += _trace(body, writers, (*within, "loop"), _written(writers, [condition.load.buffer.slot]))
    return points


def _numbered(inputs: Sequence[_Point], steps: Sequence[_Point], outputs: Sequence[_Point]) -> list[Vertex]:
    """Order the points so that lines are short: an input just before its first reader, an output after its writer."""
    for point in (*steps, *outputs):
        point.reads = list(dict.fromkeys(point.reads))
    after: dict[_Point | None, list[_Point]] = defaultdict(list)
    for output in outputs:
        written = (point for point in output.reads if point.step is not None)
        after[max(written, key=lambda point: point.step or 0, default=None)].append(output)
    read = {other for point in (*steps, *outputs) for other in point.reads}
    order = [point for point in inputs if point not in read]
    for point in [*(each for step in steps for each in (step, *after[step])), *after[None]]:
        order += [*(other for other in point.reads if other.role == "input"), point]
    numbers = {point: number for number, point in enumerate(dict.fromkeys(order))}
    return [
        Vertex(point.role, point.name, point.type, point.step, tuple(numbers[x] for x in point.reads), point.within)
        for point in numbers
    ]
