"""LLVM IR as text. Nothing that a model says ever gets into it, only numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class Module:
    def __init__(self, architecture: str, features: Sequence[str]) -> None:
        self.features = {architecture, *features}  # of the processor that the code is for
        self.declarations: dict[str, str] = {}
        self.bodies: list[Body] = []

    def table(self, words: Sequence[int]) -> str:
        name = f"@table{len(self.declarations)}"
        self.declarations[name] = (
            f"{name} = private constant [{len(words)} x i64] [{', '.join(f'i64 {w}' for w in words)}]"
        )
        return name

    def text(self, attributes: str) -> str:
        definitions = [body.text() for body in self.bodies]
        return "\n".join([*self.declarations.values(), *definitions, f"attributes #0 = {{ {attributes} }}", "!0 = !{}"])


class Body:
    """One function's instructions. Variables are stack slots, which LLVM turns into registers and phi nodes."""

    def __init__(self, module: Module, signature: str) -> None:
        self.module, self.signature = module, signature
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._serial = itertools.count()
        module.bodies.append(self)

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
        self.module.declarations.setdefault(name, f"declare {result} @{name}({types})")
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

    def text(self) -> str:
        return "\n".join(
            [f"define {self.signature} #0 {{", "entry:", *self._prologue, *self._lines, "unreachable", "}"]
        )
