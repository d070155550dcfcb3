"""The fastest mix whose error stays within a target. Estimates propose mixes, and only measurements accept one."""

import math
from collections import Counter
from collections.abc import Sequence

from planish.ir.graph import Graph, Node, Value
from planish.ops import Attention, PackedAttention, Softmax
from planish.passes.quantization.layers import Mix, Mode
from planish.precision.speeds import Speeds
from planish.precision.trials import PrecisionProbe

# The relative error that each mode typically leaves in a layer's result. Only the ratios matter.
_NOISE: dict[Mode, float] = {"f16": 2e-4, "int16": 4e-4, "bf16": 2e-3, "int8": 1.2e-2}

_MOST_SAMPLES = 4
_MOST_PROPOSALS = 5
# The multiply-adds that may go into telling the layers apart, and the runs that do so whatever they cost.
_WORK_FOR_SHARES, _FEWEST_RUNS = 1e12, 8


def error_shares(probe: PrecisionProbe, mix: Mix, samples: Sequence[int], runs: int) -> dict[Node, float]:
    """The squared error that each layer causes alone. Where runs are scarce, neighbours share one, and its result."""
    layers, shares = list(mix), {}
    size = math.ceil(len(layers) / runs)
    for start in range(0, len(layers), size):
        group = layers[start : start + size]
        error = probe.error({node: mix[node] for node in group}, samples)
        shares.update(dict.fromkeys(group, error**2 / len(group)))
    return shares


def hazards_of(graph: Graph) -> dict[Node, float]:
    """How many times over each node's error counts.

    A few samples seldom hold the input on which a softmax is about to tip, and magnifies whatever error reaches it.
    In a deep encoder such inputs err several times as much as most, and nearly all of that comes from early layers.
    """
    hazards: dict[Node, float] = {}
    softmaxes: Counter[Value] = Counter()  # the most on any way from a value to an output

    def trace(graph: Graph, beyond: int) -> None:
        for node in reversed(graph.nodes):
            count = max([beyond, *(softmaxes[y] for y in node.outputs)])
            count += isinstance(node.op, Attention | PackedAttention | Softmax)
            hazards[node] = min(max((count + 2) / 4, 1), 4)
            for region in node.regions:
                trace(region, count)
            for x in node.inputs:
                softmaxes[x] = max(softmaxes[x], count)

    trace(graph, 0)
    return hazards


class Search:
    """Rounding errors are all but independent, so their squares add up, and the choice is a knapsack problem."""

    def __init__(self, graph: Graph, probe: PrecisionProbe, speeds: Speeds, samples: int) -> None:
        self.probe, self.gains, self.hazards = probe, speeds.gains, hazards_of(graph)
        self.samples = range(0, samples, math.ceil(samples / _MOST_SAMPLES))
        self.runs = max(int(_WORK_FOR_SHARES / speeds.work), _FEWEST_RUNS)
        self.coarsest: dict[Node, Mode] = {node: list(own)[-1] for node, own in self.gains.items()}
        for region in graph.regions():
            inside = {node: self.coarsest[node] for node in region.nodes if node in self.coarsest}
            if inside and not probe.error(inside, self.samples):  # no sample went this way
                self.coarsest = {node: mode for node, mode in self.coarsest.items() if node not in inside}
        self.shares: dict[Node, float] = {}
        for number in self.samples:
            if untested := {node: mode for node, mode in self.coarsest.items() if not self.shares.get(node)}:
                self.shares |= error_shares(probe, untested, [number], self.runs)
        # A layer that changed nothing was not put to the test, and stays as it is.
        self.coarsest = {node: mode for node, mode in self.coarsest.items() if self.shares[node]}

    def fastest_within(self, target: float) -> tuple[Mix, float]:
        """With the error that it has on the samples, hazards included."""
        if not self.coarsest:
            return {}, 0
        error = self.probe.error(self.coarsest, self.samples) * self.hazard_of(self.coarsest)
        if 0 < error <= target:
            return self.coarsest, error
        best: tuple[Mix, float] = {}, 0
        budget = target**2
        for _ in range(_MOST_PROPOSALS):
            mix = self._proposal(budget)
            spent = sum(self._share(node, mode) for node, mode in mix.items())
            error = self.probe.error(mix, self.samples) * self.hazard_of(mix) if mix else 0
            if error <= target and self._gain(mix) > self._gain(best[0]):
                best = mix, error
            if not mix or 0.9 * target <= error <= target:
                break
            growth = min(max(0.9 * (target / error) ** 2, 1 / 16), 4) if error else 4
            budget = growth * (budget if error <= target else spent)
        return best

    def hazard_of(self, mix: Mix) -> float:
        """How many times over a mix's error counts."""
        shares = {node: self._share(node, mode) for node, mode in mix.items()}
        return math.sqrt(sum(shares.values()) / sum(share / self.hazards[node] ** 2 for node, share in shares.items()))

    def _gain(self, mix: Mix) -> float:
        return sum(self.gains[node][mode] for node, mode in mix.items())

    def _share(self, node: Node, mode: Mode) -> float:
        return min(self.shares[node], 1) * (self.hazards[node] * _NOISE[mode] / _NOISE[self.coarsest[node]]) ** 2

    def _proposal(self, budget: float) -> Mix:
        """Greedily, by gain for error."""
        moves = []
        for node in self.coarsest:
            gain = share = 0.0
            for mode, own in self.gains[node].items():
                moves.append(((own - gain) / (self._share(node, mode) - share), node, mode))
                gain, share = own, self._share(node, mode)
        mix: dict[Node, Mode] = {}
        for _, node, mode in sorted(moves, key=lambda move: -move[0]):
            added = self._share(node, mode) - (self._share(node, mix[node]) if node in mix else 0)
            if 0 < added <= budget:
                mix[node], budget = mode, budget - added
        return mix
