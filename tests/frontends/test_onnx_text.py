"""The operators with host steps, and those that serve the same pipelines."""

import io
import pickle
import sys

import numpy as np
import onnx
import pytest
import re2
from frontends.harness import check, feed_for, outputs_of, parse, run
from PIL import Image

import planish


@pytest.mark.parametrize(
    ("settings", "dtype"), [("sorted = 0", "float"), ("axis = 1", "int64"), ("sorted = 1", "string")]
)
def test_unique(settings, dtype):
    model = parse(f"{dtype}[a, b] x", f"y, first, inverse, count = Unique <{settings}> (x)", "y, first, inverse, count")
    tables = [np.random.default_rng(0).integers(8, 11, shape) for shape in [(3, 40), (1, 1), (2, 0)]]
    check(model, *([table.astype(str) if dtype == "string" else table] for table in tables))


def test_unique_counts_nan_once_and_last():
    y, counts = outputs_of(parse("float[n] x", "y, a, b, counts = Unique(x)", "y, counts"), [np.nan, 0, np.nan, -0.0])
    np.testing.assert_array_equal(y, [0, np.nan])
    assert counts.tolist() == [2, 2]


def test_strings_pass_through_several_host_steps_of_a_saved_engine():
    body = 'joined = StringConcat(a, b) y, counts = StringSplit <delimiter = ","> (joined)'
    engine = pickle.loads(pickle.dumps(planish.compile(parse("string[n] a, string b", body, "y, counts"))))
    y, counts = engine.run({"a": ["é,", "", "x,y,z"], "b": "!"}).values()
    assert y.tolist() == [["é", "!", ""], ["!", "", ""], ["x", "y", "z!"]] and counts.tolist() == [2, 1, 3]
    assert engine.run({"a": [], "b": ""})["y"].shape == (0, 0)


def test_constants_of_strings():
    body = 'a = Constant <value_strings = ["x", "y"]> () b = Constant <value_string = "!"> () y = StringConcat(a, b)'
    assert outputs_of(parse("", body))[0].tolist() == ["x!", "y!"]


def test_string_normalizer_drops_whole_strings_and_leaves_one_at_least():
    model = parse("string[1, n] x", 'y = StringNormalizer <stopwords = ["The"], case_change_action = "UPPER"> (x)')
    results = run(model, {"x": [["the", "the café", "", "THE"]]}, {"x": [["tHe"]]})
    assert [y.tolist() for (y,) in results] == [[["THE CAFÉ", ""]], [[""]]]


def matching(pattern):
    model = parse("string[n] x", "y = RegexFullMatch(x)")
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("pattern", pattern))
    return model


def test_patterns_mean_what_they_do_in_re2():
    texts = ["7", "٣", "a", "a{,2}", "-\v", "-\t", "+\v", "+ ", "a\n"]
    texts += ["é", "É", "λ", "Q", "w" * 200 + "!"]
    check(matching(r"\d|a{,2}\z|-\s|\+[^\S]|(?i:é)|\p{Greek}|[[:upper:]]|(w+\s?)+"), [texts])


@pytest.mark.parametrize("pattern", ["(", r"(a)\1", "a(?=b)"])
def test_other_patterns_are_refused(pattern, capfd):
    with pytest.raises(planish.ModelError, match="cannot use the pattern"):
        planish.compile(matching(pattern))
    assert capfd.readouterr().err == ""


def test_half_of_a_character_is_refused():
    with pytest.raises(planish.InputError, match="half of a character"):
        planish.compile(matching(".")).run({"x": ["\ud83d"]})


def test_casts_to_and_from_strings():
    body = "a = Cast <to = 8> (f) b = Cast <to = 8> (i) c = Cast <to = 1> (a) d = Cast <to = 7> (b)"
    model = parse("float[n] f, int64[m] i", body, "a, b, c, d")
    check(model, [[0.1, -3, 1e20, 1 / 3, np.nan, np.inf, -np.inf], [2**62 + 1, -5]])
    with pytest.raises(planish.InputError, match="'seven' is not a number"):
        outputs_of(parse("string[n] x", "y = Cast <to = 6> (x)"), ["7", "seven"])


@pytest.mark.parametrize("mode", ["TFIDF", "IDF"])
def test_tf_idf(mode):
    settings = f"""mode = "{mode}", min_gram_length = 1, max_gram_length = 3, max_skip_count = 2,
        pool_strings = ["a", "b", "a", "b", "b", "b", "a", "b", "a"], ngram_counts = [0, 2, 6],
        ngram_indexes = [4, 0, 1, 3, 2], weights = [1.0, 2.0, 3.0, 4.0, 5.0]"""
    words = np.random.default_rng(0).choice(list("abc"), (3, 12))
    check(parse("string[b, n] x", f"y = TfIdfVectorizer <{settings}> (x)"), [words], [words[:, :1]])


def test_det():
    check(parse("float[b, n, n] x", "y = Det(x)"), [(3, 4, 4)], [(1, 1, 1)])


def test_image_decoder(monkeypatch):
    model = parse("uint8[n] x", 'y = ImageDecoder <pixel_format = "BGR"> (x)')
    pixels, file = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    data = np.frombuffer(file.getvalue(), np.uint8)
    (whole,), (cut,) = run(model, feed_for(model, data), feed_for(model, data[:90]))
    np.testing.assert_array_equal(whole, pixels[..., ::-1])
    assert cut.shape == (0, 0, 3)
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(planish.UnsupportedError, match="needs Pillow"):
        planish.compile(model)


def test_preparing_features():
    body = """
        a = ai.onnx.ml.Scaler <offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, 1.0]> (x)
        b = ai.onnx.ml.Normalizer <norm = "L2"> (a)
        c = ai.onnx.ml.Normalizer <norm = "MAX"> (a)
        d = ai.onnx.ml.Binarizer <threshold = 2.0> (x)
        e = ai.onnx.ml.ArrayFeatureExtractor (x, columns)
        f = ai.onnx.ml.LabelEncoder <keys_floats = [1.0, 3.0], values_strings = ["one", "three"]> (x)"""
    model = parse("float[n, 3] x, int64[k] columns", body, "b, c, d, e, f")
    model.opset_import.add(domain="ai.onnx.ml", version=4)
    check(model, [[[1, 2, 3], [-7, 0.5, 4], [0, 0, 0]], [2, 0]])


@pytest.mark.parametrize("skips", [0, 3, 1000])
def test_tf_idf_of_numbers_with_many_pairs(skips):
    rng = np.random.default_rng(0)
    items = rng.integers(-(2**62), 2**62, 90)
    pairs = np.unique(rng.choice(items, (200, 2)), axis=0)
    settings = f"""mode = "TF", min_gram_length = 2, max_gram_length = 2, max_skip_count = {skips},
        pool_int64s = {[*items[:5].tolist(), *pairs.ravel().tolist()]}, ngram_counts = [0, 5],
        ngram_indexes = {rng.permutation(5 + len(pairs)).tolist()}"""
    check(parse("int64[n] x", f"y = TfIdfVectorizer <{settings}> (x)"), [rng.choice([*items, 0], 300)], [items[:1]])


def test_ngrams_may_repeat_and_share_a_column():
    settings = """mode = "TFIDF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, ngram_counts = [0],
        pool_int64s = [7, 8, 7], ngram_indexes = [0, 0, 2], weights = [1.0, 10.0, 100.0]"""
    assert outputs_of(parse("int64[n] x", f"y = TfIdfVectorizer <{settings}> (x)"), [7, 8, 7, 9])[0].tolist() == [
        12,
        0,
        200,
    ]


def test_keys_are_looked_up_in_native_code():
    keys = [*np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 3000).tolist(), 0, -1, 0]
    body = f"""
        a = ai.onnx.ml.LabelEncoder <keys_int64s = {keys}, values_int64s = {list(range(3003))}> (x)
        b = ai.onnx.ml.LabelEncoder <keys_strings = ["p", "q", "p"], values_strings = ["q", "r", "s"]> (t)
        c = ai.onnx.ml.LabelEncoder <keys_strings = ["z", "r"], values_int64s = [1, 2]> (b)"""
    model = parse("int64[n] x, string[m] t", body, "a, b, c, t")
    model.opset_import.add(domain="ai.onnx.ml", version=4)
    engine, texts = planish.compile(model), ["new", "q", "z", "new", "p", "newer"]
    a, b, c, t = engine.run({"x": [*keys, 1, keys[0] + 1], "t": texts}).values()
    assert a.tolist() == [*range(3000), 3002, 3001, 3002, -1, -1]
    assert b.tolist() == ["_Unused", "r", "_Unused", "_Unused", "s", "_Unused"]
    assert c.tolist() == [-1, 2, -1, -1, -1, -1] and t.tolist() == texts
    assert {step.where for step in engine.steps} == {"native"}


@pytest.mark.parametrize("pattern", ["", "a|ab", "^a*$", "(?m)a$\n^b", "(?i)É.", r"a\b.*", "a*?", r"\pL{1,400}"])
def test_a_full_match_is_that_of_re2(pattern):
    model = parse("string[n] x", 'y = RegexFullMatch <pattern = "p"> (x)')
    model.graph.node[0].attribute[0].s = pattern.encode()
    texts = ["", "a", "ab", "a\n", "a\nb", "éß", "ba", "aaa", "a b", "a\0b", "ab"]
    assert outputs_of(model, texts)[0].tolist() == [bool(re2.fullmatch(pattern, text)) for text in texts]


def test_strings_are_equal_whichever_step_made_them():
    body = 'c = Constant <value_string = "ab"> () j = StringConcat(a, b) y = Equal(j, b) z = Equal(j, c)'
    y, z = outputs_of(parse("string[n] a, string[n] b", body, "y, z"), ["", "a", "", "x"], ["q", "b", "ab", "q"])
    assert y.tolist() == [True, False, True, False] and z.tolist() == [False, True, True, False]
