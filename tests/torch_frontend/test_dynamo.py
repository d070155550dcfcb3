import functools

import pytest
import torch
from torch_frontend.eager import assert_same, rand

from planish.compat import dynamo


@pytest.fixture
def engines(monkeypatch):
    """Those that the back end builds."""
    made, compile = [], dynamo.compile

    def recording(*args, **kwargs):
        made.append(compile(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(dynamo, "compile", functools.wraps(compile)(recording))
    torch.compiler.reset()
    return made


def compiled(model, **settings):
    return torch.compile(model, backend="planish", options={"tune": "off", "fallback": False}, **settings)


@torch.no_grad()
def test_one_engine_serves_all_sizes_and_follows_the_weights(engines):
    module = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.GELU(), torch.nn.LayerNorm(5))
    fast = compiled(module, dynamic=True)
    for rows in (2, 7, 4):
        assert_same(fast(rand(rows, 3)), module(rand(rows, 3)))
    assert len(engines) == 1 and all(len(port.shape) != 1 for port in engines[0].inputs)
    for turn in range(6):
        (module[0].weight.data if turn % 2 else module[0].weight).add_(rand(5, 3, seed=turn))
        assert_same(fast(rand(2, 3)), module(rand(2, 3)))
    assert len(engines) == 4


def test_aliases_and_layouts_last_across_a_graph_break(engines):
    def model(x):
        y = x.t() * 2
        row, column = y[0], x[:, 1]
        x.add_(1)
        torch._dynamo.graph_break()
        row.mul_(3)
        column.zero_()
        return y.t().view(-1), row

    ours, theirs = rand(3, 4), rand(3, 4)
    assert_same((compiled(model)(ours), ours), (model(theirs), theirs))
    assert len(engines) == 2


def test_gradients_are_left_to_pytorch(engines):
    dynamo._warn_about_gradients.cache_clear()
    module = torch.nn.Linear(3, 2)
    with pytest.warns(UserWarning, match="needs gradients") as caught:
        for rows in (2, 4):
            compiled(module)(rand(rows, 3)).sum().backward()
    assert sum("gradients" in str(warning.message) for warning in caught) == 1
    assert module.bias.grad.tolist() == [6, 6] and not engines


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changes_that_pytorch_does_not_count_are_noticed(engines, mode):
    with mode():
        module, x = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), rand(1, 3, 4, 4)
        fast = compiled(module)
        fast(x)
        (module.weight.data if mode is torch.no_grad else module.weight[3, 1]).mul_(2)
        assert_same(fast(x), module(x))
