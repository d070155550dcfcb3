"""Values that have no meaning are refused, as onnxruntime refuses them. The reference shows it without a build."""

import onnx
import pytest
from frontends.harness import feed_for, outputs_of, parse

from planish import InputError, ModelError
from planish.frontends.onnx import import_onnx
from planish.ops.interpreter import interpret

INPUTS = "float[1, 2, 4] x, float[5, 2] t, float[5, 4] e, float[4] g, int64[1, 2] two, int64[1] one, int32[1, 2] ids"


@pytest.mark.parametrize(
    "node",
    [
        "RotaryEmbedding <num_heads = 1> (x, t, t, two)",
        "com.microsoft.RotaryEmbedding(x, two, t, t)",
        "com.microsoft.RotaryEmbedding(x, one, t, t)",
        'com.microsoft.EmbedLayerNormalization(ids, "", e, e, "", g, g)',
        """com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1, do_rotary = 1>
            (x, x, x, "", "", last, total, t, t, two)""",
        'Attention <q_num_heads = 1, kv_num_heads = 1> (x, x, x, "", "", "", one)',
        "TensorScatter(x, x, one)",
        "ReverseSequence <batch_axis = 0, time_axis = 1> (x, one)",
        "MaxUnpool <kernel_shape = [2]> (x, places)",
        "ai.onnx.ml.ArrayFeatureExtractor(x, one)",
    ],
)
def test_a_negative_position_does_not_count_from_the_end(node):
    model = parse(
        f"{INPUTS}, int64[1, 2, 4] places", f"y = {node}", opset=24, constants="int32[1] last = {1}, int32 total = {2}"
    )
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in ("com.microsoft", "ai.onnx.ml"))
    graph = import_onnx(model)

    def run(at):
        indices = [[at, 1]], [at], [[at, 1]], [[[at] * 4] * 2]
        return interpret(graph, feed_for(model, (1, 2, 4), (5, 2), (5, 4), (4,), *indices))

    run(0)
    with pytest.raises(InputError, match=r"index -1 is outside|must not be negative|between 0 and"):
        run(-1)


@pytest.mark.parametrize("operator", ["Div", "Mod", "Mod <fmod = 1>"])
def test_an_integer_is_not_divided_by_zero(operator):
    with pytest.raises(InputError, match="values of input 'b': an integer is divided by 0"):
        outputs_of(parse("int32[n] a, int32[n] b", f"y = {operator} (a, b)"), [7, 8], [2, 0])
    with pytest.raises(ModelError, match="divided by 0"):
        import_onnx(parse("uint8[2] a", f"y = {operator} (a, b)", constants="uint8[2] b = {1, 0}"))


def test_a_divisor_that_is_a_constant_or_a_size_costs_no_step():
    body = "s = Shape(a) p = Div(a, s) y = Mod(p, b)"
    graph = import_onnx(parse("int64[n] a", body, constants="int64 b = {3}"))
    assert not any(node.op.binds for node in graph.nodes)
