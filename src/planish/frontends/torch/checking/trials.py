"""Running a copy of a module beside its export, on inputs that are made from its samples."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch._export.utils import _compiling_state_context
from torch.overrides import BaseTorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from planish.frontends.torch.checking.copies import Copy, Sharing
from planish.frontends.torch.checking.recording import Recorder, Verdict, compare_terms, is_close
from planish.frontends.torch.conditions import value_of
from planish.frontends.torch.program import Program, shape_env_of
from planish.frontends.torch.tracing import ignored_warnings
from planish.frontends.torch.trees import leaves_by_path
from planish.frontends.torch.wrapping import Flat
from planish.interface.arguments import Arguments, edit
from planish.ir.pytree import Path

Inputs: TypeAlias = list[Any]
Sizes: TypeAlias = Mapping[Any, int]  # by PyTorch's symbols

# A call whose tensors have at most so many elements in all takes milliseconds, so many of those may be made.
_CHEAP_ELEMENTS = 1 << 21
# In elements too: about a second's work, and what a call and each of its operators cost whatever their sizes.
_BUDGET, _CALL_COST, _OPERATOR_COST = 1 << 29, 400_000, 40_000
# No more sets of values are tried where a call is dear, or where all of these fail.
_FIRST_VARIATIONS = 4
# No module is likely to seed PyTorch with this itself.
_SEED = 0x9E3779B9


@dataclass
class Outcome:
    """The leaves of a call's result, and of its arguments afterwards, with how they came about."""

    leaves: dict[Path, Any]
    terms: dict[Path, Any]
    recorder: Recorder


class Trial:
    """The module and the export each have their own state, and take the same calls in step."""

    def __init__(
        self, module: Any, sharing: Sharing, flat: Flat, exported: Any, program: Program, samples: Sequence[Inputs]
    ) -> None:
        self.module, self.sharing, self.flat, self.keeps_state = module, sharing, flat, bool(program.state)
        self.copy = self._first = Copy(module, sharing)
        self._written, self._written_by_export = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._traced, self._numbers = exported.module(check_guards=False), set[float]()
        self.shape_env, self._noise = shape_env_of(exported), torch.Generator().manual_seed(0)
        traced = [node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder")]
        self.traced_inputs = traced[len(traced) - len(program.inputs) :]
        self.formulas = list(map(_formulas, self.traced_inputs))
        values = [node.meta.get("val") for node in exported.graph.nodes]
        self._counts = Counter(_formulas(x.numel())[0] for x in values if isinstance(x, torch.Tensor))
        examples = list(exported.example_inputs[0][0])
        self._hints = dict(self.shape_env.backed_var_to_val) if self.shape_env else {}
        self._guards = [self.shape_env.replace(guard.expr) for guard in self.shape_env.guards] if self.shape_env else []
        self.axes: dict[Any, tuple[int, int]] = {}  # the first input and axis of each dynamic size
        for number, (x, formulas) in enumerate(zip(examples, self.formulas)):
            for axis, formula in enumerate(formulas if isinstance(x, torch.Tensor) else ()):
                if formula.is_symbol:
                    self.axes.setdefault(formula, (number, axis))
        self.samples = {number: inputs for number, inputs in enumerate(samples) if self._fits(inputs)}
        # What export has answered for, from the cheapest on.
        usual = [self.scaled(x, lambda size: max(size, 2)) for x in self.samples.values()]
        self.usual = sorted(
            [x for x in usual if x is not None] or [examples], key=lambda x: self._work(self.sizes_of(x))
        )
        # The cheapest of those, or if that is dear, the least inputs that the module takes.
        least = None if self.is_cheap(self.sizes_of(self.usual[0])) else self.scaled(self.usual[0], lambda _: 2)
        self.small = least if least and self.outcome(least) else self.usual[0]

    def reset(self) -> None:
        if self.copy is not self._first or self.copy.changes():
            self.copy = self._first = Copy(self.module, self.sharing)
        self._written, self._written_by_export = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def step(self, inputs: Inputs) -> Verdict:
        """Compares one more call of the two. If one of them fails, both start afresh."""
        want = self.outcome(inputs)
        got = want and record(self._run_export, self.flat, list(map(copied, inputs)), self._written_by_export)
        if (verdict := self.compare(want, got)) is Verdict.FAILED:
            self.reset()
        return verdict

    def outcome(
        self, inputs: Inputs, arrange: Callable[[Arguments], object] = id, copy: bool = True, seed: int = _SEED
    ) -> Outcome | None:
        """Calls the module alone, after `arrange` has had the arguments. None if it fails."""

        def run(_: Inputs, arguments: Arguments) -> Any:
            arrange(arguments)
            return self.copy.module(*arguments[0], **arguments[1])

        return record(run, self.flat, list(map(copied, inputs)) if copy else inputs, self._written, seed)

    def first_outcome(self, *args: Any, **kwargs: Any) -> Outcome | None:
        self.reset()
        return self.outcome(*args, **kwargs)

    def compare(self, a: Outcome | None, b: Outcome | None) -> Verdict:
        """Goes by what the calls did, and by their results only where they did other things."""
        if a is None or b is None:
            return Verdict.FAILED
        if a.leaves.keys() != b.leaves.keys():
            return Verdict.DIFFERENT
        tolerance, effects = _tolerance(a, b), (a.recorder.effects, b.recorder.effects)
        verdict = compare_terms([(a.terms[path], b.terms[path]) for path in a.terms], tolerance)
        if len(effects[0]) != len(effects[1]) or compare_terms(zip(*effects), tolerance) < Verdict.SAME:
            verdict = min(verdict, Verdict.ALIKE)
        self._numbers = a.recorder.numbers ^ b.recorder.numbers
        return Verdict.DIFFERENT if verdict is Verdict.ALIKE and not are_close(a, b) else verdict

    def passes(self, test: Callable[[Inputs], Verdict], inputs: Inputs) -> bool:
        """Runs a test from the start, with ever other values until it finds that two calls do the same or differ."""
        goes_on = False
        for count, values in enumerate(self._variations(inputs), 1):
            self.reset()
            if (verdict := test(values)) in (Verdict.SAME, Verdict.DIFFERENT):
                return verdict is Verdict.SAME
            goes_on |= verdict is Verdict.ALIKE and self.is_cheap(self.sizes_of(inputs))
            if count == _FIRST_VARIATIONS and not goes_on:
                break
        return True

    def _run_export(self, inputs: Inputs, arguments: Arguments) -> Any:
        (result, assigned), edits = self._traced(inputs), self.flat.edits
        edit(self.flat.by_name(arguments), edits.removed, list(zip(edits.assigned, assigned.values())))
        return result

    def _variations(self, inputs: Inputs) -> Iterator[Inputs]:
        """Other values for all that masks, clamps and thresholds hide, such as the numbers that only one call used."""
        yield self.varied(inputs)
        numbers = sorted(x for x in self._numbers if abs(x) < 1 << 31)[-3:]
        yield from (self.varied(inputs, 1e3, integers=True), inputs, self.varied(inputs, None, integers=True))
        tensors = [x for x in inputs if isinstance(x, torch.Tensor) and not x.is_complex()]
        has_floats = any(x.is_floating_point() for x in tensors)
        if has_floats:
            yield from (self.varied(inputs, scale) for scale in (None, 1e-3, 1e3))
        if not all(x.is_floating_point() for x in tensors):
            yield [_counted(x, number) for number, x in enumerate(inputs)]
        not_finite = (math.inf, -math.inf, math.nan) if has_floats else ()
        for number in [0, *numbers, *(x + 1 for x in numbers), *not_finite]:
            yield [_with_number(x, number) for x in self.varied(inputs)]

    def varied(self, inputs: Inputs, scale: float | None = 2, integers: bool = False) -> Inputs:
        """With noise of that size, or with None, a little less of each value. Masks and ids change with `integers`."""

        def vary(x: Any) -> Any:
            if not isinstance(x, torch.Tensor) or x.is_complex() or not (integers or x.is_floating_point()):
                return x
            share = torch.rand(x.shape, generator=self._noise, device="cpu").to(x.device)
            if not x.is_floating_point():
                return torch.where(share < 0.5, x, (x == 0).to(x.dtype))
            wide = x.double()
            if scale is None:
                return torch.where(wide == 0, share / 2, wide * (1 + share) / 2).to(x.dtype)
            return (wide * min(scale, 1) + scale * (2 * share - 1)).to(x.dtype)

        return list(map(vary, inputs))

    def sizes_of(self, inputs: Inputs) -> dict[Any, int]:
        pairs = (pair for x, formulas in zip(inputs, self.formulas) for pair in zip(formulas, _shape(x)))
        return self._hints | {formula: size for formula, size in pairs if formula.is_symbol}

    def resized(self, inputs: Inputs, changed: Sizes) -> Inputs:
        """With each axis cut or repeated to what these sizes make it."""
        sizes, results = {**self.sizes_of(inputs), **changed}, []
        for x, formulas in zip(inputs, self.formulas):
            for axis, size in enumerate(int(value_of(formula, sizes)) for formula in formulas):
                if not isinstance(x, torch.Tensor):
                    x = size
                elif size != x.shape[axis]:
                    x = x.index_select(axis, torch.arange(max(size, 0), device=x.device) % x.shape[axis])
            results.append(x)
        return results

    def scaled(self, inputs: Inputs, scale: Callable[[int], int]) -> Inputs | None:
        """With each dynamic size changed. None if export's guards do not allow that."""
        sizes = self.sizes_of(inputs)
        sizes |= {symbol: scale(sizes[symbol]) for symbol in self.axes}
        return self.resized(inputs, sizes) if self.allows(sizes) else None

    def allows(self, sizes: Sizes) -> bool:
        return all(value_of(guard, sizes) for guard in self._guards if guard.free_symbols <= sizes.keys())

    def is_cheap(self, sizes: Sizes) -> bool:
        return self._work(sizes) <= _CHEAP_ELEMENTS

    def affordable_calls(self, inputs: Inputs) -> int:
        work = self._work(self.sizes_of(inputs))
        return _BUDGET // (work + _CALL_COST + _OPERATOR_COST * self._counts.total()) if work <= _CHEAP_ELEMENTS else 0

    def _fits(self, inputs: Inputs) -> bool:
        """Whether it is dense, and has the sizes that were traced. If not, the build has its own words for it."""
        if any(isinstance(x, torch.Tensor) and (x.is_nested or x.layout != torch.strided) for x in inputs):
            return False
        sizes = self.sizes_of(inputs)
        shapes = [tuple(value_of(formula, sizes) for formula in formulas) for formulas in self.formulas]
        return all(sizes[symbol] > 0 for symbol in self.axes) and shapes == list(map(_shape, inputs))

    def _work(self, sizes: Sizes) -> int:
        return sum(int(value_of(formula, sizes)) * count for formula, count in self._counts.items())


def _formulas(traced: Any) -> list[Any]:
    return [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in _shape(traced)]


def _shape(x: Any) -> tuple[Any, ...]:
    """An integer counts as one size."""
    return tuple(x.shape) if isinstance(x, torch.Tensor) else (x,)


def _counted(x: Any, number: int) -> Any:
    """Makes integers that were equal in all inputs differ."""
    return (x + number + 1).to(x.dtype) if isinstance(x, torch.Tensor) else x


def _with_number(x: Any, number: float) -> Any:
    """Puts the number into every other element, if the type has it."""
    if not isinstance(x, torch.Tensor) or not (x.is_floating_point() or (math.isfinite(number) and number % 1 == 0)):
        return x
    x = copied(x)
    x.view(-1)[::2] = torch.tensor(number).to(x.dtype)
    return x


def copied(x: Any) -> Any:
    return x.detach().clone(memory_format=torch.contiguous_format) if isinstance(x, torch.Tensor) else x


def record(
    run: Callable[[Inputs, Arguments], Any], flat: Flat, inputs: Inputs, written: Any, seed: int = _SEED
) -> Outcome | None:
    arguments, recorder = flat.arguments(inputs), Recorder(inputs, written, seed)
    try:
        # The module must take the way that it took when it was exported. It may ask whether that is happening, and
        # PyTorch's attention layers leave their fused way under any function mode.
        with torch.no_grad(), _compiling_state_context(), BaseTorchFunctionMode(), ignored_warnings(), recorder:
            result = run(inputs, arguments)
    except Exception:  # the model's own code, which then has no right result; or the engine refuses the call too
        return None
    places = {id(x): f"input {number}" for number, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    leaves = {path: places.get(id(x), x) for path, x in leaves_by_path({"arguments": arguments}).items()}
    leaves |= leaves_by_path({"result": result, "inputs": inputs})
    if any(map(torch._subclasses.fake_tensor.is_fake, leaves.values())):  # from a cache out of reach
        return None
    leaves = {path: recorder.current(x) for path, x in leaves.items()}
    terms = {path: recorder.operand(x) for path, x in leaves.items()}
    return Outcome({path: copied(x) for path, x in leaves.items()}, terms, recorder)


def are_close(a: Outcome, b: Outcome, is_loose: bool = False) -> bool:
    return all(is_close(x, b.leaves.get(path), _tolerance(a, b), is_loose) for path, x in a.leaves.items())


def _tolerance(a: Outcome, b: Outcome) -> float:
    """A GPU may round a product's factors, whatever their type."""
    on_cpu = all(x.is_cpu for x in a.leaves.values() if isinstance(x, torch.Tensor))
    return 1e-4 if on_cpu and max(a.recorder.epsilon, b.recorder.epsilon) < 1e-6 else 3e-2
