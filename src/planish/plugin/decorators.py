"""The decorators through which a plugin's functions enter the registry."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from planish.errors import warn
from planish.ops.plugins import PLUGINS
from planish.plugin.definitions import Registered, module_of
from planish.plugin.descriptors import TensorDesc
from planish.plugin.kernel import Kernel
from planish.plugin.kernel_tensors import KernelTensor
from planish.plugin.signatures import Reader, SignatureError
from planish.plugin.tensors import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator: TypeAlias = Callable[[Function], Function]


def _decorator(kind: str, plugin_id: str, enter: Callable[[Reader], None]) -> Decorator[Function]:
    if not isinstance(plugin_id, str) or not re.fullmatch(r"[^\s:]+::[^\s:]+", plugin_id):
        raise SignatureError(f'@{kind} takes a name of the form "namespace::name", not {plugin_id!r}.')

    def decorate(function: Function) -> Function:
        frame = inspect.currentframe()
        scope = frame.f_back.f_locals if frame and frame.f_back else {}
        enter(Reader(function, f"the @{kind} of {plugin_id!r}", scope))
        return function

    return decorate


def _registered(plugin_id: str) -> Registered:
    plugin = PLUGINS.get(plugin_id)
    if not isinstance(plugin, Registered):
        raise SignatureError(f"the plugin {plugin_id!r} is not registered.", hint="Its @register must come first.")
    return plugin


def _adding(kind: str, plugin_id: str, key: str, *parameters: Any) -> Decorator[Function]:
    """Give a registered plugin a further function. `parameters` say what that takes, as for `Reader.hook`."""

    def enter(reader: Reader) -> None:
        plugin = _registered(plugin_id)
        plugin.add(key, reader.hook(plugin.schema, *parameters))

    return _decorator(kind, plugin_id, enter)


def register(plugin_id: str) -> Decorator[Function]:
    """Declare a plugin by a function from TensorDescs and annotated attributes to the TensorDescs of its outputs.

    Registering a name again starts afresh, without the functions that were given to it before.
    """

    def enter(reader: Reader) -> None:
        schema = reader.schema()
        if plugin_id in PLUGINS:
            old, new = module_of(_registered(plugin_id).hooks["register"].function), module_of(reader.function)
            if old != new:
                warn(f"the plugin {plugin_id!r} of {new!r} replaces that of {old!r}.")
        PLUGINS[plugin_id] = Registered(plugin_id, schema, reader.as_hook(len(schema.inputs)))

    return _decorator("register", plugin_id, enter)


def impl(plugin_id: str) -> Decorator[Function]:
    """Implement a plugin in Python: `(inputs..., attributes..., outputs, stream, tactic)`, writing into the outputs.

    Any of the attributes, `stream` and `tactic` may be left out.
    """
    return _adding("impl", plugin_id, "impl", Tensor, ("stream", "tactic"))


def aot_impl(plugin_id: str, *, device: str = "cpu") -> Decorator[Function]:
    """Implement a plugin as a kernel: `(k, inputs..., attributes..., outputs, tactic)`, where `k` is a `Kernel`.

    The function runs while the engine is built, and the code that it generates is stored in the engine.
    For "cuda" it takes no `k` and gets TensorDescs, and returns a Triton kernel, its grid and its arguments by name.
    """
    if device not in ("cpu", "cuda"):
        raise SignatureError(f"@aot_impl has no kernel language for device={device!r}.", "It has 'cpu' and 'cuda'.")
    tensor, first = (KernelTensor, Kernel) if device == "cpu" else (TensorDesc, None)
    return _adding("aot_impl", plugin_id, device, tensor, ("tactic",), first)


def autotune(plugin_id: str) -> Decorator[Function]:
    """Offer types, layouts and tactics: `(inputs..., attributes..., outputs)` gives a list of AutoTuneCombination."""
    return _adding("autotune", plugin_id, "autotune", TensorDesc, ())
