"""What export would get wrong without a word."""

import pytest
import torch
from torch_frontend.eager import assert_same, rand

import planish


class Counting(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls = step, 0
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


def test_a_python_counter_is_warned_of():
    def step(self, x):
        self.calls += 1
        return x * self.calls

    with pytest.warns(UserWarning, match="changes its attribute '0.calls'"):
        engine_of(step, rand(3, 2))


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
