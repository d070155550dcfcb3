"""Running a module beside its export, on inputs that are made from its samples."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import sympy
import torch
from torch._export.utils import _compiling_state_context

from planish.frontends.torch.checking.snapshots import Snapshot, generator_states, set_generator_states
from planish.frontends.torch.program import Program, shape_env_of
from planish.frontends.torch.trees import leaves_by_path
from planish.frontends.torch.wrapping import Flat
from planish.interface.arguments import Arguments, edit
from planish.ir.pytree import Path

Inputs: TypeAlias = list[Any]
Sizes: TypeAlias = Mapping[Any, int]  # by PyTorch's symbols
Outcome: TypeAlias = dict[Path, Any]  # the leaves of a call's result, and of its arguments afterwards

# A call whose tensors have at most so many elements in all takes milliseconds, so many of those may be made.
_CHEAP_ELEMENTS = 1 << 21
# In elements too: about a second's work, and what a call and each of its operators cost whatever their sizes.
_BUDGET, _CALL_COST, _OPERATOR_COST = 1 << 29, 400_000, 10_000


class Trial:
    """The module and the export each have their own state, and take the same calls in step."""

    def __init__(self, flat: Flat, exported: Any, program: Program, start: Snapshot, samples: Sequence[Inputs]) -> None:
        self.flat, self.start, self.keeps_state, self.is_random = flat, start, bool(program.state), False
        state = {program.fixed[key].data_ptr() for key in program.state}
        self._weights = {id(x) for x in flat.parameters() if x.data_ptr() not in state}
        self._traced = exported.module(check_guards=False)
        self._state = _give_own_tensors(self._traced, start, state)
        self._shape_env, self._noise = shape_env_of(exported), torch.Generator().manual_seed(0)
        traced = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
        self._formulas = [_formulas(x) for x in traced[len(traced) - len(program.inputs) :]]
        values = [node.meta.get("val") for node in exported.graph.nodes]
        self._counts = Counter(_formulas(x.numel())[0] for x in values if isinstance(x, torch.Tensor))
        examples = list(exported.example_inputs[0][0])
        self._hints = dict(self._shape_env.backed_var_to_val) if self._shape_env else {}
        self.axes: dict[Any, tuple[int, int]] = {}  # the first input and axis of each dynamic size
        for number, (x, formulas) in enumerate(zip(examples, self._formulas)):
            for axis, formula in enumerate(formulas if isinstance(x, torch.Tensor) else ()):
                if formula.is_symbol:
                    self.axes.setdefault(formula, (number, axis))
        self.samples = {number: inputs for number, inputs in enumerate(samples) if self._fits(inputs)}
        # What export has answered for, from the cheapest on.
        usual = [x for x in map(self._without_ones, self.samples.values()) if self._holds(self.sizes_of(x))]
        self.usual = sorted(usual or [examples], key=lambda x: self._work(self.sizes_of(x)))
        self.small = self._least()  # the cheapest of those, or if that is dear, the least inputs that the module takes

    def reset(self) -> None:
        self.start.restore(unread=self._weights)
        for x, first in self._state:
            x.data.copy_(first)

    def step(self, inputs: Inputs) -> bool | None:
        """Whether the two agree on one more call. None if one of them fails, and then both start afresh."""
        before = generator_states()
        want = self.outcome(inputs)
        self.is_random |= not all(map(torch.equal, before, generator_states()))
        set_generator_states(before)
        got = want and _outcome(self._run_export, self.flat, [copied(x) for x in inputs])
        if want is None or got is None:
            self.reset()
            return None
        return are_close(got, want)

    def outcome(self, inputs: Inputs, arrange: Callable[[Arguments], object] = id, copy: bool = True) -> Outcome | None:
        """Calls the module alone, after `arrange` has had the arguments. None if it fails."""

        def run(_: Inputs, arguments: Arguments) -> Any:
            arrange(arguments)
            return self.flat.model(*arguments[0], **arguments[1])

        return _outcome(run, self.flat, [copied(x) for x in inputs] if copy else inputs)

    def is_like_usual(self, inputs: Inputs, other_call: Callable[[], Outcome | None], outliers: bool = False) -> bool:
        """Whether another way to call the module gives what the usual one does, if it gives anything."""
        self.reset()
        if (other := other_call()) is None:
            return True
        self.reset()
        usual = self.outcome(inputs)
        return usual is None or are_close(usual, other, outliers)

    def _run_export(self, inputs: Inputs, arguments: Arguments) -> Any:
        result, assigned = self._traced(inputs)
        edit(
            self.flat.by_name(arguments),
            self.flat.edits.removed,
            list(zip(self.flat.edits.assigned, assigned.values())),
        )
        return result

    def sizes_of(self, inputs: Inputs) -> dict[Any, int]:
        pairs = (pair for x, formulas in zip(inputs, self._formulas) for pair in zip(formulas, _shape(x)))
        return self._hints | {formula: size for formula, size in pairs if formula.is_symbol}

    def resized(self, inputs: Inputs, changed: Sizes) -> Inputs:
        """With each axis cut or repeated to what these sizes make it."""
        sizes, results = {**self.sizes_of(inputs), **changed}, []
        for x, formulas in zip(inputs, self._formulas):
            for axis, size in enumerate(_evaluated(formula, sizes) for formula in formulas):
                if not isinstance(x, torch.Tensor):
                    x = size
                elif size != x.shape[axis]:
                    x = x.index_select(axis, torch.arange(max(size, 0), device=x.device) % x.shape[axis])
            results.append(x)
        return results

    def scaled(
        self, inputs: Inputs, scale: Callable[[int], int], fixed: Sequence[Any] = (), cheap: bool = False
    ) -> Inputs | None:
        """With each dynamic size but the `fixed` ones changed. None if that changes nothing, or is not allowed."""
        sizes = self.sizes_of(inputs)
        changed = {symbol: scale(sizes[symbol]) for symbol in self.axes if symbol not in fixed}
        is_allowed = self._holds(sizes | changed) and not (cheap and self._work(sizes | changed) > _CHEAP_ELEMENTS)
        return self.resized(inputs, changed) if is_allowed and sizes | changed != sizes else None

    def is_cheap(self, inputs: Inputs) -> bool:
        return self._work(self.sizes_of(inputs)) <= _CHEAP_ELEMENTS

    def affordable_calls(self, inputs: Inputs) -> int:
        cost = self._work(self.sizes_of(inputs)) + _CALL_COST + _OPERATOR_COST * self._counts.total()
        return _BUDGET // cost if self.is_cheap(inputs) else 0

    def _least(self) -> Inputs:
        least = None if self.is_cheap(self.usual[0]) else self.scaled(self.usual[0], lambda _: 2)
        works = least is not None and self.outcome(least) is not None
        self.reset()
        return least if least is not None and works else self.usual[0]

    def varied(self, inputs: Inputs, signs: bool = False, integers: bool = False) -> Inputs:
        """With other values, since ones or zeros hide most differences. Masks and ids change only with `integers`."""

        def vary(x: Any) -> Any:
            if not isinstance(x, torch.Tensor) or x.is_complex() or not (integers or x.is_floating_point()):
                return x
            share = torch.rand(x.shape, generator=self._noise, device="cpu").to(x.device)
            if not x.is_floating_point():
                return torch.where(share < 0.5, x, (x == 0).to(x.dtype))
            wide = x.double()
            changed = wide + 4 * share - 2 if signs else torch.where(wide == 0, share / 2, wide * (1 + share) / 2)
            return changed.to(x.dtype)

        return list(map(vary, inputs))

    def _without_ones(self, inputs: Inputs) -> Inputs:
        return self.resized(inputs, {symbol: 2 for symbol in self.axes if self.sizes_of(inputs)[symbol] == 1})

    def _fits(self, inputs: Inputs) -> bool:
        """Whether it is dense, and has the sizes that were traced. If not, the build has its own words for it."""
        if any(isinstance(x, torch.Tensor) and (x.is_nested or x.layout != torch.strided) for x in inputs):
            return False
        sizes = self.sizes_of(inputs)
        shapes = [tuple(_evaluated(formula, sizes) for formula in formulas) for formulas in self._formulas]
        return all(sizes[symbol] > 0 for symbol in self.axes) and shapes == list(map(_shape, inputs))

    def _holds(self, sizes: Sizes) -> bool:
        guards = [self._shape_env.replace(guard.expr) for guard in self._shape_env.guards] if self._shape_env else []
        values = {symbol: sympy.Integer(size) for symbol, size in sizes.items()}
        return not any(guard.xreplace(values) is sympy.false for guard in guards)

    def _work(self, sizes: Sizes) -> int:
        return sum(_evaluated(formula, sizes) * count for formula, count in self._counts.items())


def _give_own_tensors(traced: Any, start: Snapshot, state: set[int]) -> list[tuple[Any, Any]]:
    """An export shares its tensors with the module. Gives those that it changes, each with its first value."""
    changing = []
    for table in [table for part in traced.modules() for table in (part._parameters, part._buffers, vars(part))]:
        for key, x in table.items():
            if isinstance(x, torch.Tensor):
                table[key] = first = start.copy_of(x)
                if x.data_ptr() in state:
                    table[key] = first.clone()
                    changing.append((table[key], first))
    return changing


def _formulas(traced: Any) -> list[Any]:
    return [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in _shape(traced)]


def _shape(x: Any) -> tuple[Any, ...]:
    """An integer counts as one size."""
    return tuple(x.shape) if isinstance(x, torch.Tensor) else (x,)


def _evaluated(formula: Any, sizes: Sizes) -> int:
    """A size that depends on data counts as 1."""
    return int(formula.xreplace({symbol: sympy.Integer(sizes.get(symbol, 1)) for symbol in formula.free_symbols}))


def copied(x: Any) -> Any:
    return x.detach().clone(memory_format=torch.contiguous_format) if isinstance(x, torch.Tensor) else x


def _outcome(run: Callable[[Inputs, Arguments], Any], flat: Flat, inputs: Inputs) -> Outcome | None:
    arguments = flat.arguments(inputs)
    try:
        # A module that asks whether it is being exported must take the same way as it did then.
        with torch.no_grad(), _compiling_state_context(), warnings.catch_warnings(action="ignore"):
            leaves = leaves_by_path({"result": run(inputs, arguments), "arguments": arguments, "inputs": inputs})
            if any(torch._subclasses.fake_tensor.is_fake(x) for x in leaves.values()):  # from a cache out of reach
                return None
            return {path: copied(x) for path, x in leaves.items()}
    except Exception:  # the model's own code, which then has no right result; or the engine refuses the call too
        return None


def are_close(a: Outcome, b: Outcome, outliers: bool = False) -> bool:
    """Whether two outcomes differ only by rounding, which with `outliers` may tip a few of many choices."""
    return a.keys() == b.keys() and all(map(partial(_is_close, outliers=outliers), a.values(), map(b.get, a)))


def _is_close(a: Any, b: Any, outliers: bool) -> bool:
    if not all(isinstance(x, torch.Tensor | int | float) for x in (a, b)):
        return type(a) is type(b) and a == b
    a, b = torch.as_tensor(a), torch.as_tensor(b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.layout != torch.strided or a.is_complex() or a.equal(b):  # no engine gives the first two
        return True
    if not a.is_floating_point():
        return outliers and int((a != b).sum()) <= a.numel() // 100
    tolerance = 1e-4 if a.element_size() >= 4 and a.is_cpu else 3e-2
    a, b = a.double(), b.double()
    finite = a.isfinite() & b.isfinite()
    if not torch.allclose(a[~finite], b[~finite], equal_nan=True):
        return False
    return bool((a - b)[finite].norm() <= tolerance * a[finite].norm() + 1e-6)
