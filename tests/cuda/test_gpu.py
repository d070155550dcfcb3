"""What only hardware does: on a GPU if there is one, and else the order of its calls against stand-ins."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.harness import built, executable_of, sources_of
from engines import assert_close, finished, graph_of, random, tensor, weights

from planish import UnsupportedError, compiler
from planish.backends.choosing import find_device
from planish.backends.cuda.device import CudaDevice
from planish.codegen import Build
from planish.ir.types import F16, F32
from planish.ops import MatMul
from planish.ops.interpreter import interpret
from planish.options import BuildOptions

torch = pytest.importorskip("torch")


@pytest.fixture
def fake(monkeypatch):
    """A Gpu whose streams and graphs only write down what is asked of them."""
    from planish.backends.cuda.runtime.gpu import Gpu

    log, current = [], []

    class Stream:
        def __init__(self, device, name="side"):
            self.cuda_stream = name

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self._pool = pool or f"pool {len(log)}"
            log.append(f"begin on {current[-1].cuda_stream} in {self._pool}")

        def capture_end(self):
            log.append("end")

        def replay(self):
            log.append(f"replay on {current[-1].cuda_stream}")

        def pool(self):
            return self._pool

    @contextmanager
    def on(stream):
        current.append(stream)
        try:
            yield
        finally:
            current.pop()

    current.append(Stream(None, "main"))
    memory = {"memory_clock_rate": 1, "memory_bus_width": 1, "L2_cache_size": 1}
    facts = SimpleNamespace(name="A100", major=8, minor=0, **memory)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda number: facts)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current[-1])
    for name, stand_in in {"CUDAGraph": Graph, "stream": on}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr("planish.backends.cuda.runtime.gpu._private_stream", Stream)
    return Gpu(0), log


def test_a_job_runs_once_on_the_caller_s_stream_and_is_then_captured(fake):
    gpu, log = fake
    record = gpu.recorder()
    for _ in range(2):
        record(lambda: log.append(f"job on {gpu.stream()}"))()
    assert log == ["job on main", "begin on side in pool 1", "job on side", "end", "replay on main"] * 2


def test_a_job_that_runs_out_of_memory_in_its_capture_goes_on_without_one(fake):
    gpu, log = fake

    def job():
        if gpu.stream() == "side":
            raise torch.OutOfMemoryError

    assert gpu.recorder()(job) is job and log[-1] == "end"


def test_a_capture_that_fails_is_ended(fake):
    gpu, log = fake
    rounds = iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        gpu.recorder()(lambda: 1 / next(rounds))
    assert (log[-1], gpu.stream()) == ("end", "main")


def test_triton_s_launcher_gets_the_grid_the_stream_and_an_argument_for_each_parameter(fake, monkeypatch):
    from triton.compiler.compiler import CompiledKernel
    from triton.runtime import driver

    launches = []

    def load(kernel):
        kernel._run = lambda *given: launches.append((list(kernel.src.signature), given))

    monkeypatch.setattr(CompiledKernel, "_init_handles", load)
    active = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: "main")
    monkeypatch.setattr(driver, "_active", active)
    (source,) = sources_of(executable_of(graph_of(lambda x: -x, tensor("n")), CudaDevice(80, None)))
    fake[0].load(source, False)((7,), "frame", (1, 2, 3, 4))
    ((parameters, given),) = launches
    assert given[:4] == (7, 1, 1, "main")
    assert dict(zip(parameters, given[9:], strict=True)) == {
        "frame": "frame",
        "a0": 1,
        "a1": 2,
        "a2": 3,
        "a3": 4,
        "INDEX": 0,
    }


@pytest.mark.gpu
def test_a_run_follows_the_caller_s_stream(gpu):
    engine = built(lambda x: (x + 1) * 2, tensor("n"))
    for value, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream()] * 3):
        with torch.cuda.stream(stream):
            x = torch.zeros(1 << 20, device="cuda")
            torch.cuda._sleep(50_000_000)
            assert (engine.run({"x0": x.fill_(value)})["y0"] == 2 * value + 2).all()


@pytest.mark.gpu
def test_a_run_inside_a_capture_is_refused(gpu):
    engine, x = built(lambda x: x + 1, tensor(4)), torch.zeros(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(UnsupportedError, match="being captured"):
        engine.run({"x0": x + 1})


@pytest.mark.gpu
def test_a_tuned_engine_is_right_and_keeps_its_tactics(gpu, tmp_path):
    graph = graph_of(lambda x: MatMul(F32)(x, weights(1024, 1024, dtype=F16)), tensor(512, 1024, dtype=F16))
    engine, feed = (
        finished(Build(graph, find_device("cuda", None, 1), BuildOptions(tune="full"))),
        {"x0": random((512, 1024), F16)},
    )
    engine.save(tmp_path / "engine")
    loaded = compiler.load(tmp_path / "engine")
    assert loaded.steps == engine.steps
    assert_close(loaded.run(feed)["y0"], interpret(graph, feed)["y0"], 4e-3)
    np.testing.assert_array_equal(loaded.run(feed)["y0"], engine.run(feed)["y0"])
