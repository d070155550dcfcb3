import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from torch_frontend.eager import assert_same, built

import planish


@torch.no_grad()
def test_an_encoder_is_recognised_and_takes_nested_tokens():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    rows = [torch.randint(50, (length,)) for length in (3, 7)]
    sample = {"input_ids": rows[0][None], "attention_mask": torch.ones(1, 3, dtype=torch.long)}
    engine = built(model, sample, shapes=dict.fromkeys(sample, ("batch", "tokens")), ragged="attention_mask")
    steps = Counter(step.name for step in engine.steps)
    assert (steps["attention"], steps["normalize"], steps["matmul"]) == (1, 3, 5)
    assert_same(engine(**sample), model(**sample))
    nested = engine(torch.nested.nested_tensor(rows, layout=torch.jagged)).last_hidden_state
    assert_same(list(nested.unbind()), [model(row[None]).last_hidden_state[0] for row in rows])
    with pytest.raises(planish.InputError, match="index -1, from input 'input_ids'"):
        engine(torch.nested.nested_tensor([rows[0], torch.tensor([4, -1])], layout=torch.jagged))


def test_the_list_of_converters_is_current():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_table.py"))
    assert tool["TORCH_MARK"] + tool["torch_list"]() in tool["PAGE"].read_text(), "run python tools/operator_table.py"
