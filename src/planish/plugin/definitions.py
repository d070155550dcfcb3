"""A registered plugin: what stands between the user's functions and the graph."""

import inspect
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from planish.errors import PluginError, prefixing
from planish.ir import dims, records
from planish.ir.dims import Polynomial
from planish.ir.types import I32, I64, TensorType
from planish.ir.variants import Variant
from planish.ops.plugins import (
    Attributes,
    Description,
    NativePluginCall,
    PluginCall,
    PluginMismatch,
    PluginOutput,
    PluginUse,
)
from planish.ops.views import fixed
from planish.plugin.combinations import AutoTuneCombination, variants_of
from planish.plugin.descriptors import SizeTensorDesc, TensorDesc, described, type_of
from planish.plugin.digests import digest_of
from planish.plugin.kernel import generate
from planish.plugin.launches import launch_of
from planish.plugin.signatures import Hook, Schema
from planish.plugin.tensors import lend

_GENERATORS: dict[str, Callable[..., Any]] = {"cpu": generate, "cuda": launch_of}


def module_of(function: Callable[..., Any]) -> str:
    """A script goes by the name under which it could be imported."""
    name = getattr(inspect.unwrap(function), "__module__", None) or "__main__"
    if name != "__main__":
        return name
    main = sys.modules[name]
    file = Path(getattr(main, "__file__", None) or "")
    return main.__spec__.name if main.__spec__ else file.stem if file.suffix == ".py" else name


class Registered:
    def __init__(self, name: str, schema: Schema, shape_rule: Hook) -> None:
        self.name, self.schema = name, schema
        self.hooks = {"register": shape_rule}  # also "impl", "autotune", and each device's native implementation
        self._digests: set[str] = set()  # under which the present functions have been given to graphs

    def add(self, key: str, hook: Hook) -> None:
        self.hooks[key], self._digests = hook, set()

    @property
    def attribute_names(self) -> Sequence[str]:
        return list(self.schema.attributes)

    @property
    def runs_in_python(self) -> bool:
        return "impl" in self.hooks

    @property
    def native(self) -> Mapping[str, Callable[..., Any]]:
        return {device: partial(self._generate, device) for device in _GENERATORS if device in self.hooks}

    def _refusal(self, problem: str, hint: str = "") -> PluginError:
        return PluginError(f"the plugin {self.name!r} {problem}.", hint)

    def describe(self, inputs: Sequence[TensorType], attributes: Mapping[str, Any]) -> Description:
        if len(inputs) != len(self.schema.inputs):
            raise self._refusal(f"takes the inputs ({', '.join(self.schema.inputs)}), but is given {len(inputs)}")
        if not self.runs_in_python and not self.native:
            raise self._refusal("has no implementation", "Give it an @impl or an @aot_impl, after its @register.")
        stored, given = self._stored(attributes), list(map(described, inputs))
        descs = self._checked(self.hooks["register"](*given, **self._presented(stored)))
        digest = digest_of(hook.function for _, hook in sorted(self.hooks.items()))
        self._digests.add(digest)
        module = module_of((self.hooks.get("impl") or self.hooks[next(iter(self.native))]).function)
        use = PluginUse(self.name, module, digest, stored, tuple(inputs), self._outputs(given, descs))
        usual = {desc._symbol: desc.opt._dim for desc in descs if isinstance(desc, SizeTensorDesc)}
        return Description(use, tuple(map(type_of, descs)), usual, self._variants(use, given, descs))

    def _stored(self, attributes: Mapping[str, Any]) -> Attributes:
        given = self.schema.defaults | {name: value for name, value in attributes.items() if value is not None}
        if unknown := [name for name in given if name not in self.schema.attributes]:
            hint = f"Its attributes are: {', '.join(self.schema.attributes) or 'none'}."
            raise self._refusal(f"has no attribute {unknown[0]!r}", hint)
        stored = []
        for name, kind in self.schema.attributes.items():
            if name not in given and not kind.optional:
                raise self._refusal(f"needs the attribute {name!r}")
            try:
                stored.append((name, kind.stored(given.get(name))))
            except (ValueError, TypeError):
                raise self._refusal(f"takes {kind} for {name!r}, not {reprlib.repr(given[name])}") from None
        return tuple(stored)

    def _presented(self, stored: Attributes) -> dict[str, Any]:
        return {name: self.schema.attributes[name].presented(value) for name, value in stored}

    def _checked(self, returned: Any) -> list[TensorDesc]:
        descs = list(returned) if isinstance(returned, tuple | list) else [returned]
        if not descs or not all(isinstance(desc, TensorDesc) for desc in descs):
            raise self._refusal(f"must describe its outputs by a TensorDesc or a tuple of them, not by {returned!r}")
        if self.schema.outputs not in (None, len(descs)):
            raise self._refusal(f"describes {len(descs)} outputs, but its annotation says {self.schema.outputs}")
        return descs

    def _outputs(self, inputs: list[TensorDesc], descs: list[TensorDesc]) -> tuple[PluginOutput, ...]:
        sizes = [desc for desc in descs if isinstance(desc, SizeTensorDesc)]
        bounds = {desc._symbol: desc.upper_bound._dim for desc in sizes}
        known = records.symbols_in(tuple(map(type_of, inputs)))
        if len(bounds) < len(sizes):
            raise self._refusal("has one size tensor twice among its outputs")
        if not dims.symbols(*bounds.values(), *(desc.opt._dim for desc in sizes)) <= known:
            raise self._refusal("must give a size tensor's opt and upper bound by the sizes of its inputs alone")
        outputs: list[PluginOutput] = []
        for number, desc in enumerate(descs):
            type = type_of(desc)
            if not dims.symbols(*type.shape) <= known.union(bounds):
                raise self._refusal(f"sizes output {number} by a size tensor that is not among its outputs")
            if any(dims.provably(-1 - size) for size in type.shape):
                raise self._refusal(f"gives output {number} a negative size: {type}")
            if desc in sizes and (type.rank or type.dtype not in (I32, I64)):
                raise self._refusal(f"has the size tensor {type}, which must be an int32 or int64 scalar")
            alias = inputs.index(desc._alias) if desc._alias in inputs else None
            if desc._alias and (alias is None or alias in (output.alias for output in outputs)):
                raise self._refusal(f"must alias output {number} to an input that no other output is aliased to")
            varying = tuple(axis for axis, size in enumerate(type.shape) if not dims.symbols(size) <= known)
            largest = type.with_shape(*(dims.substitute(size, bounds) for size in type.shape))
            bound = desc.upper_bound._dim if isinstance(desc, SizeTensorDesc) else None
            outputs.append(PluginOutput(largest, varying, bound, alias))
        return tuple(outputs)

    def _variants(self, use: PluginUse, inputs: list[TensorDesc], outputs: list[TensorDesc]) -> tuple[Variant, ...]:
        offers = [AutoTuneCombination()]
        if hook := self.hooks.get("autotune"):
            offers = hook(*inputs, **self._presented(use.attributes), outputs=tuple(outputs))
            if not isinstance(offers, list | tuple) or not all(isinstance(x, AutoTuneCombination) for x in offers):
                raise PluginError(f"{hook.role} must return a list of AutoTuneCombination, not {offers!r}.")
        twins = [(y.alias, place) for place, y in enumerate(use.outputs, len(inputs)) if y.alias is not None]
        with prefixing(f"for the plugin {self.name!r}, "):
            return variants_of(offers, use.tensors, twins)

    def confirm(self, use: PluginUse, variants: Sequence[Variant]) -> tuple[PluginUse, tuple[Variant, ...]]:
        changed = f"the plugin {self.name!r} has changed since this engine was built"
        hint = "Build the engine again from its model, or go back to the plugin that it was built with."
        try:
            now = self.describe(use.inputs, dict(use.attributes))
        except PluginError as error:
            raise PluginMismatch(f"{changed}: {error.message}", hint) from error.__cause__
        if not _equal_at_some_sizes(use.outputs, now.use.outputs):
            before, after = (", ".join(str(y.type) for y in each.outputs) for each in (use, now.use))
            detail = f"were ({before}), and are ({after})" if before != after else "are aliased or sized differently"
            raise PluginMismatch(f"{changed}: its outputs {detail}.", hint)
        if not (offered := tuple(variant for variant in now.variants if variant in variants)):
            raise PluginMismatch(f"{changed}: it no longer offers {variants[0]}.", hint)
        return replace(now.use, outputs=use.outputs), offered

    def run(self, call: PluginCall, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
        if call.use.digest not in self._digests:  # it was registered again under a live engine
            call = call.linked()
        use, variant = call.use, call.variant
        if all(0 in y.shape for y in outputs):
            return
        memory = [*inputs, *outputs]
        writable = [False] * len(inputs) + [True] * len(outputs)
        for data, output in zip(outputs, use.outputs):
            if output.alias is not None:  # the input itself may have other readers, or be the caller's
                data[...] = inputs[output.alias]
                memory[output.alias], writable[output.alias] = data, True
            elif output.bound is not None:
                data[...] = -1
        varies = [False] * len(inputs) + [bool(output.varying_axes) for output in use.outputs]
        shapes = [fixed(type.shape) for type in use.tensors]
        tensors = list(map(lend, memory, shapes, variant.types, variant.layouts, writable, varies))
        hook, attributes = self.hooks["impl"], self._presented(use.attributes)
        given, filled = tensors[: len(inputs)], tuple(tensors[len(inputs) :])
        returned = hook(*given, **attributes, outputs=filled, stream=stream, tactic=variant.tactic)
        for item in returned if isinstance(returned, tuple | list) else [returned]:
            if isinstance(item, np.ndarray) and item.size and not any(np.may_share_memory(item, y) for y in filled):
                raise PluginError(f"{hook.role} returned an array.", hint="It must write into its outputs instead.")
        for number, (data, output) in enumerate(zip(outputs, use.outputs)):
            if output.bound is not None and not 0 <= int(data) <= dims.evaluate(output.bound, {}):
                said = "wrote no size" if int(data) == -1 else f"wrote the size {int(data)}"
                raise PluginError(f"{hook.role} {said} into output {number}, whose upper bound is {output.bound}.")

    def _generate(self, device: str, call: NativePluginCall, *code: Any) -> Any:
        return _GENERATORS[device](self.hooks[device], self._presented(call.use.attributes), call, *code)


def _equal_at_some_sizes(first: object, second: object) -> bool:
    """Passes may spell a size in another way than the plugin does, so formulas are compared by their values."""
    symbols = sorted(records.symbols_in((first, second)), key=str)
    for start in (1, 2, 7, 24, 1001):
        sizes = {s: min(s.low + start + 5 * number, s.high) for number, s in enumerate(symbols)}
        a, b = records.replace((first, second), Polynomial, lambda dim: dims.evaluate(dim, sizes))  # noqa: B023
        if a != b:
            return False
    return True
