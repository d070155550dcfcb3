"""Users' kernels. Their code comes from the registry, through the language of `planish.plugin`."""

from dataclasses import dataclass

from planish.backends.cpu.kernels.registry import Setting, candidates_for
from planish.backends.cpu.language import Kernel
from planish.errors import PluginError
from planish.ir.graph import Node
from planish.ir.tensors import IndexFault, Tensor
from planish.lowering.candidates import Candidate, OpaqueCall
from planish.ops.plugins import NativePluginCall


@dataclass(frozen=True)
class PluginKernel:
    call: NativePluginCall
    fault: IndexFault  # the pattern for those that it reports; with one here, the run looks for them afterwards

    def emit(self, k: Kernel, result: Tensor, *operands: Tensor) -> None:
        tensors, count = (result, *operands), len(self.call.use.outputs)
        self.call.use.definition.native["cpu"](self.call, k, (*tensors[count:], *tensors[:count]), self.fault)


@candidates_for(NativePluginCall)
def _plugin(op: NativePluginCall, node: Node, setting: Setting) -> list[Candidate]:
    if "cpu" not in op.use.definition.native:
        raise PluginError(f"the plugin {op.label!r} has no @aot_impl for 'cpu'.", op.use.import_hint)
    return [Candidate(OpaqueCall(PluginKernel(op, IndexFault(0, node.sources or (op.label,), ()))))]
