"""`engine(...)`: from the source's own arguments to a feed, and from outputs to what the source would return.

PyTorch is never imported here. Whoever passes a tensor has done that already.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from planish.errors import InputError
from planish.interface.arguments import Feed, arguments_in, check_editable, edit, given_inputs
from planish.interface.feeds import within
from planish.interface.pytrees import filled
from planish.interface.ragged import Ragged
from planish.ir.interface import Interface
from planish.ir.pytree import MemoryLayout, Signature
from planish.ir.tensors import dense_strides


def call(run: Callable[[Feed], Feed], signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a call's arguments as a feed, do to them what the source would, and give what it would return."""
    given = given_inputs(signature, args, kwargs)
    kinds = _Kinds()
    feed = {name: kinds.inward(item) for name, item in given.items()}
    spared = [x.input for x in signature.layouts if x.is_spared_if_strided and _is_strided(given.get(x.input))]
    writes = [write for write in signature.writes if write[0] not in spared] if spared else signature.writes
    for name, _ in writes:
        _check_writable(name, given, feed)
    for layout in signature.layouts:
        _check_layout(layout, given.get(layout.input))
    if edits := signature.removes or signature.assigns:
        arguments = dict(zip(dict(signature.parameters), args)) | dict(kwargs)
        check_editable(arguments, signature)
    outputs = run(feed)
    if kinds.torch or (kinds.torch is None and signature.from_torch and "torch" in sys.modules):
        outputs = {name: kinds.outward(item) for name, item in outputs.items()}
    for name, output in writes:
        _write(given[name], outputs[output])
        outputs[output] = given[name]
    if edits:
        edit(arguments, signature.removes, [(path, filled(tree, outputs)) for path, tree in signature.assigns])
    return filled(signature.result, outputs)


def feeds_of(interface: Interface, samples: Sequence[Any]) -> list[Mapping[str, Any]]:
    """Make feeds of samples, on the host. Where the source is a function, a sample may be a call's arguments."""
    if not (signature := interface.source_signature):
        return list(samples)
    feeds: list[Mapping[str, Any]] = []
    for number, sample in enumerate(samples):
        args, kwargs = arguments_in(sample)
        is_feed = kwargs.keys() == {port.name for port in interface.inputs} and not args
        with within(f"samples[{number}]"):
            given = kwargs if is_feed else given_inputs(signature, args, kwargs)
        feeds.append({name: host_array(_Kinds().inward(item)) for name, item in given.items()})
    return feeds


class _Kinds:
    """Remembers what kind of arrays came in, so that the same kind goes out."""

    def __init__(self) -> None:
        self.torch: bool | None = None
        self.device: Any = None
        self.nested: Any = None

    def inward(self, item: Any) -> Any:
        if isinstance(item, np.ndarray | Ragged):
            self.torch = bool(self.torch)
        elif is_tensor(item):
            self.torch = True
            if item.is_nested:
                self.nested = item
                return Ragged.from_torch(item)
            if not item.is_cpu:
                self.device = item.device
                return item
            return _bridge().array_of_tensor(item if item.layout == sys.modules["torch"].strided else item.to_dense())
        elif isinstance(item, list) and any(map(is_tensor, item)):
            return list(map(self.inward, item))
        return item

    def outward(self, item: Any) -> Any:
        if isinstance(item, Ragged):
            return self._as_nested(item)
        if isinstance(item, list):
            return list(map(self.outward, item))
        if isinstance(item, np.ndarray) and item.dtype != object:
            tensor = _bridge().tensor_of_array(item)
            return tensor if self.device is None else tensor.to(self.device)
        return item

    def _as_nested(self, batch: Ragged) -> Any:
        """Make a nested tensor, if possible with the input's own offsets, without which two cannot be combined."""
        torch, given = sys.modules["torch"], self.nested
        if given is None or given.layout != torch.jagged:
            return batch.to_torch(layout=None if given is None else given.layout)
        result = batch.to_torch(layout=None if batch.shape.count(None) > 1 else torch.jagged)
        is_alike = result.layout == torch.jagged and result.lengths() is given.lengths() is None
        if not is_alike or result.offsets().tolist() != given.offsets().tolist() or not given.is_cpu:
            return result
        axis, lengths = [isinstance(size, int) for size in result.shape].index(False), given.offsets().diff().tolist()
        extremes = min(lengths, default=0), max(lengths, default=0)
        return torch.nested.nested_tensor_from_jagged(result.values(), given.offsets(), None, axis, *extremes)


def is_tensor(item: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor)


def host_array(item: Any) -> Any:
    return _bridge().array_of_tensor(item) if is_tensor(item) else item


@cache
def _bridge() -> Any:
    from planish.interface import torch_tensors

    return torch_tensors


def _check_writable(name: str, given: Feed, feed: Feed) -> None:
    if name not in feed:
        return
    target = feed[name]
    if not is_tensor(target) and not (isinstance(target, np.ndarray) and target.flags.writeable):
        raise InputError(f"the model changes input {name!r} in place, so it must be a plain tensor or writable array.")
    if is_tensor(own := given[name]):
        is_expanded = any(stride == 0 and size > 1 for size, stride in zip(own.shape, own.stride()))
        if is_expanded or (own.is_inference() and not sys.modules["torch"].is_inference_mode_enabled()):
            raise InputError(
                f"the model changes input {name!r} in place, which PyTorch does not allow for this tensor."
            )
    for other, item in feed.items():
        if other != name and _overlap(target, item):
            raise InputError(f"the model changes input {name!r} in place, but it shares memory with input {other!r}.")


def _is_strided(given: Any) -> bool:
    if is_tensor(given):
        return given.layout == sys.modules["torch"].strided and not given.is_contiguous()
    return isinstance(given, np.ndarray) and not given.flags.c_contiguous


def _check_layout(layout: MemoryLayout, given: Any) -> None:
    """Refuse a layout other than the traced one, where the model looks at it. A run sees only values."""
    if isinstance(given, np.ndarray):
        strides, offset = tuple(stride // given.itemsize for stride in given.strides), 0
    elif is_tensor(given) and not given.is_nested and given.layout == sys.modules["torch"].strided:
        strides, offset = given.stride(), given.storage_offset()
    else:
        return
    hint = (
        "Pass a tensor that is laid out like the example, as x.contiguous().clone() usually is, or use torch.compile."
    )
    if layout.order is not None and len(layout.order) == len(strides):
        wanted = dense_strides(tuple(given.shape), layout.order)
        if any(size > 1 and a != b for size, a, b in zip(given.shape, strides, wanted)):
            message = f"input {layout.input!r} has the strides {strides}, but the model depends on them being {wanted}."
            raise InputError(message, hint)
    if layout.offset not in (None, offset):
        message = f"input {layout.input!r} has the storage offset {offset}"
        raise InputError(f"{message}, but the model depends on it being {layout.offset}.", hint)


def _overlap(a: Any, b: Any) -> bool:
    if is_tensor(a) and is_tensor(b):
        return bool(a.numel() and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and bool(np.shares_memory(a, b))


def _write(target: Any, value: Any) -> None:
    if is_tensor(target):
        with sys.modules["torch"].no_grad():
            target.copy_(value)
    else:
        target[...] = host_array(value)
