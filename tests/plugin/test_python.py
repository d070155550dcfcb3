import gc
import traceback
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from engines import random
from onnx import helper

import planish
import planish.plugin as trtp
from planish import PluginError, UnsupportedError
from planish.ir.variants import Layout


def declare(impl, *offers):
    @trtp.register("test::op")
    def _(x: trtp.TensorDesc) -> trtp.TensorDesc:
        return x.like()

    trtp.impl("test::op")(impl)
    if offers:
        trtp.autotune("test::op")(lambda x, outputs: [trtp.AutoTuneCombination(*offer) for offer in offers])


def double(x, outputs):
    np.asarray(outputs[0])[...] = np.asarray(x) * 2


def plugin_node(x, y, **attributes):
    return helper.make_node("op", [x], [y], domain="test", **attributes)


def test_a_plugin_is_a_host_step(build, run):
    seen = []

    def impl(x, outputs, stream, tactic):
        seen.append((x.shape, x.strides, x.dtype, x.format, x.numel(), stream, tactic))
        assert x.data_ptr == np.asarray(x).ctypes.data == np.from_dlpack(x).ctypes.data
        assert not hasattr(x, "__cuda_array_interface__")
        double(x, outputs)

    declare(impl)
    engine, x = build(["n", 3]), random((2, 3))
    np.testing.assert_array_equal(run(engine, x), x * 2)
    assert run(engine, x[:0]).shape == (0, 3)
    assert seen == [((2, 3), (3, 1), np.float32, "LINEAR", 6, 0, 0)]
    step = engine.steps[0]
    assert (step.name, step.where, step.nodes, step.tactic) == ("test::op", "host", ("the_node",), 0)


@pytest.mark.parametrize("layout", list(Layout))
def test_every_layout_lies_as_tensorrt_defines_it(build, run, layout):
    seen = {}

    def impl(x, outputs):
        seen.update(array=np.array(x), shape=x.shape, strides=x.strides, format=x.format)
        double(x, outputs)

    declare(impl, ("FP32, FP32", layout))
    engine = build(["n", "c", "d", "h", "w"])
    for shape in [(2, 5, 3, 2, 4), (1, 33, 35, 1, 2)]:
        x = random(shape)
        np.testing.assert_array_equal(run(engine, x), x * 2)
        assert (seen["shape"], seen["format"]) == (shape, layout)
        spatial, channels_last, block = max(layout.least_rank - 1, 0), not layout.is_blocked, layout.block
        axis = 4 - spatial
        padded = -(-shape[axis] // block) * block
        if channels_last:
            np.testing.assert_array_equal(seen["array"], x)
            assert (seen["strides"][axis], seen["strides"][-1]) == (1, padded if spatial else 1)
        else:
            for channel in range(padded):
                want = x.take(channel, axis) if channel < shape[axis] else 0
                np.testing.assert_array_equal(seen["array"][..., channel % block].take(channel // block, axis), want)


@pytest.mark.parametrize(("types", "precision"), [("FP32, FP32", "f32"), ("FP16, FP16", "f16"), ("BF16, BF16", "bf16")])
def test_torch_sees_the_same_memory(build, run, types, precision):
    torch = pytest.importorskip("torch")

    def impl(x, outputs):
        given = torch.from_dlpack(x)
        assert (given.data_ptr(), given.stride()) == (x.data_ptr, x.strides)
        torch.mul(given, 2, out=torch.from_dlpack(outputs[0]))

    declare(impl, (types, "HWC8"))
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(run(build([2, 3, 4], precision=precision), x), x * 2)


def test_a_call_takes_torch_tensors():
    torch = pytest.importorskip("torch")
    from engines import graph_of, tensor

    from planish.frontends.plugins import apply_plugin
    from planish.ops.plugins import PluginCall

    declare(lambda x, outputs: torch.from_dlpack(outputs[0]).copy_(torch.from_dlpack(x).flip(0)), ("FP32,FP32", "HWC8"))
    op = graph_of(lambda x: apply_plugin("test::op", [x], {}), tensor(3, 2, 4)).nodes[0].op
    x, y = torch.rand(2, 4, 8), torch.zeros(2, 4, 8)
    PluginCall(op.use, op.variants[0]).call([x], [y])
    assert torch.equal(y[..., :3], x[..., :3].flip(2))


def test_lower_types_need_the_precision(build):
    def chosen(*offers, dtype=np.float32, **options):
        declare(double, *offers)
        return next(step.dtype for step in build((dtype, [4]), **options).steps if step.where == "host")

    assert chosen(("FP16|FP32, FP16|FP32",)) == np.float32
    assert chosen(("FP16|BF16|FP32, FP16|BF16|FP32",), precision="bf16") == ml_dtypes.bfloat16
    assert chosen(("FP32, FP32",), dtype=np.float16) == np.float32
    with pytest.raises(PluginError, match=r"'the_node'.* only lower types.*\n.*precision='f16'"):
        chosen(("FP16, FP16",))
    with pytest.raises(PluginError, match=r"'test::op'.* only floats are converted"):
        chosen(("INT32, INT32",), dtype=np.int64)


def test_an_exception_arrives_with_its_traceback_and_the_engine_lives_on(build, run):
    def picky(x, outputs):
        np.asarray(outputs[0])[...] = 1 / int(np.asarray(x)[0])

    declare(picky)
    engine = build([1])
    with pytest.raises(PluginError, match=r"'test::op' raised ZeroDivisionError.*the_node") as caught:
        run(engine, np.zeros(1, np.float32))
    assert "in picky" in "".join(traceback.format_exception(caught.value))
    assert run(engine, np.full(1, 4, np.float32)) == 0.25


@pytest.mark.parametrize(
    ("impl", "message"),
    [
        (lambda x, outputs: np.asarray(x).fill(0), "read-only"),
        (lambda x, outputs: np.asarray(x) * 2, "must write into"),
    ],
)
def test_mistakes_in_an_impl(build, run, impl, message):
    declare(impl)
    with pytest.raises(PluginError, match=message):
        run(build([2]), np.ones(2, np.float32))


def test_arrays_that_a_plugin_keeps_stay_valid(model_of):
    kept = []

    def hoard(x, outputs):
        double(x, outputs)
        kept.append((np.asarray(x), np.asarray(outputs[0])))

    declare(hoard)
    nodes = [plugin_node("x", "a"), plugin_node("w", "b"), plugin_node("a", "c")]
    model = model_of(nodes, {"x": ["n"]}, ["a", "b", "c"], {"w": np.ones(1 << 20, np.float32)})
    engine = planish.compile(model, tune="off")
    for size in (1 << 19, 1 << 21):
        engine.run({"x": np.ones(size, np.float32)})
    del engine, model
    gc.collect()
    assert len(kept) == 6  # the one with a constant input is not folded
    for given, filled in kept:
        assert given.min() >= 1
        filled += 1


def test_an_aliased_output_changes_no_input(model_of):
    @trtp.register("test::op")
    def _(x: trtp.TensorDesc) -> trtp.TensorDesc:
        return x.aliased()

    @trtp.autotune("test::op")
    def _(x, outputs):
        return [trtp.AutoTuneCombination("FP32, FP32", "HWC*CHW2, CHW2")]

    @trtp.impl("test::op")
    def _(x, outputs):
        assert x.data_ptr == outputs[0].data_ptr
        np.asarray(x)[..., 0, :, :] += 1

    nodes = [plugin_node("x", "a"), plugin_node("a", "b"), helper.make_node("Sub", ["b", "a"], ["c"])]
    x = np.zeros((3, 2, 2), np.float32)
    got = planish.compile(model_of(nodes, {"x": [3, 2, 2]}, ["b", "c"]), tune="off").run({"x": x})
    assert not x.any()
    np.testing.assert_array_equal(got["c"], np.broadcast_to([[1], [0]], x.shape))
    np.testing.assert_array_equal(got["b"], got["c"] * 2)


def test_a_node_finds_its_plugin_by_an_attribute_too(model_of):
    node = helper.make_node("op", ["x"], ["y"], plugin_namespace="test", plugin_version="1")
    model = model_of([node], {"x": [1]}, ["y"])
    with pytest.raises(UnsupportedError, match=r"--plugin.*\n  test::op: 1 node"):
        planish.compile(model)
    declare(double)
    assert planish.compile(model).run({"x": np.ones(1, np.float32)})["y"] == 2


def test_nodes_that_differ_only_in_the_sign_of_zero_stay_apart(model_of):
    @trtp.register("test::op")
    def _(x: trtp.TensorDesc, sign: float):
        return x.like()

    trtp.impl("test::op")(lambda x, sign, outputs: np.copysign(x, sign, out=np.asarray(outputs[0])))
    model = model_of([plugin_node("x", "a", sign=0.0), plugin_node("x", "b", sign=-0.0)], {"x": []}, ["a", "b"])
    assert list(planish.compile(model).run({"x": np.float32(3)}).values()) == [3, -3]


def test_a_plugin_in_a_loop_serves_many_threads(model_of):
    declare(double)
    body = model_of(
        [plugin_node("state", "next")], {"i": (np.int64, []), "go": (bool, []), "state": ["n"]}, ["go", "next"]
    )
    loop = helper.make_node("Loop", ["count", "", "x"], ["y"], body=body.graph)
    engine = planish.compile(model_of([loop], {"count": (np.int64, []), "x": ["n"]}, ["y"]))
    with ThreadPoolExecutor(4) as callers:
        got = list(callers.map(lambda i: engine.run({"count": i % 5, "x": [1.0] * i})["y"].tolist(), range(40)))
    assert got == [[2.0 ** (i % 5)] * i for i in range(40)]


@pytest.fixture
def padded_model(model_of):
    """The plugin mixes the positions of a row, padding included."""
    declare(lambda x, outputs: np.copyto(np.asarray(outputs[0]), np.asarray(x)[:, ::-1]))
    nodes = [plugin_node("x", "a"), helper.make_node("MatMul", ["a", "w"], ["y"])]
    return model_of(nodes, {"x": ["b", "t", 4], "mask": (np.int64, ["b", "t"])}, ["y"], {"w": random((4, 4))})


@pytest.mark.filterwarnings("ignore:.*stays padded")
def test_removing_padding_leaves_a_plugin_padded(padded_model):
    x, mask = random((2, 3, 4)), np.array([[1, 1, 1], [1, 0, 0]])
    got = planish.compile(padded_model, ragged="mask", tune="off").run({"x": x, "mask": mask})["y"]
    np.testing.assert_allclose(got, x[:, ::-1] @ random((4, 4)) * mask[..., None], atol=1e-5)


def test_ragged_rows_show_a_plugin_no_made_up_padding(padded_model):
    with pytest.warns(UserWarning, match="stays padded"):
        engine = planish.compile(padded_model, ragged="mask", tune="off")
    rows = [random((3, 4)), random((1, 4))]
    for got, row in zip(engine.run({"x": planish.Ragged(rows)})["y"], rows, strict=True):
        np.testing.assert_allclose(got, row[::-1] @ random((4, 4)), atol=1e-5)


def test_the_callers_input_is_not_copied(build, run):
    addresses, x = [], random((5,))
    declare(lambda x, outputs: addresses.append(x.data_ptr))
    run(build([5]), x)
    assert addresses == [x.ctypes.data]
