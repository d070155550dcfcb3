"""What export would get wrong without a word."""

import gc
import logging

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch_frontend.eager import DYNAMIC, assert_same, built, check, exported, rand

import planish
from planish.frontends.torch.checking import unit_sizes


class Counting(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.step(self, x)


def engine_of(step, *samples):
    module = torch.nn.Sequential(Counting(step))
    return planish.compile(module, samples=[(x,) for x in samples], tune="off"), module


def test_a_branch_on_a_size_of_1_refuses_that_size_and_trying_it_leaves_the_module_alone():
    def step(self, x):
        self.total = self.total + x.sum(0)
        return x + (100 if x.shape[0] > 1 else 100.5) + self.total

    with pytest.warns(UserWarning, match="size of 1 on axis 0"):
        engine, module = engine_of(step, rand(3, 2), rand(4, 2))
    assert not module[0].total.any()
    for rows in (2, 5):
        assert_same(engine(rand(rows, 2)), module(rand(rows, 2)))
    with pytest.raises(planish.InputError, match="!= 1"):
        engine(rand(1, 2))


@pytest.mark.parametrize(
    ("branches", "refused", "taken"),
    [
        (lambda a, b, c: a * b == 1, [(1, 1, 3), (1, 1, 1)], [(1, 2, 1), (3, 1, 1)]),
        (lambda a, b, c: a == 1 and b == 1 and c == 1, [(1, 1, 1)], [(1, 1, 2), (2, 1, 1)]),
        (lambda a, b, c: a == 1 and b > 100, [(1, 101, 2)], [(1, 4, 1), (2, 101, 1)]),
        (lambda a, b, c: a == 1 and b == 7, [(1, 7, 2), (1, 7, 1)], [(1, 6, 2), (1, 8, 1), (2, 7, 2)]),
        (lambda a, b, c: a == 1 and c % 2 and b > 10**6, [(1, 10**6 + 1, 1)], [(1, 9, 3), (1, 9, 2)]),
    ],
)
def test_sizes_of_1_are_refused_only_in_the_combinations_that_branch(branches, refused, taken):
    def model(x):
        return x * 2 if branches(*x.shape) else x

    with pytest.warns(UserWarning, match="size of 1 on axis 0"):
        engine = built(model, (torch.zeros(2, 3, 4),), (torch.zeros(3, 4, 5),))
    for shape in taken:
        assert_same(engine(rand(*shape)), rand(*shape))
    for shape in refused:
        with pytest.raises(planish.InputError, match="!= 1"):
            engine(rand(*shape))


def test_among_many_dynamic_sizes_those_that_the_module_asks_about_are_tried(monkeypatch):
    def model(*parts):
        return torch.cat(parts) * (2 if all(x.shape[0] == 1 for x in parts[1:4]) else 1)

    monkeypatch.setattr(unit_sizes, "_MOST_COMBINATIONS", 0)
    with pytest.warns(UserWarning, match="size of 1 on axis 0 of 'parts_1' and [^0]*0 of 'parts_2' and") as caught:
        engine = built(model, *([rand(n + i) for i in range(5)] for n in (2, 3)))
    assert len(caught) == 1 and len(engine(*map(rand, (1, 1, 1, 2, 1)))) == 6
    with pytest.raises(planish.InputError, match="!= 1"):
        engine(*map(rand, (2, 1, 1, 1, 2)))


@pytest.mark.parametrize(
    "alone",
    [
        lambda x, mask: (x * mask).clamp(max=1e9),
        lambda x, mask: (x * mask).nan_to_num(),
        lambda x, mask: x * 1,
        lambda x, mask: x * mask.masked_fill(mask == 77, 0),
    ],
)
def test_a_branch_is_found_where_the_samples_values_hide_it(alone):
    samples = [(rand(n), torch.ones(n, dtype=torch.long)) for n in (2, 3)]
    with pytest.warns(UserWarning, match="size of 1 on axis 0"):
        engine = built(lambda x, mask: alone(x, mask) if x.shape[0] == 1 else x * mask, *samples)
    with pytest.raises(planish.InputError, match="!= 1"):
        engine(rand(1), torch.ones(1, dtype=torch.long))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_branch_that_gives_the_same_is_welcome():
    def model(x):
        return x.exp2() if x.shape[0] == 1 and x.shape[1] > 6 else 2**x

    check(model, (rand(2, 3),), (rand(3, 4),), also=[(rand(1, 3),), (rand(1, 9),)])


def test_a_size_of_1_that_only_shows_in_a_later_call_is_refused():
    def step(self, x):
        y, self.rows = -x if getattr(self, "rows", 0) == 1 else x, x.shape[0]
        return y

    with pytest.warns(UserWarning, match="size of 1 on axis 0"):
        engine_of(step, rand(3, 2), rand(4, 2))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_program_takes_a_size_of_1_unless_its_range_was_declared_without(is_saved, tmp_path):
    def model(x, y):
        return x - x.mean() if x.shape[0] > 1 else x, y + torch.arange(9)[: y.shape[0]]

    program = exported(model, (rand(3), rand(4)), {0: Dim("rows", min=2, max=8)}, {0: DYNAMIC})
    torch.export.save(program, tmp_path / "model.pt2")
    engine = built(tmp_path / "model.pt2" if is_saved else program)
    assert_same(engine(rand(2), rand(1)), model(rand(2), rand(1)))
    with pytest.raises(planish.InputError, match="is 1, but the program was exported for at least 2"):
        engine(rand(1), rand(2))


class Scaling(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        (Scaling, Dim("rows", min=1, max=64)),
        (Scaling, Dim.DYNAMIC(min=1, max=64)),
        (Scaling, Dim.AUTO),
        (torch.nn.Linear, Dim.AUTO(min=1, max=64)),
    ],
)
@torch.no_grad()
def test_a_file_takes_a_size_of_1_that_its_range_allows(kind, size, tmp_path):
    module = kind(3, 2)
    torch.export.save(torch.export.export(module, (rand(4, 3),), dynamic_shapes=({0: size},)), tmp_path / "model.pt2")
    assert_same(built(tmp_path / "model.pt2")(rand(1, 3)), module(rand(1, 3)))


def test_dims_allows_a_size_of_1_that_a_program_may_have_been_declared_without():
    program = exported(lambda x: x + x.mean(), (rand(4),), {0: Dim.DYNAMIC(min=2, max=9)})
    with pytest.raises(planish.InputError, match=r"build with dims=\{'x_0': \(1, 9, 9\)\}"):
        built(program)(rand(1))
    assert_same(built(program, dims={"x_0": (1, 9, 9)})(rand(1)), rand(1) * 2)


def test_the_order_of_keys_is_held_to_only_where_it_matters():
    def model(joined, summed, **more):
        return torch.cat([*joined["inner"].values(), *more.values()]), sum(summed.values()) - summed["a"] * 3

    ones, ab, ba = dict.fromkeys("ab", torch.ones(2)), {"a": rand(2), "b": -rand(2)}, {"b": rand(2), "a": -rand(2)}
    engine = built(model, {"joined": {"inner": ones}, "summed": ones, **ones})
    assert_same(engine(summed=ba, joined={"inner": ab}, **ab), model({"inner": ab}, ba, **ab))
    with pytest.raises(planish.InputError, match=r"joined\['inner'\] come in the order \['b', 'a'\]"):
        engine({"inner": ba}, ab, **ab)
    with pytest.raises(planish.InputError, match="keywords come in the order"):
        engine({"inner": ab}, ab, **ba)


@pytest.mark.parametrize("is_exported", [False, True])
def test_strides_and_offsets_are_held_to_only_where_they_matter(is_exported):
    def model(x, y, z):
        return x.as_strided((2,), (1,), 3) + 1, (y * 2).as_strided((2,), (1,)), z.T + 1

    dense, turned, shifted = rand(3, 3), rand(3, 3).T, rand(4, 3)[1:]
    sample = tuple(rand(3, 3, seed=seed) for seed in range(3))
    engine = built(exported(model, sample)) if is_exported else built(model, sample)
    assert_same(engine(dense, shifted, turned), model(dense, shifted, turned))
    with pytest.raises(planish.InputError, match="'x' has the storage offset 3"):
        engine(shifted, dense, dense)
    with pytest.raises(planish.InputError, match=r"'y' has the strides \(1, 3\)"):
        engine(dense.numpy(), turned.numpy(), dense.numpy())


def test_a_branch_on_strides_is_found_with_contiguous_samples():
    engine = built(lambda x: x + 1 if x.is_contiguous() else x, (rand(3, 3),))
    with pytest.raises(planish.InputError, match="has the strides"):
        engine(rand(3, 3).T)


def test_a_module_that_depends_on_its_sample_s_strides_is_refused():
    with pytest.raises(planish.ModelError, match="depends on the strides"):
        engine_of(lambda self, x: x.reshape(-1).add_(1), rand(2, 3).t())


@pytest.mark.parametrize("sample", [rand(3, 3), rand(3, 3).T])
def test_a_write_after_contiguous_reaches_only_a_contiguous_input(sample):
    def model(x):
        x = x.contiguous()
        x /= 255
        return x

    engine = check(model, (sample,), also=[(rand(3, 3),), (rand(3, 3).T,), (rand(3, 6)[:, ::2],)])
    assert_same(engine(rand(3).expand(3, 3)), rand(3).expand(3, 3) / 255)


@torch.no_grad()
def test_the_rounding_of_autocast_is_no_dependence_on_strides():
    layers = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))
    layers.register_forward_hook(lambda _, __, y: y.float())
    layers.forward = torch.autocast("cpu", torch.bfloat16)(layers.forward)
    x = rand(5, 3, 32).transpose(0, 1)
    assert_same(built(layers, (x,))(x), layers(x), tolerance=1e-2)


def test_a_size_that_no_memory_holds_is_refused():
    for sample, shapes in (rand(2, 4), {"x": (10**12, 4)}), (rand(4).expand(10**12, 4), None):
        with pytest.raises(planish.PlanishError, match="not enough memory"):
            built(lambda x: x + 1, (sample,), shapes=shapes)


def test_a_build_keeps_nothing_of_its_traces(monkeypatch):
    monkeypatch.setattr(logging.Logger, "handle", lambda *_: None)  # pytest keeps the records

    def kept():
        built(torch.nn.Linear(3, 2), (rand(2, 3),), (rand(3, 3),))
        gc.collect()
        return len(torch.fx.graph_module._loader.eval_cache), sum(type(x) is ShapeEnv for x in gc.get_objects())

    kept()  # PyTorch remembers its last trace
    assert kept() == kept()


def test_an_export_with_one_tensor_for_two_inputs_is_refused():
    class Difference(torch.nn.Module):
        def forward(self, x, y):
            return x - 2 * y

    x = rand(4)
    with pytest.raises(planish.ModelError, match="exported with one tensor"):
        planish.compile(torch.export.export(Difference(), (x, x)))


def test_a_jagged_result_combines_with_its_input_and_a_refused_write_changes_no_state():
    engine, _ = engine_of(lambda self, x: x * 2, rand(2, 3, 2), rand(3, 4, 2))
    nested = torch.nested.nested_tensor([rand(2, 2), rand(5, 2)], layout=torch.jagged)
    assert_same((engine(nested) + nested).values(), nested.values() * 3)

    engine, _ = engine_of(lambda self, x: self.total.add_(1) + x.add_(1), rand(2))
    with pytest.raises(planish.InputError, match="in place"):
        engine(torch.zeros(1).expand(2))
    assert engine(torch.zeros(2)).tolist() == [2, 2]
