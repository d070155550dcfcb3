"""From a module and its samples to a program."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from planish.errors import InputError, UnsupportedError
from planish.frontends.input_shapes import ShapesOption, Size, chosen_shapes
from planish.frontends.torch.comparing import missing_guards
from planish.frontends.torch.program import WRAPPED, Names, Program, as_constant, program_of, tracing
from planish.frontends.torch.trees import Path, tree_of
from planish.ir.convention import Leaf, Signature, Tree
from planish.ops.arguments import Arguments, arguments_in, given_inputs
from planish.ops.torch_tensors import tensor_of_array

_KINDS = inspect.Parameter
_EXPORT_HINT = (
    "The module must be one that torch.export.export takes. It must return tensors in tuples, lists, dicts or "
    "registered containers, so a transformers model needs use_cache=False among the sample's keywords. "
    'torch.compile(module, backend="planish") takes any module.'
)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes the inputs as one list, so that nothing depends on how export names the parts of a signature."""

    def __init__(self, module: Any, spec: Any, leaves: Sequence[Tree]) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        self.spec, self.leaves = spec, leaves

    def forward(self, inputs: list[Any]) -> Any:
        rest = iter(inputs)
        leaves = [next(rest) if isinstance(leaf, Leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        buffers, numbers = _buffers(self), _numbers(self)
        result = self.get_submodule(WRAPPED)(*args, **kwargs)
        if changed := [name for name, x in _numbers(self).items() if numbers.get(name, x) != x]:
            message = f"the module changes its attribute {changed[0]!r}, but each run of the engine starts from"
            warnings.warn(f"{message} {numbers[changed[0]]!r}. Keep state in a buffer.", stacklevel=1)
        return _with_assignments_in_place(self, buffers, result, inputs)


def _numbers(flat: Any) -> dict[str, float]:
    parts = flat.get_submodule(WRAPPED).named_modules()
    found = {f"{path}.{name}".lstrip("."): x for path, part in parts for name, x in vars(part).items()}
    return {name: x for name, x in found.items() if type(x) in (int, float) and x == x}


def _buffers(module: Any) -> dict[str, Any]:
    return {f"{path}.{name}": x for path, part in module.named_modules() for name, x in part._buffers.items()}


def _with_assignments_in_place(module: Any, before: Mapping[str, Any], result: Any, inputs: Sequence[Any]) -> Any:
    """Export drops `self.buffer = x` in every module but the outermost, so it becomes a write to the old buffer."""
    assigned = {name: x for name, x in _buffers(module).items() if x is not before.get(name)}
    if not assigned:
        return result
    for name, new in assigned.items():
        if (old := before.get(name)) is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
            shown = name.removeprefix(f"{WRAPPED}.")
            raise UnsupportedError(f"the buffer {shown!r} is given another shape or type, but state must keep both")
    # Results and new values may be views of the old buffers.
    copies = {id(x): x.clone() for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)}
    copies |= {id(x): x for x in inputs}
    for name, new in {name: new.clone() for name, new in assigned.items()}.items():
        path, _, key = name.rpartition(".")
        module.get_submodule(path)._buffers[key] = before[name].copy_(new)
    return pytree.tree_map_only(torch.Tensor, lambda x: copies[id(x)], result)


def export(module: Any, samples: Sequence[Any], shapes: ShapesOption | None) -> Program:
    if not samples:
        hint = "Pass samples=[(x,)], with a tuple of arguments or a dict of keywords for each sample."
        raise InputError("a module needs at least one sample to be traced with.", hint)
    _warn_if_training(module)
    calls = [arguments_in(sample) for sample in samples]
    signature, leaves = _signature(module, calls)
    feeds = []
    for number, call in enumerate(calls):
        try:
            feeds.append(given_inputs(signature, *call))
        except InputError as error:
            raise InputError(f"in samples[{number}], {error.message}", error.hint) from None
    names = [leaf.name for leaf in leaves if isinstance(leaf, Leaf)]
    if missing := [(number, name) for number, feed in enumerate(feeds) for name in names if name not in feed]:
        raise InputError("in samples[{}], input {!r} is missing.".format(*missing[0]))
    examples, dynamic = _examples({name: [_as_tensor(feed[name]) for feed in feeds] for name in names}, shapes)
    flat = _Flat(module, pytree.tree_structure(calls[0]), leaves)
    fused_attention = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it would hide whole layers in one operator
    try:
        with tracing("torch.export cannot trace the module", _EXPORT_HINT), torch.no_grad():
            exported = torch.export.export(flat, (examples,), dynamic_shapes=(dynamic,), strict=False)
    finally:
        torch.backends.mha.set_fastpath_enabled(fused_attention)
    program = program_of(exported, names)
    guards = list(program.guards)
    # Trying it would change the caller's weights.
    if not any(isinstance(program.fixed[key], torch.nn.Parameter) for key in program.state):
        guards += missing_guards(flat, exported, names, [[_as_tensor(feed[name]) for name in names] for feed in feeds])
    called = replace(signature, result=program.signature.result, writes=program.signature.writes)
    return replace(program, signature=called, guards=guards)


def _warn_if_training(module: Any) -> None:
    kinds = torch.nn.modules.batchnorm._BatchNorm, torch.nn.modules.dropout._DropoutNd
    if any(part.training and isinstance(part, kinds) and getattr(part, "p", 1) for part in module.modules()):
        message = "the module is in training mode, so its dropout and batch norm are too. Call module.eval() first."
        warnings.warn(message, stacklevel=6)


def _signature(module: Any, calls: Sequence[Arguments]) -> tuple[Signature, list[Tree]]:
    """Also gives the leaves of the first call in order."""
    formal = inspect.signature(module.forward)
    named = []
    for number, (args, kwargs) in enumerate(calls):
        try:
            formal.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"samples[{number}] does not fit forward{formal}: {error}.") from None
        named.append(dict(zip(_positional_names(formal, len(args)), args)) | kwargs)
    found = [dict(_leaves_by_path(arguments)) for arguments in named]
    names = Names()
    leaves: list[Tree] = []

    def leaf(path: Path) -> Tree:
        first = found[0][path]
        varies = type(first) is int and any(type(each.get(path)) is int and each[path] != first for each in found)
        is_array = isinstance(first, torch.Tensor | np.ndarray)
        leaves.append(Leaf(names.unused(*path)) if is_array or varies else as_constant(first, ".".join(map(str, path))))
        return leaves[-1]

    given = {name: tree_of(pytree.tree_structure(item), leaf, (name,)) for name, item in named[0].items()}
    defaults = {
        name: parameter.default
        for name, parameter in formal.parameters.items()
        if type(parameter.default) in (bool, int, float, str, type(None))
    }
    trees = defaults | given
    # An argument whose default cannot be stored ends those that may be given by position.
    order = _positional_names(formal, len(calls[0][0]))
    order = order[: [*(name in trees for name in order), False].index(False)]
    parameters = tuple((name, trees[name]) for name in dict.fromkeys([*order, *trees]))
    defaulted = tuple(name for name, default in defaults.items() if repr(trees[name]) == repr(default))
    return Signature(parameters, len(order), defaulted, None, from_torch=True), leaves


def _positional_names(formal: inspect.Signature, count: int) -> list[str]:
    """At least `count`, if there is a parameter that takes any number."""
    names = []
    for name, parameter in formal.parameters.items():
        if parameter.kind in (_KINDS.POSITIONAL_ONLY, _KINDS.POSITIONAL_OR_KEYWORD):
            names.append(name)
        elif parameter.kind == _KINDS.VAR_POSITIONAL:
            names += [f"{name}_{index}" for index in range(count - len(names))]
    return names


def _leaves_by_path(arguments: Mapping[str, Any]) -> list[tuple[Path, Any]]:
    (leaves, spec), paths = pytree.tree_flatten(arguments), list[Path]()
    tree_of(spec, paths.append)
    return list(zip(paths, leaves))


def _as_tensor(item: Any) -> Any:
    return tensor_of_array(item) if isinstance(item, np.ndarray) else item


def _sizes(tensor: Any) -> tuple[list[int], list[Size]]:
    """Those of a dense stand-in, and the same with None for those that vary within a nested tensor."""
    if not tensor.is_nested:
        return list(tensor.shape), list(tensor.shape)
    axes = list(zip(*(piece.shape for piece in tensor.unbind())))
    even: list[Size] = [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]
    if tensor.layout == torch.jagged:
        even = [size if isinstance(size, int) else None for size in tensor.shape[1:]]
    return [tensor.size(0), *map(max, axes)], [None, *even]


def _examples(seen: Mapping[str, Sequence[Any]], shapes: ShapesOption | None) -> tuple[list[Any], list[Any]]:
    """An input to trace with for each name, and export's description of what is dynamic in it."""
    tensors = {name: items for name, items in seen.items() if isinstance(items[0], torch.Tensor)}
    declared: dict[str, Sequence[Size]] = {}
    concrete: dict[str, Sequence[list[int]]] = {}
    for name, items in tensors.items():
        if len({(x.dtype, x.dim()) if isinstance(x, torch.Tensor) else None for x in items}) > 1:
            raise InputError(f"input {name!r} must have the same element type and number of axes in every sample.")
        concrete[name], patterns = zip(*map(_sizes, items))
        declared[name] = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*patterns)]
    chosen = chosen_shapes(declared, shapes)

    def small_sizes(number: int) -> int:
        sizes = [size for name in tensors for size in concrete[name][number]]
        return sum(size < 2 for size in [*sizes, *(seen[name][number] for name in seen if name not in tensors)])

    # Export takes a size of 0 or 1 to be fixed. It only looks at sizes, so an example needs no real contents.
    best = min(range(max(map(len, seen.values()), default=1)), key=small_sizes)
    examples, dynamic = [], list[Any]()
    for name, items in seen.items():
        if name not in tensors:
            examples.append(items[best])
            dynamic.append(torch.export.Dim.DYNAMIC)
            continue
        pairs = list(zip(chosen[name], concrete[name][best]))
        shape = [wanted if isinstance(wanted, int) else max(size, 2) for wanted, size in pairs]
        examples.append(torch.zeros(shape, dtype=items[0].dtype, device=items[0].device))
        free = [axis for axis, wanted in enumerate(chosen[name]) if not isinstance(wanted, int)]
        dynamic.append(dict.fromkeys(free, torch.export.Dim.DYNAMIC))
    return examples, dynamic
