import pickle

import numpy as np
import pytest
from frontends.ml_models import agree, assert_same, check, lone, model_of, node
from onnx.numpy_helper import from_array

import planish
from planish.errors import InputError, ModelError, UnsupportedError

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
X = np.random.default_rng(0).normal(size=(37, 3)).astype(np.float32)
WORDS = np.array([["b", "", "ü"], ["a", "c", "b"]], object)


def numbers(count, low=-1.0, high=1.0):
    return np.random.default_rng(count).uniform(low, high, count).tolist()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(("scores", "labels"), [(1, [4, 2]), (3, [4, 2, 9])])
def test_linear_models(transform, scores, labels):
    shared = {"coefficients": numbers(3 * scores, -0.05, 0.05), "post_transform": transform}
    shared["intercepts"] = numbers(scores, 0.4, 0.5) if transform == "PROBIT" else numbers(scores, -0.01, 0.01)
    if (transform, scores) != ("PROBIT", 1):  # onnxruntime leaves half of that result unwritten
        check("LinearClassifier", X, classlabels_ints=labels, tolerance=1e-4, **shared)
    check("LinearRegressor", X, targets=scores, tolerance=1e-4, **shared)


def svm(counts, **attributes):
    pairs = len(counts) * (len(counts) - 1) // 2
    return attributes | {
        "vectors_per_class": counts,
        "support_vectors": numbers(3 * sum(counts)),
        "coefficients": numbers((len(counts) - 1) * sum(counts)),
        "rho": numbers(pairs, -0.2, 0.2),
        "kernel_params": [0.7, 0.3, 3.0],
        "classlabels_strings": list("dacbe"[: len(counts)]),
    }


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_the_kernels_of_support_vector_machines(kernel):
    check("SVMClassifier", X, **svm([2, 3, 1, 4], kernel_type=kernel))
    shared = {"n_supports": 5, "support_vectors": numbers(15), "coefficients": numbers(5), "rho": [0.1]}
    check("SVMRegressor", X, kernel_type=kernel, kernel_params=[0.7, 0.3, 2.0], one_class=kernel == "RBF", **shared)


@pytest.mark.parametrize("counts", [[3, 2], [2, 3, 0, 4, 2]])
def test_probabilities_are_coupled_as_libsvm_does(counts):
    pairs = len(counts) * (len(counts) - 1) // 2
    attributes = svm(counts, kernel_type="RBF", prob_a=numbers(pairs, -9, -1), prob_b=numbers(pairs))
    check("SVMClassifier", X, X[:1], **attributes)


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
def test_machines_with_two_classes_or_no_vectors(transform):
    check("SVMClassifier", X, **svm([3, 2], kernel_type="RBF", post_transform=transform))
    shared = {"rho": [0.1], "kernel_params": [0.0] * 3, "post_transform": transform}
    check("SVMClassifier", X, coefficients=numbers(6), classlabels_ints=[5, 3], **shared)
    check("SVMRegressor", X, coefficients=numbers(3), **shared)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    feed = {"a": X, "b": X + 3}
    agree(model_of([node("CDist", ["a", "b"], ["y"], "com.microsoft", metric=metric)], feed, ["y"]), feed)


def test_imputers():
    holes = np.where(X > 0.5, np.float32("nan"), X.round())
    check("Imputer", holes, imputed_value_floats=[1.5, 2.5, 3.5], replaced_value_float=np.nan)
    check("Imputer", holes, imputed_value_floats=[1.5], replaced_value_float=-1.0)
    check("Imputer", X.astype(np.int64), imputed_value_int64s=[7, 8, 9])


def test_features_are_cut_or_filled_to_their_sizes():
    feed = {"a": X, "b": X * 2, "c": X[:, :2]}
    agree(model_of([node("FeatureVectorizer", list(feed), ["y"], inputdimensions=[2, 5, 2])], feed, ["y"]), feed)


def test_one_hot_encoders():
    check("OneHotEncoder", WORDS, cats_strings=["b", "ü", "x", ""])
    check("OneHotEncoder", X * 2, cats_int64s=[1, -1, 0, 3])
    strict = planish.compile(lone("OneHotEncoder", np.int64([0]), cats_int64s=[10**12, 3], zeros=0))
    assert strict(np.int64([10**12])).tolist() == [[1, 0]]
    with pytest.raises(InputError, match="in none of the categories"):
        strict(np.int64([4]))


@pytest.mark.parametrize("x", [WORDS, np.int64([[0, 5, -1], [2, 1, -(2**63)]])], ids=["strings", "integers"])
def test_categories_are_mapped_both_ways(x):
    check("CategoryMapper", x, cats_strings=["a", "b", "ü"], cats_int64s=[5, 0, 2], default_int64=9, default_string="?")
    check("LabelEncoder", x, version=1, classes_strings=["a", "b", "ü"], default_int64=9, default_string="?")


@pytest.mark.parametrize(
    "keys",
    [[-2.0, 0.0, 3.0], [0.5, np.nan, 3.0, 0.0], [*np.arange(-2, 1200, 0.5), np.nan]],
    ids=["table", "few", "many"],
)
def test_label_encoders_of_floats(keys):
    x = np.float32([-2, -0.0, 0.5, 3, 3.25, -3, 4, np.nan, np.inf, -1e30])
    check("LabelEncoder", x, version=4, keys_floats=keys, values_int64s=list(range(len(keys))))
    doubles = {"keys_tensor": from_array(np.array(keys)), "default_tensor": from_array(np.int64([-7]))}
    check("LabelEncoder", x.astype(np.float64), version=4, values_int64s=list(range(len(keys))), **doubles)


@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "[a-zü]|[a-zü0-9]+", "mincharnum": 2, "mark": 0},
        {"tokenexp": r"\b\w\w+\b", "mincharnum": 1, "mark": 1},
        {"tokenexp": "[a-nü0-9]+", "mincharnum": 2, "mark": 0},
        {"tokenexp": "..?", "mincharnum": 2, "mark": 0},
        {"tokenexp": ".", "mincharnum": 1, "mark": 1},
        {"separators": [" +", ",|, ?x"], "mincharnum": 2, "mark": 1},
    ],
)
def test_tokenizers(rule):
    texts = np.array([["a bü  cat,xdog 42", ""], ["üü,\ny", "one"]], object)
    check("Tokenizer", texts, np.array([["", ""]], object), domain="com.microsoft", pad_value="#", **rule)


def types(session):
    return [(each.name, each.type) for each in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [4, 2, 9]}, {"classlabels_strings": ["ü", "b", "a"]}])
def test_a_list_of_dicts_comes_out_also_of_a_saved_engine(labels, tmp_path):
    model = lone("ZipMap", X, **labels)
    ours, oracle = agree(model, *({"x": np.resize(X, (rows, 3))} for rows in (0, 1, 1400)), tolerance=0)
    engine = planish.compile(model)
    engine.save(tmp_path / "zip.planish")
    saved, wanted = planish.InferenceSession(tmp_path / "zip.planish"), oracle.run(None, {"x": X})
    assert types(ours) == types(saved) == types(oracle)
    assert saved.run(None, {"x": X}) == [pickle.loads(pickle.dumps(engine))(X)] == wanted


@pytest.mark.parametrize(
    ("given", "vocabulary"),
    [
        ({"b": 1.5, "other": 2.0, "a": -1.0}, {"string_vocabulary": ["c", "a", "b"]}),
        ({7: 1.5, 3: 2.0, -1: 3.0}, {"int64_vocabulary": [3, 4, 7]}),
    ],
)
def test_a_dict_goes_in(given, vocabulary):
    ours, oracle = check("DictVectorizer", given, **vocabulary)
    assert types(ours) == types(oracle)
    assert not ours.run(None, {"x": {}})[0].any()


@pytest.mark.parametrize("to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
def test_casts_of_maps(to):
    given = {4: 1.5, 1: -2.25, 9: 3.0}
    check("CastMap", given, cast_to=to)
    check("CastMap", given, cast_to=to, map_form="SPARSE", max_map=6)


@pytest.mark.parametrize(
    ("operator", "given", "attributes", "wanted"),
    [
        (
            "DictVectorizer",
            {7: "x", 3: "y"},
            {"int64_vocabulary": [3, 4, 7, 3]},
            np.array([["y", "", "x", "y"]], object),
        ),
        ("DictVectorizer", {"a": 2**40 + 1}, {"string_vocabulary": ["c", "a"]}, np.int64([[0, 2**40 + 1]])),
        ("CastMap", {4: "1.5", 1: "-2"}, {}, np.float32([[-2, 1.5]])),
        ("CastMap", {4: "1.5", 1: "-2"}, {"cast_to": "TO_INT64"}, np.int64([[-2, 1]])),
    ],
)
def test_dicts_that_onnxruntime_does_not_take_from_python(operator, given, attributes, wanted):
    assert_same(planish.compile(lone(operator, given, **attributes))(given), wanted)


def test_a_dict_may_pass_through():
    engine = planish.compile(model_of([node("Identity", ["x"], ["y"], "")], {"x": {1: "a"}}, ["y"]))
    assert_same(engine({3: "c", "-1": "a"}), {-1: "a", 3: "c"})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([1.0], "is a list, but the model takes a map from int64 to float32"),
        ({"a": 1.0}, r"'x.keys\(\)' holds text"),
        ({1: "a"}, r"'x.values\(\)' holds text"),
        ({1: [1.0]}, "one value for each key"),
        ({-1: 1.0}, "a key of the map is negative"),
    ],
)
def test_a_wrong_dict_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        planish.compile(lone("CastMap", {1: 1.0}, map_form="SPARSE")).run({"x": given})


def test_maps_and_tensors_are_not_mistaken_for_each_other():
    with pytest.raises(ModelError, match="must be a map"):
        planish.compile(lone("CastMap", X))
    with pytest.raises(ModelError, match="must be a tensor"):
        planish.compile(lone("Scaler", {1: 1.0}))
    with pytest.raises(UnsupportedError, match="maps are supported only"):
        planish.compile(lone("SequenceLength", {1: 1.0}, domain=""))
