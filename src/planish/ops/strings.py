"""Host operators on text. Native code can only move strings and tell whether two are equal."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from planish.errors import InputError, ModelError
from planish.ir.caching import cached_property
from planish.ir.dims import Symbol
from planish.ir.types import BOOL, F32, F64, I64, STRING, U64, Array, DType, TensorType
from planish.ops.checks import broadcast_shapes, expect, expect_dtype
from planish.ops.host import HostOp


def _each(function: Callable[[Any], object], x: Array, dtype: DType) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), dtype, x.size).reshape(x.shape)


def _padded(rows: list[list[str]], padding: str, shape: tuple[int, ...]) -> Array:
    """The rows along a new last axis, which is as long as the longest."""
    width, flat = max(map(len, rows), default=0), list[str]()
    filling = [padding] * width
    for row in rows:
        flat += row
        flat += filling[len(row) :]
    return np.fromiter(flat, STRING, len(flat)).reshape(*shape, width)


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a string holds {error.object[error.start]!r}, which is half of a character") from None


@lru_cache(64)
def _compiled(pattern: str, longest: bool = False) -> Any:
    import re2  # few models need it

    options = re2.Options()
    options.log_errors, options.never_capture, options.longest_match = False, True, longest
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ModelError(f"cannot use the pattern {pattern!r}: {error.args[0].decode(errors='replace')}") from None


@lru_cache(64)
def _whole_matcher(pattern: str) -> Any:
    """A set of one pattern answers several times sooner than the pattern, since it makes no object of a match."""
    import re2

    compiled = _compiled(pattern)
    patterns = re2.Set.FullMatchSet(compiled.options)
    try:
        patterns.Add(compiled.pattern)
        patterns.Compile()
    except re2.error:  # a set has only the quickest of RE2's automata, for which a pattern may be too large
        return compiled.fullmatch
    return patterns.Match


@dataclass(frozen=True)
class JoinStrings(HostOp):
    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return TensorType(expect_dtype((STRING,), a, b), broadcast_shapes(a.shape, b.shape))

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a + b, STRING)


@dataclass(frozen=True)
class SplitStrings(HostOp):
    """Each string's pieces on a new last axis, filled up with empty strings, and how many there are.

    An empty delimiter stands for any run of white space, and a negative `most_splits` for no limit.
    """

    delimiter: str
    most_splits: int
    width: Symbol

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        expect_dtype((STRING,), x)
        return x.with_shape(*x.shape, self.width.dim), TensorType(I64, x.shape)

    def reference(self, x: Array) -> tuple[Array, Array]:
        rows = [text.split(self.delimiter or None, self.most_splits) for text in x.flat]
        return _padded(rows, "", x.shape), np.array(list(map(len, rows)), I64).reshape(x.shape)


@dataclass(frozen=True)
class ChangeCase(HostOp):
    to: Literal["lower", "upper"]

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((STRING,), x)
        return x

    def reference(self, x: Array) -> Array:
        return _each(getattr(str, self.to), x, STRING)


@dataclass(frozen=True)
class MatchRegex(HostOp):
    """Whether the whole of each string matches a pattern of RE2, which takes time in proportion to the string."""

    pattern: str

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((STRING,), x)
        _compiled(self.pattern)
        return TensorType(BOOL, x.shape)

    def reference(self, x: Array) -> Array:
        distinct = dict.fromkeys(texts := x.ravel().tolist())
        _encoded("".join(distinct))  # for its refusal
        found = dict(zip(distinct, map(bool, map(_whole_matcher(self.pattern), map(str.encode, distinct)))))
        return np.frombuffer(bytearray(map(found.__getitem__, texts)), BOOL).reshape(x.shape)


@dataclass(frozen=True)
class Tokenize(HostOp):
    """Each string's tokens on a new last axis, filled up with `padding`. Patterns are RE2's, and match all they can.

    Tokens are what `pattern` matches, or what is left between all `separators`. With neither, they are characters.
    """

    pattern: str
    separators: tuple[str, ...]
    least_length: int
    has_marks: bool  # at the start and the end of each text
    padding: str
    width: Symbol

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((STRING,), x)
        for pattern in (self.pattern, *self.separators):
            _compiled(pattern, True)
        return x.with_shape(*x.shape, self.width.dim)

    def reference(self, x: Array) -> Array:
        rows = [self._tokens(text) for text in x.flat]
        if self.has_marks and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        return _padded(rows, self.padding, x.shape)

    @cached_property
    def _words(self) -> re.Pattern[str] | None:
        """A plain run of letters means the same to Python, which finds it in linear time too, and ten times sooner."""
        return re.compile(self.pattern) if re.fullmatch(r"\[(\w(-\w)?)+\]\+", self.pattern) else None

    @cached_property
    def _gaps(self) -> bytes:
        """Turns all ASCII that is in no word into spaces, at which a text is split sooner still."""
        return bytes(code if re.fullmatch(self.pattern, chr(code)) else ord(" ") for code in range(256))

    def _tokens(self, text: str) -> list[str]:
        if not self.pattern and not self.separators:
            return list(text)
        pieces = [_encoded(text)]
        if self._words:
            words = pieces[0].translate(self._gaps).decode().split() if text.isascii() else self._words.findall(text)
            return words if self.least_length == 1 else [word for word in words if len(word) >= self.least_length]
        if self.pattern:
            return list(self._matches(pieces[0]))
        for separator in self.separators:
            pieces = [part for piece in pieces for part in _compiled(separator, True).split(piece)]
            pieces = [piece for piece in pieces if len(piece.decode(errors="ignore")) >= self.least_length]
        return [piece.decode(errors="replace") for piece in pieces]

    def _matches(self, data: bytes) -> Iterator[str]:
        """A match that is too short does not use up its text: the search goes on from its second character."""
        compiled, start = _compiled(self.pattern, True), 0
        while start < len(data):
            for match in compiled.finditer(data, start):
                if len(token := match[0].decode(errors="replace")) < self.least_length:
                    start = match.start() + 1
                    break
                yield token
            else:
                return


@dataclass(frozen=True)
class LookUp(HostOp):
    """Each element's last place among some strings or numbers, or else their count. NaN finds NaN."""

    keys: tuple[str | float, ...]

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {key if key == key else None: place for place, key in enumerate(self.keys)}

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(I64, x.shape)

    def reference(self, x: Array) -> Array:
        items = np.where(np.isnan(x), None, x.astype(STRING)) if x.dtype.kind == "f" else x  # type: ignore[call-overload]
        places = map(self._places.get, items.ravel().tolist(), itertools.repeat(len(self.keys)))
        return np.fromiter(places, I64, x.size).reshape(x.shape)


@dataclass(frozen=True)
class MatchStrings(HostOp):
    """Like `MatchRegex`, with a pattern in Python's syntax. Only stored engines have it."""

    pattern: str

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((STRING,), x)
        return TensorType(BOOL, x.shape)

    def reference(self, x: Array) -> Array:
        return _each(lambda text: bool(re.fullmatch(self.pattern, text, re.ASCII)), x, BOOL)


@dataclass(frozen=True)
class RankStrings(HostOp):
    """Integers that compare as the strings do."""

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((STRING,), x)
        return TensorType(I64, x.shape)

    def reference(self, x: Array) -> Array:
        ranks = {text: rank for rank, text in enumerate(sorted(set(x.flat)))}
        return _each(ranks.__getitem__, x, I64)


@dataclass(frozen=True)
class FormatNumbers(HostOp):
    """Write numbers as strings. Floats get eight significant digits, or else so many `decimals`."""

    decimals: int | None = None

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((I64, U64, F64), x)
        return TensorType(STRING, x.shape)

    def reference(self, x: Array) -> Array:
        def text(number: float) -> str:
            if self.decimals is not None:
                return f"{number:.{self.decimals}f}"
            return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")

        return _each(text if x.dtype == F64 else str, x, STRING)


@dataclass(frozen=True)
class ParseNumbers(HostOp):
    """Read numbers from strings. On its way to an integer, a fraction rounds toward zero."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((STRING,), x)
        expect(self.dtype in (I64, U64, F64), f"cannot parse {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        def number(text: str) -> object:
            try:
                whole = self.dtype != F64 and text.strip().lstrip("+-").isdecimal()  # a float would lose digits
                return self.dtype.type(int(text) if whole else float(text) if self.dtype == F64 else int(float(text)))
            except (ValueError, OverflowError):
                raise InputError(f"the string {text!r} is not a number that fits {self.dtype}") from None

        return _each(number, x, self.dtype)


@dataclass(frozen=True)
class CountNgrams(HostOp):
    """How often each n-gram occurs along the last axis, with even gaps of up to `most_skips` between its items.

    Only stored engines have it.
    """

    ngrams: tuple[tuple[int | str, ...], ...]
    most_skips: int

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((I64, STRING), x)
        expect(x.rank > 0 and all(self.ngrams), "n-grams need an axis to lie along, and at least one item each")
        return TensorType(F32, (*x.shape[:-1], len(self.ngrams)))

    def reference(self, x: Array) -> Array:
        (places, lengths), rows = self._places, x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).tolist()
        counts = np.zeros((len(rows), len(self.ngrams)), F32)
        for own, row in zip(counts, rows):
            ngrams = itertools.chain.from_iterable(
                zip(*(row[place * step :] for place in range(length)))
                for length in lengths
                for step in range(1, 2 if length == 1 else min(self.most_skips, len(row)) + 2)
            )
            for found, count in Counter(filter(None, map(places.get, ngrams))).items():
                for place in found:
                    own[place] = count
        return counts.reshape(*x.shape[:-1], len(self.ngrams))

    @cached_property
    def _places(self) -> tuple[dict[tuple[int | str, ...], tuple[int, ...]], set[int]]:
        """Where each n-gram is listed, and their lengths."""
        places: dict[tuple[int | str, ...], tuple[int, ...]] = {}
        for place, ngram in enumerate(self.ngrams):
            places[ngram] = (*places.get(ngram, ()), place)
        return places, set(map(len, places))
