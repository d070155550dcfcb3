"""Every case is a small model in ONNX's text form, and goes through `run`."""

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator

import planish
from planish.frontends.onnx import import_onnx
from planish.ir.verify import verify

INT64_MAX, INT64_MIN = 2**63 - 1, -(2**63)


def parse(inputs, body, outputs="y", opset=21, constants="", functions=""):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>
        case ({inputs}) => ({outputs}) {f"<{constants}>" if constants else ""} {{ {body} }}
        {functions}""")


def run(model, *feeds):
    """Build once, and give the list of outputs for each feed."""
    verify(import_onnx(model))
    engine = planish.compile(model)
    return [list(engine.run(feed).values()) for feed in feeds]


def feed_for(model, *inputs):
    """A tuple is the shape of a random array. Anything else is the data itself."""
    rng, feed = np.random.default_rng(0), {}
    constants = {tensor.name for tensor in model.graph.initializer}
    for value, given in zip([v for v in model.graph.input if v.name not in constants], inputs, strict=True):
        feed[value.name] = _input_of(value.type, given, rng)
    return feed


def _input_of(type, given, rng):
    if type.HasField("optional_type"):
        return None if given is None else _input_of(type.optional_type.elem_type, given, rng)
    if type.HasField("sequence_type"):
        return [_input_of(type.sequence_type.elem_type, piece, rng) for piece in given]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(type.tensor_type.elem_type)
    if isinstance(given, tuple):
        given = rng.integers(-4, 5, given) if dtype.kind in "iub" else rng.normal(size=given)
    return np.asarray(given).astype(dtype)


def outputs_of(model, *inputs):
    return run(model, feed_for(model, *inputs))[0]


def check(model, *runs, oracle="onnxruntime"):
    """Each run lists the inputs, as `feed_for` takes them. The other oracle is onnx's "reference"."""
    if oracle == "onnxruntime":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    else:
        session = ReferenceEvaluator(model)
    feeds = [feed_for(model, *inputs) for inputs in runs]
    for inputs, feed, results in zip(runs, feeds, run(model, *feeds), strict=True):
        assert_same(results, session.run(None, feed), str(inputs))


def assert_same(got, want, message=""):
    if want is None:
        assert got is None, message
    elif isinstance(want, list):
        assert isinstance(got, list), message
        for pair in zip(got, want, strict=True):
            assert_same(*pair, message)
    elif want.dtype.kind == "f":
        tolerance = 4e-3 if want.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True, err_msg=message)
    else:
        np.testing.assert_array_equal(got, want, strict=True, err_msg=message)
