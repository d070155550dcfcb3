"""Shapes and ranges as they are typed on a command line."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from planish.errors import PlanishError

_ENTRY = r"(?:'[^']*'|[^,'])+"
_SIZE = r"'[^']+'|[0-9]+|[^\Wx0-9][^\Wx]*"
_SHAPE = re.compile(rf"(?P<name>.+):(?P<value>(?:{_SIZE})(?:x(?:{_SIZE}))*)", re.DOTALL)
_RANGE = re.compile(r"(?P<name>.+):(?P<value>[0-9]+:[0-9]+:[0-9]+)", re.DOTALL)


def parse_shapes(texts: Iterable[str], option: str = "--shapes") -> dict[str, tuple[int | str, ...]]:
    """Parse trtexec's shapes, with names allowed as sizes: image:1x3xhxw,gain:scalar."""
    hint = "Write it as image:1x3xhxw. A size whose name holds an x needs quotes: \"ids:1x'max_length'\"."
    return {
        name: () if sizes == "scalar" else tuple(map(_size, re.findall(_SIZE, sizes)))
        for name, sizes in _entries(option, texts, _SHAPE, hint)
    }


def parse_dims(texts: Iterable[str]) -> dict[str, tuple[int, int, int]]:
    dims = {}
    for name, sizes in _entries("--dims", texts, _RANGE, "Write it as NAME:LEAST:USUAL:MOST, such as batch:1:8:64."):
        least, usual, most = map(int, sizes.split(":"))
        dims[name] = least, usual, most
    return dims


def parse_profile(
    least: Sequence[str], usual: Sequence[str], most: Sequence[str]
) -> dict[str, list[tuple[int, int, int]]]:
    """Parse trtexec's --minShapes, --optShapes and --maxShapes into a range for each axis of each input."""
    given = {"--minShapes": least or usual, "--optShapes": usual, "--maxShapes": most or usual}
    if not usual or bool(least) != bool(most):
        raise PlanishError("give all of --minShapes, --optShapes and --maxShapes, or --optShapes alone.")
    parsed = {option: parse_shapes(texts, option) for option, texts in given.items()}
    profile: dict[str, list[Any]] = {}
    for name in dict.fromkeys(name for shapes in parsed.values() for name in shapes):
        if lacking := [option for option, shapes in parsed.items() if name not in shapes]:
            raise PlanishError(f"{name!r} is missing from {' and '.join(lacking)}.")
        corners: list[Any] = [shapes[name] for shapes in parsed.values()]
        profile[name] = list(zip(*corners))
        are_numbers = all(isinstance(size, int) for shape in corners for size in shape)
        if len(set(map(len, corners))) > 1 or not are_numbers or any(not a <= b <= c for a, b, c in profile[name]):
            raise PlanishError(
                f"--minShapes, --optShapes and --maxShapes give {name!r} the shapes {', '.join(map(str, corners))}.",
                "They must be numbers, with min <= opt <= max on every axis.",
            )
    return profile


def _size(text: str) -> int | str:
    return int(text) if text.isdecimal() else _unquoted(text)


def _unquoted(text: str) -> str:
    return text[1:-1] if text[0] == text[-1] == "'" else text


def _entries(option: str, texts: Iterable[str], form: re.Pattern[str], hint: str) -> Iterator[tuple[str, str]]:
    """Split an option into its entries. It may be repeated, and may list several between commas."""
    seen = set()
    for text in texts:
        entries = re.findall(_ENTRY, text)
        for entry in entries if entries and ",".join(entries) == text else [None]:
            if not (match := entry and form.fullmatch(entry.strip())):
                raise PlanishError(f"cannot read {entry or text!r} in {option}.", hint)
            if (name := _unquoted(match["name"])) in seen:
                raise PlanishError(f"{option} mentions {name!r} twice.")
            seen.add(name)
            yield name, match["value"]
