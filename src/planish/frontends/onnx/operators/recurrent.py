"""RNN, GRU and LSTM: one product for the inputs of all time steps, and then a loop with the recurrent one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from planish.frontends.onnx.operators import activations as functions
from planish.frontends.onnx.operators.common import MICROSOFT, shaped
from planish.frontends.onnx.operators.quantization import dynamic_quantize_linear, mat_mul_integer
from planish.frontends.onnx.registry import attributes_of, onnx_op
from planish.frontends.shared.basics import clip as clipped
from planish.frontends.shared.basics import expect_choice, expect_floats, pick, widen
from planish.frontends.shared.recurrence import Direction, sweep
from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Value
from planish.ir.types import F32, I8, I64, INTEGERS, U8
from planish.ops.build import (
    apply,
    cast,
    concat,
    dims_of,
    full,
    gather,
    iota,
    matmul,
    move_axis,
    reduce,
    reshape,
    sliced,
    transpose,
    where,
)
from planish.ops.checks import expect, expect_dtype, require, require_broadcastable

Activation: TypeAlias = Callable[[Value], Value]
# The scales and the zero points of quantised weights: for each direction one, or one for each column.
Coding: TypeAlias = tuple[Value, Value]

# Each with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (functions.relu, ()),
    "tanh": (lambda x: apply("tanh", x), ()),
    "sigmoid": (lambda x: apply("sigmoid", x), ()),
    "softsign": (functions.softsign, ()),
    "softplus": (functions.softplus, ()),
    "leakyrelu": (functions.leaky_relu, (0.01,)),
    "thresholdedrelu": (functions.thresholded_relu, (1.0,)),
    "elu": (functions.elu, (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: apply("tanh", x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
}
_LSTM_ACTIVATIONS = ("sigmoid", "tanh", "tanh")


@dataclass(frozen=True)
class _Cell:
    """One direction's weights and functions. The gates lie side by side on the last axis."""

    direction: int
    hidden: Dim
    recurrence: Value  # [hidden, gates * hidden]
    input_bias: Value | None
    recurrent_bias: Value | None
    activations: Sequence[Activation]
    clip: float | None
    coding: Coding | None  # of the recurrence

    def gates(self, x: Value, first: int, count: int = 1) -> Value:
        return sliced(x, -1, first * self.hidden, count * self.hidden)

    def activate(self, which: int, x: Value) -> Value:
        return self.activations[which](x if self.clip is None else clipped(x, -self.clip, self.clip))

    @property
    def bias(self) -> Value | None:
        return None if self.input_bias is None or self.recurrent_bias is None else self.input_bias + self.recurrent_bias


# Gives the bias of the inputs' product, and the function from one step of that product and the state to the next state.
Design: TypeAlias = Callable[[_Cell], tuple[Value | None, Callable[..., list[Value]]]]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Look up the named functions. Alphas and betas are handed out in order to those that take one."""
    supplies = {"alpha": iter(alphas), "beta": iter(betas)}

    def bound(name: str) -> Activation:
        expect_choice("an activation", name.lower(), _ACTIVATIONS)
        function, defaults = _ACTIVATIONS[name.lower()]
        arguments = {key: next(supply, default) for (key, supply), default in zip(supplies.items(), defaults)}
        return lambda x: function(x, **arguments)

    return list(map(bound, names))


def _product(x: Value, weights: Value, coding: Coding | None, direction: int) -> Value:
    """Multiply by one direction's weights. If they are quantised, all of x is quantised for them."""
    if coding is None:
        return matmul(x, weights)
    weight_scale, weight_zero = (pick(parameter, 0, direction) for parameter in coding)
    codes, scale, zero = dynamic_quantize_linear(x)
    sums = mat_mul_integer(codes, weights, zero, weight_zero)
    require_broadcastable(weight_scale.shape, sums.shape[-1:])
    return cast(sums, F32) * (scale * weight_scale)


def _recur(
    design: Design,
    gates: int,
    usual_activations: Sequence[str],
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    codings: tuple[Coding, Coding] | tuple[None, None] = (None, None),
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Value, ...]:
    x, w, r, b, lengths = operands
    expect_floats(x)
    floats = (x, b, *initial) if codings[0] else (x, w, r, b, *initial)
    dtype = expect_dtype((x.dtype,), *(value.type for value in floats if value is not None))
    expect_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    expect(x.rank == r.rank == 3, f"X and R must have 3 axes, but are {x.type} and {r.type}")
    expect(layout in (0, 1) and (clip is None or clip > 0), "layout must be 0 or 1, and clip must be positive")
    backwards = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
    ways, each = len(backwards), len(usual_activations)
    names = activations or [*usual_activations] * ways
    expect(len(names) in (each * ways, each * 2), f"there are {len(names)} activations, not {each * ways}")
    chosen = _activations(names, activation_alpha, activation_beta)

    x = widen(move_axis(x, layout, 0))
    (steps, batch, width), hidden = x.shape, r.shape[2] if hidden_size is None else hidden_size
    w, r = shaped("W", w, ways, gates * hidden, width), shaped("R", r, ways, gates * hidden, hidden)
    b = None if b is None else widen(shaped("B", b, ways, 2 * gates * hidden))
    state_shape = (batch, ways, hidden) if layout else (ways, batch, hidden)
    zeros = full(state_shape, 0, x.dtype)
    starts = [zeros if given is None else widen(shaped("an initial state", given, *state_shape)) for given in initial]
    lengths = None if lengths is None else _checked_lengths(lengths, batch, steps)

    if codings[0] and lengths is not None:  # the steps that no row reaches stay out of the input's range
        x = where(iota(steps, 2) < reduce("max", lengths, [0]), x, 0)

    directions = []
    for way, reverse in enumerate(backwards):
        biases = [None if b is None else sliced(pick(b, 0, way), 0, i * gates * hidden, gates * hidden) for i in (0, 1)]
        inward, recurrence = (widen(transpose(pick(weights, 0, way), (1, 0))) for weights in (w, r))
        bias, step = design(
            _Cell(way, hidden, recurrence, biases[0], biases[1], chosen[way * each :], clip, codings[1])
        )
        fed = _product(x, inward, codings[0], way)
        fed = fed if bias is None else fed + bias
        directions.append(Direction(step, fed, [pick(start, layout, way) for start in starts], reverse))
    # Quantised rows meet in every step, so their directions would gain nothing from sharing a loop.
    results = [_sweep_together(each, lengths) for each in directions] if codings[0] else sweep(directions, lengths)
    y, *last = (concat([reshape(z, (*z.shape[:-2], 1, batch, hidden)) for z in both], -3) for both in zip(*results))
    return tuple(cast(move_axis(z, -2, 0) if layout else z, dtype) for z in (y, *last))


def _checked_lengths(lengths: Value, batch: Dim, steps: Dim) -> Value:
    """Check the rows' lengths, and give them as a column."""
    expect(lengths.dtype in INTEGERS, f"sequence_lens must hold integers, but is {lengths.type}")
    lengths = cast(shaped("sequence_lens", lengths, batch), I64)
    least, most = (dims_of(reduce(combiner, lengths, [0]))[0] for combiner in ("min", "max"))
    require(dims.both(least, steps - most), "sequence_lens holds {} to {}, but there are {} steps", least, most, steps)
    return reshape(lengths, (batch, 1))


def _sweep_together(direction: Direction, lengths: Value | None) -> list[Value]:
    """`sweep` for rows that are quantised together, where it matters which hidden states meet.

    As in onnxruntime, all rows start at once, also backwards, and one that has ended counts as zeros a step later.
    """
    if lengths is None:
        return sweep([direction])[0]
    fed = direction.fed
    time, ends = iota(fed.shape[0], 1), transpose(lengths, (1, 0))

    def directed(x: Value) -> Value:
        mirrored = where(time < ends, ends - 1 - time, time)
        return gather(x, 0, mirrored, iota(fed.shape[1]), clamps=True) if direction.reverse else x

    ((y, *last),) = sweep([direction._replace(fed=directed(fed), reverse=False)], lengths, hides_ended=True)
    return [directed(y), *last]


@onnx_op("RNN", since=7)
@attributes_of(_recur)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    **attributes: Any,
) -> tuple[Value, ...]:
    def design(cell: _Cell) -> tuple[Value | None, Callable[..., list[Value]]]:
        return cell.bias, lambda fed, h: [cell.activate(0, matmul(h, cell.recurrence) + fed)]

    return _recur(design, 1, ["tanh"], (x, w, r, b, sequence_lens), [initial_h], **attributes)


@onnx_op("GRU", since=7)
@attributes_of(_recur)
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    """Convert a GRU, whose gates are update, reset and candidate."""

    def reset_after(cell: _Cell) -> tuple[Value | None, Callable[..., list[Value]]]:
        def step(fed: Value, h: Value) -> list[Value]:
            own = matmul(h, cell.recurrence)
            own = own if cell.recurrent_bias is None else own + cell.recurrent_bias
            update, reset = (cell.activate(0, cell.gates(fed, i) + cell.gates(own, i)) for i in (0, 1))
            candidate = cell.activate(1, cell.gates(fed, 2) + reset * cell.gates(own, 2))
            return [(1 - update) * candidate + update * h]

        return cell.input_bias, step

    def reset_before(cell: _Cell) -> tuple[Value | None, Callable[..., list[Value]]]:
        for_gates, for_candidate = cell.gates(cell.recurrence, 0, 2), cell.gates(cell.recurrence, 2)

        def step(fed: Value, h: Value) -> list[Value]:
            both = cell.activate(0, matmul(h, for_gates) + cell.gates(fed, 0, 2))
            update, reset = cell.gates(both, 0), cell.gates(both, 1)
            candidate = cell.activate(1, matmul(reset * h, for_candidate) + cell.gates(fed, 2))
            return [(1 - update) * candidate + update * h]

        return cell.bias, step

    design = reset_after if linear_before_reset else reset_before
    return _recur(design, 3, ["sigmoid", "tanh"], (x, w, r, b, sequence_lens), [initial_h], **attributes)


@onnx_op("LSTM", since=7)
@attributes_of(_recur)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    operands, initial = (x, w, r, b, sequence_lens), [initial_h, initial_c]
    return _recur(_lstm(p, w.shape[0], input_forget), 4, _LSTM_ACTIVATIONS, operands, initial, **attributes)


@onnx_op("DynamicQuantizeLSTM", domain=MICROSOFT)
@attributes_of(_recur)
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    p: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Value, ...]:
    """Convert an LSTM with transposed 8-bit weights. The input is quantised once, and the hidden state at each step."""
    expect_dtype((F32,), x.type, w_scale.type, r_scale.type)
    expect_dtype((I8, U8), w.type, r.type)
    operands, initial = (x, move_axis(w, 1, 2), move_axis(r, 1, 2), b, sequence_lens), [initial_h, initial_c]
    codings = (w_scale, w_zero_point), (r_scale, r_zero_point)
    return _recur(_lstm(p, w.shape[0], input_forget), 4, _LSTM_ACTIVATIONS, operands, initial, codings, **attributes)


def _lstm(p: Value | None, ways: Dim, input_forget: int) -> Design:
    """The gates are input, output, forget and candidate. The first three may peep at the cell."""

    def design(cell: _Cell) -> tuple[Value | None, Callable[..., list[Value]]]:
        peepholes = None if p is None else widen(pick(shaped("P", p, ways, 3 * cell.hidden), 0, cell.direction))

        def step(fed: Value, h: Value, memory: Value) -> list[Value]:
            sums = _product(h, cell.recurrence, cell.coding, cell.direction) + fed

            def gate(index: int, seen: Value) -> Value:
                own = cell.gates(sums, index)
                return cell.activate(0, own if peepholes is None else own + cell.gates(peepholes, index) * seen)

            admitted = gate(0, memory)
            kept = 1 - admitted if input_forget else gate(2, memory)
            memory = kept * memory + admitted * cell.activate(1, cell.gates(sums, 3))
            # The memory is not clipped on its way out, as in onnxruntime.
            return [gate(1, memory) * cell.activations[2](memory), memory]

        return cell.bias, step

    return design
