"""Each operator once: its attributes, shape rule, NumPy meaning, axis map and cost."""

from planish.ops import strings
from planish.ops.caches import Append, CachedAttention
from planish.ops.checks import Check
from planish.ops.control import If, While
from planish.ops.elementwise import Bitcast, Cast, Elementwise, Pointwise
from planish.ops.fallback import TorchOp
from planish.ops.host import HostOp, Strings
from planish.ops.indexing import Gather, Scatter
from planish.ops.products import Attention, BlockMatMul, Contraction, ExpertMatMul, MatMul, PackedAttention, Rescore
from planish.ops.reductions import ArgSort, Normalize, Reduce, Scan, Softmax
from planish.ops.rounding import RoundRows
from planish.ops.sources import Bind, Constant, Iota, Seed, ShapeTensor
from planish.ops.trees import DecisionTrees
from planish.ops.views import Broadcast, Concat, Reshape, Slice, Transpose, View
from planish.ops.windows import Conv, Pool, WindowAxis, Windowed

__all__ = [
    "Append", "ArgSort", "Attention", "Bind", "Bitcast", "BlockMatMul", "Broadcast", "CachedAttention", "Cast", "Check",
    "Concat", "Constant", "Contraction", "Conv", "DecisionTrees", "Elementwise", "ExpertMatMul", "Gather", "HostOp",
    "If", "Iota", "MatMul", "Normalize", "PackedAttention", "Pointwise", "Pool", "Reduce", "Rescore", "Reshape",
    "RoundRows", "Scan", "Scatter", "Seed", "ShapeTensor", "Slice", "Softmax", "Strings", "TorchOp", "Transpose",
    "View", "While", "WindowAxis", "Windowed", "strings",
]  # fmt: skip
