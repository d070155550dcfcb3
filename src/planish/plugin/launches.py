"""What an @aot_impl for a GPU returns: a Triton kernel, its grid and its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from planish.errors import PluginError
from planish.ir.dims import Shape
from planish.ir.tensors import Tensor
from planish.ir.types import TensorType
from planish.ops.plugins import NativePluginCall
from planish.plugin.descriptors import ShapeExpr, TensorDesc, described
from planish.plugin.signatures import Hook


def launch_of(
    hook: Hook, attributes: Mapping[str, Any], call: NativePluginCall, views: Sequence[Tensor]
) -> tuple[Any, Shape, dict[str, Any]]:
    """`views` are the inputs and then the outputs. They take the place of their descriptions among the arguments."""
    descs = [described(TensorType(dtype, x.shape)) for dtype, x in zip(call.variant.types, call.use.tensors)]
    inputs = len(call.use.inputs)

    def plain(item: Any) -> Any:
        if isinstance(item, TensorDesc) and item in descs:
            return views[descs.index(item)]
        return item._dim if isinstance(item, ShapeExpr) else item

    match hook(*descs[:inputs], **attributes, outputs=tuple(descs[inputs:]), tactic=call.variant.tactic):
        case kernel, [*grid], dict(arguments) if 1 <= len(grid) <= 3:
            sizes = tuple(ShapeExpr(size)._dim for size in grid)
            return kernel, sizes, {name: plain(item) for name, item in arguments.items()}
    raise PluginError(f"{hook.role} must return a Triton kernel, a tuple of one to three sizes, and a dict.")
