"""A size whose formula has grown long gets a symbol of its own.

An operator that uses its operand's size twice doubles the formula, so a chain of them would never finish building.
"""

from planish.ir import dims
from planish.ir.graph import Value, builder
from planish.ops.build import GraphBuilder, narrow
from planish.ops.checks import require
from planish.ops.folding import sizes

# In characters. What is provable about a formula is only checked at run time about a symbol, so this is generous.
_LONGEST = 1000


def with_short_sizes(x: Value) -> Value:
    for axis, size in enumerate(x.shape):
        if dims.complexity(size) > _LONGEST:
            require(dims.SIZE_LIMIT - size, "the size {} is too large", size)
            active = builder()
            assert isinstance(active, GraphBuilder)
            (symbol,) = active.read_sizes(sizes([size]), 1, 0, dims.SIZE_LIMIT)
            x = narrow(x, axis, 0, symbol.dim)
    return x
