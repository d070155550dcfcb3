"""Reading large tensors where they lie gives what protobuf does."""

import numpy as np
import onnx
import pytest
from cache.harness import lookup, weights
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

import planish
from planish.frontends.onnx import wire
from planish.frontends.onnx.messages import external_tensors
from planish.frontends.onnx.reading import ModelFile

W = weights(0, 1100)
TENSOR, OTHER = numpy_helper.from_array(W, "w"), numpy_helper.from_array(-W, "w")


def field(number, *contents):
    joined = b"".join(each if isinstance(each, bytes) else each.SerializeToString() for each in contents)
    return wire._encoded(number << 3 | 2) + wire._encoded(len(joined)) + joined


def with_initializer(*pieces):
    return field(ModelProto.GRAPH_FIELD_NUMBER, field(GraphProto.INITIALIZER_FIELD_NUMBER, *pieces))


def with_attribute(*pieces):
    node = field(GraphProto.NODE_FIELD_NUMBER, field(NodeProto.ATTRIBUTE_FIELD_NUMBER, *pieces))
    return field(ModelProto.GRAPH_FIELD_NUMBER, node)


def in_all_places():
    sparse = helper.make_sparse_tensor(TENSOR, OTHER, [9])
    inner = helper.make_graph([], "inner", [], [], [TENSOR], sparse_initializer=[sparse])
    node = helper.make_node("op", [], [], one=TENSOR, several=[TENSOR, OTHER], body=inner)
    function = helper.make_function("test", "op", [], [], [node], [])
    return helper.make_model(helper.make_graph([node], "outer", [], [], [OTHER]), functions=[function])


def parsed(contents):
    try:
        return ModelProto.FromString(contents)
    except DecodeError:
        return None


def through_wire(contents):
    """The model with its tensors put back, and how many had been taken out."""
    model = parsed(wire.without_large_tensors(np.frombuffer(contents, np.uint8)))
    taken = [x for x in external_tensors(model) if wire.OWN_BYTES in str(x.external_data)] if model else []
    for tensor in taken:
        _, start, size = (entry.value for entry in tensor.external_data)
        tensor.raw_data = contents[int(start) : int(start) + int(size)]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model, len(taken)


RAW, UNKNOWN = TensorProto(raw_data=W.tobytes()), b"\xf8\x07\x01" + b"\xf9\x07" + bytes(8) + b"\xfd\x07" + bytes(4)
CASES = {
    "all places": (in_all_places().SerializeToString(), 13),
    "data first": (with_initializer(RAW, TensorProto(name="w", dims=W.shape, data_type=1)), 1),
    "two models in a row": (with_initializer(TENSOR) + with_initializer(OTHER), 0),
    "data twice": (with_initializer(OTHER, RAW), 0),
    "small data last": (with_initializer(TENSOR, TensorProto(raw_data=b"1234")), 0),
    "a tensor in pieces": (with_attribute(AttributeProto(t=TENSOR), AttributeProto(t=TensorProto(raw_data=b"1"))), 0),
    "unknown fields": (UNKNOWN + with_initializer(UNKNOWN, TENSOR, field(200, W.tobytes())) + field(200, RAW), 1),
    "a group": (b"\xfb\x07\x08\x01\xfc\x07" + with_initializer(TENSOR), 0),
    "a padded length": (with_initializer(TENSOR, b"\x42\x81\x80\x00v"), 1),
    "typed data": (with_initializer(helper.make_tensor("w", 1, W.shape, W.ravel())), 0),
    "strings": (with_initializer(RAW, TensorProto(data_type=TensorProto.STRING)), 0),
    "external": (with_initializer(TENSOR, TensorProto(data_location=TensorProto.EXTERNAL)), 0),
    "a long text": (ModelProto(doc_string="a" * 20_000).SerializeToString(), 0),
}


@pytest.mark.parametrize("case", CASES)
def test_unusual_files_mean_what_they_do_to_protobuf(case):
    contents, count = CASES[case]
    assert through_wire(contents) == (ModelProto.FromString(contents), count)


def test_a_cut_or_a_changed_byte_means_what_it_does_to_protobuf():
    whole = lookup(W).SerializeToString()
    start = whole.index(W.tobytes())
    for i in [*range(start + 2), *range(start + W.nbytes - 2, len(whole))]:
        for contents in whole[:i], *(whole[:i] + bytes([whole[i] ^ bit]) + whole[i + 1 :] for bit in (1, 4, 128)):
            assert through_wire(contents)[0] == parsed(contents), i


def test_a_tensor_that_once_was_external_is_read_from_its_own_bytes():
    (tensor,) = (model := lookup(W)).graph.initializer
    onnx.external_data_helper.set_external_data(tensor, "gone", 64, 8)
    tensor.data_location = TensorProto.DEFAULT
    file = ModelFile(model.SerializeToString())
    np.testing.assert_array_equal(file.array(file.model.graph.initializer[0]), W)


@pytest.mark.parametrize("change", [-4, 4])
def test_data_of_the_wrong_length_is_refused(change):
    (model := lookup(W)).graph.initializer[0].raw_data = bytes(W.nbytes + change)
    with pytest.raises(planish.ModelError, match="cannot read the tensor 'w'"):
        planish.compile(model.SerializeToString())
