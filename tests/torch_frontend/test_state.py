"""Modules that remember or draw something: they give what eager gives, or are refused."""

import copy
import dataclasses
import itertools
import pickle
import random
import re
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch_frontend import eager
from torch_frontend.eager import assert_same, built, rand

import planish
from planish.frontends.torch.checking import trials

TOTALS = {"calls": 0}
SETTINGS = {"doubles": False}


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    """What takes more calls than these is found by winding."""
    monkeypatch.setattr(trials, "_BUDGET", 1 << 24)


class Remembering(torch.nn.Module):
    all_calls = 0

    def __init__(self, step):
        super().__init__()
        self.step, self.is_new, self.calls, self.period = step, True, 0, 250
        self.seen, self.cache, self.inner = [], {}, SimpleNamespace(decay=1.0)
        self.numbers, self.ticks = np.random.default_rng(1), itertools.count()
        self.entropy, self.signs, self.local = random.SystemRandom(), itertools.cycle([1, -1]), threading.local()
        self.counts, self.clock = np.zeros(2, int), torch.zeros(())
        self.register_buffer("level", torch.zeros(3))
        self.register_buffer("table", None)

    def forward(self, x):
        return self.step(self, x)


def flag(self, x):
    was_new, self.is_new = self.is_new, False
    return x if was_new else -x


def late_threshold(self, x):
    self.calls += 1
    return x * 2 if self.calls > 5000 else x


def one_call_in_a_period(self, x):
    self.calls += 1
    return x * 2 if self.calls % self.period == 0 else x


def slow_decay(self, x):
    self.inner.decay -= 1e-7
    return x * self.inner.decay


def long_history(self, x):
    self.seen.append(x)
    return x + self.seen[0] if len(self.seen) == 100 else x


def first_input(self, x):
    return x - self.cache.setdefault("origin", x)


def first_size(self, x):
    return x / self.cache.setdefault("rows", x.shape[0])


def global_count(self, x):
    TOTALS["calls"] += 1
    return x if TOTALS["calls"] < 1000 else -x


def growing_buffer(self, x):
    self.table = x if self.table is None else torch.cat([self.table, x])
    return self.table.sum(0)


def weights_changed_later(self, x):
    y = x + self.level
    self.calls += 1
    if self.calls == 3:
        self.level.data.add_(1)
    return y


def own_seed(self, x):
    torch.manual_seed(7)
    return x + torch.rand(3)


def tiny_results(self, x):
    self.is_new = not self.is_new
    return x.sin() * 1e-9 if self.is_new else x.cos() * 1e-9


def one_small_column(self, x):
    self.calls += 1
    return torch.cat([x * 1e6, x[:, :1].sin() if self.calls % 2 else x[:, :1].cos()], 1)


def two_far_limits(self, x):
    self.is_new = not self.is_new
    return x.clamp(max=1e8 if self.is_new else 2e8)


def far_limit_in_later_calls(self, x):
    was_new, self.is_new = self.is_new, False
    return x if was_new else x.clamp(max=1e8)


def count_of_a_thread(self, x):
    self.local.calls = getattr(self.local, "calls", 0) + 1
    return x if self.local.calls < 5000 else -x


def count_in_a_class(self, x):
    Remembering.all_calls += 1
    return x if self.all_calls < 5000 else -x


def count_in_another_file(self, x):
    eager.engines_built = getattr(eager, "engines_built", 0) + 1
    return x if eager.engines_built < 5000 else -x


def count_in_an_array(self, x):
    self.counts[1] += 1
    return x if self.counts[1] < 5000 else -x


def count_in_a_tensor(self, x):
    self.clock = self.clock + 1
    return torch.where(self.clock < 5000, x, -x)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (flag, "self.0.is_new"),
        (late_threshold, "self.0.calls"),
        (one_call_in_a_period, "self.0.calls"),
        (slow_decay, "self.0.inner.decay"),
        (long_history, "self.0.seen"),
        (first_input, "self.0.cache['origin']"),
        (first_size, "self.0.cache['rows']"),
        (global_count, "TOTALS['calls']"),
        (growing_buffer, "self.0.table"),
        (weights_changed_later, "self.0.calls"),
        (own_seed, "does not record"),
        (lambda self, x: x if random.random() > 1e-3 else -x, "the state of random"),
        (lambda self, x: x if np.random.rand() < 0.999 else -x, "the state of numpy.random"),
        (lambda self, x: x + self.numbers.normal(), "the state of self.0.numbers"),
        (lambda self, x: x if next(self.ticks) < 5000 else -x, "self.0.ticks"),
        (lambda self, x: x if self.entropy.random() > 1e-3 else -x, "the state of self.0.entropy"),
        (lambda self, x: x * next(self.signs), "does not record"),
        (tiny_results, "self.0.is_new"),
        (one_small_column, "self.0.calls"),
        (two_far_limits, "self.0.is_new"),
        (far_limit_in_later_calls, "self.0.is_new"),
        (count_of_a_thread, "self.0.local.calls"),
        (count_in_a_class, "Remembering.all_calls"),
        (count_in_another_file, "engines_built"),
        (count_in_an_array, "self.0.counts"),
        (count_in_a_tensor, "self.0.clock"),
    ],
)
def test_python_state_that_reaches_a_result_is_refused_and_left_as_it_was(step, cause):
    def state():
        own = inner.is_new, inner.calls, inner.seen, inner.cache, inner.inner, inner.level.tolist(), inner.table
        drawn = random.getstate(), str(np.random.get_state()), inner.numbers.bit_generator.state
        own += vars(inner.local), inner.counts.tolist(), repr(inner.ticks), inner.all_calls, set(vars(eager))
        return copy.deepcopy([own, TOTALS, drawn, torch.get_rng_state().tolist()])

    inner = Remembering(step)
    before = state()
    with pytest.raises(planish.UnsupportedError, match=re.escape(cause)):
        built(torch.nn.Sequential(inner), (torch.zeros(4, 3),), shapes={"input": ("rows", 3)})
    assert state() == before


@pytest.mark.filterwarnings("error::UserWarning")
def test_python_state_that_reaches_no_result_is_welcome():
    def step(self, x):
        self.calls += 1
        self.seen.append(x.mean())
        if self.calls % self.period == 0 or len(self.seen) > 20:
            self.seen.clear()
        if "scale" not in self.cache:
            self.cache["scale"], self.table = torch.arange(3.0).exp(), torch.ones(3)
        return x if random.random() < 0 else x * self.cache["scale"] + self.table

    module = Remembering(step)
    engine = built(module, (rand(2, 3),), (rand(4, 3),))
    assert (module.calls, module.seen, module.cache, module.table) == (0, [], {}, None)
    for rows in (1, 5, 2):
        assert_same(engine(rand(rows, 3)), module(rand(rows, 3)))


def test_a_build_undoes_nothing_that_another_thread_does_meanwhile():
    def step(self, x):
        self.calls += 1
        TOTALS["calls"] += 1
        return x * 2 + 0 * torch.rand(3) * (random.random() < 2) * (np.random.rand() < 2)

    def serve():
        while not done.wait(0.001):
            module.calls, TOTALS["requests"] = module.calls + 1, TOTALS.get("requests", 0) + 1
            drawn.append((random.getrandbits(62), int(np.random.randint(2**62)), int(torch.randint(2**62, ()))))

    module, done, drawn, server = Remembering(step), threading.Event(), [], threading.Thread(target=serve)
    server.start()
    try:
        engine = built(module, (rand(2, 3),), (rand(4, 3),))
    finally:
        done.set()
        server.join()
    assert module.calls == TOTALS.pop("requests") == len(drawn)
    assert [len(set(numbers)) for numbers in zip(*drawn)] == [len(drawn)] * 3
    assert_same(engine(rand(1, 3)), rand(1, 3) * 2)


class Doubling(torch.autograd.Function):
    """Its class cannot be copied, so it sees the real global."""

    @staticmethod
    def forward(_, x):
        return x * 2 if SETTINGS["doubles"] else x


def through_a_global(self, x):
    SETTINGS["doubles"] = True
    y, SETTINGS["doubles"] = Doubling.apply(x), False
    return y


def through_a_registry(self, x):
    self.calls += 1
    return x * self.gains.get(self.part, 1)


@pytest.mark.parametrize("step", [through_a_global, through_a_registry, lambda self, x: x * self.gains[self.part]])
def test_a_module_whose_copy_would_act_otherwise_gives_its_own_results(step):
    module = Remembering(step)
    module.part = torch.nn.Identity()
    module.gains = weakref.WeakKeyDictionary({module.part: 2})
    assert_same(built(module, (rand(3),))(rand(3)), rand(3) * 2)


def test_a_module_may_hold_anything_and_its_classes_get_no_new_subclass():
    kinds = set()

    class Registered(torch.nn.Linear):
        def __init_subclass__(cls):
            kinds.add(cls)

    class Model(Registered):
        def forward(self, x):
            return super(Model, self).forward(x) * self.gains[id(self)] + self.parent.bias  # noqa: UP008

    module = Model(3, 3)
    vars(module).update(gains={id(module): 2}, parent=weakref.proxy(module), lock=threading.Lock())
    vars(module).update(steps={module.weight: {}, module.bias: {}}, trainer=weakref.proxy(torch.nn.Identity()))
    with torch.no_grad():
        assert_same(built(module, (rand(3),))(rand(3)), module(rand(3)))
    assert kinds == {Model}


def test_assignments_to_data_and_a_buffer_with_two_names_are_state():
    def step(self, x):
        self.level.data = self.level * 0.5 + x
        self.level.data.add_(1)
        y = x * 2
        y.data = y.data.sign()
        return self.reader.level + y

    module = Remembering(step)
    module.reader = torch.nn.Module()
    module.reader.register_buffer("level", module.level)
    engine = built(module, (torch.zeros(3),))
    for seed in range(3):
        assert_same(engine(rand(3, seed=seed)), module(rand(3, seed=seed)))


def test_state_that_is_a_part_of_another_buffer_is_refused():
    module = Remembering(lambda self, x: self.table.add_(1) + self.level[:2] + x)
    module.table = module.level[1:]
    with pytest.raises(planish.UnsupportedError, match="shares its memory"):
        built(module, (rand(2),))


@dataclasses.dataclass
class Carried:
    hidden: torch.Tensor


torch.export.register_dataclass(Carried, serialized_type_name="planish_tests.Carried")


def test_containers_among_the_arguments_are_changed_as_in_eager():
    def model(x, cache, carried):
        cache["sum"] = cache["sum"] + x
        cache["last"] = [x * 2]
        cache["window"].append(x + cache["window"].pop(0))
        cache["calls"] += 1
        carried.hidden = carried.hidden.tanh() + x
        return cache["sum"] * cache["calls"]

    ours = {"sum": rand(3), "window": [rand(3, seed=1), rand(3, seed=2)], "calls": 0}, Carried(rand(3))
    theirs, engine = copy.deepcopy(ours), pickle.loads(pickle.dumps(built(model, (rand(3), *ours))))
    for seed in range(3):
        assert_same((engine(rand(3, seed=seed), *ours), ours), (model(rand(3, seed=seed), *theirs), theirs))
    with pytest.raises(planish.InputError, match="no tuple can stand"):
        engine(rand(3), ours[0] | {"window": tuple(ours[0]["window"])}, ours[1])


def test_an_argument_that_comes_back_changed_is_refused_if_the_module_would_see_that():
    def model(x, cache):
        y = x + cache.get("previous", 0)
        cache["previous"] = x
        return y + cache.pop("once")

    cache = {"once": rand(3)}
    engine = built(model, (rand(3), cache))
    assert_same((engine(rand(3), cache), cache), (rand(3) * 2, {"previous": rand(3)}))
    with pytest.raises(planish.InputError, match="has the keys"):
        engine(rand(3), cache | {"once": rand(3)})
