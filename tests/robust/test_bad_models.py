"""Models that are made to take endless time or memory, or to reach outside their folder."""

import numpy as np
import onnx
import pytest
from onnx import helper

import planish

FUNCTION = '<domain: "own", opset_import: ["" : 21, "own" : 1]>'
ABSENT_OUTPUT = 'b = Loop("", "", a) <body = body (int64 i, bool go, float[] c) => (go, "") { d = Neg(c) }>'


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21, "own" : 1]>' + text)


def calls(levels, body):
    """Each function has the body, in which @ is the function before it."""
    functions = (f"{FUNCTION} F{i + 1} (a) => (b) {{ {body.replace('@', f'own.F{i}')} }}" for i in range(levels))
    first = f"{FUNCTION} F0 (a) => (b) {{ b = Neg(a) }}"
    return parsed(f"g (float[n] x) => (y) {{ y = own.F{levels}(x) }} {first} {' '.join(functions)}")


def loops(levels):
    text = "b0 = Concat<axis = 0>(a0, a0)"
    for i in range(levels):
        body = f"body (int64 i{i}, bool go{i}, float[] a{i}) => (go{i}, b{i}) {{ {text} }}"
        text = f'b{i + 1} = Loop(count, "", a{i + 1}) <body = {body}>'
    return parsed(f"g (float[n] a{levels}, int64 count) => (b{levels}) {{ {text} }}")


def padded(rank):
    sizes, ones = ", ".join(f"d{axis}" for axis in range(rank)), ", ".join("1" * 2 * rank)
    return parsed(f"g (float[{sizes}] x) => (y) <int64[{2 * rank}] p = {{{ones}}}> {{ z = Pad(x, p) y = Flatten(z) }}")


def sparse(size):
    model = parsed("g (int64[n] x) => (y) { y = Gather(table, x) }")
    values, places = helper.make_tensor("table", 1, [1], [1.0]), helper.make_tensor("places", 7, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [size]))
    return model


def misspelled(name):
    model = parsed("g (float[n] first) => (last) { [middle] last = Neg(first) }")
    return model.SerializeToString().replace(name, b"\xff" + name[1:])


CASES = {
    "more than 1,000,000 nodes": lambda: calls(40, "c = @(a) b = @(c)"),
    "more than 64 deep": lambda: calls(2000, "b = @(a)"),
    "'F1' calls itself": lambda: calls(1, "b = own.F1(a)"),
    "nests loops more than 8 deep": lambda: loops(25),
    "used before anything defines it": lambda: parsed("g (float[n] x) => (y) { y = Add(x, z) z = Neg(y) }"),
    "nothing defines an output of the subgraph": lambda: calls(1, ABSENT_OUTPUT),
    "more than 512 terms": lambda: padded(20),
    "sizes is too long": lambda: parsed("g (float[n] x, int64[100000000] s) => (y) { y = Reshape(x, s) }"),
    "too sparse": lambda: sparse(2**40),
    "eg' is not text": lambda: misspelled(b"Neg"),
    "iddle' is not text": lambda: misspelled(b"middle"),
    "irst' is not text": lambda: misspelled(b"first"),
    "it is a device": lambda: "/dev/zero",
}


@pytest.mark.parametrize("message", CASES)
def test_it_is_refused(message):
    with pytest.raises(planish.PlanishError, match=message):
        planish.compile(CASES[message](), tune="off")


def test_a_file_beyond_the_format_is_not_read(tmp_path):
    with open(tmp_path / "model.onnx", "wb") as file:
        file.truncate(2**31)
    with pytest.raises(planish.ModelError, match="under 2 GB"):
        planish.compile(tmp_path / "model.onnx")


def test_a_chain_of_sizes_that_each_use_the_last_twice():
    step = "s{0} = Shape(x{0}) d{0} = Div(s{0}, seven) e{0} = Sub(s{0}, d{0}) x{1} = Slice(x{0}, zero, e{0})"
    steps = " ".join(step.format(i, i + 1) for i in range(14))
    model = parsed(f"g (float[n] x0) => (x14) <int64[1] zero = {{0}}, int64[1] seven = {{7}}> {{ {steps} }}")
    engine = planish.compile(model, tune="off")
    for size in (0, 6, 7, 1000):
        want = x = np.arange(size, dtype=np.float32)
        for _ in range(14):
            want = want[: len(want) - len(want) // 7]
        np.testing.assert_array_equal(engine(x), want, strict=True)


def with_data(path, location):
    model = parsed("g (float[2] x) => (y) { y = Add(x, w) }")
    weights = model.graph.initializer.add(name="w", data_type=1, dims=[2], data_location=onnx.TensorProto.EXTERNAL)
    weights.external_data.add(key="location", value=location)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_stays_in_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "secret").write_bytes(bytes(8))
    (folder / "link").symlink_to("../secret")
    (folder / "up").symlink_to("..")
    for location in ("../secret", str(tmp_path / "secret"), "link", "up/secret", "a/../../secret"):
        with pytest.raises(planish.ModelError, match="outside the model's folder"):
            planish.compile(with_data(folder / "model.onnx", location))


def test_a_cache_may_link_a_model_and_its_data_into_one_folder(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    (tmp_path / "blobs" / "2").write_bytes(np.float32([1, 2]).tobytes())
    (tmp_path / "snapshot" / "model.onnx").symlink_to(with_data(tmp_path / "blobs" / "1", "data"))
    (tmp_path / "snapshot" / "data").symlink_to("../blobs/2")
    assert planish.compile(tmp_path / "snapshot" / "model.onnx", tune="off")([1, 1]).tolist() == [2, 3]
