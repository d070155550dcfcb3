"""Host operators on text. Native code can only move strings and tell whether two are equal."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from planish.errors import InputError, ModelError
from planish.ir.dims import Symbol
from planish.ir.types import BOOL, F32, F64, I64, STRING, U64, Array, DType, TensorType
from planish.ops.checks import broadcast_shapes, expect, expect_dtype
from planish.ops.host import HostOp


def _each(function: Callable[[Any], object], x: Array, dtype: DType) -> Array:
    return np.array([function(item) for item in x.ravel().tolist()], dtype).reshape(x.shape)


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
        width = max(map(len, rows), default=0)
        pieces = np.array([row + [""] * (width - len(row)) for row in rows], STRING)
        return pieces.reshape(*x.shape, width), np.array(list(map(len, rows)), I64).reshape(x.shape)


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
        self._compiled()
        return TensorType(BOOL, x.shape)

    def reference(self, x: Array) -> Array:
        compiled = self._compiled()
        try:
            return _each(lambda text: compiled.fullmatch(text.encode()) is not None, x, BOOL)
        except UnicodeEncodeError as error:
            raise InputError(f"a string holds {error.object[error.start]!r}, which is half of a character") from None

    def _compiled(self) -> Any:
        import re2  # few models need it

        options = re2.Options()
        options.log_errors, options.never_capture = False, True
        try:
            return re2.compile(self.pattern.encode(), options)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise ModelError(f"cannot use the pattern {self.pattern!r}: {reason}") from None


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
    """Write numbers as strings. Floats get eight significant digits."""

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((I64, U64, F64), x)
        return TensorType(STRING, x.shape)

    def reference(self, x: Array) -> Array:
        def text(number: float) -> str:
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
    """How often each n-gram occurs along the last axis, with even gaps of up to `most_skips` between its items."""

    ngrams: tuple[tuple[int | str, ...], ...]
    most_skips: int

    def infer(self, x: TensorType) -> TensorType:
        expect_dtype((I64, STRING), x)
        expect(x.rank > 0 and all(self.ngrams), "n-grams need an axis to lie along, and at least one item each")
        return TensorType(F32, (*x.shape[:-1], len(self.ngrams)))

    def reference(self, x: Array) -> Array:
        counts, lengths = np.zeros((*x.shape[:-1], len(self.ngrams)), F32), set(map(len, self.ngrams))
        for index in np.ndindex(x.shape[:-1]):
            row = x[index].tolist()
            found = Counter(
                ngram
                for length in lengths
                for step in range(1, 2 if length == 1 else min(self.most_skips, len(row)) + 2)
                for ngram in zip(*(row[place * step :] for place in range(length)))
            )
            counts[index] = [found.get(ngram, 0) for ngram in self.ngrams]
        return counts
