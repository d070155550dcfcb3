"""Small transformers with random weights, as each of PyTorch's exporters writes them."""

from itertools import product

import numpy as np
import pytest
from engines import HOST, assert_close, build
from passes.padding.harness import UNEVEN, products_with_weights

from planish.frontends.onnx import import_onnx
from planish.ir.verify import verify
from planish.ops import Attention, PackedAttention
from planish.passes import optimize
from planish.passes.padding import remove_padding, would_gain

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
ARCHITECTURES = {
    "Bert": {"max_position_embeddings": 16},
    "Roberta": {"max_position_embeddings": 16},
    "MPNet": {"max_position_embeddings": 16},
    "DebertaV2": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 4},
    "Llama": {"num_key_value_heads": 1, "use_cache": False},
}
SLOW = "DebertaV2", "dynamo"


class WithHeads(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        weights = mask.unsqueeze(-1).expand(states.size()).float()
        return states, (states * weights).sum(1) / weights.sum(1).clamp(min=1e-9), states[:, 0]


def export(module, path, dynamo):
    mask = torch.ones(3, 7, dtype=torch.int64)
    mask[1, 4:] = 0
    axes = {0: "batch", 1: "tokens"}
    sizes = {"dynamic_shapes" if dynamo else "dynamic_axes": {"ids": axes, "mask": axes}}
    names = {"input_names": ["ids", "mask"], "output_names": ["states", "pooled", "first"]}
    torch.onnx.export(module, (mask + 5, mask), path, dynamo=dynamo, optimize=False, verbose=False, **names, **sizes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name, exporter", [each for each in product(ARCHITECTURES, ["traced", "dynamo"]) if each != SLOW]
)
def test_every_layer_is_packed(name, exporter, tmp_path):
    dynamo = exporter == "dynamo"
    torch.manual_seed(0)
    layers = 1 if dynamo else 2  # dynamo takes seconds for each
    config = getattr(transformers, f"{name}Config")(
        **SIZES, **ARCHITECTURES[name], num_hidden_layers=layers, initializer_range=0.3
    )
    module = WithHeads(getattr(transformers, f"{name}Model")(config)).eval()
    export(module, tmp_path / "model.onnx", dynamo)

    graph = optimize(import_onnx(tmp_path / "model.onnx"))
    assert would_gain(graph) == "mask"
    result = remove_padding(graph, "mask")
    assert result.ignores_padding
    verify(result.graph)
    assert (result.notes, result.token_inputs, list(result.token_outputs)) == ([], ["ids", "mask"], ["states"])
    packed, padded = products_with_weights(result.graph)
    assert packed >= products_with_weights(graph)[1] and not padded
    kinds = [type(node.op) for node in result.graph.nodes]
    assert (kinds.count(PackedAttention), kinds.count(Attention)) == (layers, 0)

    padded, packed = (build(each, HOST, threads=2) for each in (graph, optimize(result.graph)))
    for mask in map(np.array, [UNEVEN, [[1]], [[1] * 11]]):
        feed = {"ids": np.random.default_rng(0).integers(3, 50, mask.shape), "mask": mask}
        got = packed.run(feed)
        with torch.no_grad():
            states, pooled, _ = module(*map(torch.from_numpy, feed.values()))
        assert_close(got["states"], states.numpy() * mask[..., None].astype(np.float32), 1e-4)
        assert_close(got["pooled"], pooled.numpy(), 1e-4)
        # Where a query sees no key at all, PyTorch and its own export differ.
        assert_close(got["first"], padded.run(feed)["first"], 1e-4)
