"""Generating a CPU's code."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import planish.backends.cpu.kernels  # noqa: F401
from planish.backends.cpu.driver import emit_driver
from planish.backends.cpu.entry import Entry
from planish.backends.cpu.kernels.dot_instructions import fast_products
from planish.backends.cpu.kernels.loop import Loop, OrderedLoop
from planish.backends.cpu.kernels.recurrence import whole_loop
from planish.backends.cpu.kernels.registry import CANDIDATES, Setting
from planish.backends.cpu.language import Library
from planish.backends.cpu.machine_code import image_of
from planish.backends.cpu.pool import emit_pool
from planish.backends.cpu.roofline import emit_roofline
from planish.backends.cpu.runtime.code import CpuCode
from planish.backends.cpu.runtime.image import Image
from planish.backends.cpu.runtime.roofline import Roofline
from planish.backends.cpu.targets import TARGETS, Target, find_target
from planish.cache.store import Cache
from planish.ir.dims import Symbol
from planish.ir.graph import Node
from planish.ir.schedule import Lowered
from planish.lowering.candidates import Candidate, GenericKernels
from planish.ops.products import FastProducts
from planish.system.processor import Processor, this_processor


@dataclass(frozen=True)
class CpuBackend:
    target: Target

    has_exact_tactics = True

    @property
    def generic(self) -> GenericKernels:
        return GenericKernels(
            "native", Loop(), OrderedLoop(), transposes=True, recurrence=functools.partial(whole_loop, self.target)
        )

    @property
    def products(self) -> FastProducts:
        return fast_products(self.target)

    def candidates(self, node: Node, usual_sizes: Mapping[Symbol, int]) -> Iterator[Candidate]:
        if lister := CANDIDATES.get(type(node.op)):
            yield from lister(node.op, node, Setting(self.target, usual_sizes))

    def generate(self, lowered: Lowered, cache: Cache | None) -> CpuCode:
        program, library = lowered.program, Library(self.target)
        entry = Entry(library, lowered)
        return CpuCode(
            image=image_of(library, "engine", cache),
            pool_image=_common_image(emit_pool, "pool", basic_target(self.target), cache),
            driver_image=_common_image(emit_driver, "driver", basic_target(self.target), cache),
            layout=entry.layout,
            faults=tuple(entry.faults),
            takes_seeds=program.takes_seeds,
            calls_host=bool(program.host_calls),
        )


def basic_target(target: Target) -> Target:
    """Find the target of the same architecture and system that asks nothing of the processor."""
    processor = Processor(target.processor.architecture, ())
    return replace(next(each for each in TARGETS.values() if each.processor == processor), system=target.system)


@functools.lru_cache(8)
def _common_image(emit: Callable[[Library], object], name: str, target: Target, cache: Cache | None) -> Image:
    """Generate code that serves every engine of a process."""
    emit(library := Library(target))
    return image_of(library, name, cache)


@functools.cache
def roofline() -> Roofline:
    library = Library(replace(find_target(None), processor=this_processor()))
    emit_roofline(library)
    return Roofline(image_of(library, "roofline"))
