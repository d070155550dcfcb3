"""LLVM IR as text. Nothing that a model says ever gets into it, only numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, TypeAlias

import numpy as np

from planish.cache.digests import fingerprint
from planish.ir.caching import cached_property

# Numbers that would keep two models from sharing a function's text lie here, and pass through no compiler.
TABLES = "tables"

# What LLVM does for a function. "none" suits code that runs once for each step, and "light" code whose inner loops are
# already as they should be, or lie in another function. Each takes a fraction of the next one's time.
Effort: TypeAlias = Literal["none", "light", "full"]


class Module:
    def __init__(self, architecture: str, features: Sequence[str], vector_bytes: int) -> None:
        self.features = {architecture, *features}  # of the processor that the code is for
        self.vector_bytes = vector_bytes  # LLVM splits what is wider, which it cannot do to a processor's intrinsic
        self.bodies: list[Body] = []
        self.words: list[int] = []  # of all tables

    def data(self) -> dict[str, bytes]:
        return {TABLES: np.array(self.words, np.int64).tobytes()}


class Body:
    """One function's instructions. Variables are stack slots, which LLVM turns into registers and phi nodes."""

    def __init__(self, module: Module, label: str, parameters: int, is_exported: bool, effort: Effort) -> None:
        self.module, self.is_exported = module, is_exported
        self._label, self.effort = label, effort
        self._parameters = ", ".join(f"i64 %p{i}" for i in range(parameters))
        self._declarations: dict[str, str] = {}
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._serial = itertools.count()
        module.bodies.append(self)

    @cached_property
    def name(self) -> str:
        """Its symbol, for when it is finished. It follows from the text, so it is the same in every model."""
        return self._label if self.is_exported else f"{self._label}_{fingerprint(self._definition)}"

    def refer_to(self, other: Body) -> str:
        self._declarations.setdefault(other.name, f"declare dso_local i64 @{other.name}({other._parameters}) nounwind")
        return f"@{other.name}"

    def table(self, words: Sequence[int]) -> str:
        self._declarations.setdefault(TABLES, f"@{TABLES} = external dso_local constant i64")
        self.module.words += words
        return f"getelementptr (i64, ptr @{TABLES}, i64 {len(self.module.words) - len(words)})"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def compute(self, instruction: str) -> str:
        name = f"%v{next(self._serial)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def call(self, name: str, result: str, *arguments: str) -> str:
        """Call an intrinsic or a C function. Arguments are written with their types."""
        types = ", ".join(
            argument[: argument.index(">") + 1] if argument[0] == "<" else argument.split()[0] for argument in arguments
        )
        self._declarations.setdefault(name, f"declare {result} @{name}({types})")
        instruction = f"call {result} @{name}({', '.join(arguments)})"
        if result == "void":
            self.do(instruction)
            return ""
        return self.compute(instruction)

    def new_label(self) -> str:
        return f"b{next(self._serial)}"

    def place(self, label: str) -> None:
        """Start a block; the one before it runs on into it."""
        self._lines += [f"br label %{label}", f"{label}:"]

    def end_block(self, terminator: str) -> None:
        """What follows is unreachable until a label is placed."""
        self._lines += [terminator, f"{self.new_label()}:"]

    @contextmanager
    def in_prologue(self) -> Iterator[None]:
        """Emit branch-free code that runs once, before everything else."""
        lines, self._lines = self._lines, self._prologue
        try:
            yield
        finally:
            self._lines = lines

    def text(self, attributes: str) -> str:
        """Write a module that has only this function."""
        definition = f"define dso_local i64 @{self.name}{self._definition}"
        return "\n".join([*self._declarations.values(), definition, f"attributes #0 = {{ {attributes} }}", "!0 = !{}"])

    @cached_property
    def _definition(self) -> str:
        head = f"({self._parameters}) noinline #0 {{"
        return "\n".join([head, "entry:", *self._prologue, *self._lines, "unreachable", "}"])
