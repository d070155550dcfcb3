"""The cheapest choice for every node, when pairs of choices have costs too.

That is a partitioned boolean quadratic problem (PBQP). A node with at most two neighbours is folded into them without
loss, which solves chains, trees and residual blocks exactly. Only where none is left does one choose for itself.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from planish.ir.types import Array

Key = TypeVar("Key", bound=Hashable)


def cheapest(own: Mapping[Key, Array], shared: Iterable[tuple[Key, Key, Array]]) -> dict[Key, int]:
    """Choose for each node, the earlier on a tie. `shared` has matrices with a row per choice of the first node."""
    costs = {node: np.array(cost, float) for node, cost in own.items()}
    edges: dict[Key, dict[Key, Array]] = {node: {} for node in own}

    def connect(a: Key, b: Key, matrix: Array) -> None:
        edges[a][b] = edges[a].get(b, 0) + matrix
        edges[b][a] = edges[a][b].T

    for a, b, matrix in shared:
        connect(a, b, matrix)
    removed: list[tuple[Key, Array, dict[Key, Array]]] = []
    while edges:
        node = min(edges, key=lambda node: len(edges[node]))
        cost, neighbors = costs[node], edges.pop(node)
        for other in neighbors:
            del edges[other][node]
        if len(neighbors) == 2:
            (a, first), (b, second) = neighbors.items()
            connect(a, b, (cost[:, None, None] + first[:, :, None] + second[:, None, :]).min(0))
        else:
            if len(neighbors) > 2:
                hopes = sum((matrix + costs[other]).min(1) for other, matrix in neighbors.items())
                cost = np.where(np.arange(len(cost)) == np.argmin(cost + hopes), cost, np.inf)
            for other, matrix in neighbors.items():
                costs[other] = costs[other] + (cost[:, None] + matrix).min(0)
        removed.append((node, cost, neighbors))
    chosen: dict[Key, int] = {}
    for node, cost, neighbors in reversed(removed):
        chosen[node] = int(np.argmin(cost + sum(matrix[:, chosen[other]] for other, matrix in neighbors.items())))
    return chosen
