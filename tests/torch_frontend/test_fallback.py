import pickle

import pytest
import torch
from torch_frontend.eager import assert_same, built, check, rand

import planish


@torch.library.custom_op("planish_tests::shift", mutates_args=())
def shift(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by


@torch.library.custom_op("planish_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


shift.register_fake(lambda x, by: torch.empty_like(x))


def odd(x):
    y = shift(x, 1.5)
    double_(y)
    spectrum = torch.fft.rfft(y) * 1j
    return torch.i0(y.abs() + 1) * 2, spectrum.abs() + spectrum.real, torch.unique(x.round()) + 1


def test_odd_operators_run_in_pytorch_and_are_listed():
    with pytest.warns(UserWarning, match="host steps: planish_tests::shift .*aten::i0"):
        engine = check(odd, (rand(3, 4),), (rand(5, 4),), also=[(rand(1, 4),)], fallback=True)
    assert "aten::i0" in [step.name for step in engine.steps if step.where == "host"]
    assert_same(pickle.loads(pickle.dumps(engine))(rand(2, 4)), odd(rand(2, 4)))


def test_without_fallback_all_are_named():
    with pytest.raises(planish.UnsupportedError, match=r"aten::i0.*aten::digamma"):
        built(lambda x: x.i0() + x.digamma(), (rand(3),), fallback=False)


@pytest.mark.filterwarnings("ignore:these operators")
def test_a_failure_in_pytorch_is_an_input_error():
    engine = built(lambda x: torch.linalg.inv(x), (torch.eye(2),))
    with pytest.raises(planish.InputError, match="singular"):
        engine(torch.zeros(2, 2))


@torch.library.custom_op("planish_tests::number_", mutates_args=["parts"])
def number_(parts: list[torch.Tensor], step: torch.Tensor) -> torch.Tensor:
    for count, part in enumerate(parts, 1):
        part.add_(count * step)
    return step + 1


number_.register_fake(lambda parts, step: torch.empty_like(step))


@pytest.mark.filterwarnings("ignore:these operators")
def test_a_custom_operator_writes_through_views():
    def model(x, step):
        y = x.T + 1
        double_(y[1])
        double_(y[:, 1:].T)
        double_(x[:, ::2])
        other = x * 3
        return number_([y[0], other, y[2:]], step), y, other

    check(model, (rand(3, 4), rand()), (rand(5, 4), rand()), fallback=True)
    with pytest.raises(planish.InputError, match="views that overlap"):
        built(lambda x: number_([x[:2], x[1:]], x[0] + 0), (rand(3),))(rand(3))
