"""Each vector function keeps the error that its docstring states."""

import numpy as np
import pytest
from engines import HOST, engine_of, tensor

from planish.backends.cpu.targets import TARGETS
from planish.ir.types import BF16, F16, F32, F64, I32, I64, U16
from planish.ops.build import apply, cast
from planish.ops.elementwise import FUNCTIONS

# With a fused multiply-add where this processor has one, and without.
PROCESSORS = [HOST, *([TARGETS["x86-64"]] if HOST.processor.architecture == "x86_64" else [])]
EVERY_MAGNITUDE = np.arange(0, 2**32, 16411, np.uint64).astype(np.uint32).view(F32)
SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 88.72, 88.73, -87.3, -103.9, 1e-45], F32)
POINTS = np.concatenate([EVERY_MAGNITUDE, np.linspace(-10, 10, 200_001, dtype=F32), SPECIAL])
UNITS = {"exp": 2, "log": 2, "sigmoid": 3, "erf": 7, "tanh": 7, "sin": 1, "cos": 1, "tan": 1}
UNITS |= dict.fromkeys(["expm1", "log1p", "atan", "asin", "acos"], 3)


def evaluate(function, target):
    got = engine_of(lambda x: apply(function, x), tensor("n"), target=target).run({"x0": POINTS})["y0"]
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[function].meaning(POINTS.astype(np.float64))
        rounded = exact.astype(F32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    return POINTS[finite], got[finite], exact[finite]


@pytest.mark.parametrize("target", PROCESSORS, ids=lambda target: target.name)
@pytest.mark.parametrize(("function", "units"), UNITS.items())
def test_error_in_units_of_the_last_place(function, units, target):
    _, got, exact = evaluate(function, target)
    allowed = units * np.spacing(np.abs(exact).astype(F32)).astype(np.float64)
    assert np.all(np.abs(got - exact) <= np.maximum(allowed, 2.0**-126 * (function == "sigmoid")))
    assert np.array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))


@pytest.mark.parametrize("target", PROCESSORS, ids=lambda target: target.name)
@pytest.mark.parametrize(("function", "units"), [("sin", 4), ("cos", 4), ("tan", 4), ("expm1", 3), ("tanh", 4)])
def test_error_in_float64(function, units, target):
    rng = np.random.default_rng(0)
    quarter_turns = np.arange(1, 700_000, 17) * (np.pi / 2)
    x = np.concatenate([rng.normal(size=50_000) * 10 ** rng.uniform(-20, 9, 50_000), quarter_turns, SPECIAL, [709.7]])
    got = engine_of(lambda x: apply(function, x), tensor("n", dtype=F64), target=target).run({"x0": x})["y0"]
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[function].meaning(x)
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(got[~finite], exact[~finite])
    assert np.all(np.abs(got[finite] - exact[finite]) <= units * np.spacing(np.abs(exact[finite])))


@pytest.mark.parametrize("target", PROCESSORS, ids=lambda target: target.name)
def test_remainders_are_exact_and_powers_all_but_so(target):
    rng, edges = np.random.default_rng(0), [*SPECIAL, 2, -2, 3, -3, 0.5, -0.5, 2**24 - 1, 1 + 2**-23, -1e30]
    with np.errstate(all="ignore"):
        drawn = [rng.choice(POINTS, (2, 100_000)), rng.integers(-20, 20, (2, 2000))]
        a, b = np.hstack([*drawn, np.reshape(np.meshgrid(edges, edges), (2, -1))]).astype(F32)
        wanted = [FUNCTIONS[name].meaning(a.astype(F64), b.astype(F64)).astype(F32) for name in ("rem", "pow")]
    engine = engine_of(lambda a, b: [apply("rem", a, b), apply("pow", a, b)], tensor("n"), tensor("n"), target=target)
    for got, want, units in zip(engine.run({"x0": a, "x1": b}).values(), wanted, (0, 1)):
        known = ~np.isnan(want)
        assert np.isnan(got[~known]).all()
        gaps = np.abs(got[known].view(I32).astype(I64) - want[known].view(I32))
        assert gaps.max() <= units and np.mean(gaps) < 1e-3


@pytest.mark.parametrize("target", PROCESSORS, ids=lambda target: target.name)
def test_gelu_error(target):
    x, got, exact = evaluate("gelu", target)
    assert np.all(np.abs(got - exact) <= 3e-7 * np.abs(x.astype(np.float64)) + 1e-45)
    assert np.all(got[x < -6] == 0)


@pytest.mark.parametrize("function", ["erf", "tanh"])
def test_saturation_is_exact(function):
    x, got, _ = evaluate(function, HOST)
    assert np.abs(got).max() == 1
    np.testing.assert_array_equal(got[np.abs(x) > 10], np.sign(x[np.abs(x) > 10]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_halves_convert_exactly(half):
    engine = engine_of(lambda a, b: [cast(a, F32), cast(b, half)], tensor("n", dtype=half), tensor("m"))
    every = np.arange(2**16).astype(U16).view(half)
    ties = ((every[:-1].astype(np.float64) + every[1:].astype(np.float64)) / 2).astype(F32)
    singles = np.concatenate([POINTS, ties, np.nextafter(ties, F32.type(0)), [65519.9, 65520]], dtype=F32)
    wide, narrow = engine.run({"x0": every, "x1": singles}).values()
    np.testing.assert_array_equal(wide, every.astype(F32))
    np.testing.assert_array_equal(narrow.astype(F32), singles.astype(half).astype(F32))
