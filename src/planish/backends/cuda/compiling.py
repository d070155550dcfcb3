"""From a kernel's text to a Python function, and on through Triton to a GPU's code. No GPU is needed for either."""

import hashlib
import linecache
from collections.abc import Callable, Mapping
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.cuda import libdevice
from triton.runtime.jit import JITFunction

from planish.backends.cuda.plan import GpuSource
from planish.backends.cuda.writing import ALIGNMENT
from planish.errors import UnsupportedError

# What A100 and H100 allow a block. Any other GPU that is not at hand is taken to have the least that one has.
_SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
_LEAST_SHARED_BYTES = 99 << 10


def _running_min(a: Any, b: Any) -> Any:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


def _running_max(a: Any, b: Any) -> Any:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


def _jit(function: Callable[..., Any]) -> Any:
    """Unlike `triton.jit`, this does not depend on TRITON_INTERPRET. Triton would read the annotations as types."""
    function.__annotations__ = {}
    return JITFunction(function)


# The names that a kernel's text may use. Triton's interpreter is quick only with Triton's own ways to combine.
VOCABULARY = {
    "tl": tl,
    "libdevice": libdevice,
    "cast": tl.cast,
    "dot": tl.dot,
    "combine_add": tl.standard._sum_combine,
    "combine_mul": tl.standard._prod_combine,
    "combine_min": tl.standard._elementwise_min,
    "combine_max": tl.standard._elementwise_max,
    "running_add": tl.standard._sum_combine,
    "running_mul": tl.standard._prod_combine,
    "running_min": _jit(_running_min),
    "running_max": _jit(_running_max),
}


def define(source: GpuSource, vocabulary: Mapping[str, Any]) -> Any:
    """Triton reads a function's text through `inspect`, which looks in `linecache` first."""
    file = f"<planish kernel {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source.text), None, source.text.splitlines(keepends=True), file
    names = {**vocabulary, "__name__": __name__}
    exec(compile(source.text, file, "exec", dont_inherit=True), names)
    return names[source.name]


def index_type(wide: bool) -> Any:
    return tl.int64 if wide else tl.int32


def shared_bytes(capability: int) -> int:
    return _SHARED_BYTES.get(capability, _LEAST_SHARED_BYTES)


def compile_kernel(source: GpuSource, wide: bool, capability: int, most_shared_bytes: int) -> Any:
    """Through Triton's cache. A pipeline that takes too much shared memory is shortened."""
    signature = {"frame": "*i64", **{f"a{i}": "i64" for i in range(source.integers)}, "INDEX": "constexpr"}
    function = JITFunction(define(source, VOCABULARY))
    tree = ASTSource(function, signature, {"INDEX": index_type(wide)}, {(0,): [["tt.divisibility", ALIGNMENT]]})
    for stages in range(source.stages, 0, -1):
        # Fused multiply-adds and flushed subnormals would change what is computed, and not only how fast.
        options = {"num_warps": source.warps, "num_stages": stages, "enable_fp_fusion": False}
        kernel = triton.compile(tree, GPUTarget("cuda", capability, 32), {**options, "enable_reflect_ftz": False})
        if kernel.metadata.shared <= most_shared_bytes:
            return kernel
    raise UnsupportedError(
        f"a {source.name} kernel needs {kernel.metadata.shared:,} bytes of shared memory, "
        f"and this GPU has {most_shared_bytes:,}."
    )
