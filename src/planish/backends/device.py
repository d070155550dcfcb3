"""What the compiler asks of a back end, beyond what lowering does."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from planish.ir.dims import Symbol
from planish.ir.graph import Graph, Node
from planish.ir.program import Program
from planish.lowering.backend import Backend
from planish.ops.products import FastProducts
from planish.runtime.executable import Executable
from planish.runtime.runner import Runner
from planish.tuning.combinations import AutoTuneCombination


class Device(Backend, Protocol):
    @property
    def kind(self) -> str:
        """Either "cpu" or "cuda"."""

    @property
    def runs_here(self) -> bool:
        """Whether this machine can run what it generates."""

    @property
    def identity(self) -> str:
        """Devices with the same one share their timings. It is empty where timing means nothing."""

    @property
    def products(self) -> FastProducts: ...

    def offers(self, node: Node, sizes: Mapping[Symbol, int], tf32: bool = False) -> Sequence[AutoTuneCombination]:
        """The ways to run a node, if it has several. The rule's own comes first, and may depend on the usual sizes.

        A quick build tries only that and the second offer, which should have what is most promising.
        On a CPU all give the same bits. Only with `tf32` may a way round the factors of a float32 product.
        """

    def generate(self, graph: Graph, program: Program) -> Executable: ...

    def start(self, executable: Executable) -> Runner: ...
