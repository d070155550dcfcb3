"""An engine is reused if, and only if, nothing has changed that could change it."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from cache.harness import MANY, X, assert_looks_up, files_in, lookup, model_of, overwrite, product, save, weights
from onnx import helper

import planish
import planish.plugin as trtp
from planish import building, reuse
from planish.cache import digests, store
from planish.errors import warn

W = weights()


@pytest.fixture
def model():
    return save(lookup(W), "model.onnx")


def test_a_model_is_known_by_its_content_and_not_by_its_name(model, builds):
    for path in model, model, shutil.copy(model, "copy.onnx"):
        assert_looks_up(planish.compile(path), W)
    assert len(builds) == 1


@pytest.mark.parametrize("rows", [4, MANY])
@pytest.mark.parametrize("data", [None, "model.data"])
def test_a_change_behind_the_same_size_and_date_counts(rows, data, builds):
    old, new = weights(0, rows), weights(1, rows)
    model = save(lookup(old), "model.onnx", data)
    for before, after in (old, old), (old, new), (new, old):
        overwrite(Path(data or model), before.tobytes(), after.tobytes())
        assert_looks_up(planish.compile(model), after)
    assert len(builds) == 2


def test_data_that_has_gone_is_missed():
    planish.compile(model := save(lookup(W), "model.onnx", "model.data"))
    Path("model.data").unlink()
    with pytest.raises(planish.ModelError, match="no such file"):
        planish.compile(model)


def test_each_option_counts(model, builds):
    changes = [
        {},
        {"shapes": {"x": (3,)}},
        {"dims": {"n": (1, 2, 8)}},
        {"dims": {"n": (1, 2, 9)}},
        {"precision": "bf16"},
        {"tolerance": 0.5},
        {"tune": "off"},
        {"fallback": False},
        {"target": "aarch64"},
        {"target": ["aarch64", "x86-64"]},
        {"samples": [{"x": np.arange(2)}]},
        {"samples": [{"x": np.arange(3)}]},
    ]
    first, again = ([planish.compile(model, **options) for options in changes] for _ in range(2))
    assert len(builds) == len(changes)
    assert [(x.options, x.target, x.inputs) for x in first] == [(x.options, x.target, x.inputs) for x in again]


@pytest.mark.parametrize(("precision", "count"), [("f32", 1), ("bf16", 2)])
def test_the_elements_of_samples_count_where_the_error_is_measured_on_them(precision, count, builds):
    model = save(product(W), "model.onnx")
    for x in X, X + 1, X:
        planish.compile(model, samples=[{"x": x}], precision=precision)
    assert len(builds) == count


@pytest.mark.parametrize(("tune", "count"), [("default", 1), ("quick", 2)])
def test_threads_count_only_for_timings(tune, count, model, builds):
    assert [planish.compile(model, threads=n, tune=tune).threads for n in (1, 2, 1)] == [1, 2, 1]
    assert len(builds) == count


def test_a_named_file_of_timings_counts_by_its_state(model, builds):
    for contents in b"", b"other timings":
        Path("timings").write_bytes(contents)
        for _ in range(2):
            planish.compile(model, tune="quick", timing_cache="timings")
    assert len(builds) == 2
    Path("timings").unlink()
    planish.compile(model, tune="quick", timing_cache="timings")
    assert len(builds) == 3


@pytest.mark.parametrize(("module", "name"), [(store, "release"), (reuse, "installed")])
def test_the_releases_of_planish_and_of_its_tools_count(module, name, model, builds, monkeypatch):
    planish.compile(model)
    monkeypatch.setattr(module, name, lambda *_: "0123456789abcdef")
    planish.compile(model)
    assert len(builds) == 2


def test_the_tools_releases_are_found():
    assert f"numpy-{np.__version__}.dist-info" in digests.installed("numpy", "not_installed")


@pytest.mark.parametrize("name", ["PLANISH_DUMP", "PLANISH_VERIFY"])
def test_whoever_watches_a_build_gets_one(name, model, builds, monkeypatch):
    planish.compile(model)
    monkeypatch.setenv(name, "dumps")
    planish.compile(model)
    assert len(builds) == 2


def test_a_sessions_options_count(model, builds):
    def session(change=lambda options: None, path=model):
        change(options := planish.SessionOptions())
        return planish.InferenceSession(path, options)

    def rows(session):
        return session.run(None, {"x": np.arange(4)})[0].tolist()

    assert rows(session()) == rows(session()) == W.tolist() and len(builds) == 1
    assert session(lambda x: x.add_free_dimension_override_by_name("n", 3)).get_outputs()[0].shape == [3, 4]
    assert rows(session(lambda x: x.add_initializer("w", W + 1))) == (W + 1).tolist()

    split, entry = save(lookup(W), "split.onnx", "data"), "session.model_external_initializers_file_folder_path"
    Path("other").mkdir()
    Path("other/data").write_bytes((W + 2).tobytes())
    in_memory = ["data"], [(W + 3).tobytes()], [W.nbytes]
    assert rows(session(path=split)) == W.tolist()
    assert rows(session(lambda x: x.add_session_config_entry(entry, "other"), split)) == (W + 2).tolist()
    assert (
        rows(session(lambda x: x.add_external_initializers_from_files_in_memory(*in_memory), split)) == (W + 3).tolist()
    )
    assert rows(session(path=split)) == W.tolist()


def test_a_plugin_takes_over_from_a_cached_function_and_is_never_kept(folder, builds):
    model = model_of([helper.make_node("op", ["x"], ["y"], domain="test")], [("x", ("f4", [2, 4]))], {})
    body = [helper.make_node("Neg", ["a"], ["b"])]
    model.functions.append(helper.make_function("test", "op", ["a"], ["b"], body, model.opset_import[:1]))
    path = save(model, "model.onnx")
    np.testing.assert_array_equal(planish.compile(path)(X), -X)

    @trtp.register("test::op")
    def describe(x: trtp.TensorDesc) -> trtp.TensorDesc:
        return x.like()

    @trtp.aot_impl("test::op")
    def generate(k, x, outputs):
        for row in k.parallel(2):
            for i in k.loop(4):
                outputs[0][row, i] = x[row, i] * factor

    for factor in 2, 3:
        np.testing.assert_array_equal(planish.compile(path)(X), X * factor)
    assert len(builds) == 3 and len(files_in(folder / "engines")) == 1


def test_a_builds_warnings_are_given_again_at_the_users_line(model, builds, monkeypatch):
    real = building.import_model
    monkeypatch.setattr(building, "import_model", lambda *arguments: warn("mind this") or real(*arguments))
    with warnings.catch_warnings(action="ignore"):
        planish.compile(model)
    with pytest.warns(UserWarning, match="mind this") as given:
        planish.compile(model)
    assert [each.filename for each in given] == [__file__] and len(builds) == 1


def test_things_that_only_look_alike_have_different_fingerprints():
    things = [None, 0, False, 0.0, -0.0, "0", b"0", [], (), {}, set(), [[0], 0], [[0, 0]], {0: 0}, [(0, 0)]]
    things += [np.zeros(shape, dtype) for shape in [(), (1,), (2, 1), (1, 2)] for dtype in ("f4", "i4", ">i4")]
    things += [X, X[::-1], np.array(["a"], object), np.array(["b"], object)]
    assert len({*map(digests.fingerprint, things)}) == len(things)
    with pytest.raises(digests.NoFingerprint):
        digests.fingerprint([object()])
