"""The algebra of dimensions against plain integers."""

import operator

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.size_hints import GUESSED_SIZE, likely_size

SYMBOLS = [Symbol("a"), Symbol("b", 1, 9), Symbol("c", -6, 6)]
A, B, C = (symbol.dim for symbol in SYMBOLS)
ON_INTS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "ceildiv": lambda a, b: -(-a // b),
    "broadcast": lambda a, b: b if a == 1 else a,
}
ON_DIMS = {**ON_INTS, "min": dims.minimum, "max": dims.maximum, "ceildiv": dims.ceildiv, "broadcast": dims.broadcast}

expressions = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(-4, 8),
    lambda inner: st.tuples(st.sampled_from(list(ON_INTS)), inner, inner),
    max_leaves=7,
)
bindings = st.fixed_dictionaries({symbol: st.integers(symbol.low, min(symbol.high, 20)) for symbol in SYMBOLS})
many = settings(max_examples=400, deadline=None, derandomize=True)


def both_ways(expression, values):
    """As a dimension and as a number. An operation outside its domain is replaced by a sum."""
    if isinstance(expression, Symbol):
        return expression.dim, values[expression]
    if isinstance(expression, int):
        return expression, expression
    name, *operands = expression
    (a, x), (b, y) = (both_ways(operand, values) for operand in operands)
    defined = {"//": y != 0, "%": y != 0, "ceildiv": y > 0, "broadcast": x == y or 1 in (x, y)}.get(name, True)
    name = name if defined else "+"
    return ON_DIMS[name](a, b), ON_INTS[name](x, y)


@many
@given(expressions, bindings)
def test_a_dimension_has_the_value_of_its_expression_and_lies_within_its_bounds(expression, values):
    dim, number = both_ways(expression, values)
    low, high = dims.bounds(dim)
    assert dims.evaluate(dim, values) == number
    assert low <= number <= high


@many
@given(expressions, expressions, bindings)
def test_conditions_hold_where_they_should(left, right, values):
    (a, x), (b, y) = both_ways(left, values), both_ways(right, values)
    for condition, truth in [
        (dims.at_least(a, b), x >= y),
        (dims.equal(a, b), x == y),
        (dims.negation(a), x < 0),
        (dims.either(a, b), x >= 0 or y >= 0),
        (dims.both(a, b), x >= 0 and y >= 0),
    ]:
        assert (dims.evaluate(condition, values) >= 0) == truth
        assert truth or not dims.provably(condition)
    assert dims.evaluate(dims.select(a, b, 7), values) == (y if x >= 0 else 7)


@many
@given(expressions, expressions, bindings)
def test_a_product_divides_exactly(left, right, values):
    (a, _), (b, _) = both_ways(left, values), both_ways(right, values)
    assume(b != 0)
    assert dims.exact_quotient(a * b, b) == a


def test_a_divisor_that_turns_out_to_be_zero_gives_zero():
    assert dims.evaluate(A // C + 1, dict(zip(SYMBOLS, (5, 1, 0)))) == 1


def test_equal_sizes_have_one_spelling():
    assert (A + B) * (A - B) == A * A - B * B
    assert A * B * 12 // (B * 4) == 3 * A
    assert (A // 2) // 4 == A // 8
    assert (16 * A + 1) // 2 == 8 * A
    assert dims.minimum(B, 9) == B


def test_bounds_see_one_symbol_in_two_places():
    assert dims.provably(A - dims.minimum(A, 8))
    assert dims.provably(A - A // 2 * 2)
    assert not dims.provably(A - B)


def test_a_symbol_comes_from_an_input_whatever_its_name():
    assert [symbol.origin for symbol in (Symbol("layer#2"), Symbol("#0"), Symbol.from_data(0))] == ["input"] * 2 + [
        "data"
    ]


def test_an_unknown_size_is_guessed_within_its_bounds():
    a, b, _ = SYMBOLS
    assert likely_size(a.dim + b.dim) == GUESSED_SIZE + 9
    assert likely_size(a.dim * b.dim, {b: 4}, batches=[a, b]) == 4
