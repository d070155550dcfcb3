"""What export would get wrong without a word."""

import pytest
import torch
from torch_frontend.eager import DYNAMIC, assert_same, built, exported, rand

import planish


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

    program = exported(model, (rand(3), rand(4)), {0: torch.export.Dim("rows", min=2, max=8)}, {0: DYNAMIC})
    torch.export.save(program, tmp_path / "model.pt2")
    engine = built(tmp_path / "model.pt2" if is_saved else program)
    assert_same(engine(rand(2), rand(1)), model(rand(2), rand(1)))
    with pytest.raises(planish.InputError, match="is 1, but the program was exported for at least 2"):
        engine(rand(1), rand(2))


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
        engine_of(lambda self, x: x.contiguous().add_(1), rand(2, 3).t())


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
