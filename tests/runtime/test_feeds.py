"""What may be given for an input, without an engine behind it."""

import re

import numpy as np
import pytest

from planish import InputError, PlanishError, Ragged
from planish.interface.feeds import as_array
from planish.ir.types import BF16, BOOL, F16, F32, F64, I8, I64, STRING, U64


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        (F32, [[10**20, 1]]),
        (F32, [np.inf, -np.inf, np.nan, 3.4028235e38, 1e-60]),
        (F16, 65504),
        (BF16, [2**70, 0.5]),
        (U64, [2**64 - 1, 1]),
        (I8, [np.int64([-128, 127])]),
        (BOOL, [True]),
        (I64, [[], []]),
    ],
)
def test_pythons_numbers_take_on_the_inputs_type(dtype, given):
    wanted = np.array(given, dtype if dtype.kind in "iub" else F64).astype(dtype)
    np.testing.assert_array_equal(as_array("x", dtype, given), wanted, strict=True)


@pytest.mark.parametrize(
    ("dtype", "given", "message"),
    [
        (F32, [1, -1e39], "holds -1e+39, which is outside float32"),
        (F16, 70000, "holds 70000, which is outside float16"),
        (BF16, [np.float64([1e300])], "outside bfloat16"),
        (F32, [10**39], "outside float32"),
        (F64, [10**5000], "holds 1.000e+5000, which is outside float64"),
        (I64, [2**63, -1], "holds 9223372036854775808, which is outside int64"),
        (I64, [10**20], "outside int64"),
        (I64, [1, 2.5], "holds floats, such as 2.5, but the model takes int64"),
        (BOOL, [0, 1], "holds integers, such as 0"),
        (F32, [True], "holds booleans"),
        (F32, "N/A", "holds text, such as 'N/A'"),
        (F32, [1, "2"], "holds text, such as '2'"),
        (F32, np.array(["2"]), "holds text"),
        (F32, [1, None], "holds None"),
        (F32, [[[1], [2]], [[3], [4, 5]]], "row [0][0] has 1, but row [1][1] has 2"),
        (F32, [[1], 2], "row [0] has 1, but [1] is a single value"),
        (F32, [np.ones((2, 3)), np.ones((2, 4))], "row [0][0] has 3, but row [1][0] has 4"),
        (STRING, [["a"], ["b", "c"]], "row [0] has 1, but row [1] has 2"),
    ],
    ids=range(18),
)
def test_what_does_not_fit_is_named(dtype, given, message):
    with pytest.raises(InputError, match=f"input 'x' .*{re.escape(message)}"):
        as_array("x", dtype, given)


@pytest.mark.parametrize("rows", [2**46, 2**58])
def test_a_view_that_no_memory_holds_is_refused(rows):
    def view(item, dtype):
        return np.broadcast_to(np.array(item, dtype), (rows, 2))

    for make in [
        lambda: as_array("x", F32, view(1, F32)),
        lambda: as_array("x", I64, np.broadcast_to(np.int8(1), (rows, 16))),
        lambda: as_array("x", STRING, view("a", STRING)),
        lambda: Ragged(view(1, F32).T),
        lambda: Ragged([view(1, F32)]),
        lambda: Ragged.from_offsets(view(1, F32), [0] * 1000 + [rows]).to_padded(),
    ]:
        with pytest.raises(PlanishError, match="not enough memory for"):
            make()
