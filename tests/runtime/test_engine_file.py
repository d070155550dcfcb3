import io
import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from engines import HOST

import planish


@pytest.fixture
def saved(model, tmp_path):
    planish.compile(model).save(tmp_path / "model.planish")
    return tmp_path / "model.planish"


def edit_manifest(path, **changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)


@pytest.mark.filterwarnings("error")
def test_loading_rebuilding_and_pickling(model, saved, make_feed, assert_right):
    original = planish.compile(model)
    for engine in (planish.load(saved), planish.load(saved, rebuild=True), pickle.loads(pickle.dumps(original))):
        assert (engine.inputs, engine.outputs, engine.steps) == (original.inputs, original.outputs, original.steps)
        assert_right(engine, make_feed())


def test_a_loaded_engine_saves_over_its_own_file(saved):
    before, engine = saved.read_bytes(), planish.load(saved)
    engine.save(saved)
    engine.save(saved)
    assert saved.read_bytes() == before
    assert [path.name for path in saved.parent.iterdir()] == [saved.name]


def test_loading_imports_no_model_format(saved):
    script = """if True:
        import sys, planish
        outputs = planish.load(sys.argv[1]).run({"ids": [[1]], "mask": [[0]]})
        print(outputs["total"], {"onnx", "torch"} & set(sys.modules))
    """
    result = subprocess.run([sys.executable, "-c", script, saved], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["0.0", "set()"]


def test_an_engine_for_another_processor_is_rebuilt(model, tmp_path, make_feed, assert_right):
    foreign = "aarch64" if HOST.processor.architecture == "x86_64" else "x86-64-v3"
    engine = planish.compile(model, target=foreign)
    with pytest.raises(planish.UnsupportedError, match=f"built for {foreign}"):
        engine.run(make_feed())
    engine.save(tmp_path / "foreign")
    with pytest.warns(UserWarning, match=f"built for '{foreign}', so it is being rebuilt"):
        assert_right(planish.load(tmp_path / "foreign"), make_feed())


def test_an_engine_of_another_release_is_rebuilt(saved, make_feed, assert_right):
    edit_manifest(saved, release="0")
    with pytest.warns(UserWarning, match="another release"):
        assert_right(planish.load(saved), make_feed())


def test_a_later_format_is_refused(saved):
    edit_manifest(saved, planish=1000)
    with pytest.raises(planish.EngineFileError, match="has format 1000"):
        planish.load(saved)


def test_damage_is_found(saved):
    whole = saved.read_bytes()
    for length in (0, 3, len(whole) // 2, len(whole) - 5):
        saved.write_bytes(whole[:length])
        with pytest.raises(planish.EngineFileError, match="is not an engine file"):
            planish.load(saved)
    for member in zipfile.ZipFile(io.BytesIO(whole)).infolist():
        damaged = bytearray(whole)
        damaged[member.header_offset + 50 + len(member.filename) + member.file_size // 2] ^= 4
        saved.write_bytes(damaged)
        with pytest.raises(planish.EngineFileError, match="CRC"):
            planish.load(saved)


def test_files_that_cannot_be_opened_or_written(model, saved, tmp_path):
    with pytest.raises(planish.EngineFileError, match="No such file"):
        planish.load(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "absent" / "model.planish", tmp_path, tmp_path / "pipe"):
        with pytest.raises(planish.EngineFileError, match="cannot write"):
            planish.load(saved).save(path)


def test_overwriting_the_model_changes_nothing(model, tmp_path, make_feed, assert_right):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    engine = planish.compile(tmp_path / "model.onnx")
    (tmp_path / "data").write_bytes(b"")
    engine.save(tmp_path / "model.planish")
    assert_right(engine, make_feed())
    assert_right(planish.load(tmp_path / "model.planish"), make_feed())


def test_overwriting_the_engine_file_harms_no_run_and_no_other_file(saved, make_feed, assert_right):
    engine, other = planish.load(saved), saved.with_name("other")
    other.write_text("kept")
    saved.write_bytes(np.random.default_rng(0).bytes(saved.stat().st_size))
    assert_right(engine, make_feed())
    with pytest.raises(planish.EngineFileError, match="overwritten"):
        engine.save(other)
    assert other.read_text() == "kept"


@pytest.mark.parametrize("path", [None, b"PK\x03\x04\x00"])
def test_only_a_path_names_an_engine_file(path):
    with pytest.raises(planish.EngineFileError, match="given by its path"):
        planish.load(path)
