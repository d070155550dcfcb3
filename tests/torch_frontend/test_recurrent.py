import pytest
import torch
from torch import nn
from torch_frontend.eager import assert_same, check, rand

import planish
from planish.frontends.torch import import_torch
from planish.ops import While
from planish.ops.interpreter import interpret


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 6, 2, bidirectional=True, batch_first=True, dropout=0.5),
        lambda: nn.LSTM(3, 6, proj_size=4, bias=False),
        lambda: nn.GRU(3, 6, bidirectional=True),
        lambda: nn.RNN(3, 6, nonlinearity="relu"),
    ],
)
def test_a_layer_is_one_kernel_for_any_number_of_steps(make):
    module = make().eval()
    engine = check(module, (rand(5, 2, 3),), (rand(3, 4, 3),), also=[(rand(1, 1, 3),), (rand(9, 7, 3),)])
    assert [step.name for step in engine.steps].count("recurrence") == module.num_layers


def test_a_given_state_and_no_batch():
    check(nn.LSTM(3, 6, 2).eval(), *[(rand(steps, 3), (rand(2, 6), rand(2, 6, seed=1))) for steps in (4, 7)])


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_an_exported_program_loops_or_is_spelled_out():
    module, x = nn.RNN(3, 6, bidirectional=True).eval(), rand(4, 2, 3)
    with torch.no_grad():
        program, want = torch.export.export(module, (x,)), module(x)
    assert_same(planish.compile(program, fallback=False)(x), want)
    graph = import_torch(program, (), None, None, False, unrolls=True)
    assert not graph.nodes_of(While)
    assert_same(tuple(torch.tensor(y) for y in interpret(graph, {"input": x.numpy()}).values()), want)
