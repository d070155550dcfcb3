"""Whole models through `planish.compile`."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
import tiny_encoder
from cuda.harness import Built
from engines import assert_close, random
from passes.padding.harness import feed_for, unpadded
from passes.padding.test_relative import disentangled, encoder, hide_queries_too, logarithmic

import planish
import planish.plugin as trtp
from planish.ir.types import I64
from planish.passes import optimize
from planish.passes.padding.distances import tabulate_distances

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("anywhere")


def on_device(array):
    """Where `device="cuda"` keeps its tensors."""
    from planish.backends.cuda.runtime.finding import find_machine

    return torch.tensor(array, device=find_machine(None).device)


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23, "gpu_tests" : 1]> {text}')


def assert_runs_alike(model, *feeds, **options):
    on_gpu, on_cpu = (planish.compile(model, device=device, tune="off", **options) for device in ("cuda", "cpu"))
    for feed in feeds:
        got, want = on_gpu.run(feed), on_cpu.run(feed)
        for name in want:
            assert_close(got[name], want[name])
    return on_gpu, on_cpu


def padded(*lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(I64)
    return {"ids": np.abs(random(mask.shape, I64)), "mask": mask}


def test_a_ragged_encoder():
    model = tiny_encoder.encoder(tiny_encoder.PACKABLE)
    on_gpu, on_cpu = assert_runs_alike(model, padded(5, 2), padded(5, 3), padded(1, 5), ragged="mask")
    assert "attention" in {step.name for step in on_gpu.steps} and {step.where for step in on_gpu.steps} == {"gpu"}
    (context,) = on_gpu._runner._idle.contexts
    assert [replay is not None for replay in context.graphs.values()][-2:] == [True, True]  # for three token counts

    feed = {"ids": planish.Ragged([[1, 2, 3], [4]])}
    assert_close(on_gpu.run(feed)["hidden"].values, on_cpu.run(feed)["hidden"].values)
    hidden = on_gpu.run({name: on_device(x) for name, x in padded(4, 2).items()})["hidden"]
    assert_close(hidden.cpu().numpy(), on_cpu.run(padded(4, 2))["hidden"])


def test_a_ragged_encoder_with_disentangled_attention():
    graph, result = unpadded(encoder(partial(disentangled, buckets=logarithmic), hide_queries_too))
    Built(tabulate_distances(optimize(result.graph))).agrees(feed_for(graph, [[1, 1, 1, 0], [0, 1, 0, 1]]))


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.path = nn.Sequential(
            *(nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            nn.Conv2d(16, 24, 1),
        )
        self.shortcut, self.head = nn.Conv2d(8, 24, 1, 2), nn.Linear(24, 5)

    def forward(self, x):
        return self.head((self.path(x) + self.shortcut(x)).relu().mean((2, 3)))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(8, 6, 3, padding=1), nn.Sequential(nn.MaxPool2d(2), nn.GroupNorm(2, 6))
        self.up, self.last = nn.ConvTranspose2d(6, 2, 2, 2), nn.Conv2d(26, 2, 1)

    def forward(self, x):
        skip = nn.functional.silu(self.first(x))
        low = self.down(skip)
        resized = [nn.functional.interpolate(low, scale_factor=2, mode=m) for m in ("nearest", "bilinear", "bicubic")]
        return self.last(torch.cat([skip, self.up(low), *resized], 1))


@pytest.mark.parametrize(("kind", "precision"), [(UNet, "f32"), (Bottleneck, "f16"), (Bottleneck, "bf16")])
def test_a_module_agrees_with_pytorch(kind, precision):
    torch.manual_seed(0)
    module, x = kind().eval(), torch.randn(1, 8, 4, 6)
    engine = planish.compile(module, samples=[(x,)], device="cuda", precision=precision, tune="off")
    with torch.no_grad():
        assert_close(engine(x).numpy(), module(x).numpy(), {"f32": 2e-5, "f16": 4e-3, "bf16": 3e-2}[precision])
    products = {step.dtype.name for step in engine.steps if step.name == "conv"}
    assert {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}[precision] in products


MIXED = """
    mixed (float[n] x, string[2] words) => (int64[1, k] places, seq(float) pieces, string[2] same) {
        places = NonZero(x)
        pieces = SplitToSequence(x)
        same = Identity(words)
    }"""


def test_sizes_from_data_sequences_and_strings():
    engine = planish.compile(parsed(MIXED), device="cuda", tune="off")
    x = np.array([0, 3, 0, 4], np.float32)
    for given in (x, on_device(x)):
        places, pieces, same = engine.run({"x": given, "words": ["a", "b"]}).values()
        assert type(places) is type(pieces[0]) is type(given)
        assert (places.tolist(), [y.tolist() for y in pieces]) == ([[1, 3]], [[0], [3], [0], [4]])
        assert same.tolist() == ["a", "b"]


def test_constant_strings_meet_those_of_a_feed():
    text = """
        labels (string[2] words) => (string[2] y) <string[2] own = {"b", "c"}, string other = {"?"}> {
            same = Equal(words, own)
            y = Where(same, own, other)
        }"""
    engine = planish.compile(parsed(text), device="cuda", tune="off")
    assert engine.run({"words": ["a", "c"]})["y"].tolist() == ["?", "c"]


def test_pairs_of_words_are_looked_up_and_counted():
    text = """
        pairs (string[n] words) => (float[2] y) {
            y = TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 0,
                pool_strings = ["a", "a", "b"], ngram_counts = [0, 1], ngram_indexes = [0, 1]> (words)
        }"""
    engine = planish.compile(parsed(text), device="cuda", tune="off")
    assert engine.run({"words": ["a", "b", "c", "a", "a", "b"]})["y"].tolist() == [3, 2]


def test_random_numbers_are_new_in_a_replayed_run():
    engine = planish.compile(parsed("noise () => (float[9] y) { y = RandomUniform<shape = [9]>() }"), device="cuda")
    assert len({engine.run({})["y"].tobytes() for _ in range(4)}) == 4


PRODUCT = "product (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"


@pytest.mark.parametrize(("device", "other"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_saved_engine_stays_on_its_device_or_is_rebuilt_for_the_other(device, other, tmp_path):
    engine = planish.compile(parsed(PRODUCT), device=device, tune="off")
    engine.save(tmp_path / "engine")
    with pytest.warns(UserWarning, match="so it is being rebuilt"):
        moved = planish.load(tmp_path / "engine", device=other)
    same = [planish.load(tmp_path / "engine"), planish.load(tmp_path / "engine", rebuild=True)]
    for each, place in [(moved, other), *((x, device) for x in [*same, pickle.loads(pickle.dumps(engine))])]:
        assert each.run({"x": [[1, 1]]})["y"].tolist() == [[4, 6]]
        assert [step.where for step in each.steps] == ["gpu" if place == "cuda" else "native"]


def test_a_profile_has_every_step():
    (entry,) = planish.compile(parsed(PRODUCT), device="cuda", tune="off").profile({"x": [[1, 1]]})
    assert (entry.calls, entry.operations) == (1, 8) and entry.seconds > 0


def test_a_python_plugin_gets_the_gpu_s_tensors_and_the_stream(monkeypatch):
    from planish.backends.cuda.runtime.finding import find_machine
    from planish.ops.plugins import PLUGINS

    seen = []
    monkeypatch.setitem(PLUGINS, "gpu_tests::Twice", None)
    del PLUGINS["gpu_tests::Twice"]

    @trtp.register("gpu_tests::Twice")
    def describe(x: trtp.TensorDesc) -> trtp.TensorDesc:
        return x.like()

    @trtp.impl("gpu_tests::Twice")
    def compute(x, outputs, stream):
        seen.append((x.data_ptr, stream))
        torch.mul(torch.from_dlpack(x), 2, out=torch.from_dlpack(outputs[0]))

    model = parsed("twice (float[n] x) => (float[n] z) { y = gpu_tests.Twice(x)  z = Neg(y) }")
    x = on_device(np.array([1, 2], np.float32))
    assert planish.compile(model, device="cuda", tune="off").run({"x": x})["z"].tolist() == [-2, -4]
    assert seen == [(x.data_ptr(), find_machine(None).stream())]


def test_the_tuner_checks_and_times_the_tactics_and_an_engine_keeps_the_winner(monkeypatch, tmp_path):
    from planish.backends.cuda.kernels.registry import Tactic
    from planish.backends.cuda.runtime.runner import GpuRunner

    def time_steps(runner, arrays, cold=False):
        times = measured(runner, arrays, cold)
        return replace(times, seconds=[0.1 if step.launches[0].library else 1.0 for step in runner.code.steps])

    measured = GpuRunner.time_steps
    monkeypatch.setattr(GpuRunner, "time_steps", time_steps)
    monkeypatch.setattr("planish.backends.cuda.kernels.registry._OPERATIONS_PER_CALL", 0)
    monkeypatch.setattr("planish.backends.cuda.runtime.interpreter.Interpreter.identity", "a GPU")
    model = parsed("product (float[64, 128] a, float[128, 64] b) => (float[64, 64] y) { y = MatMul(a, b) }")
    planish.compile(model, device="cuda", tune="full", timing_cache=tmp_path / "timings").save(tmp_path / "engine")
    engine, a, b = planish.load(tmp_path / "engine"), random((64, 128)), random((128, 64))
    assert [step.tactic for step in engine.steps] == [Tactic.LIBRARY]
    assert_close(engine.run({"a": a, "b": b})["y"], a @ b)


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr("planish.backends.cuda.runtime.interpreter.Interpreter.identity", "a GPU")
    monkeypatch.setattr("planish.backends.cuda.device.TESTED", frozenset())


SAMPLES = [{"x": np.float32([[1, 2], [3, 4]])}]


@pytest.mark.usefixtures("untested")
@pytest.mark.parametrize("broken", ["kernel", "graph"])
def test_a_build_with_samples_refuses_answers_that_are_not_the_cpu_s(broken, monkeypatch, tmp_path):
    from planish.backends.cuda.kernels.tile import Arithmetic
    from planish.backends.cuda.runtime.finding import find_machine

    onnx.save(parsed(PRODUCT), path := tmp_path / "model.onnx")
    monkeypatch.setenv("PLANISH_CACHE", str(tmp_path / "cache"))
    if broken == "kernel":
        monkeypatch.setattr(Arithmetic, "multiply", lambda *given: None)
    else:
        monkeypatch.setattr(type(find_machine(None)), "graph", lambda *given: lambda: None)
    samples = [{"x": np.float32([[5, 6], [7, 8]])}, *SAMPLES]
    with monkeypatch.context() as patch:
        patch.setenv("PLANISH_GPU_CHECK", "0")
        planish.compile(path, samples=samples, device="cuda")  # which the cache must not hand to the next
    with pytest.raises(planish.AccuracyError, match=r"on samples\[[01]\] and sm_\d+, output 'y' is not what the CPU"):
        planish.compile(path, samples=samples, device="cuda")


@pytest.mark.usefixtures("untested")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("precision", ["f32", "f16", "int8"])
def test_a_sound_build_passes_the_check_against_the_cpu(precision):
    model = parsed("""noisy (float[n, 2] x) => (float[n, 2] y, int64[n, 1] best) <float[2, 2] w = {1, 2.1, 3, 4.3}> {
        p = MatMul(x, w)  r = RandomUniformLike(p)  y = Add(p, r)  best = ArgMax<axis = 1>(p) }""")
    engine = planish.compile(model, samples=SAMPLES, device="cuda", precision=precision)
    assert engine.run(SAMPLES[0])["best"].tolist() == [[1], [1]]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_state_goes_from_run_to_run_and_into_a_file(tmp_path):
    engine, x = planish.compile(Counter(), samples=[(torch.ones(3),)], device="cuda"), on_device(np.ones(3, "f"))
    assert [engine.run({"x": x}).popitem()[1][0].item() for _ in range(3)] == [2, 4, 6]
    engine.save(tmp_path / "engine")
    assert planish.load(tmp_path / "engine")(x).tolist() == [8] * 3


def test_a_second_build_comes_from_the_cache(monkeypatch, tmp_path):
    onnx.save(parsed(PRODUCT), path := tmp_path / "model.onnx")
    planish.compile(path, device="cuda")
    monkeypatch.setattr("planish.building.build_model", None)
    assert planish.compile(path, device="cuda").run({"x": [[1, 1]]})["y"].tolist() == [[4, 6]]
