import collections
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
import torch
from torch_frontend.eager import DYNAMIC, assert_same, built, check, exported, module_of, rand

import planish

Pair = collections.namedtuple("Pair", "low high")


def test_arguments_and_results_keep_their_structure():
    def model(x, extra, scale=2.0, *, mode="sum", bias=None):
        y = x * scale + extra["a"] + extra["b"][1] + bias
        return {"y": y, "pair": Pair(y.min(), [y, None]), "rows": x.shape[0], "best": y.max(1), "mode": mode}

    def arguments(rows):
        return {"x": rand(rows, 3), "extra": {"b": (None, rand(3, seed=1)), "a": rand(3)}, "bias": rand(1)}

    engine = built(model, arguments(1), arguments(4))
    assert [port.name for port in engine.inputs] == ["x", "extra.b.1", "extra.a", "bias"]
    x, extra, bias = arguments(5).values()
    for each in (engine, pickle.loads(pickle.dumps(engine))):
        got, want = each(x, dict(reversed(extra.items())), 2.0, bias=bias), model(x, extra, bias=bias)
        assert got.pop("mode") == want.pop("mode") and got["pair"].high[0] is got["y"]
        assert_same(got, want)
    for args, kwargs, message in [
        ((x, extra, 3.0), {"bias": bias}, "scale is 3.0, but this engine was built for 2.0"),
        ((x, extra), {}, "'bias' is missing"),
        ((x, {"a": x}), {"bias": bias}, "has the keys"),
        ((x, extra), {"x": x}, "given twice"),
        ((x, extra, 2.0, "sum"), {}, "takes 3 positional"),
        ((x.double(), extra), {"bias": bias}, "has dtype float64"),
    ]:
        with pytest.raises(planish.InputError, match=message):
            engine(*args, **kwargs)


def test_one_tensor_given_twice_in_a_sample_is_two_inputs():
    x = rand(2, 3)
    engine = check(lambda *parts, **more: parts[0] - 2 * parts[1], (x, x), also=[(x, rand(2, 3, seed=1))])
    assert isinstance(engine(x.numpy(), x.numpy()), np.ndarray)


def test_an_onnx_engine_is_called_in_order_or_by_name():
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[n] a, float[n] b) => (float[n] c, float[n] d)'
    engine = planish.compile(onnx.parser.parse_model(text + " { c = Sub(a, b) d = Neg(a) }"), tune="off")
    a, b = rand(3).requires_grad_(), rand(6)[::2]
    assert_same(engine(a, b=b), ((a - b).detach(), -a.detach()))
    assert isinstance(engine(b=b.numpy(), a=b.numpy())[0], np.ndarray)


def test_inputs_are_changed_in_place():
    def model(x, y):
        x[:, 1:].mul_(y[:, 1:])
        return x, x + 1

    engine = check(model, (rand(2, 3), rand(2, 3, seed=1)), (rand(4, 3), rand(4, 3, seed=1)))
    x, y = rand(3, 3).t(), rand(3, 3, seed=1)
    assert engine(x, y)[0] is x
    before = x.clone()
    assert list(engine.run({"x": x.numpy(), "y": y.numpy()})) == ["output.1", "x.updated"] and x.equal(before)
    with pytest.raises(planish.InputError, match="shares memory"):
        engine(x, x.t())


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, index):
        self.total += x[index].sum(0)
        return self.total + torch.zeros(3)


def test_state_is_kept_saved_and_left_alone_by_trials(tmp_path):
    module, ones, first = Counter(), torch.ones(2, 3), torch.tensor([0])
    engine = planish.compile(module, samples=[(ones, first)])
    assert [port.name for port in engine.inputs + engine.outputs] == ["x", "index", "output"]
    engine(ones, first).add_(100)
    engine.profile({"x": ones.numpy(), "index": first.numpy()})
    with pytest.raises(planish.InputError):
        engine(ones, first + 5)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: engine(ones, first)[0].item(), range(40))) == list(range(2, 42))
    engine.save(tmp_path / "a.planish")
    for copy in (pickle.loads(pickle.dumps(engine)), planish.load(tmp_path / "a.planish", rebuild=True), engine):
        assert copy(ones, first).tolist() == [42] * 3
    assert not module.total.any()
    script = """import sys; sys.modules["torch"] = None
import numpy, planish
engine = planish.load(sys.argv[1])
assert engine(numpy.ones((2, 3), "f4"), [0]).tolist() == [42] * 3
engine.save(sys.argv[1])"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.planish"], check=True)
    assert planish.load(tmp_path / "a.planish")(ones, first).tolist() == [43] * 3


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:.*prototype")
def test_nested_tensors_go_in_and_out(layout):
    class Projection(torch.nn.Linear):
        def forward(self, x):
            a, b = super().forward(x).chunk(2, -1)
            return a * b, b.contiguous().split([1, 3], -1)

    module, pieces = Projection(3, 8), [rand(n, 3) for n in (4, 1, 3)]
    nested = torch.nested.nested_tensor(pieces, layout=layout)
    got, (left, right) = built(module, (nested,))(nested)
    assert {got.layout, left.layout, right.layout} == {layout}
    with torch.no_grad():
        for piece, y, *parts in zip(pieces, got.unbind(), left.unbind(), right.unbind(), strict=True):
            assert_same((y, tuple(parts)), module(piece))


def test_a_file_keeps_its_derived_sizes_and_guards(tmp_path):
    def model(x, y):
        return x.reshape(-1, 4) * (2 if y.shape[0] % 3 == 0 else 3), y

    size = torch.export.Dim("size", min=2, max=5)
    torch.export.save(exported(model, (rand(8), rand(6)), {0: 4 * size}, {0: DYNAMIC}), tmp_path / "model.pt2")
    engine = built(tmp_path / "model.pt2")
    assert_same(engine(rand(12), rand(9)), model(rand(12), rand(9)))
    refusals = {
        (9, 3): r"is 9, but .* for 4\*",
        (4, 3): "at least 8",
        (24, 3): "at most 20",
        (8, 4): "on the condition",
    }
    for sizes, message in refusals.items():
        with pytest.raises(planish.InputError, match=message):
            engine(*map(rand, sizes))


def test_a_guard_is_never_run(tmp_path):
    program = exported(lambda x: x + 1, (rand(3),), {0: DYNAMIC})
    program._guards_code.append(f"open({str(tmp_path / 'made')!r}, 'w')")
    with pytest.raises(planish.UnsupportedError, match="not understood"):
        built(program)
    assert not list(tmp_path.iterdir())


def test_shapes_and_dims_name_and_bound_sizes():
    shapes, dims = {"x": ("rows", 3)}, {"rows": (1, 2, 4)}
    engine = check(lambda x, y: x @ x.T @ y, (rand(1, 3), rand(1, 2)), shapes={**shapes, "y": ("rows", 2)}, dims=dims)
    assert [port.shape for port in engine.inputs + engine.outputs] == [("rows", 3), ("rows", 2), ("rows", 2)]
    with pytest.raises(planish.InputError, match="rows = 5"):
        engine(rand(5, 3), rand(5, 2))
    with pytest.raises(planish.ModelError, match="fixes it at 2"):
        built(exported(lambda x: x + 1, (rand(2, 3),)), shapes=shapes)


def test_a_sample_that_the_trace_gets_wrong_is_refused():
    with pytest.raises(planish.ModelError, match=r"size of 1 in samples\[0\]"):
        built(lambda x: x + 1 if x.shape[0] == 1 else x - 1, (rand(1, 2),), (rand(3, 2),))


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([], planish.InputError, "at least one sample"),
        ([(rand(2), 1, 2)], planish.InputError, "does not fit forward"),
        ([(rand(2),), (rand(2, 2),)], planish.InputError, "same element type and number of axes"),
        ([(rand(2), 0.5), (rand(2), 1.5)], planish.InputError, r"samples\[1\].*built for 0.5"),
        ([(rand(2), object())], planish.UnsupportedError, "limit is a object"),
        ([(rand(2),)], planish.ModelError, "cannot trace"),
    ],
)
def test_what_cannot_be_traced_is_explained(samples, error, message):
    with pytest.raises(error, match=message):
        planish.compile(module_of(lambda x, limit=0: x if x.sum() > limit else -x), samples=samples)
