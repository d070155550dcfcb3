"""From a library of generated functions to an object file."""

import os

import llvmlite.binding as llvm

from planish.backends.cpu.language import Library
from planish.ir.dumps import dump, dumping

# llvmlite holds one lock over every call. A fork while another thread has it would leave the child waiting for ever.
if _lock := getattr(llvm.ffi.lib, "_lock", None):
    os.register_at_fork(before=_lock.__enter__, after_in_parent=_lock.__exit__, after_in_child=_lock.__exit__)


def object_code(library: Library, name: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    processor, bits = library.target.processor, library.target.vector_bytes * 8
    triple = processor.triple
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu="x86-64" if processor.architecture == "x86_64" else "generic",
        features=",".join(f"+{feature}" for feature in processor.features),
        reloc="pic",
        codemodel="small",
    )
    text = library.module.text(
        f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" "tune-cpu"="generic"'
    )
    # A context keeps every constant and type that it has met, so each module has one of its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = triple, str(machine.target_data)
        module.verify()
        _optimize(module, machine)
        if dumping():
            dump(f"{name}.ll", str(module))
            with module.clone() as copy:
                dump(f"{name}.s", machine.emit_assembly(copy))
        return bytes(machine.emit_object(module))


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Kernels come vectorised and unrolled, so LLVM only has to tidy up."""
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = options.loop_interleaving = False
    with llvm.create_pass_builder(machine, options) as builder:
        passes = builder.getModulePassManager()
        try:
            passes.run(module, builder)
        finally:  # the order of its base classes hides this method in llvmlite 0.50, so `close` frees nothing
            llvm.NewPassManager._dispose(passes)
            passes.detach()
