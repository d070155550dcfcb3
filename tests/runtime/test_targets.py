"""One engine file with code for several processors."""

import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from engines import HOST
from runtime.files import edit_manifest, members

import planish
from planish.backends import choosing
from planish.backends.cpu.backend import CpuBackend
from planish.backends.cpu.targets import TARGETS
from planish.serialization.engine_file import EngineFile

FOREIGN = "aarch64" if HOST.processor.architecture == "x86_64" else "x86-64-v3"
FOREIGN_DOTS = "aarch64-dotprod" if HOST.processor.architecture == "x86_64" else "x86-64-v3-vnni"
BASIC = "x86-64" if HOST.processor.architecture == "x86_64" else "aarch64"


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
        assert (among.code, among.program(), among.accuracy) == (alone.code, alone.program(), alone.accuracy)
        for ours, theirs in zip(among.weights, alone.weights, strict=True):
            np.testing.assert_array_equal(ours.payload.array, theirs.payload.array, strict=True)
    large = [
        data
        for name, data in members(tmp_path / "all").items()
        if name.startswith(("weights/", "packed/")) and len(data) > 1024
    ]
    assert len(large) == len(set(large)) == 2


def test_where_none_fits_it_is_rebuilt_and_a_save_adds_this_machine(model, tmp_path, make_feed, assert_right):
    planish.compile(model, target=(FOREIGN, "sm_80"), tune="off").save(path := tmp_path / "all")
    before = members(path)
    with pytest.warns(UserWarning, match=f"built for '{FOREIGN}' and 'sm_80', so it is being rebuilt"):
        engine = planish.load(path)
    path.write_bytes(b"")
    assert_right(engine, make_feed())
    with warnings.catch_warnings(action="error"):
        pickle.loads(pickle.dumps(engine)).save(path)
        assert_right(planish.load(path), make_feed())
    assert EngineFile.open(path).targets == [HOST.name, FOREIGN, "sm_80"]
    kept = [name for name in before if name.startswith(("code/", "weights/"))]
    assert [members(path)[name] for name in kept] == [before[name] for name in kept]


@pytest.fixture(scope="module")
def quantised(model, make_feed, tmp_path_factory):
    """Its two targets have graphs of their own, since their rows are bytes of different signs."""
    path = tmp_path_factory.mktemp("targets") / "quantised"
    planish.compile(model, target=[HOST.name, FOREIGN_DOTS], precision="int8", samples=[make_feed()], tune="off").save(
        path
    )
    return path


@pytest.mark.parametrize("asked", [False, True], ids=["another release", "rebuild=True"])
def test_void_code_is_made_anew_by_the_first_save_as_it_was(quantised, asked, tmp_path, monkeypatch):
    def generate(device, *rest, real=CpuBackend.generate):
        built.append(device.target.name)
        return real(device, *rest)

    built, path = [], shutil.copy(quantised, tmp_path / "old")
    edit_manifest(path, void_code=True, **({} if asked else {"release": "0"}))
    monkeypatch.setattr(CpuBackend, "generate", generate)
    with warnings.catch_warnings(action="ignore"):
        engine = planish.load(path, rebuild=asked)
    assert built == [HOST.name]
    engine.save(path)
    pickle.dumps(engine)
    assert built == [HOST.name, FOREIGN_DOTS]
    assert f"graphs/{FOREIGN_DOTS}.json" in members(path) and members(path) == members(quantised)


@pytest.mark.filterwarnings("ignore:this engine was built")
def test_the_targets_of_an_earlier_release_get_working_code(tmp_path, monkeypatch):
    stored = Path(__file__).parent / "stored" / "format1" / "targets.engine"
    planish.load(stored).save(path := tmp_path / "new")
    file = EngineFile.open(path)
    assert set(file.targets) == {HOST.name, *EngineFile.open(stored).targets}
    assert [file.executable(target).target for target in file.targets] == file.targets
    feed, results = (np.load(stored.with_suffix(f".{part}.npz")) for part in ("feed", "results"))
    monkeypatch.setattr(choosing, "this_processor", lambda: TARGETS[BASIC].processor)
    with warnings.catch_warnings(action="error"):
        for name, got in planish.load(path).run({**feed, "pieces": list(feed["pieces"])}).items():
            np.testing.assert_allclose(got, results[name], rtol=1e-5, atol=1e-5)


def test_a_target_that_cannot_be_built_stays_listed_and_spoils_no_save(quantised, tmp_path, make_feed):
    edit_manifest(path := shutil.copy(quantised, tmp_path / "old"), release="0", targets=[HOST.name, "z80"])
    with pytest.warns(UserWarning, match="another release"):
        engine = planish.load(path)
    with pytest.warns(UserWarning, match="saved without code for 'z80'.*cannot generate code"):
        engine.save(path)
    assert EngineFile.open(path).targets == [HOST.name, "z80"]
    with warnings.catch_warnings(action="error"):
        np.testing.assert_equal(planish.load(path).run(make_feed()), engine.run(make_feed()))
    edit_manifest(path, unbuilt=[HOST.name, "z80"])
    with pytest.warns(UserWarning, match="rebuilt"):
        np.testing.assert_equal(planish.load(path).run(make_feed()), engine.run(make_feed()))


@pytest.mark.parametrize("target", [[], [None], [BASIC, "z80"], [[BASIC]], {BASIC}])
def test_a_bad_list_is_refused(model, target):
    with pytest.raises(planish.UnsupportedError, match="target"):
        planish.compile(model, target=target)
