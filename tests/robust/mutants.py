"""Damaged models and engine files, each tried in a process of its own under limits of time and memory.

    python tests/robust/mutants.py KIND FIRST COUNT

prints a line for each seed that ends in anything but an answer or a PlanishError. The kinds are `models`, `engines`
and `operators`, which mutates the models of ONNX's own operator tests.
"""

import os
import random
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import planish

SECONDS, RUN_SECONDS, BYTES, RESIDENT_BYTES = 20, 0.3, 2 << 30, 1 << 30
ABSURD = [0, 1, -1, 2, 3, -2, 7, 64, 1000, 10**5, 2**31 - 1, -(2**31), 2**31, 2**40, 2**62, 2**63 - 1, -(2**63)]
STORED = Path(__file__).parents[1] / "runtime" / "stored" / "format1"

MODELS = [
    """pictures (float[n, 2, h, 5] x) => (y, order)
    <float[2, 2, 1, 2] kernel = {1, -2, 3, 0.5, -1, 2, 0.25, 4}, float[4] scales = {1, 1, 1.5, 2}, int64[1] k = {2},
     int64[8] pads = {0, 0, 1, 0, 0, 0, 1, 1}> {
        padded = Pad<mode = "reflect">(x, pads)
        features = Conv<pads = [0, 1, 0, 0], strides = [1, 1], dilations = [1, 2], group = 1>(padded, kernel)
        large = Resize<mode = "nearest">(features, "", scales)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(large)
        y, order = TopK<axis = 3>(pooled, k)
    }""",
    """views (float[n, 4] x, int64[2] ids) => (y, z)
    <int64[3] shape = {-1, 2, 2}, int64[3] times = {1, 2, 1}, int64[1] one = {1}, int64[1] three = {3},
     float[2, 3] weights = {1, 2, 3, 4, 5, 6}> {
        folded = Reshape(x, shape)
        tiled = Tile(folded, times)
        part = Slice(tiled, one, three, one, one)
        a, b = Split<axis = 1, num_outputs = 2>(part)
        product = MatMul(a, weights)
        y = Softmax<axis = 2>(product)
        picked = Gather<axis = 1>(x, ids)
        z = Transpose<perm = [1, 0]>(picked)
    }""",
    """control (float[n] x, bool flag) => (rows, chosen) <float one = {1}, int64 count = {3}> {
        last, rows = Loop(count, flag, x) <body = body (int64 i, bool go, float[n] a) => (go, b, a) {
            b = own.Step<by = 2.0>(a)
        }>
        chosen = If(flag) <
            then_branch = twice () => (y) { y = Concat<axis = 0>(last, x) },
            else_branch = once () => (z) { z = Neg(x) }>
    }
    <domain: "own", opset_import: ["" : 21]>
    Step <by> (a) => (b) { by = Constant<value_float: float = @by>()  b = Add(a, by) }""",
]


def own_models():
    header = '<ir_version: 10, opset_import: ["" : 21, "own" : 1]>'
    feeds = [[np.ones((1, 2, 4, 5), np.float32)], [np.ones((3, 4), np.float32), [0, 3]], [np.ones(3, np.float32), True]]
    return [(onnx.parser.parse_model(header + text), feed) for text, feed in zip(MODELS, feeds)]


def operator_models():
    """With their small integer inputs as constants, which is where sizes come from in real models."""
    from onnx.backend.test.loader import load_model_tests

    for case in load_model_tests(kind="node"):
        model, given = case.model, case.data_sets[0][0]
        if len(model.graph.node) > 3 or not all(isinstance(x, np.ndarray | np.generic) for x in given):
            continue
        yield model, given
        fixed = [x.dtype.kind in "if" and x.size <= 8 and number > 0 for number, x in enumerate(given)]
        if any(fixed):
            model = onnx.ModelProto.FromString(model.SerializeToString())
            for value, x, is_fixed in zip(model.graph.input, given, fixed):
                model.graph.initializer.extend([numpy_helper.from_array(np.asarray(x), value.name)] * is_fixed)
            yield model, [x for x, is_fixed in zip(given, fixed) if not is_fixed]


def mutated_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 8] = rng.choice(ABSURD).to_bytes(8, "little", signed=True)
        case 2:  # a zip's directory is at its end
            data[-1 - rng.randrange(min(len(data), 800))] ^= 1 << rng.randrange(8)
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def fields_in(message):
    for field, value in message.ListFields():
        if field.name not in ("doc_string", "producer_name", "ir_version", "value_info"):
            yield message, field
            for part in () if not field.message_type else value if field.is_repeated else [value]:
                yield from fields_in(part)


def mutated_model(model, rng):
    """A field is dropped, doubled, or given an absurd number or another field's text, which also makes cycles."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(rng.choice([1, 1, 2, 3])):
        fields = list(fields_in(model))
        weights = [6 if field.name in ("i", "ints", "f", "raw_data", "int64_data") else 1 for _, field in fields]
        if not fields:
            break
        ((message, field),) = rng.choices(fields, weights)
        old = getattr(message, field.name)
        with suppress(ValueError, TypeError, IndexError, KeyError):  # what protobuf itself refuses
            if field.name == "raw_data":
                array = numpy_helper.to_array(message).copy()
                array.flat[rng.randrange(array.size)] = np.array(rng.choice(ABSURD)).astype(array.dtype)
                message.raw_data = array.tobytes()
            elif field.is_repeated and (field.message_type or rng.random() < 0.2):
                old.append(rng.choice(old)) if rng.random() < 0.5 else old.pop(rng.randrange(len(old)))
            elif field.message_type or rng.random() < 0.05:
                message.ClearField(field.name)
            elif field.is_repeated:
                old[rng.randrange(len(old))] = _other_value(field, fields, rng)
            else:
                setattr(message, field.name, _other_value(field, fields, rng))
    return model.SerializeToString()


def _other_value(field, fields, rng):
    if field.name == "op_type":
        return rng.choice(sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
    if field.name in ("elem_type", "data_type", "version", "type"):
        return rng.randrange(28)
    if field.type == field.TYPE_STRING:
        texts = [(getattr(m, f.name), f.is_repeated) for m, f in fields if f.type == f.TYPE_STRING]
        return rng.choice(["", *(text for held, is_repeated in texts for text in (held if is_repeated else [held]))])
    if field.type == field.TYPE_BYTES:
        return rng.choice([b"", b"\xff{0}", b"SAME_UPPER", b"linear"])
    return rng.choice(ABSURD + [np.nan, np.inf, 1e-30, 0.5] * (field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE)))


def try_model(corpus, rng):
    model, given = rng.choice(corpus)
    data = mutated_bytes(model.SerializeToString(), rng) if rng.random() < 0.2 else mutated_model(model, rng)
    try:
        engine = planish.compile(data, tune="off", threads=1)
    finally:
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < RESIDENT_BYTES, "it took too much memory"
    # A valid model may well ask for endless work, so a run may be cut off, but must not crash.
    signal.setitimer(signal.ITIMER_VIRTUAL, RUN_SECONDS)
    engine(*given)


def own_engines():
    """Of this release, whose code is run, and of an earlier one, whose graph is."""
    engines = [(planish.compile(model, tune="off", threads=1), feed) for model, feed in own_models()[1:]]
    with tempfile.TemporaryDirectory() as folder:
        for engine, feed in engines:
            engine.save(f"{folder}/engine")
            yield Path(f"{folder}/engine").read_bytes(), feed
    for path in STORED.glob("state.engine"):
        yield path.read_bytes(), list(np.load(path.with_suffix(".feed.npz")).values())


def results_of(data, feed):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        return planish.load(file.name, threads=1)(*feed)


def try_engine(corpus, rng):
    data, feed, want = rng.choice(corpus)
    np.testing.assert_equal(results_of(mutated_bytes(data, rng), feed), want)


def outcome_of(attempt):
    """Empty if all went well."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + BYTES,) * 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
            with suppress(planish.PlanishError):
                attempt()
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            os.write(writer, f"{Path(place.filename).name}:{place.lineno} {error!r:.300}".encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        complaint = pipe.read()
    status = -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return complaint if status in (0, signal.SIGVTALRM) else signal.strsignal(status)


def main(kind, first, count):
    warnings.simplefilter("ignore")
    planish.compile(own_models()[0][0], tune="off", threads=1)  # so that each process finds everything imported
    if kind == "engines":
        attempt, corpus = try_engine, [(data, feed, results_of(data, feed)) for data, feed in own_engines()]
    else:
        attempt, corpus = try_model, own_models() if kind == "models" else list(operator_models())
    for seed in range(first, first + count):
        if outcome := outcome_of(lambda seed=seed: attempt(corpus, random.Random(seed))):
            print(f"{kind} {seed}: {outcome}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
