"""What each layer would gain in each mode, conversions included."""

from collections.abc import Mapping, Sequence

from planish.codegen import Build
from planish.errors import ModelError
from planish.ir import dims, records
from planish.ir.dims import Dim, Polynomial
from planish.ir.graph import Graph, Node, Op
from planish.ir.types import TensorType
from planish.lowering.layouts import channels_last
from planish.ops import Conv
from planish.ops.build import GraphBuilder, move_axis, transpose
from planish.ops.folding import constant
from planish.passes.quantization.layers import HALF_OF, Mode, Quantizer, weights_of
from planish.passes.quantization.rows import takes_rows
from planish.tuning.probing import Probe
from planish.tuning.tuner import Tuner

# A coarser mode must take at most this share of the time of every finer one. Less of a gain is not worth its error.
_WORTHWHILE = 0.95

# The rule counts in float32 multiply-adds.
_BYTES: dict[Mode, int] = {"f16": 2, "bf16": 2, "int16": 2, "int8": 1}
_PER_WEIGHT_BYTE, _PER_STEP = 4, 10_000
# What converting an input costs for each element, and in steps: to halves, by rows, and by pictures.
_TO_HALVES, _BY_ROWS, _BY_PICTURES = (4, 1), (12, 1), (32, 5)


class Speeds:
    """`gains` has the modes that are worth having, from fine to coarse, with the work that each saves.

    A rule says how much work a layer is and which modes have a chance. Timings, where there are any, overrule it.
    """

    def __init__(self, build: Build, lowering: Quantizer, modes: Mapping[Node, Sequence[Mode]]) -> None:
        probe, products = Probe(build), build.device.backend.products
        if build.device.runs_here:
            probe.learn(modes)
        self._quantizer, self._sizes, self._halves = lowering, probe.sizes, products.halves
        self._rates = dict.fromkeys(HALF_OF, products.half_rate)
        self._rates |= {"int16": products.short_rate, "int8": products.byte_rate}
        self._backend, self._usual_sizes = build.device.backend, build.usual_sizes
        costs = {node: self._by_rule(node, None) for node in modes}
        self.work = sum(costs.values())
        shares: dict[Node, dict[Mode, float]] = {}
        for node, own in modes.items():
            # Where bfloat16 is only a way to store weights, float16 is as quick and more exact.
            offered = [mode for mode in own if mode != "bf16" or HALF_OF[mode] in self._halves]
            guesses = {mode: self._by_rule(node, mode) / costs[node] for mode in offered}
            shares[node] = {mode: share for mode, share in guesses.items() if share <= _WORTHWHILE}
        if build.times_kernels and (tuner := Tuner.of(build)):
            self._time(tuner, shares)
        self.gains: dict[Node, dict[Mode, float]] = {}
        for node, own_shares in shares.items():
            best = 1.0
            for mode, share in own_shares.items():
                if share <= best * _WORTHWHILE:
                    best, self.gains.setdefault(node, {})[mode] = share, (1 - share) * costs[node]

    def _usual(self, dim: Dim) -> int:
        return dims.evaluate(dim, self._sizes)

    def _by_rule(self, node: Node, mode: Mode | None) -> float:
        weights = weights_of(node)
        products, weight_count = self._usual(node.operations) / 2, 0 if weights is None else weights.size
        if mode is None:
            if isinstance(node.op, Conv):
                products /= next(self._backend.candidates(node, self._usual_sizes)).speed
            return products + _PER_WEIGHT_BYTE * weight_count * node.inputs[1].dtype.itemsize + _PER_STEP
        cost = _PER_WEIGHT_BYTE * weight_count * _BYTES[mode] + _PER_STEP
        if mode in HALF_OF and HALF_OF[mode] not in self._halves:
            return products + cost
        per_element, steps = _TO_HALVES if mode in HALF_OF else _BY_ROWS if takes_rows(node) else _BY_PICTURES
        conversions = per_element * self._usual(node.inputs[0].type.size) + steps * _PER_STEP
        return products / self._rates[mode] + cost + conversions

    def _time(self, tuner: Tuner, shares: dict[Node, dict[Mode, float]]) -> None:
        """Layers of one shape are timed once."""
        alike: dict[tuple[Op, tuple[TensorType, ...], tuple[Mode, ...]], list[Node]] = {}
        for node, own in shares.items():
            if own and weights_of(node) is not None:
                problem = node.op, tuple(x.type for x in node.inputs), tuple(own)
                alike.setdefault(records.replace(problem, Polynomial, self._usual), []).append(node)
        for (op, (x, _), modes), nodes in alike.items():
            try:
                rivals = [self._alone(nodes[0], op, x, mode) for mode in (None, *modes)]
            except ModelError:  # the sizes are medians or guesses, which need not suit the weights
                continue
            seconds = tuner.race(rivals)
            for node in nodes:
                shares[node] = {mode: own / seconds[0] for mode, own in zip(modes, seconds[1:]) if seconds[0]}

    def _alone(self, node: Node, op: Op, rows: TensorType, mode: Mode | None) -> Graph:
        """Pictures come and go with their channels last, as they do between layers."""
        weights = weights_of(node)
        order = channels_last(rows.rank) if isinstance(op, Conv) else tuple(range(rows.rank))
        with GraphBuilder() as graph:
            x = graph.add_input("x", rows.with_shape(*(rows.shape[axis] for axis in order)))
            inputs = move_axis(x, -1, 1) if isinstance(op, Conv) else x, constant(weights)
            y = op(*inputs) if mode is None else self._quantizer.layer(node, mode, op, inputs)
            graph.add_output("y", transpose(y, order) if isinstance(op, Conv) else y)
        return graph
