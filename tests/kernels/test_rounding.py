"""Rounding rows to integers."""

import pytest
from engines import SCHEDULES, build
from rounded_rows import CASES, assert_rounds, rounding


@pytest.mark.parametrize(("op", "depth"), CASES)
def test_lengths_and_types(op, depth):
    assert_rounds(build(rounding(op, depth)), depth)


@pytest.mark.parametrize("target", SCHEDULES)
def test_every_schedule(target):
    op, depth = CASES[0]
    assert_rounds(build(rounding(op, depth), SCHEDULES[target]), depth)
