"""Machine code for one target, with what Python must know to run it."""

from dataclasses import dataclass, field

from planish.backends.cpu.runtime.frame import FrameLayout
from planish.ir import records
from planish.ir.dims import Dim
from planish.ir.graph import Op
from planish.ir.interface import Interface
from planish.ir.program import Require, Weight
from planish.ir.tensors import IndexFault
from planish.ir.types import DType, TensorType
from planish.system import Processor


@records.stored
@dataclass(frozen=True)
class Step:
    """One kernel launch or host call of an engine."""

    name: str
    where: str  # "native", "gpu" or "host"
    nodes: tuple[str, ...]  # the names of the model's nodes whose work it does
    dtype: DType
    layout: str  # of its result: "LINEAR", or "HWC" or "DHWC" for channels last
    tactic: int


@records.stored
@dataclass(frozen=True)
class Cost:
    """What one call of a step has to do."""

    operations: Dim
    weight_bytes: Dim
    other_bytes: Dim


@records.stored
@dataclass(frozen=True)
class HostCall:
    op: Op
    operands: tuple[tuple[int, Dim, TensorType], ...]  # each with its slot and offset
    results: tuple[tuple[int, TensorType], ...]  # each with its slot
    sources: tuple[str, ...]


@records.stored
@dataclass(frozen=True)
class Executable:
    """The slots are the inputs, the outputs and the weights, in this order, and then those for temporaries."""

    target: str
    processor: Processor
    code: bytes
    layout: FrameLayout
    inputs: tuple[tuple[str, TensorType], ...]
    outputs: tuple[tuple[str, TensorType], ...]
    weights: tuple[Weight, ...]
    checks: tuple[Require, ...]
    faults: tuple[IndexFault, ...]
    host_calls: tuple[HostCall, ...]
    draws: bool  # whether it needs random numbers
    steps: tuple[Step, ...]
    costs: tuple[Cost, ...]  # of each step
    interface: Interface = field(default_factory=Interface)
    accuracy: tuple[tuple[str, float], ...] = ()
    # The thread pool's own. Compiling it while loading would page in another 30 MB of LLVM.
    pool_code: bytes = b""
