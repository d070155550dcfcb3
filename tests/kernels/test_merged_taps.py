import pytest
from engines import check, step_names, tensor, weights
from generated.guards import Guards

from planish.ir import dims
from planish.ops import Conv, WindowAxis
from planish.ops.build import apply


@pytest.mark.parametrize(
    ("channels", "taps", "stride", "before", "after"),
    [(1, 5, 1, 2, 2), (7, 5, 2, 1, 0), (3, 6, 3, 0, 0), (2, 5, 1, -1, 4), (1, 20, 7, 25, 0)],
)
def test_a_row_of_the_window_is_one_tap(channels, taps, stride, before, after):
    def model(x):
        outputs = dims.maximum(x.shape[3] + before + after - taps + stride, 0) // stride
        window = WindowAxis(3, 1, 1, 1, x.shape[2]), WindowAxis(taps, stride, 1, before, outputs)
        return Conv(window)(apply("abs", x), weights(18, channels, 3, taps))

    sizes = [{"n": n, "h": h, "w": w} for n, h, w in [(2, 4, 37), (1, 1, 1), (1, 2, 0), (0, 2, 5)]]
    with Guards().everywhere():
        engine = check(model, tensor("n", channels, "h", "w"), sizes=sizes)
    assert before == 0 or "pad" in step_names(engine)
