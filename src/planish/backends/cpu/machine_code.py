"""From a library of generated functions to an image. Each function is compiled by itself, unless the cache has it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import string_at
from typing import TypeAlias

import llvmlite.binding as llvm

from planish.backends.cpu.language import Library
from planish.backends.cpu.language.assembly import Effort
from planish.backends.cpu.linker import link
from planish.backends.cpu.runtime.image import Image
from planish.backends.cpu.targets import Target
from planish.cache.digests import fingerprint, installed
from planish.cache.members import Member
from planish.cache.store import Cache
from planish.ir.dumps import dump, dumping
from planish.system import host
from planish.system.threads import in_parallel

_Source: TypeAlias = tuple[str, Effort]

# Each thread takes some 10 MB, and few models have more large functions than this.
MOST_THREADS = 16

# llvmlite holds one lock over every call. The threads that go around it hold one of these each.
_llvmlite_lock = llvm.ffi.lib._lock
_busy: set[threading.Lock] = set()


def _before_fork() -> None:
    """Wait until no thread is within LLVM, or else the child might find one of its locks held for ever."""
    _llvmlite_lock.__enter__()
    for lock in list(_busy):
        with lock:
            pass


host.at_fork(before=_before_fork, after_in_parent=_llvmlite_lock.__exit__, after_in_child=_llvmlite_lock.__exit__)


def image_of(library: Library, name: str, cache: Cache | None = None) -> Image:
    """Compile and link a library. The name is for dumps."""
    target, module = library.target, library.module
    attributes, tools = attributes_for(target), (target.processor, target.convention, installed("llvmlite"))
    sources = {body.name: (body.text(attributes), body.effort) for body in module.bodies}
    cache = None if dumping() else cache
    keys = {each: fingerprint(*each, *tools) for each in sources.values() if cache}
    found = {
        each: entry["code"].tobytes() for each, key in keys.items() if cache and (entry := cache.read("kernels", key))
    }
    own, listings = threading.local(), dict[_Source, list[str]]()

    def compiled(source: _Source) -> bytes:
        text, effort = source
        if effort not in (machines := vars(own)):
            machines[effort] = machine_for(target, effort)
        return _object_code(text, effort, machines[effort], listings.setdefault(source, []) if dumping() else None)

    missing = sorted({*sources.values()} - found.keys(), key=lambda each: (each[1] == "none", -len(each[0])))
    for source, code in zip(missing, in_parallel(compiled, missing, MOST_THREADS)):
        found[source] = code
        if cache:
            cache.write("kernels", keys[source], {"code": Member.of(code)})
    for number, suffix in enumerate(("ll", "s")) if dumping() else ():
        dump(f"{name}.{suffix}", "\n".join(listings[each][number] for each in sources.values()))
    exports = [body.name for body in module.bodies if body.is_exported]
    return link([found[each] for each in sources.values()], module.data(), exports)


def attributes_for(target: Target) -> str:
    bits = target.vector_bytes * 8
    widths = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
    return f'nounwind {widths} "tune-cpu"="generic" {target.convention.attributes}'


def machine_for(target: Target, effort: Effort, for_image: bool = True) -> llvm.TargetMachine:
    """Unless it is for an image, it writes the object files that the system's own linker reads."""
    convention = target.convention
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    is_x86 = target.processor.architecture == "x86_64"
    # Or LLVM splits most dot products of int16 in two, which on Intel's cores leaves them no faster than float32.
    tunings = ["fast-dpwssd"] * is_x86
    return llvm.Target.from_triple(convention.image_triple if for_image else convention.triple).create_target_machine(
        cpu="x86-64" if is_x86 else "generic",
        features=",".join(f"+{feature}" for feature in (*target.processor.features, *convention.features, *tunings)),
        opt=0 if effort == "none" else 1,
        reloc="pic",
        codemodel="small",
    )


def _object_code(text: str, effort: Effort, machine: llvm.TargetMachine, listings: list[str] | None) -> bytes:
    # A context keeps every constant and type that it has met, and serves one thread at a time.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        if effort != "none":
            optimize(module, effort, machine)
        if listings is not None:
            with module.clone() as copy:
                listings += [str(module), machine.emit_assembly(copy)]
        with llvm.ffi.OutputString() as error:
            with _unlocked():
                buffer = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
            assert buffer, str(error)
        try:
            return string_at(llvm.ffi.lib.LLVMPY_GetBufferStart(buffer), llvm.ffi.lib.LLVMPY_GetBufferSize(buffer))
        finally:
            llvm.ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def optimize(module: llvm.ModuleRef, effort: Effort, machine: llvm.TargetMachine) -> None:
    """Kernels come vectorised and unrolled, so LLVM only has to tidy up."""
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = options.loop_interleaving = False
    (function,) = (each for each in module.functions if not each.is_declaration)
    with llvm.create_pass_builder(machine, options) as builder:
        passes = builder.getFunctionPassManager() if effort == "full" else _light_passes()
        try:
            with _unlocked():
                llvm.ffi.lib.LLVMPY_RunNewFunctionPassManager._cfn(passes, function, builder)
        finally:  # the order of its base classes hides this method in llvmlite 0.50, so `close` frees nothing
            llvm.NewPassManager._dispose(passes)
            passes.detach()


def _light_passes() -> llvm.FunctionPassManager:
    passes = llvm.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_new_gvn_pass()
    return passes


@contextmanager
def _unlocked() -> Iterator[None]:
    """Announce a call that skips llvmlite's lock. LLVM allows that to threads with their own context and machine."""
    with (lock := threading.Lock()):
        with _llvmlite_lock:
            _busy.add(lock)
        try:
            yield
        finally:
            _busy.remove(lock)
