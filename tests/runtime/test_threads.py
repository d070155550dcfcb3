import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import planish
from planish.runtime import system


def test_results_do_not_depend_on_the_thread_count(model, make_feed):
    feed = make_feed(9, 211)
    alone, *others = (planish.compile(model, threads=threads).run(feed) for threads in (1, 2, 7, 64))
    for outputs in others:
        for name, want in alone.items():
            np.testing.assert_array_equal(outputs[name], want)


def test_many_callers_share_engines_of_different_thread_counts(model, make_feed, assert_right):
    engines = [planish.compile(model, threads=threads) for threads in (2, 5)]
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(lambda i: assert_right(engines[i % 2], make_feed(1 + i % 5, 20 + i)), range(300)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_engine_survives_a_fork(model, make_feed, assert_right):
    engine = planish.compile(model, threads=2)
    assert_right(engine, make_feed(8, 200))
    child = multiprocessing.get_context("fork").Process(target=assert_right, args=(engine, make_feed(9, 300)))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_default_follows_the_quota(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(16)))
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert system.usable_cores(tmp_path) == cores
