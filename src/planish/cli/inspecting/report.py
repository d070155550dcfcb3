"""What there is to say, before it becomes text, JSON or a page."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from planish.ir.interface import Interface
from planish.ir.program import Step
from planish.runtime.profile import StepProfile


@dataclass(frozen=True)
class Refusal:
    """A node that cannot be converted, and why."""

    node: str
    operator: str
    reason: str


@dataclass(frozen=True)
class HostWork:
    """An operator that would run in Python."""

    name: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Survey:
    """What stands in the way of building a model."""

    refusals: list[Refusal]
    host: list[HostWork]
    unchecked: list[str]  # the nodes whose operators exist, but whose operands' types are not known


@dataclass(frozen=True)
class Vertex:
    """An input, a step or an output, in the order in which they are drawn."""

    role: str
    name: str
    type: str = ""
    step: int | None = None
    reads: tuple[int, ...] = ()  # earlier vertices
    within: tuple[str, ...] = ()  # "loop", "then" or "else", from the outermost


@dataclass
class Description:
    """What is known of an engine's code for one target."""

    interface: Interface
    accuracy: dict[str, float]
    targets: Sequence[str]
    target: str
    file_bytes: int
    runs_here: bool = False  # without a rebuild
    is_current: bool = False  # whether this release made it
    steps: Sequence[Step] = ()
    code_bytes: int | None = None  # None if this release cannot read the code, and so knows no steps
    weight_bytes: int | None = None
    buffer_bytes: int | None = None
    has_further_buffers: bool = False  # whose sizes depend on data
    sizes: dict[str, int] = field(default_factory=dict)  # for which the buffers are counted and the steps timed
    vertices: Sequence[Vertex] = ()
    profile: Sequence[StepProfile] | None = None

    @property
    def host(self) -> list[HostWork]:
        return [HostWork(step.name, step.nodes) for step in self.steps if step.where == "host"]


@dataclass(frozen=True)
class Report:
    name: str
    kind: str  # "model" or "engine"
    operators: dict[str, int]  # of an ONNX model
    found: Description | Survey
