import numpy as np
import onnx
import pytest
from cli.harness import fail, planish, succeed
from tiny_encoder import LEAKING, PACKABLE, encoder

from planish.serialization.engine_file import EngineFile
from planish.verify.made_inputs import make_feed


@pytest.fixture(autouse=True)
def text_model(folder):
    onnx.save(encoder(PACKABLE), "text.onnx")
    np.savez("text.npz", ids=[[3, 1, 4], [9, 7, 7]], mask=[[1, 1, 1], [1, 0, 0]])


def test_only_a_model_that_would_gain_gets_the_hint():
    assert "Hint: --ragged mask would" in succeed("build", "text.onnx", "-o", "engine")
    assert "Hint" not in succeed("build", "text.onnx", "-o", "engine", "--ragged", "mask")
    assert "Hint" not in succeed("build", "model.onnx", "-o", "engine")


def test_a_mask_is_known_by_its_use_also_where_only_one_token_is_wanted():
    model = onnx.parser.parse_model(onnx.printer.to_text(encoder(PACKABLE)).replace("mask", "keep"))
    del model.graph.output[0]
    onnx.save(model, "text.onnx")
    assert "Hint: --ragged keep would" in succeed("build", "text.onnx", "-o", "engine", "--tune", "off")
    feed = make_feed(EngineFile.open("engine").graph().graph, {}, {"ids": (2, 4)}, {})
    assert feed["keep"].tolist() == [[1, 1, 1, 1], [1, 0, 0, 0]] and feed["ids"].max() > 1


def test_outputs_are_zero_at_padding():
    succeed("run", "text.onnx", "--ragged", "mask", "-i", "text.npz", "-o", "out.npz")
    assert np.load("out.npz")["hidden"].any(axis=2).tolist() == [[True, True, True], [True, False, False]]


@pytest.mark.parametrize("inputs", [["-i", "text.npz"], []])
def test_a_rival_is_compared_on_real_tokens(inputs):
    """A disagreement would be a warning."""
    assert "e-0" in succeed(
        "bench", "text.onnx", "--ragged", "mask", "--against", "onnxruntime", "--rounds", 1, *inputs
    )


def test_the_build_says_what_went_wrong():
    assert "'masks' is not one of the model's inputs" in fail("build", "text.onnx", "-o", "engine", "--ragged", "masks")
    onnx.save(encoder(LEAKING), "text.onnx")
    status, _, err = planish("build", "text.onnx", "-o", "engine", "--ragged", "mask")
    assert status == 0
    assert err.startswith("warning: Node 'leak'") and "stays padded" in err
