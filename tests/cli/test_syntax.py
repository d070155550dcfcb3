import pytest

from planish import PlanishError
from planish.cli.syntax import parse_dims, parse_shapes


@pytest.mark.parametrize(
    ("texts", "shapes"),
    [
        (["x:1x3xhxw"], {"x": (1, 3, "h", "w")}),
        (["a:0x2, b:n_1", "c:scalar"], {"a": (0, 2), "b": ("n_1",), "c": ()}),
        (["'input:0':1x8,input:1:batchx8"], {"input:0": (1, 8), "input:1": ("batch", 8)}),
        (["'a,b':1x'max_length'x'scalar'"], {"a,b": (1, "max_length", "scalar")}),
    ],
)
def test_shapes(texts, shapes):
    assert parse_shapes(texts) == shapes


@pytest.mark.parametrize(
    "text", ["", "x", "x:", ":1", "x:1x", "x:1xx2", "x:-1", "x:1.5", "x:3h", "x:1,", "'x:1", "x:1,x:2"]
)
def test_malformed_shapes(text):
    with pytest.raises(PlanishError, match="--shapes"):
        parse_shapes([text])


def test_dims():
    assert parse_dims(["batch:1:8:64,a:0:1:2:3"]) == {"batch": (1, 8, 64), "a:0": (1, 2, 3)}


@pytest.mark.parametrize("text", ["batch", "batch:8", "batch:1:8", "batch:1:n:64", "1:8:64"])
def test_malformed_dims(text):
    with pytest.raises(PlanishError, match="--dims"):
        parse_dims([text])
