"""Values for which eager raises an error stop a run too."""

import pytest
import torch
import torch.nn.functional as F
from torch_frontend.eager import assert_same, built, check, rand

import planish

LOOKUPS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.scatter(1, i[None], 2.0),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "mean"),
    "index_add": lambda x, i: x.index_add(1, i, x[:, :3], alpha=2),
    "index_copy": lambda x, i: x.index_copy(0, i, x[1:]),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:3], i),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "max_unpool": lambda x, i: F.max_unpool1d(x[None, :2, :3], i.expand(1, 2, 3), 2),
    "sorter": lambda x, i: torch.searchsorted(torch.arange(3.0), x, sorter=i),
}


def each_with_its_own(functions, x, good):
    """One engine, and a function that gives the arguments in which only the named function has other values."""

    def model(x, own):
        return {name: function(x, own[name]) for name, function in functions.items()}

    usual = dict.fromkeys(functions, good)
    return check(model, (x, usual)), lambda name, values: (x, usual | {name: torch.tensor(values)})


@pytest.fixture(scope="module")
def lookups():
    return each_with_its_own(LOOKUPS, rand(4, 4), torch.tensor([0, 1, 2]))


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_negative_index_is_refused_and_shown(lookups, name):
    engine, arguments = lookups
    x, own = arguments(name, [0, -2, 2])
    with pytest.raises((IndexError, RuntimeError)):
        LOOKUPS[name](x, own[name])
    with pytest.raises(planish.InputError, match=rf"index -2, from input .*'own.{name}'"):
        engine(x, own)


def test_a_negative_index_counts_from_the_end_where_eager_lets_it():
    def model(x, i):
        taken = x[i], x.take(i), x.take_along_dim(i[None], 1), F.nll_loss(x[:2], i, ignore_index=-2)
        return taken, x.index_fill(1, i, 5), x.put(i, x[0, :2]), x.index_put((i,), x[0])

    check(model, (rand(4, 4), torch.tensor([1, -2])))


def test_a_negative_index_that_is_known_when_building_is_refused_too():
    with pytest.raises(planish.PlanishError, match="index -2"):
        built(lambda x: x.index_select(0, torch.tensor([-2, -1])), (rand(4),))(rand(4))


def test_other_values_that_eager_refuses():
    functions = {
        "floor": lambda x, n: x.long() // n,
        "trunc": lambda x, n: torch.div(x.long(), n, rounding_mode="trunc"),
        "remainder": lambda x, n: 7 % n,
        "fmod": lambda x, n: x.long().fmod(n),
        "true": lambda x, n: x.long() / n,
        "offsets": lambda x, n: F.embedding_bag(torch.arange(3), x, n - 1),
        "chances": lambda x, n: F.binary_cross_entropy(n / 4, x[0].sigmoid()),
    }
    engine, arguments = each_with_its_own(functions, rand(3, 3) * 9, torch.tensor([1, 2, 3]))
    for name in ("floor", "trunc", "remainder", "fmod"):
        with pytest.raises(planish.InputError, match=f"'own.{name}': an integer is divided by 0"):
            engine(*arguments(name, [1, 0, 3]))
    assert engine(*arguments("true", [1, 0, 3]))["true"][:, 1].isinf().any()
    for offsets in [2, 2, 3], [0, 2, 3], [1, 3, 2], [1, 2, 9]:
        with pytest.raises(planish.InputError, match="offsets must rise"):
            engine(*arguments("offsets", offsets))
    with pytest.raises(planish.InputError, match="between 0 and 1"):
        engine(*arguments("chances", [1, 2, 5]))


def test_a_size_or_an_integer_argument_as_the_divisor():
    engine = built(lambda i, n: (i // n, i % i.shape[0]), (torch.arange(3), 2), (torch.arange(5), 3))
    assert_same(engine(torch.arange(4), 3), (torch.tensor([0, 0, 0, 1]), torch.arange(4)))
    with pytest.raises(planish.InputError, match="divided by 0"):
        engine(torch.arange(4), 0)
