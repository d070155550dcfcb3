import re

import numpy as np
import pytest
from engines import engine_of, tensor

import planish
from planish.ir.types import I64
from planish.ops.build import broadcast, dims_of, reduce, reshape


@pytest.fixture(scope="module")
def engine(model):
    return planish.compile(model, dims={"tokens": (0, 8, 512)})


def test_ports_and_steps(engine):
    assert [(x.name, x.dtype, x.shape) for x in engine.inputs] == [
        ("ids", np.int64, ("batch", "tokens")),
        ("mask", np.float32, ("batch", "tokens")),
    ]
    assert [(y.name, y.shape) for y in engine.outputs] == [("y", ("batch", "tokens", 48)), ("total", ())]
    assert [(step.name, step.where, step.dtype, step.layout) for step in engine.steps] == [
        (name, "native", np.float32, "LINEAR") for name in ("loop", "matmul", "reduce")
    ]
    assert "lookup" in engine.steps[0].nodes
    assert engine.steps[1].nodes == ("project",)


def test_one_engine_serves_every_size(engine, make_feed, assert_right):
    for size in [(1, 1), (8, 512), (0, 5), (2, 0), (3, 7), (8, 512), (1, 1)]:
        assert_right(engine, make_feed(*size))


def test_the_caller_owns_the_outputs(engine, make_feed):
    first = engine.run(make_feed())
    kept = first["y"].copy()
    second = engine.run(make_feed() | {"mask": np.ones((3, 7), np.float32)})
    np.testing.assert_array_equal(first["y"], kept)
    assert list(second) == ["y", "total"]
    assert second["y"].flags.owndata and second["y"].flags.writeable


def unaligned(array):
    copy = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    copy[...] = array
    return copy


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        lambda x: x[::-1, ::2],
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.astype(np.int32) if x.dtype == np.int64 else x,
        np.ndarray.tolist,
        unaligned,
        read_only,
    ],
)
def test_any_way_of_holding_the_numbers_works(engine, make_feed, assert_right, change):
    assert_right(engine, {name: change(array) for name, array in make_feed().items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": ...}, "input 'mask' is missing"),
        ({"mask": ..., "Mask": 1}, "input 'mask' is missing; there is no input 'Mask'"),
        ({"mask": np.ones((3, 7))}, "input 'mask' has dtype float64, but the model takes float32"),
        ({"ids": np.ones((3, 7), np.float32)}, "input 'ids' has dtype float32, but the model takes int64"),
        ({"ids": [[1.5] * 7] * 3}, "input 'ids' holds floats, such as 1.5"),
        ({"ids": [[2**63] * 7] * 3}, "input 'ids' holds 9223372036854775808, which is outside int64"),
        ({"ids": [[1], [2, 3]]}, "input 'ids' is not an array"),
        ({"ids": "hello"}, "input 'ids' holds text"),
        ({"ids": None}, "input 'ids' is None, but it is not optional"),
        ({"ids": np.ones(7, np.int64)}, "input 'ids' has shape (7,), with 1 axes"),
        ({"mask": np.ones((3, 9), np.float32)}, "input 'mask' has shape (3, 9), so tokens = 9, but input 'ids' has"),
        ({"ids": np.ones((3, 640), np.int64)}, "so tokens = 640, but this engine was built for 0..512"),
        (
            {"ids": np.full((3, 7), 100)},
            "index 100, from input 'ids', is outside an axis of size 100 (at node 'lookup')",
        ),
    ],
)
def test_a_bad_feed_is_named_and_does_no_harm(engine, make_feed, assert_right, change, message):
    with pytest.raises(planish.InputError, match=re.escape(message)):
        engine.run({name: array for name, array in (make_feed() | change).items() if array is not ...})
    assert_right(engine, make_feed())


def test_a_feed_must_be_a_mapping(engine, make_feed):
    with pytest.raises(planish.InputError, match="a feed is a dict"):
        engine.run(list(make_feed().values()))


def test_a_failed_check_names_both_inputs():
    engine = engine_of(lambda x, y: x + y, tensor("a"), tensor("b"))
    with pytest.raises(planish.InputError, match=r"\(3,\) of input 'x0' with the shape \(4,\) of input 'x1'"):
        engine.run({"x0": [1, 2, 3], "x1": [1, 2, 3, 4]})


def test_sizes_from_data_cannot_overflow():
    def fill(x, shape):
        return broadcast(x, dims_of(shape)) + 1

    def fold(x, shape):
        return reduce("add", reshape(x, dims_of(shape)), [0, 1])

    engine = engine_of(fill, tensor(), tensor(2, dtype=I64))
    for shape in ([2**32, 2**32], [2**47, 2**47], [2**25, 2**25]):
        with pytest.raises(planish.InputError, match=r"the values of input 'x1': the shape .* is too large"):
            engine.run({"x0": 1, "x1": shape})
    with pytest.raises(planish.PlanishError, match="not enough memory"):
        engine.run({"x0": 1, "x1": [2**24, 2**24]})
    assert engine.run({"x0": 1, "x1": [1, 2]})["y0"].tolist() == [[2, 2]]
    with pytest.raises(planish.InputError, match="the values of input 'x1': cannot reshape"):
        engine_of(fold, tensor("n"), tensor(2, dtype=I64)).run({"x0": [], "x1": [2**32, 2**32]})


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"precision": "int3"}, "precision='int3' is not supported"),
        ({"tune": True}, "tune=True is not supported"),
        ({"target": "z80"}, "cannot generate code for the target 'z80'"),
        ({"threads": 0}, "threads must be a whole number"),
        ({"samples": {"ids": [[1]]}}, "samples is a list of feeds"),
        ({"samples": np.ones((2, 3))}, "samples is a list of feeds"),
        ({"samples": [{"ids": [[1]]}]}, "in samples[0], input 'mask' is missing"),
    ],
)
def test_a_bad_option_is_named(model, option, message):
    with pytest.raises(planish.PlanishError, match=re.escape(message)):
        planish.compile(model, **option)
