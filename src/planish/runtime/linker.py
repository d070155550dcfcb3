"""Turning an object file into functions of this process."""

import itertools
import os
from functools import cache
from typing import Any

import llvmlite.binding as llvm

_serial = itertools.count()

# llvmlite holds one lock over every call. A fork while another thread has it would leave the child waiting for ever.
if _lock := getattr(llvm.ffi.lib, "_lock", None):
    os.register_at_fork(before=_lock.__enter__, after_in_parent=_lock.__exit__, after_in_child=_lock.__exit__)


@cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, and aborts the process if they land 2 GB from each other.
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(code: bytes, *names: str) -> Any:
    """Maps each name to an address. The code stays in memory for as long as the result does."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in names:
        builder.export_symbol(name)
    return builder.link(_jit(), f"planish{next(_serial)}")
