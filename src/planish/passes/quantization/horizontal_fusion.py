"""Narrow products of one operand become slices of one product, together with the rescaling that follows each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from planish.ir import dims
from planish.ir.graph import Graph, Node, Op, Value, builder
from planish.ir.rewrite import rebuild
from planish.ops import Attention, BlockMatMul, Cast, Elementwise, MatMul, PackedAttention, Reshape, Slice, Transpose
from planish.ops.build import GraphBuilder, sliced
from planish.ops.folding import array_of, constant

_Peers: TypeAlias = tuple[Value, ...]  # the value that has one role in each of the siblings
_Users: TypeAlias = Mapping[Value, list[Node | None]]

_READS_IN_PLACE = (Reshape, Transpose, Slice, MatMul, Attention)
_LONGEST_RESCALING = 24


@dataclass(frozen=True)
class _Family:
    products: _Peers
    ends: _Peers
    sources: tuple[str, ...]

    def merged(self, peers: _Peers, renamed: Mapping[Value, Value]) -> Value:
        """Compute the peers side by side."""
        first = peers[0]
        if peers == self.products:
            x, *weights = zip(*(peer.operands for peer in peers))
            assert first.op
            return first.op(renamed[x[0]], *(self.joined(own) for own in weights))
        if _is_shared(peers):
            return renamed[first]
        if array_of(first) is not None:
            return self.joined(peers)
        assert first.op
        return first.op(*(self.merged(own, renamed) for own in zip(*(peer.operands for peer in peers))))

    def joined(self, constants: _Peers) -> Value:
        arrays = [array for value in constants if (array := array_of(value)) is not None]
        shapes = [(*array.shape[:-1], product.shape[-1]) for array, product in zip(arrays, self.products)]
        return constant(np.concatenate(list(map(np.broadcast_to, arrays, shapes)), axis=-1))  # type: ignore[arg-type]


def fuse_quantized_horizontally(graph: Graph) -> Graph:
    regions = [graph, *graph.regions()]
    families = {end.node: family for region in regions for family in _families(region) for end in family.ends}
    if not families:
        return graph
    renamed: dict[Value, Value] = {}
    wholes: dict[_Family, Value] = {}

    def visit(node: Node, inputs: tuple[Value, ...]) -> list[Value] | None:
        renamed.update(zip(node.inputs, inputs))
        if not (family := families.get(node)):
            return None
        # All that the siblings share lies behind each of them, so it exists by the time the first one ends.
        if family not in wholes:
            with builder().standing_for(*family.sources):
                wholes[family] = family.merged(family.ends, renamed)
        start = dims.total(end.shape[-1] for end in family.ends[: family.ends.index(node.output)])
        return [sliced(wholes[family], -1, start, node.output.shape[-1])]

    return rebuild(graph, GraphBuilder(), visit)


def _families(graph: Graph) -> Iterator[_Family]:
    users = graph.users()
    found: dict[tuple[Op, Value, object, int], list[Value]] = {}
    layer = 0  # as for floats, projections for different layers stay apart
    for node in graph.nodes:
        layer += isinstance(node.op, Attention | PackedAttention)
        if isinstance(node.op, BlockMatMul) or (isinstance(node.op, MatMul) and node.op.sums):
            x, weights, *_ = node.inputs
            if weights.rank == 2 and array_of(weights) is not None and len(users[weights]) == 1:
                found.setdefault((node.op, x, (weights.dtype, weights.shape[0]), layer), []).append(node.output)
    return (family for products in found.values() if len(products) > 1 and (family := _follow(tuple(products), users)))


def _follow(products: _Peers, users: _Users) -> _Family | None:
    """Follow the arithmetic after each product, for as long as it is alike."""
    chain = [products]
    while len(chain) < _LONGEST_RESCALING:
        readers = [user for end in chain[-1] if len(users[end]) == 1 and (user := users[end][0]) and user.outputs]
        following = tuple(reader.outputs[0] for reader in readers)
        keeps_shapes = [value.shape for value in following] == [value.shape for value in products]
        if not keeps_shapes or len(set(following)) < len(products) or not _are_alike(following, chain[-1]):
            break
        chain.append(following)
    if not all(user and isinstance(user.op, _READS_IN_PLACE) for end in chain[-1] for user in users[end]):
        return None
    sources = (source for own in zip(*chain) for value in own if value.node for source in value.node.sources)
    return _Family(products, chain[-1], tuple(sources))


def _are_alike(peers: _Peers, known: _Peers, depth: int = 4) -> bool:
    """Whether one operator can compute the peers side by side, given that the `known` ones lie so."""
    if peers == known or _is_shared(peers):
        return True
    if all(array_of(peer) is not None for peer in peers):
        return len({(peer.dtype, peer.shape[:-1]) for peer in peers}) == 1 and all(
            peer.shape[-1:] in ((), (1,), own.shape[-1:]) for peer, own in zip(peers, known)
        )
    if not depth or not isinstance(peers[0].op, Elementwise | Cast) or any(peer.op != peers[0].op for peer in peers):
        return False
    return all(_are_alike(own, known, depth - 1) for own in zip(*(peer.operands for peer in peers)))


def _is_shared(peers: _Peers) -> bool:
    return len(set(peers)) == 1 and peers[0].shape[-1:] in ((), (1,))
