"""How a model's source is called: its arguments and results as pytrees, whose leaves name an engine's ports."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, TypeAlias

from planish.ir import records

Path: TypeAlias = tuple[str | int, ...]  # a parameter's name, and then a key for each container on the way


@records.stored
class Leaf:
    """The place of an input or output among a call's arguments or results."""

    name: str
    number: bool = False  # a Python number there, and a tensor without axes in the graph


@records.stored_as("Nest")
class Container:
    """An inner node of a pytree."""

    kind: Literal["tuple", "list", "dict"]
    items: tuple[PyTree, ...]
    keys: tuple[str | int, ...] = ()  # of a dict, or the fields of a named tuple
    # The class that it had, as "module:name", and what PyTorch's pytrees need to make one, as JSON. Only a label:
    # nothing is imported for it, and where the program has no such container class, `kind` serves.
    origin: str = ""
    context: str = "null"
    is_ordered: bool = False  # whether the order of a dict's keys matters to the source
    spare: tuple[str | int, ...] = ()  # keys that the source adds to a dict, and never reads


# What is neither is a constant that the model was specialized for.
PyTree: TypeAlias = Leaf | Container | bool | int | float | str | None


def leaf_names(tree: PyTree) -> Iterator[str | None]:
    """List the port in each place of a pytree, or None where that is a constant."""
    if isinstance(tree, Container):
        for item in tree.items:
            yield from leaf_names(item)
    else:
        yield tree.name if isinstance(tree, Leaf) else None


@records.stored
class MemoryLayout:
    """How an input must lie in memory, where the source looks at that. What is None does not matter."""

    input: str
    order: tuple[int, ...] | None  # of its axes from the outermost to the innermost, without gaps
    offset: int | None  # from the start of its storage
    is_spared_if_strided: bool = False  # the source's writes then go to a contiguous copy


@records.stored
class Signature:
    """The parameters and the result of the source, and what a call of it does to its arguments."""

    parameters: tuple[tuple[str, PyTree], ...]
    positional: int  # how many of them, from the first on, may be given without their names
    defaulted: tuple[str, ...]  # the constants that may be left out
    result: PyTree
    writes: tuple[tuple[str, str], ...] = ()  # each input that the source changes in place, and its new value's output
    from_torch: bool = False  # decides what kind of arrays a call without any gives
    ordered: tuple[str, ...] = ()  # the keywords whose order matters to the source
    layouts: tuple[MemoryLayout, ...] = ()
    # What the source takes out of the containers among its arguments, and what it puts into them.
    removes: tuple[Path, ...] = ()
    assigns: tuple[tuple[Path, PyTree], ...] = ()
