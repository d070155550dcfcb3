"""What every back end puts beside its code: ports, weights, and what users are told about the steps."""

from collections.abc import Iterable

from planish import ops
from planish.backends.cpu.runtime.frame import FrameLayout
from planish.ir import dims, records
from planish.ir.dims import Dim
from planish.ir.graph import Graph
from planish.ir.program import CallHost, DrawNumber, Launch, Program, Require, Work, walk, work_of
from planish.ir.tensors import Buffer, IndexFault, Load, Tensor
from planish.ir.types import DType
from planish.ops.variants import Configured
from planish.runtime.executable import Cost, Executable, HostCall, Step
from planish.system import Processor


def executable_of(
    graph: Graph,
    program: Program,
    target: str,
    processor: Processor,
    code: bytes,
    checks: Iterable[Require],
    faults: Iterable[IndexFault],
    host_calls: Iterable[HostCall],
) -> Executable:
    """The last three are in the order in which the code numbers them."""
    weights, work = set(program.weights.values()), work_of(program)
    return Executable(
        target=target,
        processor=processor,
        code=code,
        layout=FrameLayout.of(graph, program),
        inputs=tuple(zip(graph.input_names, (value.type for value in graph.inputs))),
        outputs=tuple(zip(graph.output_names, (value.type for value in graph.outputs))),
        interface=graph.interface,
        weights=tuple(program.weights),
        checks=tuple(checks),
        faults=tuple(faults),
        host_calls=tuple(host_calls),
        draws=any(isinstance(step, DrawNumber) for step in walk(program.body)),
        steps=tuple(_step(step, "gpu" if processor.architecture == "cuda" else "native") for step in work),
        costs=tuple(_cost(step, weights) for step in work),
    )


def _step(step: Work, where: str) -> Step:
    if not isinstance(step, Launch):
        where = "host" if isinstance(step, CallHost) else where
        if isinstance(op := step.op, Configured):
            first = len(step.operands)
            return Step(
                op.label,
                where,
                step.sources,
                op.variant.types[first],
                op.variant.layouts[first].value,
                op.variant.tactic,
            )
        name = op.label if isinstance(op, ops.HostOp) else type(op).__name__.lower()
        return Step(name, where, step.sources, step.results[0].dtype, "LINEAR", 0)
    result = step.result
    channels_last = result.rank > 2 and result.strides[1] == 1 != result.shape[1] and result.strides[-1] != 1
    layout = "LINEAR" if not channels_last else "DHWC" if result.rank == 5 else "HWC"
    name = type(step.kernel).__name__.removesuffix("Kernel").lower()
    return Step(name, where, step.sources, _working_dtype(step), layout, step.tactic)


def _working_dtype(step: Launch) -> DType:
    """A product is known by its narrowest factor, whatever its epilogue makes of the result."""
    if not (node := step.node) or node.operations == 0:
        return step.result.dtype
    factors = node.inputs[:2] if isinstance(node.op, ops.Contraction) and node.op.sums else node.outputs
    return min((x.dtype for x in reversed(factors)), key=lambda dtype: dtype.itemsize)


def _cost(step: Work, weights: set[Buffer]) -> Cost:
    tensors = (*step.operands, *([step.result] if isinstance(step, Launch) else step.results))
    touched = {load: _bytes(Tensor(x.shape, load)) for x in tensors for load in records.find(x.expr, Load)}
    return Cost(
        step.node.operations if isinstance(step, Launch) and step.node else 0,
        sum((size for load, size in touched.items() if load.buffer in weights), 0),
        sum((size for load, size in touched.items() if load.buffer not in weights), 0),
    )


def _bytes(x: Tensor) -> Dim:
    """An axis counts unless neither the address nor an index moves along it."""
    moving = [size for axis, size in enumerate(x.shape) if any(p.strides[axis] != 0 for p in x.positions)]
    return dims.product(moving) * x.dtype.itemsize
