"""An operator of PyTorch as a host step. Only running it imports torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from planish.errors import InputError, PluginError, UnsupportedError
from planish.ir import records
from planish.ir.dims import Dim, Symbol
from planish.ir.types import BOOL, Array, DType, TensorType
from planish.ops.host import HostOp

_NAMED_KINDS = "dtype", "layout", "memory_format"
# Every step has a result, so one that only has an effect gives an empty one.
NO_RESULTS = ((BOOL, (0,)),)


@records.stored
class TorchOperand:
    """Where one of the node's operands goes among the arguments. A complex one has a last axis for its two parts."""

    position: int
    form: str = "tensor"  # or "complex", "number" or "complex number"


@records.stored
class TorchName:
    """One of torch's element types, layouts or memory formats, or "cpu"."""

    name: str


@dataclass(frozen=True)
class TorchOp(HostOp):
    """A call of PyTorch, whose arguments are numbers, dimensions, texts, None, the two records above, and tuples."""

    name: str  # as in "aten::add.Tensor"
    arguments: tuple[tuple[str, Any], ...]  # by their names in the schema
    results: tuple[tuple[DType, tuple[Dim | Symbol, ...]], ...]  # a bare symbol is bound here
    changes: tuple[str, ...]  # the arguments that it writes to; their new values are the last results
    pure: bool
    serial: int  # keeps calls apart whose arguments only look equal, as 1 and 1.0 do

    @property
    def has_effect(self) -> bool:  # type: ignore[override]
        return not self.pure

    @property
    def label(self) -> str:
        return self.name

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(
            TensorType(dtype, tuple(size.dim if isinstance(size, Symbol) else size for size in shape))
            for dtype, shape in self.results
        )

    def reference(self, *operands: Array) -> Any:
        try:
            import torch
        except ImportError:
            message = f"the step {self.name!r} runs in PyTorch, which is not installed."
            raise UnsupportedError(message, "Install it: pip install 'planish[torch]'") from None
        from planish.interface.torch_tensors import array_of_tensor, tensor_of_array

        def argument(item: Any) -> Any:
            match item:
                case tuple():
                    return list(map(argument, item))
                case TorchOperand(position, "number"):
                    return operands[position].item()
                case TorchOperand(position, "complex number"):
                    return complex(*operands[position])
                case TorchOperand(position, form):
                    tensor = tensor_of_array(np.array(operands[position], order="C", copy=bool(self.changes) or None))
                    return torch.view_as_complex(tensor) if form == "complex" else tensor
                case TorchName(name):
                    found = vars(torch).get(name)
                    return found if type(found).__name__ in _NAMED_KINDS else torch.device("cpu")
            return item

        def flat(item: Any) -> list[Array]:
            if item is None or isinstance(item, list | tuple):
                return [array for part in item or () for array in flat(part)]
            if not isinstance(item, torch.Tensor):
                return [np.asarray(item)]
            return [array_of_tensor(torch.view_as_real(item.resolve_conj()) if item.is_complex() else item)]

        operator, arguments = self._operator(torch), {name: argument(item) for name, item in self.arguments}
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                results = flat([operator(**arguments), [arguments[name] for name in self.changes]])
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"{self.name} failed: {str(error).rstrip('.')}") from error
        self._check(results := results or [np.empty(0, BOOL)])
        arrays = tuple(array.astype(dtype, copy=False) for array, (dtype, _) in zip(results, self.results))
        return arrays[0] if len(arrays) == 1 else arrays

    def _operator(self, torch: Any) -> Any:
        namespace, _, rest = self.name.partition("::")
        name, _, overload = rest.partition(".")
        found = torch.ops
        for part in (namespace, name, overload or "default"):
            found = getattr(found, part, None)
        if not isinstance(found, torch._ops.OpOverload):
            hint = "Import the module that defines it before running the engine."
            raise PluginError(f"PyTorch has no operator {self.name!r}.", hint)
        return found

    def _check(self, results: list[Array]) -> None:
        shapes, expected = [array.shape for array in results], [shape for _, shape in self.results]
        if list(map(len, shapes)) != list(map(len, expected)) or any(
            isinstance(wanted, int) and wanted != size for pair in zip(expected, shapes) for wanted, size in zip(*pair)
        ):
            raise InputError(f"{self.name} gave the shapes {shapes}, but its export promised {expected}")
