"""The operators on text, the image decoder and the determinant. Most take steps in Python."""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from planish.errors import UnsupportedError
from planish.frontends.onnx.operators.lookups import places_among
from planish.frontends.onnx.registry import onnx_op
from planish.frontends.shared.basics import Ints, expect_choice, expect_rank, flip, positions, with_axis
from planish.frontends.shared.picking import true_positions
from planish.ir import dims
from planish.ir.graph import Value, builder
from planish.ir.types import F32, I32, I64, STRING, Array
from planish.ops import Scatter, strings
from planish.ops.build import apply, cast, concat, full, gather, iota, reshape, sliced, where
from planish.ops.checks import expect, expect_dtype, require
from planish.ops.folding import constant
from planish.ops.host import DecodeImage, Determinant

onnx_op("StringConcat", since=20)(lambda x, y: strings.JoinStrings()(x, y))
onnx_op("Det", since=11)(lambda x: Determinant()(x))


@onnx_op("StringSplit", since=20)
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Value, ...]:
    return builder().add(strings.SplitStrings(delimiter, maxsplit, builder().fresh_symbol()), [x])


@onnx_op("StringNormalizer", since=10)
def string_normalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    expect_choice("case_change_action", case_change_action, ("NONE", "LOWER", "UPPER"))
    expect(x.dtype == STRING and x.rank in (1, 2), f"the input must be a row of strings, but is {x.type}")
    if re.match("(tr|az|lt)(?![a-z])", locale):  # the languages for which Unicode has rules of their own
        raise UnsupportedError(f"the locale {locale!r} is not supported; case follows Unicode's default rules")
    require(dims.equal(dims.product(x.shape[:-1]), 1), "the input must be one row, but has the shape {}", x.shape)
    words = given = reshape(x, x.shape[-1:])
    if case_change_action != "NONE":  # before any are dropped, so that lowering them takes one step for both uses
        words = strings.ChangeCase("lower" if case_change_action == "LOWER" else "upper")(given)
    if stopwords:
        plain = given if is_case_sensitive else strings.ChangeCase("lower")(given)
        stops = tuple(word if is_case_sensitive else word.lower() for word in stopwords)
        words = gather(words, 0, true_positions(strings.LookUp(stops)(plain) >= len(stops)))
    count = dims.maximum(words.shape[0], 1)  # an empty string stands for no words
    return reshape(sliced(concat([words, constant([""], STRING)], 0), 0, 0, count), (*x.shape[:-1], count))


@onnx_op("RegexFullMatch", since=20)
def regex_full_match(x: Value, *, pattern: str = "") -> Value:
    return strings.MatchRegex(pattern)(x)


@onnx_op("Tokenizer", domain="com.microsoft")
def tokenizer(
    x: Value, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Value:
    expect(bool(separators or tokenexp), "there must be separators or a tokenexp")
    expect(mincharnum > 0, f"mincharnum must be positive, but is {mincharnum}")
    by_character = tuple(separators) == ("",) if separators else tokenexp == "."
    expect(not by_character or mincharnum == 1, f"no character is {mincharnum} long")
    pattern, gaps = "" if by_character or separators else tokenexp, () if by_character else tuple(separators)
    return strings.Tokenize(pattern, gaps, mincharnum, bool(mark), pad_value, builder().fresh_symbol())(x)


@onnx_op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    expect_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    pool: Sequence[int | str] = pool_strings if x.dtype == STRING else pool_int64s
    bounds = [*ngram_counts, len(pool)]
    expect(bool(pool) and sorted([0, *bounds]) == [0, *bounds], f"ngram_counts does not divide a pool for {x.dtype}")
    ngrams = [
        tuple(pool[start : start + length])
        for length, (low, high) in enumerate(itertools.pairwise(bounds), 1)
        for start in range(low, high - length + 1, length)
    ]
    expect(len(ngrams) == len(ngram_indexes) > 0 <= min(ngram_indexes), "ngram_indexes must place each n-gram")
    expect(len(weights) in (0, len(ngrams)), f"there are {len(weights)} weights for {len(ngrams)} n-grams")
    wanted = [number for number, ngram in enumerate(ngrams) if min_gram_length <= len(ngram) <= max_gram_length]
    x, width = cast(x, I64) if x.dtype == I32 else x, max(ngram_indexes) + 1
    expect_dtype((I64, STRING), x.type)
    expect_rank("the input", x, 1)
    listed, columns = [ngrams[number] for number in wanted], [ngram_indexes[number] for number in wanted]
    gains = np.array([weights[number] if weights and mode != "TF" else 1 for number in wanted], F32)

    def weighted(counts: Value, gains: Array) -> Value:
        return (apply("min", counts, 1) if mode == "IDF" else counts) * constant(
            gains if np.any(gains != 1) else 1, F32
        )

    if len(set(listed)) == len(set(columns)) == len(wanted):
        spread = np.ones(width, F32)
        spread[columns] = gains
        return weighted(_counted(x, dict(zip(listed, columns)), width, max_skip_count), spread)
    own = {ngram: column for column, ngram in enumerate(dict.fromkeys(listed))}
    counts = gather(_counted(x, own, len(own), max_skip_count), -1, constant([own[ngram] for ngram in listed], I64))
    return Scatter(x.rank - 1, "add")(
        full((*x.shape[:-1], width), 0, F32), weighted(counts, gains), constant(columns, I64)
    )


def _counted(x: Value, columns: Mapping[tuple[int | str, ...], int], width: int, most_skips: int) -> Value:
    """Count n-grams along the last axis, each in its column. Each start and gap walks down a tree of prefixes."""
    *rows, size = x.shape
    counts = full((*rows, width), 0, F32)
    if not columns:
        return counts
    items = {item: number for number, item in enumerate(dict.fromkeys(itertools.chain(*columns)))}
    numbers, radix = places_among(np.array(list(items), x.dtype), x), len(items) + 1
    steps = iota(dims.minimum(max(most_skips, 0), size) + 1, 1) + 1
    prefixes: dict[tuple[int | str, ...], int] = {(item,): number for item, number in items.items()}
    found = with_axis(numbers, -2)
    for length in range(1, max(map(len, columns)) + 1):
        if length > 1:
            at = iota(size) + steps * (length - 1)
            following = where(at < size, gather(numbers, -1, at, clamps=True), len(items))
            longer = list(dict.fromkeys(ngram[:length] for ngram in columns if len(ngram) >= length))
            codes = [prefixes[prefix[:-1]] * radix + items[prefix[-1]] for prefix in longer]
            found = places_among(np.array(codes, I64), found * radix + following)
            prefixes = {prefix: number for number, prefix in enumerate(longer)}
        if max(ends := [columns.get(prefix, -1) for prefix in prefixes]) >= 0:
            column = gather(constant([*ends, -1], I64), 0, found, clamps=True)  # the last column gains 0 for a miss
            counts = Scatter(0, "add")(
                counts, cast(column >= 0, F32), *(positions(found, axis) for axis in range(len(rows))), column
            )
    return counts


@onnx_op("ImageDecoder", since=20)
def image_decoder(data: Value, *, pixel_format: str = "RGB") -> Value:
    expect_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    image = DecodeImage(pixel_format == "Grayscale", builder().fresh_symbol(), builder().fresh_symbol())(data)
    return flip(image, 2) if pixel_format == "BGR" else image
