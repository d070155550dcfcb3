"""The timing cache costs at most a moment, and stays small."""

import pwd
import sqlite3
from contextlib import closing

import pytest

from planish.cache.store import Cache
from planish.tuning import cache
from planish.tuning.cache import TimingCache


@pytest.fixture
def path(tmp_path):
    return tmp_path / "timings"


@pytest.mark.parametrize("named", [None, "~/timings"])
def test_without_a_home_folder_nothing_is_written(named, monkeypatch, tmp_path):
    for name in ("PLANISH_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert Cache.find() is None
    timings = TimingCache(named, "here", folder=None)
    assert timings.get("a") is None and timings.put("a", [1.0]) == timings.get("a") == [1.0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lock", ["BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "SELECT * FROM timings"])
def test_a_locked_file_is_waited_for_once(lock, path, monkeypatch):
    def connect(path, patience):
        waits.extend([patience] if patience else [])
        return real(path, patience)

    for subject in "ab":
        TimingCache(path, "here").put(subject, 0)
    waits, real = [], sqlite3.connect
    with closing(real(path, isolation_level=None)) as other:
        _unfinished = other.execute(lock)
        monkeypatch.setattr(cache, "_PATIENCE_SECONDS", 0.01)
        monkeypatch.setattr(sqlite3, "connect", connect)
        for build in range(5):
            assert TimingCache(path, "here").put(str(build), build) == build
        assert len(waits) <= 2  # a read, which may have got through, and a write
        del _unfinished
    TimingCache(path, "here").put("c", 1)
    waits.clear()
    assert TimingCache(path, "here").get("c") == 1 and len(waits) == 1


def test_only_the_latest_rows_of_the_latest_release_stay(path, monkeypatch):
    def rows():
        with closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT count(*) FROM timings").fetchone()[0]

    monkeypatch.setattr(cache, "_MOST_ROWS", 3)
    for number in range(5):
        TimingCache(path, "here", "old").put(str(number), number)
    assert [TimingCache(path, "here", "old").get(str(number)) for number in range(5)] == [None, None, 2, 3, 4]
    assert TimingCache(path, "here", "new").get("4") is None and rows() == 3
    for scope in ("here", "there"):
        TimingCache(path, scope, "new").put("4", 0)
    assert rows() == 2
