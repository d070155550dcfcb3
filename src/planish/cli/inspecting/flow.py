"""Which step reads which, and how much memory lies between them.

An engine file keeps neither, so its graph is lowered again, which needs no code and no particular processor. Tactics
only add or spare copies between layouts, so that program is laid beside the stored steps and differences are bridged.
"""

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from planish.backends.device import Device
from planish.cli.inspecting.report import Vertex
from planish.cli.ports import port_text, type_text
from planish.ir import dims, records
from planish.ir.dims import Dim, Symbol
from planish.ir.graph import Graph
from planish.ir.interface import with_role
from planish.ir.program import Allocate, Block, Branch, Launch, Program, Repeat, Swap, Work, walk, work_of
from planish.ir.tensors import Buffer, Store, Tensor
from planish.lowering import lower
from planish.passes.configuring import configure_plugins
from planish.runtime.executable import Step


def plan(graph: Graph, device: Device, usual_sizes: Mapping[Symbol, int]) -> Program:
    backend = device.backend
    return lower(
        configure_plugins(graph, {})[0], backend, usual_sizes, lambda node: next(backend.candidates(node, usual_sizes))
    )


def buffer_bytes(program: Program, sizes: Mapping[Symbol, int]) -> tuple[int, bool]:
    """Of the slots for what is neither input, output nor weight; and whether some have sizes that are not known."""
    slots: dict[int, int] = defaultdict(int)
    unknown = False
    for step in walk(program.body):
        if isinstance(step, Allocate) and step.buffer not in program.outputs and step.buffer in program.slots:
            size, slot = dims.product(step.shape) * step.buffer.dtype.itemsize, program.slots[step.buffer]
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


def vertices(graph: Graph, program: Program, steps: Sequence[Step], sizes: Mapping[Symbol, int]) -> list[Vertex]:
    """The shapes of the steps' results are for those `sizes`."""
    writers: dict[Buffer, list[_Point]] = defaultdict(list)
    interface, inputs = graph.interface, []
    given, made = dict(zip(graph.input_names, program.inputs)), dict(zip(graph.output_names, program.outputs))
    for port in with_role(interface.input_ports, "plain", "tokens", "mask", "state"):
        inputs.append(_Point("input", port.name, port_text(port)))
        writers.update({given[name]: inputs[-1:] for name in port.all_tensors})
    planned = _trace(program.body, writers, (), [])
    for point, step in zip(planned, work_of(program)):
        point.type = ", ".join(type_text(y.dtype, [_size(dim, sizes) for dim in y.shape]) for y in _results(step))
    outputs = [
        _Point("output", port.name, port_text(port), [x for name in port.all_tensors for x in writers[made[name]]])
        for port in with_role(interface.output_ports, "plain", "tokens", "state")
    ]
    return _numbered(inputs, _aligned(planned, work_of(program), steps), outputs)


def _results(step: Work) -> tuple[Tensor, ...]:
    return (step.result,) if isinstance(step, Launch) else step.results


def _size(dim: Dim, sizes: Mapping[Symbol, int]) -> int | str:
    return dims.evaluate(dim, sizes) if dims.symbols(dim) <= sizes.keys() else "?"


def _trace(
    block: Block, writers: dict[Buffer, list[_Point]], within: tuple[str, ...], deciding: list[_Point]
) -> list[_Point]:
    """A point for each step. The first one of a branch or a loop also reads the steps that decide whether it runs."""

    def sources(record: object) -> list[_Point]:
        return [point for buffer in records.find(record, Buffer) for point in writers[buffer]]

    points: list[_Point] = []
    for step in block:
        if isinstance(step, Work):
            results = _results(step)
            stores = [(y.expr.value, y.expr.target.position) for y in results if isinstance(y.expr, Store)]
            reads = sources((step.operands, *stores)) + ([] if points else deciding)
            points.append(_Point("step", "", "", reads, within))
            for y in results:
                writers[y.load.buffer] = [*writers[y.load.buffer], points[-1]]
        elif isinstance(step, Swap):
            writers[step.first] = writers[step.second] = [*writers[step.first], *writers[step.second]]
        elif isinstance(step, Branch):
            for label, inner in ("then", step.then), ("else", step.otherwise):
                points += _trace(inner, writers, (*within, label), sources(step.condition))
        elif isinstance(step, Repeat):
            points += _trace(step.body, writers, (*within, "loop"), sources(step.condition))
    return points


def _aligned(points: Sequence[_Point], planned: Sequence[Work], stored: Sequence[Step]) -> list[_Point]:
    """A point for each stored step. Planned ones that have none keep `step` None, and are read through."""
    ours = [(isinstance(step, Launch) and step.node is None, step.sources) for step in planned]
    theirs = [(step.name.endswith("loop"), step.nodes) for step in stored]
    twins: dict[int, _Point] = {}
    for _, a, a_end, b, b_end in difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        twins.update(zip(range(b_end - 1, b - 1, -1), reversed(points[a:a_end])))
    aligned: list[_Point] = []
    for number in reversed(range(len(stored))):
        point = twins.get(number) or _Point("step", "")
        if number not in twins and aligned:  # a copy of the next step's first operand
            point.reads, point.within = aligned[-1].reads[:1], aligned[-1].within
            aligned[-1].reads[:1] = [point]
        point.name, point.step = stored[number].name, number
        aligned.append(point)
    return aligned[::-1]


def _numbered(inputs: Sequence[_Point], steps: Sequence[_Point], outputs: Sequence[_Point]) -> list[Vertex]:
    """An input comes just before its first reader, and an output just after its last writer, to keep lines short."""
    for point in (*steps, *outputs):
        point.reads = _drawn(point.reads)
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


def _drawn(reads: Sequence[_Point]) -> list[_Point]:
    found = (_drawn(point.reads) if point.role == "step" and point.step is None else [point] for point in reads)
    return list(dict.fromkeys(point for points in found for point in points))
