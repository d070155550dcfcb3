"""The interface of `onnx.backend`. The module itself is the back end, as in `BackendTest(planish.backend)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from planish.cache.store import Cache
from planish.compat.variants import Variants, own_source
from planish.errors import InputError, UnsupportedError
from planish.frontends.onnx.library import domain_of
from planish.frontends.onnx.reading import ModelSource

__all__ = ["prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, source: ModelSource, threads: int | None) -> None:
        self._variants = Variants(own_source(source, cache := Cache.find()), threads, cache)
        outline = self._variants.outline
        self._inputs = [name for name in outline.inputs if name not in outline.defaults]
        self._outputs = [name for name, _ in outline.outputs]
        self._results = namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **ignored: Any) -> tuple[Any, ...]:
        """Run a list in the model's order, a dict, or a lone array. The result is indexed by place or by name."""
        results = self._variants.run(_by_name(self._inputs, inputs))
        return self._results(*(results[name] for name in self._outputs))


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    listed = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(listed) != len(names):
        raise InputError(f"there are {len(listed)} values for the inputs {list(names)}.")
    return dict(zip(names, listed))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: ModelSource, device: str = "CPU", *, threads: int | None = None, **ignored: Any) -> BackendRep:
    """Compile a model: at once or, where inputs choose axes or have no declared rank, when they are first seen."""
    if not supports_device(device):
        raise UnsupportedError(f"the device {device!r} is not supported.", "Use 'CPU'.")
    return _Prepared(model, threads)


def run_model(model: ModelSource, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Run one node on the inputs that it names. The opset is by default the newest of its domain."""
    feed, domain = _by_name([name for name in node.input if name], inputs), domain_of(node)
    graph = onnx.helper.make_graph(
        [node],
        "node",
        [onnx.helper.make_value_info(name, _type_of(value)) for name, value in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    versions = (schema.since_version for schema in onnx.defs.get_all_schemas() if schema.domain == domain)
    opset = onnx.helper.make_opsetid(domain, opset_version or max(versions, default=1))
    return run_model(onnx.helper.make_model(graph, opset_imports=[opset]), feed, device, **options)


def _type_of(value: Any) -> onnx.TypeProto:
    sequence = isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray)
    array = np.asarray(value[0] if sequence else value)
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.helper.make_tensor_type_proto(element, None if sequence else array.shape)
    return onnx.helper.make_sequence_type_proto(tensor) if sequence else tensor
