"""How much arithmetic a node is."""

from planish.ir import dims
from planish.ir.dims import Dim
from planish.ir.graph import Node
from planish.ops.products import Attention, BlockMatMul, MatMul, PackedAttention
from planish.ops.windows import Conv


def operations(node: Node) -> Dim:
    """Multiplications and additions in a product, by the direct method. Other nodes count for none."""
    match node.op, node.inputs:
        case MatMul() | BlockMatMul(), (left, *_):
            return 2 * node.output.type.size * left.shape[-1]
        case Conv(), (_, weights):
            return 2 * node.output.type.size * dims.product(weights.shape[1:])
        case Attention(), (q, keys, *_):
            return 2 * (q.type.size + node.output.type.size) * keys.shape[1]
        case PackedAttention(), (q, keys, *_, boundaries):  # as if the sequences were equally long
            length = keys.shape[1] // dims.maximum(boundaries.shape[0] - 1, 1)
            return 2 * (q.type.size + node.output.type.size) * length
    return 0
