"""The cheapest choice for every node, when pairs of choices have costs too.

That is a partitioned boolean quadratic problem. A node with at most two neighbours is folded into them without loss,
which solves chains, trees and residual blocks exactly. Only where none is left does one choose for itself.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

import numpy as np

from planish.ir.types import Array

Key = TypeVar("Key", bound=Hashable)


def cheapest(own: Mapping[Key, Array], shared: Iterable[tuple[Key, Key, Array]]) -> dict[Key, int]:
    """`shared` has matrices with a row for each choice of the first node. Ties go to the earlier choice."""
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
        cost, neighbours = costs[node], edges.pop(node)
        for other in neighbours:
            del edges[other][node]
        if len(neighbours) == 2:
            (a, first), (b, second) = neighbours.items()
            connect(a, b, (cost[:, None, None] + first[:, :, None] + second[:, None, :]).min(0))
        else:
            if len(neighbours) > 2:
                hopes = sum((matrix + costs[other]).min(1) for other, matrix in neighbours.items())
                cost = np.where(np.arange(len(cost)) == np.argmin(cost + hopes), cost, np.inf)
            for other, matrix in neighbours.items():
                costs[other] = costs[other] + (cost[:, None] + matrix).min(0)
        removed.append((node, cost, neighbours))
    chosen: dict[Key, int] = {}
    for node, cost, neighbours in reversed(removed):
        chosen[node] = int(np.argmin(cost + sum(matrix[:, chosen[other]] for other, matrix in neighbours.items())))
    return chosen
