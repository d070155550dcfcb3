"""Operators of your own, after `tensorrt.plugin`. See docs/plugins.md."""

from planish.errors import PluginError
from planish.plugin.combinations import AutoTuneCombination
from planish.plugin.decorators import aot_impl, autotune, impl, register
from planish.plugin.descriptors import (
    ShapeExpr,
    ShapeExprs,
    SizeTensorDesc,
    TensorDesc,
    cdiv,
    from_shape_expr,
    size_tensor,
)
from planish.plugin.descriptors import maximum as max
from planish.plugin.descriptors import minimum as min
from planish.plugin.kernel import Kernel
from planish.plugin.kernel_tensors import KernelTensor
from planish.plugin.tensors import Tensor

__all__ = [
    "AutoTuneCombination",
    "Kernel",
    "KernelTensor",
    "PluginError",
    "ShapeExpr",
    "ShapeExprs",
    "SizeTensorDesc",
    "Tensor",
    "TensorDesc",
    "aot_impl",
    "autotune",
    "cdiv",
    "from_shape_expr",
    "impl",
    "max",
    "min",
    "register",
    "size_tensor",
]
