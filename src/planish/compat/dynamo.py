"""The back end of `torch.compile(module, backend="planish")`, which PyTorch finds by its entry point.

AOTAutograd removes a graph's side effects, so an engine sees a pure function.
"""

from __future__ import annotations

import inspect
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx.node import map_arg

from planish.compiler import compile
from planish.errors import PlanishError, UnsupportedError
from planish.frontends.torch import import_torch
from planish.frontends.torch.decompositions import decompositions, keeping_whole
from planish.frontends.torch.operators.layouts import base_of, dense_order
from planish.frontends.torch.program import Program
from planish.ir.convention import Leaf, Nest, Signature
from planish.runtime.engine import Engine

# These describe a whole model's inputs, and torch.compile hands over pieces of one.
_NOT_FOR_PIECES = "model", "samples", "shapes", "dims", "ragged", "target"
# After so many changes of the weights, those that change become inputs, which are slower but need no rebuild.
_MOST_REBUILDS = 2
_WATCHED_ELEMENTS = 16


def backend(module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """`options` are keywords of `planish.compile`."""
    options = dict(options or {})
    allowed = [name for name in inspect.signature(compile).parameters if name not in _NOT_FOR_PIECES]
    if unknown := [name for name in options if name not in allowed]:
        raise PlanishError(f"torch.compile cannot pass the option {unknown[0]!r}.", f"The options are: {allowed}.")
    if _needs_gradients(module, examples):
        _warn_about_gradients()
        forward: Callable[..., Any] = module.forward
        return forward

    def compile_piece(functional: Any, _: Sequence[Any]) -> Callable[..., Any]:
        roles = torch._guards.TracingContext.get().fw_metadata
        return _Piece(functional, set(roles.static_input_indices) - set(roles.mutated_inp_runtime_indices), options)

    lower = aot_autograd(fw_compiler=compile_piece, decompositions=decompositions())
    with keeping_whole():
        compiled: Callable[..., Any] = lower(module, examples)
    return compiled


def _needs_gradients(module: Any, examples: Sequence[Any]) -> bool:
    traced = [node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"]
    return any(getattr(x, "grad_fn", None) is not None for x in torch.utils._pytree.tree_leaves(traced))


@cache
def _warn_about_gradients() -> None:
    warnings.warn(
        "planish only infers, so work that needs gradients is left to PyTorch. Use torch.no_grad() to compile it.",
        stacklevel=1,
    )


class _Watched:
    """A weight that an engine has a copy of. A write through `.data` leaves no trace but in the elements."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self._mark = tensor.detach(), self._mark_of(tensor)  # held, so that its address is not reused
        self._elements = None
        if tensor.is_cpu and tensor.numel() and (order := dense_order(tensor)) is not None:
            raw = self._tensor.permute(order).reshape(-1).view(torch.uint8).numpy().reshape(tensor.numel(), -1)
            self._elements = raw[:: -(-len(raw) // _WATCHED_ELEMENTS)]
        self._seen = self._sample()

    @staticmethod
    def _mark_of(tensor: Any) -> tuple[int, int]:
        return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version

    def _sample(self) -> bytes:
        return b"" if self._elements is None else self._elements.tobytes()

    def is_still(self, tensor: Any) -> bool:
        return self._mark_of(tensor) == self._mark and self._sample() == self._seen


class _Piece:
    """One graph. It is built at its first call, which is when the real weights are at hand."""

    _boxed_call = True  # the arguments come as one list

    def __init__(self, module: Any, weights: set[int], options: Mapping[str, Any]) -> None:
        self._module, self._options, self._weights = module, options, weights
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._views = _split_off_views(module)
        self._results = module.graph.output_node().args[0]
        self._traced = [node.meta["val"] for node in self._results]
        self._orders = [_permutation(node) for node in self._results]
        self._built: tuple[Engine | None, dict[int, _Watched], list[int]] | None = None
        self._rebuilds, self._lock = 0, threading.Lock()

    def __call__(self, args: list[Any]) -> Any:
        with self._lock:
            if self._built is None:
                self._built = self._build(args)
            elif changed := {i for i, watched in self._built[1].items() if not watched.is_still(args[i])}:
                self._rebuilds += 1
                self._weights -= changed if self._rebuilds > _MOST_REBUILDS else set()
                self._built = self._build(args)
            engine, _, inputs = self._built
        if engine is None:
            return self._views(args, self._module(*args))
        return self._views(args, list(map(_as_traced, engine(*(args[i] for i in inputs)), self._traced, self._orders)))

    def _build(self, args: Sequence[Any]) -> tuple[Engine | None, dict[int, _Watched], list[int]]:
        traced = [node.meta.get("val") for node in self._placeholders]
        varying = torch.Tensor | torch.SymInt | torch.SymFloat
        # A tensor that was made in inference mode does not count its changes, so a copy of it could go stale.
        weights = {i for i in self._weights if isinstance(args[i], torch.Tensor) and not args[i].is_inference()}
        weights = {i for i in weights if all(isinstance(size, int) for size in traced[i].shape)}
        inputs = [i for i, like in enumerate(traced) if i not in weights and isinstance(like, varying)]
        names = [node.name for node in self._placeholders]
        outputs = {i: node.name for i, node in enumerate(self._results)}
        results = tuple(
            Leaf(outputs[i], not isinstance(node.meta["val"], torch.Tensor)) for i, node in enumerate(self._results)
        )
        parameters = tuple((names[i], Leaf(names[i])) for i in inputs)
        program = Program(
            self._module,
            {names[i]: names[i] for i in inputs},
            {name: args[i] for i, name in enumerate(names) if i not in inputs},
            outputs,
            Signature(parameters, len(inputs), (), Nest("list", results), from_torch=True),
        )
        if not outputs:
            return None, {}, []
        if self._options.get("fallback", True) and (reason := _beyond_engines(program)):
            warnings.warn(f"a piece of the model is left to PyTorch: {reason}", stacklevel=1)
            return None, {}, []
        gpus = [str(x.device) for x in (*args, *self._traced) if isinstance(x, torch.Tensor) and x.is_cuda]
        options = {"device": next(iter(gpus), "cpu"), **self._options}
        engine = compile(program, samples=[tuple(args[i] for i in inputs)], **options)
        return engine, {i: _Watched(args[i]) for i in weights}, inputs


def _split_off_views(module: Any) -> Callable[[Sequence[Any], Sequence[Any]], list[Any]]:
    """An engine's outputs share no memory, but code after a graph break may count on views that do.

    So the graph gives what such outputs are views of. The result makes them from its arguments and its outputs.
    """
    output, placeholders = module.graph.output_node(), module.graph.find_nodes(op="placeholder")
    results = list(output.args[0])
    bases = {node: base_of(node) for node in results if isinstance(node, torch.fx.Node)}
    counts = Counter(bases.values())
    replayed = set()
    for node, base in bases.items():
        while node is not base and (counts[base] > 1 or base.op == "placeholder"):
            replayed.add(node)
            node = node.args[0]
    views = [node for node in module.graph.nodes if node in replayed]
    read = dict.fromkeys([*bases, *(node for view in views for node in view.all_input_nodes)])
    computed = [node for node in read if node not in replayed and node.op != "placeholder"]
    output.args = (computed,)
    module.recompile()

    def finish(args: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        look_up = (values := dict(zip([*placeholders, *computed], [*args, *outputs]))).__getitem__
        for view in views:
            values[view] = view.target(*map_arg(view.args, look_up), **map_arg(view.kwargs, look_up))
        return list(map_arg(results, look_up))

    return finish


def _beyond_engines(program: Program) -> str | None:
    """Why no engine can stand for the graph, such as a complex input. Mistakes in the options are not among these."""
    try:
        with warnings.catch_warnings(action="ignore"):
            import_torch(program, (), None, None, fallback=True)
    except UnsupportedError as error:
        return error.message
    return None


def _permutation(node: Any) -> list[int] | None:
    """How an output's axes lie in memory, unless it is contiguous."""
    traced = node.meta["val"]
    if not isinstance(traced, torch.Tensor) or not (order := dense_order(traced)):
        return None
    long = [axis for axis in order if str(traced.shape[axis]) != "1"]
    return None if long == sorted(long) else order


def _as_traced(result: Any, traced: Any, order: list[int] | None) -> Any:
    """What follows may take views that only the traced layout allows. An engine's outputs are all on one device."""
    if isinstance(traced, torch.Tensor) and result.device != traced.device:
        result = result.to(traced.device)
    if order is None:
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)
