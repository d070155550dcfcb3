"""What a call does: the operators that lead from its inputs to its results.

Two calls that did the same agree on all values, which no number of equal results could show. What does not depend on an
input is a constant, known by its contents, so it makes no difference whether a call computed it or had it in a cache.
"""

from __future__ import annotations

import enum
import functools
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.weak import WeakIdKeyDictionary

# A larger constant that a call has computed is known only by its checksum.
_MOST_ELEMENTS = 1 << 16


class Verdict(enum.IntEnum):
    """How two calls compare."""

    DIFFERENT = 0
    FAILED = 1  # one of them
    ALIKE = 2  # they did other things, with equal results for these values
    SAME = 3


class Term(NamedTuple):
    """How a value came about. An operand is a term, or a constant tensor or number."""

    form: Any  # all else: an operator with its settings, a view's geometry, or an input's number
    operands: Sequence[Any] = ()


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Records one call, and keeps it from changing anything of PyTorch's that other threads can see.

    Random numbers come from a generator of its own. Memory that was there before the call is copied when it is first
    written to, and `written` has these copies for later calls.
    """

    supports_higher_order_operators = True

    def __init__(self, inputs: Sequence[Any], written: WeakIdKeyDictionary, seed: int) -> None:
        super().__init__()
        self.seed, self.generators, self._written = seed, dict[Any, Any](), written
        self.effects: list[Any] = []  # what Python read of the values, and what was written to older memory
        self.numbers: set[Any] = set()  # among the operands
        self.epsilon = 0.0  # of the least precise result
        self._terms = WeakIdKeyDictionary()  # for the memory of this call, with None for a constant
        for number, x in enumerate(inputs):
            if isinstance(x, torch.Tensor):
                self._terms[_memory(x)] = Term(number)

    def __torch_dispatch__(self, op: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.lift_fresh.default:
            self._terms[_memory(args[0])] = None
        older = [memory for x in _targets(op, args, kwargs or {}) if (memory := _memory(x)) not in self._terms]
        for memory in older:
            if memory not in self._written and isinstance(memory, torch.UntypedStorage):
                self._written[memory] = memory.clone()
        if self._written:
            args, kwargs = map_aggregate((args, kwargs), self.current)
        if getattr(op, "is_view", False) and has_storage(args[0]):
            return op(*args, **kwargs or {})
        targets, leaves = _targets(op, args, kwargs := dict(kwargs or {})), _leaves((args, kwargs))
        tensors, seed = [x for x in leaves if isinstance(x, torch.Tensor)], self.seed if _is_random(op) else None
        given = list(map(_memory, tensors))
        term = self._term(op, leaves, targets, seed) if seed is not None or any(map(self._terms.get, given)) else None
        if seed is not None and not any(isinstance(x, torch.Generator) for x in leaves):
            device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
            generator = self.generators.setdefault(device, torch.Generator(device).manual_seed(seed))
            op, kwargs["generator"] = op.overloadpacket, generator
        result = op(*args, **kwargs)
        made = [x for x in _leaves(result) if isinstance(x, torch.Tensor) and id(_memory(x)) not in map(id, given)]
        for number, x in enumerate([*targets, *made]):
            self._terms[_memory(x)] = term and Term(number, [term])
            self.epsilon = max(self.epsilon, torch.finfo(x.dtype).eps if term and x.is_floating_point() else 0)
        if made and re.match("(new_)?empty", op.__name__) and has_storage(made[0]):
            made[0].untyped_storage().fill_(0)
        if term and (older or isinstance(result, int | float)):
            self.effects.append(term)
        return result

    def current(self, x: Any) -> Any:
        """The tensor as the calls so far have left it."""
        if not isinstance(x, torch.Tensor) or (memory := self._written.get(_memory(x))) is None:
            return x
        return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())

    def operand(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x if type(x) in (int, float) else Term(x)
        if not has_storage(x):
            return self._terms.get(x) or Term(id(x))
        if term := self._terms.get(memory := _memory(x)):
            strides = [stride for size, stride in zip(x.shape, x.stride()) if size > 1]
            return Term((x.dtype, x.shape, strides, x.storage_offset()), [term])
        if memory not in self._terms and not any(memory is each for each in self._written.values()):
            return x.detach()  # nothing will write to it
        if x.numel() <= _MOST_ELEMENTS or x.is_quantized:
            return x.clone()
        return Term((x.dtype, x.shape, zlib.crc32(x.contiguous().cpu().flatten().view(torch.uint8).numpy())))

    def _term(self, op: Any, leaves: list[Any], targets: list[Any], seed: int | None) -> Term:
        """An integer is an operand only for arithmetic. Elsewhere it is an axis or a size, which has many spellings."""
        is_arithmetic = torch.Tag.pointwise in getattr(op, "tags", ())
        operands = [Term(x) if type(x) is int and not is_arithmetic else self.operand(x) for x in leaves]
        # A write to a view keeps the rest of the memory.
        operands += [self.operand(x.new_empty(0).set_(_memory(x))) for x in targets if has_storage(x)]
        operands += [Term((x.stride(), x.storage_offset())) for x in targets if has_storage(x)]
        self.numbers.update(x for x in operands if type(x) in (int, float))
        return Term((op, seed), operands)


def manual_seed(seed: int) -> Any:
    """Stands in for `torch.manual_seed` in a module's copy, and seeds only the call that is being recorded."""
    if isinstance(recorder := _get_current_dispatch_mode(), Recorder):
        recorder.seed, recorder.generators = int(seed), {}
    return torch.Generator().manual_seed(int(seed))


def has_storage(x: Any) -> bool:
    return bool(x.layout == torch.strided and not (x.is_nested or x.is_meta or x._python_dispatch))


def _memory(x: Any) -> Any:
    return x.untyped_storage() if has_storage(x) else x


def _leaves(tree: Any) -> list[Any]:
    if isinstance(tree, list | tuple | dict):
        return [leaf for part in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(part)]
    return [tree]


@functools.cache
def _is_random(op: Any) -> bool:
    schemas = op.overloadpacket._schemas.values() if isinstance(op, torch._ops.OpOverload) else ()
    return any(formal.name == "generator" for schema in schemas for formal in schema.arguments)


def _targets(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors whose elements an operator may write to."""
    given = (args[i] if i < len(args) else kwargs.get(name) for i, name in _written_arguments(op))
    named = dict(zip((x.name for x in op._schema.arguments), args)) if "batch_norm" in op.__name__ else {}
    if not named.get("training", True):
        return []
    return [x for x in _leaves(list(given)) if isinstance(x, torch.Tensor)]


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    """A batch norm's schema does not mark its statistics."""
    formals = op._schema.arguments if isinstance(op, torch._ops.OpOverload) else []
    found = [(i, x.name) for i, x in enumerate(formals) if x.is_write or x.name.startswith("running_")]
    return found if found and torch.Tag.inplace_view not in op.tags else []


def compare_terms(pairs: Iterable[tuple[Any, Any]], tolerance: float) -> Verdict:
    """Different only where the same operators have other constants. Other operators may yet give the same."""
    pending, seen, verdict = list(pairs), set[tuple[int, int]](), Verdict.SAME
    while pending:
        a, b = pending.pop()
        if not isinstance(a, Term) and not isinstance(b, Term):
            verdict = min(verdict, _compare_constants(a, b, tolerance))
        elif type(a) is not type(b) or a.form != b.form or len(a.operands) != len(b.operands):
            return Verdict.ALIKE
        elif (id(a), id(b)) not in seen:
            seen.add((id(a), id(b)))
            pending += zip(a.operands, b.operands)
    return verdict


def _compare_constants(a: Any, b: Any, tolerance: float) -> Verdict:
    a, b = (x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64) for x in (a, b))
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return Verdict.ALIKE
    if (a.is_set_to(b) and a.is_conj() == b.is_conj()) or a.equal(b):
        return Verdict.SAME
    return Verdict.ALIKE if is_close(a, b, tolerance) else Verdict.DIFFERENT


def is_close(a: Any, b: Any, tolerance: float, is_loose: bool = False) -> bool:
    """Whether two values differ only by rounding, which with `is_loose` may be all they hold, or tip a few choices.

    Equal elements do not count, so that large ones cannot hide a difference among small ones.
    """
    if not all(isinstance(x, torch.Tensor | int | float) for x in (a, b)):
        return type(a) is type(b) and a == b
    a, b = torch.as_tensor(a), torch.as_tensor(b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.layout != torch.strided or a.is_complex() or a.equal(b):  # no engine gives the first two
        return True
    if not a.is_floating_point():
        return is_loose and int((a != b).sum()) <= a.numel() // 100
    a, b = a.double(), b.double()
    moved = a.isfinite() & (a != b)
    tolerance *= 10 if int(moved.sum()) < 16 and tolerance < 1e-3 else 1  # a few sums may all be near 0
    is_near = (a - b)[moved].norm() <= tolerance * a[moved].norm() + (1e-6 if is_loose else 0)
    return bool(is_near and a.isfinite().equal(b.isfinite()))
