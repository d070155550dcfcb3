"""One engine file with code for several processors."""

import pickle
import zipfile

import numpy as np
import pytest
from engines import HOST

import planish
from planish.backends import choosing
from planish.backends.cpu.targets import TARGETS
from planish.runtime.engine_file import EngineFile

FOREIGN = "aarch64" if HOST.processor.architecture == "x86_64" else "x86-64-v3"
BASIC = "x86-64" if HOST.processor.architecture == "x86_64" else "aarch64"


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.filterwarnings("error")
def test_the_best_that_fits_runs_and_all_are_kept(model, tmp_path, make_feed, assert_right, monkeypatch):
    names = [FOREIGN, BASIC, "sm_90", HOST.name]
    built = planish.compile(model, target=names, tune="off")
    pickle.loads(pickle.dumps(built)).save(tmp_path / "all")
    assert set(EngineFile.open(tmp_path / "all").targets) == set(names)
    for engine in (built, planish.load(tmp_path / "all")):
        assert f"for {HOST.name}:" in repr(engine)
        assert_right(engine, make_feed())
    monkeypatch.setattr(choosing, "this_processor", lambda: TARGETS[BASIC].processor)
    engine = planish.load(tmp_path / "all")
    assert f"for {BASIC}:" in repr(engine)
    assert_right(engine, make_feed())


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_each_gets_its_own_code_and_all_share_the_weights(model, tmp_path, make_feed, precision):
    names, options = [BASIC, "aarch64-dotprod"], {"precision": precision, "samples": [make_feed()], "tune": "off"}
    planish.compile(model, target=names, **options).save(tmp_path / "all")
    for name in names:
        planish.compile(model, target=name, **options).save(tmp_path / name)
        alone, among = (EngineFile.open(tmp_path / file).executable(name) for file in (name, "all"))
        assert (among.code, among.steps, among.accuracy) == (alone.code, alone.steps, alone.accuracy)
        for ours, theirs in zip(among.weights, alone.weights, strict=True):
            np.testing.assert_array_equal(ours.payload.array, theirs.payload.array, strict=True)
    large = [data for name, data in members(tmp_path / "all").items() if "weights" in name and len(data) > 1024]
    assert len(large) == len(set(large)) == 2


def test_where_none_fits_it_is_rebuilt(model, tmp_path, make_feed, assert_right):
    planish.compile(model, target=(FOREIGN, "sm_80"), tune="off").save(tmp_path / "all")
    with pytest.warns(UserWarning, match=f"built for '{FOREIGN}' and 'sm_80', so it is being rebuilt"):
        assert_right(planish.load(tmp_path / "all"), make_feed())


@pytest.mark.parametrize("target", [[], [None], [BASIC, "z80"], [[BASIC]], {BASIC}])
def test_a_bad_list_is_refused(model, target):
    with pytest.raises(planish.UnsupportedError, match="target"):
        planish.compile(model, target=target)
