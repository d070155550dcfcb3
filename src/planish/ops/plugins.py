"""Users' operators: their registry, the node that stands for one, and the calls that it becomes.

A graph holds only a plugin's name and what was said about its results. The code stays in the registry, which
`planish.plugin` fills when the user's module is imported. Nothing is ever imported because a file names it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from planish.errors import EngineFileError, PluginError
from planish.ir import records
from planish.ir.dims import Dim, Symbol
from planish.ir.graph import Value, builder
from planish.ir.types import I64, Array, DType, TensorType
from planish.ir.variants import Variant
from planish.notes import note_users_code
from planish.ops.build import cast, reshape, sliced, where
from planish.ops.checks import require
from planish.ops.host import HostOp
from planish.ops.sources import Bind
from planish.ops.variants import Configurable, Configured, form_shape, from_form, to_form
from planish.ops.views import fixed


class PluginMismatch(PluginError, EngineFileError):
    """An engine needs a plugin that is not registered, or is no longer what the engine was built with."""


@records.stored
class PluginArray:
    """An attribute's numbers. They are compared by their bits, so nodes with 0.0 and -0.0 are never merged."""

    dtype: DType
    shape: tuple[int, ...]
    data: bytes

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def __repr__(self) -> str:
        return str(self.array.tolist()) if math.prod(self.shape) <= 8 else "..."


Attributes = tuple[tuple[str, Any], ...]


@records.stored
class PluginOutput:
    """A buffer that a plugin fills."""

    type: TensorType  # a size that depends on data is at its upper bound
    varying_axes: tuple[int, ...] = ()  # those whose sizes do
    bound: Dim | None = None  # for a size tensor, the most that it may say
    alias: int | None = None  # the input that it starts as, and that the plugin may change in its place


@records.stored
class PluginUse:
    """A plugin as one node applies it."""

    name: str
    module: str  # what to import for it
    digest: str  # of its code, so that measurements of an earlier version do not count
    attributes: Attributes
    inputs: tuple[TensorType, ...]
    outputs: tuple[PluginOutput, ...]

    @property
    def tensors(self) -> tuple[TensorType, ...]:
        return (*self.inputs, *(output.type for output in self.outputs))

    @property
    def definition(self) -> Definition:
        if self.name not in PLUGINS:
            raise PluginMismatch(f"the plugin {self.name!r} is not registered.", self.import_hint)
        return PLUGINS[self.name]

    @property
    def import_hint(self) -> str:
        if self.module == "__main__":
            return "It was defined in __main__, in a notebook or at a prompt: run that code first."
        return f"Import the module {self.module!r} first, or give it to the command with --plugin."

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{name}={value!r}" for name, value in self.attributes)])


@dataclass(frozen=True)
class Description:
    """What a plugin says of itself for some inputs and attributes."""

    use: PluginUse
    results: tuple[TensorType, ...]
    usual: dict[Symbol, Dim]  # for each size tensor in order, the symbol that stands for it in `results`
    variants: tuple[Variant, ...]


class Definition(Protocol):
    """All that has been registered under one name."""

    @property
    def attribute_names(self) -> Sequence[str]: ...

    @property
    def runs_in_python(self) -> bool: ...

    @property
    def native(self) -> Mapping[str, Callable[..., Any]]:
        """The kernels, by device. Each takes the NativePluginCall, and then what its back end generates code with."""

    def describe(self, inputs: Sequence[TensorType], attributes: Mapping[str, Any]) -> Description: ...

    def confirm(self, use: PluginUse, variants: Sequence[Variant]) -> tuple[PluginUse, tuple[Variant, ...]]:
        """The use as it would be now, and the variants that are left. Raises PluginMismatch if it no longer fits."""

    def run(self, call: PluginCall, inputs: Sequence[Any], outputs: Sequence[Any], stream: int) -> None: ...


PLUGINS: dict[str, Definition] = {}


@dataclass(frozen=True)
class Plugin(Configurable):
    use: PluginUse
    results: tuple[TensorType, ...]
    symbols: tuple[Symbol, ...]  # one for each size tensor
    usual: tuple[Dim, ...]  # the plugin's own guess for each
    variants: tuple[Variant, ...]
    native: bool

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.use.name

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.results

    def configured(self, variant: Variant, *operands: Value) -> tuple[Value, ...]:
        call = (NativePluginCall if self.native else PluginCall)(self.use, variant)
        filled = builder().add(call, list(map(to_form, operands, variant.types, variant.layouts)))
        wholes = [
            from_form(y, output.type.dtype, layout, output.type.shape)
            for y, output, layout in zip(filled, self.use.outputs, variant.layouts[len(operands) :])
        ]
        counts = [(y, output.bound) for y, output in zip(wholes, self.use.outputs) if output.bound is not None]
        for symbol, (count, bound) in zip(self.symbols, counts):
            # Bind clamps. The symbol has room for one more than the bound, which is where every bad size ends up.
            builder().add(Bind((symbol,)), [reshape(where(count < 0, symbol.high, cast(count, I64)), [1])])
            require(bound - symbol.dim, "a plugin gave a size that is not between 0 and its upper bound, {}", bound)
        for number, (output, result) in enumerate(zip(self.use.outputs, self.results)):
            for axis in output.varying_axes:
                wholes[number] = sliced(wholes[number], axis, 0, result.shape[axis])
        return tuple(wholes)

    def linked(self) -> Plugin:
        """Bind a node from a file to the plugin that is registered now."""
        note_users_code()
        use, variants = self.use.definition.confirm(self.use, self.variants)
        native = use.definition.native and (self.native or not use.definition.runs_in_python)
        return replace(self, use=use, variants=variants, native=bool(native))


@dataclass(frozen=True)
class _Call(Configured):
    use: PluginUse
    variant: Variant

    @property
    def label(self) -> str:  # type: ignore[override]
        return self.use.name

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        forms = zip(self.use.tensors, self.variant.types, self.variant.layouts)
        return tuple(TensorType(dtype, form_shape(x.shape, layout)) for x, dtype, layout in forms)[len(operands) :]


@dataclass(frozen=True)
class NativePluginCall(_Call):
    """A call of a plugin whose code is in the engine."""


@dataclass(frozen=True)
class PluginCall(_Call, HostOp):
    def call(self, inputs: Sequence[Any], outputs: Sequence[Any], stream: int = 0) -> None:
        """Fill the outputs. All are dense NumPy arrays or torch tensors, in the variant's forms.

        As for `reference`, the dimensions among the attributes must be ints by now.
        """
        self.use.definition.run(self, inputs, outputs, stream)

    def reference(self, *operands: Array) -> tuple[Array, ...]:
        outputs = tuple(np.zeros(fixed(y.shape), y.dtype) for y in self.infer(*self.use.inputs))
        self.call([np.asarray(x, order="C") for x in operands], outputs)
        return outputs

    def linked(self) -> PluginCall:
        """Bind a step from a file to its plugin, which is better refused at once than in the middle of a run."""
        if not self.use.definition.runs_in_python:
            raise PluginMismatch(f"the plugin {self.use.name!r} has no @impl.", self.use.import_hint)
        return replace(self, use=self.use.definition.confirm(self.use, [self.variant])[0])
