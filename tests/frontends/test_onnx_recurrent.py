import numpy as np
import pytest
from frontends.harness import check, outputs_of, parse
from onnx import numpy_helper

import planish

GATES, HIDDEN, WIDTH = {"RNN": 1, "GRU": 3, "LSTM": 4}, 5, 3


def cell(kind, direction, settings="", lengths=False, layout=0):
    ways, rows, rng = 1 + (direction == "bidirectional"), GATES[kind] * HIDDEN, np.random.default_rng(1)
    state = f"float[batch, {ways}, {HIDDEN}]" if layout else f"float[{ways}, batch, {HIDDEN}]"
    inputs = f"float[{'batch, steps' if layout else 'steps, batch'}, {WIDTH}] x, {state} h"
    results, rest = ("y, last, memory", ", h, p") if kind == "LSTM" else ("y, last", "")
    settings = f'hidden_size={HIDDEN}, direction="{direction}", layout={layout}{", " * bool(settings)}{settings}'
    given = "lengths" if lengths else '""'
    body = f"{results} = {kind}<{settings}>(x, w, r, b, {given}, h{rest})"
    model = parse(inputs + ", int32[batch] lengths" * lengths, body, results)
    shapes = {"w": (rows, WIDTH), "r": (rows, HIDDEN), "b": (2 * rows,), "p": (3 * HIDDEN,)}
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(rng.normal(0, 0.4, (ways, *shape))), name))
    return model


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("RNN", ""),
        ("RNN", 'clip=0.5, activations=["Relu", "Softsign"]'),
        ("GRU", "clip=0.7"),
        ("GRU", "linear_before_reset=1"),
        ("GRU", 'activations=["HardSigmoid", "Tanh", "Sigmoid", "Elu"], activation_alpha=[0.3, 0.8], '
                "activation_beta=[0.4]"),
        ("LSTM", "clip=0.6"),
        ("LSTM", "input_forget=1"),
        ("LSTM", 'activations=["Sigmoid", "ScaledTanh", "LeakyRelu", "Sigmoid", "Affine", "Softplus"], '
                 "activation_alpha=[1.5, 0.2, 0.3], activation_beta=[0.6, 0.1]"),
    ],
)  # fmt: skip
def test_both_directions_with_lengths(kind, settings):
    model = cell(kind, "bidirectional", settings, lengths=True)
    check(model, ((4, 3, WIDTH), (2, 3, HIDDEN), [4, 0, 2]), ((1, 1, WIDTH), (2, 1, HIDDEN), [1]))


@pytest.mark.parametrize("kind", GATES)
def test_batch_first_is_a_transposition(kind):
    rng = np.random.default_rng(0)
    x, h = rng.normal(size=(4, 3, WIDTH)), rng.normal(size=(1, 3, HIDDEN))
    check(cell(kind, "reverse"), (x, h))
    turned = outputs_of(cell(kind, "reverse", layout=1), x.swapaxes(0, 1), h.swapaxes(0, 1))
    for got, want in zip(turned, outputs_of(cell(kind, "reverse"), x, h), strict=True):
        np.testing.assert_allclose(got, np.moveaxis(want, -2, 0), atol=1e-6, strict=True)


def test_no_steps_leave_the_state_as_it_was():
    y, last = outputs_of(cell("GRU", "forward"), (0, 2, WIDTH), np.ones((1, 2, HIDDEN)))
    assert y.shape == (0, 1, 2, HIDDEN) and (last == 1).all()


def test_a_length_beyond_the_input_is_refused():
    with pytest.raises(planish.InputError, match="holds 1 to 5, but there are 4 steps"):
        outputs_of(cell("RNN", "forward", lengths=True), (4, 2, WIDTH), (1, 2, HIDDEN), [1, 5])
