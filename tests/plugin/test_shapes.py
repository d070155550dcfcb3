import numpy as np
import pytest
from onnx import helper

import planish
import planish.plugin as trtp
from planish import InputError, PluginError


def declare(rule):
    @trtp.register("test::op")
    def _(x: trtp.TensorDesc):
        return rule(x)

    trtp.impl("test::op")(lambda x, outputs: None)


def test_sizes_take_arithmetic_from_either_side(build, run):
    def sizes(n, cdiv=lambda a, b: -(-a // b), least=min, most=max):
        linear = [n + 1, 1 + n, 20 - n, np.int64(2) * n, n * np.int32(2), -n + 30, n**2]
        return [*linear, n // 3, 40 // n, n % 3, 7 % n, cdiv(n, 4), cdiv(9, n), cdiv(-n, -2), least(4, n), most(n, 4)]

    declare(
        lambda x: [trtp.from_shape_expr([n], "INT8") for n in sizes(x.shape_expr[0], trtp.cdiv, trtp.min, trtp.max)]
    )
    engine = build(["n"], outputs=len(sizes(1)))
    for n in (1, 4, 11):
        assert [len(y) for y in run(engine, np.ones(n, np.float32))] == sizes(n)
    with pytest.raises(InputError, match=r"would have the shape \(-1,\)"):
        run(engine, np.ones(21, np.float32))


def test_like_is_a_copy_that_can_be_edited(build):
    def rule(x):
        y = x.like()
        y.shape_expr[0] += 2
        y.shape_expr[-1] = 7
        y.dtype = np.int32
        assert (x.ndim, x.shape, x.dtype, x.shape_expr[1] == 3) == (2, (-1, 3), np.float32, True)
        return y, x.like(), trtp.from_shape_expr((*x.shape_expr[:1], x.shape_expr.numel()), x.dtype)

    declare(rule)
    ports = [(port.dtype.name, port.shape) for port in build(["n", 3], outputs=3).outputs]
    assert ports == [("int32", ("n + 2", 7)), ("float32", ("n", 3)), ("float32", ("n", "3*n"))]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: x.shape_expr.__setitem__(0, 1), "cannot be changed"),
        (lambda x: setattr(x.aliased(), "dtype", np.int8), "cannot be changed"),
        (lambda x: x.shape_expr[0] / 2, "do not take /"),
        (lambda x: x.shape_expr[0] * 1.5, "not 1.5"),
        (lambda x: x.shape_expr[0] // 0, "divided by 0"),
        (lambda x: max(x.shape_expr[0], 3), "known only when the engine runs"),
        (lambda x: range(x.shape_expr[0]), "known only when the engine runs"),
        (lambda x: trtp.from_shape_expr([-1], x.dtype), "negative size"),
        (lambda x: trtp.from_shape_expr([1], "FP33"), "not a type of tensors"),
        (lambda x: trtp.from_shape_expr([trtp.size_tensor(1, 2).expr()], x.dtype), "not among its outputs"),
        (lambda x: (x.aliased(), x.aliased()), "no other output"),
        (lambda x: None, "must describe its outputs"),
    ],
)
def test_mistakes_in_a_shape_rule(build, rule, message):
    declare(rule)
    with pytest.raises(PluginError, match=message):
        build(["n"])


def declare_positions():
    @trtp.register("test::op")
    def _(x: trtp.TensorDesc, extra: int = 0):
        count = trtp.size_tensor(x.shape_expr.numel() // 2, x.shape_expr.numel())
        return trtp.from_shape_expr((2, count.expr()), np.int64), count


def python_positions(x, extra, outputs):
    found = np.array(np.nonzero(np.asarray(x)))
    np.asarray(outputs[0].aliased(found.shape))[...] = found
    np.asarray(outputs[1])[...] = found.shape[1] + extra


def native_positions(k, x, extra, outputs):
    count = k.variable(0)
    for i in k.loop(x.shape[0]):
        for j in k.loop(x.shape[1]):
            with k.when(x[i, j] != 0):
                outputs[0][0, count.value], outputs[0][1, count.value] = i, j
                count.value += 1
    outputs[1][()] = count.value + extra


both_ways = pytest.mark.parametrize(
    ("decorator", "function"), [(trtp.impl, python_positions), (trtp.aot_impl, native_positions)]
)


@both_ways
def test_a_size_that_depends_on_data_reaches_later_nodes(model_of, decorator, function):
    declare_positions()
    decorator("test::op")(function)
    nodes = [
        helper.make_node("op", ["x"], ["found"], domain="test"),
        helper.make_node("Concat", ["found", "found"], ["twice"], axis=1),
        helper.make_node("Shape", ["found"], ["shape"]),
    ]
    engine = planish.compile(model_of(nodes, {"x": ["a", "b"]}, ["twice", "shape"]), tune="off")
    for x in (np.eye(3), np.zeros((2, 2)), np.ones((4, 5)), np.zeros((0, 3))):
        found, got = np.array(np.nonzero(x)), engine.run({"x": x.astype(np.float32)})
        np.testing.assert_array_equal(got["twice"], np.concatenate([found, found], 1), strict=True)
        assert tuple(got["shape"]) == found.shape


@both_ways
@pytest.mark.parametrize("shape", [[2, 2], ["a", "b"]])
@pytest.mark.parametrize(("extra", "bad"), [(2, np.ones), (-2, np.zeros)])
def test_a_size_outside_its_bounds_stops_the_run(build, run, decorator, function, shape, extra, bad):
    declare_positions()
    decorator("test::op")(function)
    engine = build(shape, attributes={"extra": extra})
    with pytest.raises(planish.PlanishError, match=r"upper bound.* 4.*the_node"):
        run(engine, bad((2, 2), np.float32))
    assert run(engine, np.eye(2, dtype=np.float32)).shape == (2, 2 + extra)
