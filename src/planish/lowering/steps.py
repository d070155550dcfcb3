"""The last stage of lowering: make a schedule into a program, and say what each step is and costs."""

from planish.ir import dims, records
from planish.ir.dims import Dim
from planish.ir.graph import Graph, Node
from planish.ir.program import Block, CallHost, Cost, Launch, Program, RunStep, Step, with_blocks
from planish.ir.schedule import Lowered, Schedule, Work
from planish.ir.tensors import Buffer, Load, Store, Tensor
from planish.ir.types import STRING, DType
from planish.lowering.candidates import GenericKernels
from planish.ops.control import If, While
from planish.ops.host import HostOp
from planish.ops.plugins import PluginCall
from planish.ops.products import Contraction
from planish.ops.variants import Configured


def number_steps(graph: Graph, schedule: Schedule, generic: GenericKernels) -> Lowered:
    """Put each buffer in its slot, and take the work out of the instructions, which keep only its number."""
    work: list[Work] = []

    def numbered(block: Block) -> Block:
        return tuple(number(each) if isinstance(each, Work) else with_blocks(each, numbered) for each in block)

    def number(step: Work) -> RunStep:
        work.append(step)
        return _instruction(len(work) - 1, step)

    body = numbered(records.replace(schedule.body, Buffer, lambda buffer: Buffer(buffer.dtype, schedule.slots[buffer])))
    weight_slots = {schedule.slots[buffer] for buffer in schedule.weights.values()}
    program = Program(
        symbols=tuple(sorted(graph.symbols(), key=lambda symbol: symbol.name)),
        slots=max(schedule.slots.values(), default=-1) + 1,
        ports=len(graph.inputs) + len(graph.outputs),
        body=body,
        steps=tuple(_step(step, generic) for step in work),
        costs=tuple(_cost(step, weight_slots) for step in work),
        strings=tuple(schedule.strings),
        compares_strings=any(map(_compares_strings, graph.walk())),
    )
    return Lowered(program, tuple(work), tuple(schedule.weights), tuple(y.shape for y in graph.outputs))


def _compares_strings(node: Node) -> bool:
    """Whether native code does more with strings than to move them, or to look them up among constants."""
    if isinstance(node.op, HostOp | If | While):
        return False
    return any(x.dtype == STRING for x in node.inputs) and any(y.dtype != STRING for y in node.outputs)


def _instruction(number: int, work: Work) -> RunStep:
    epilogues = [(y.expr.value, y.expr.target.position) for y in work.results if isinstance(y.expr, Store)]
    reads = tuple(dict.fromkeys(buffer.slot for buffer in records.find((work.operands, *epilogues), Buffer)))
    results = tuple((y.load.buffer.slot, y.type) for y in work.results)
    if work.kernel or not work.node:
        return Launch(number, reads, results)
    return CallHost(number, reads, results, work.node.op, work.operands, isinstance(work.node.op, PluginCall))


def _step(work: Work, generic: GenericKernels) -> Step:
    """Describe a step. Unless its kernel has a `name`, it is called after its operator's name in engine files."""
    op, result = work.node and work.node.op, work.results[0]
    where = generic.where if work.kernel else "host"
    if isinstance(op, Configured):
        variant, first = op.variant, len(work.operands)
        return Step(op.label, where, work.sources, variant.types[first], variant.layouts[first].value, variant.tactic)
    if isinstance(op, HostOp):
        return Step(op.label, where, work.sources, result.dtype, "LINEAR", 0)
    name = getattr(work.kernel, "name", None) or records.WIRE_NAMES[type(op)].lower()
    channels_last = result.rank > 2 and result.strides[1] == 1 != result.shape[1] and result.strides[-1] != 1
    layout = "LINEAR" if not channels_last else "DHWC" if result.rank == 5 else "HWC"
    kind = getattr(work.kernel, "kind", Step.kind)
    return Step(name, where, work.sources, _working_dtype(work), layout, work.tactic, kind)


def _working_dtype(work: Work) -> DType:
    """Find the type that a step runs in. For a product that is its narrowest factor's, whatever its epilogue does."""
    if not (node := work.node) or node.operations == 0:
        stores = list(records.find(work.results[0], Store))  # the outer ones are conversions of the last
        return stores[-1].dtype if stores else work.results[0].dtype
    factors = node.inputs[:2] if isinstance(node.op, Contraction) and node.op.sums else node.outputs
    return min((x.dtype for x in reversed(factors)), key=lambda dtype: dtype.itemsize)


def _cost(work: Work, weight_slots: set[int]) -> Cost:
    tensors = (*work.operands, *work.results)
    touched = {load: _bytes(Tensor(x.shape, load)) for x in tensors for load in records.find(x.expr, Load)}
    return Cost(
        work.node.operations if work.node else work.operations,
        dims.total(size for load, size in touched.items() if load.buffer.slot in weight_slots),
        dims.total(size for load, size in touched.items() if load.buffer.slot not in weight_slots),
    )


def _bytes(x: Tensor) -> Dim:
    """Count the bytes that a load meets. An axis counts unless neither the address nor an index moves along it."""
    moving = [size for axis, size in enumerate(x.shape) if any(p.strides[axis] != 0 for p in x.positions)]
    return dims.product(moving) * x.dtype.itemsize
