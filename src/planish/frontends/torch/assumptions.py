"""What export assumes of a module's inputs and keeps no guard for, and whether the module minds.

Export answers `size == 1` with no, and takes tensors to be laid out and dicts to be ordered like its examples.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from planish.errors import ModelError
from planish.frontends.torch.trials import Inputs, Outcome, Trial, are_close
from planish.frontends.torch.wrapping import containers
from planish.ir.convention import MemoryLayout, Nest, Path, Signature, Tree
from planish.ops.arguments import Arguments, item_at

# Up to eight dynamic sizes are tried at 1 in every combination.
_MOST_COMBINATIONS = 255
_MOST_ORDERS = 24
_LONGEST_AXIS = 4096


def check_samples(trial: Trial) -> None:
    """Refuses a sample of which the export is no true picture."""
    for number, inputs in trial.samples.items():
        if 1 in map(trial.sizes_of(inputs).get, trial.axes) and not _agree(trial, inputs):
            hint = "Build one engine from such samples alone and another from the rest, or use torch.compile."
            raise ModelError(f"the module treats the size of 1 in samples[{number}] differently from others.", hint)
        if not trial.is_random and not all(x.is_contiguous() for x in inputs if isinstance(x, torch.Tensor)):
            layouts = [partial(_strided_like, x) for x in inputs]
            if _minds_layouts(trial, inputs, layouts):
                hint = "An engine works on contiguous copies. Pass such samples if that is what you mean."
                raise ModelError(f"what the module does depends on the strides of samples[{number}].", hint)


def _agree(trial: Trial, inputs: Inputs) -> bool:
    """Whether the module and the export agree from the start. What a call does to state shows in the next."""
    for own in (trial.varied(inputs, signs=True), trial.varied(inputs), inputs):
        trial.reset()
        verdicts = [trial.step(own) for _ in range(1 + trial.keeps_state)]
        if False in verdicts or (None not in verdicts and not trial.is_cheap(inputs)):
            return False not in verdicts
    return True


def size_guards(trial: Trial, names: Sequence[str]) -> list[str]:
    """Guards against the combinations of sizes of 1 for which the export would give a wrong result."""
    smallest, largest = trial.usual[0], trial.usual[-1]

    def agree(ones: Sequence[Any], bases: Sequence[Inputs | None]) -> bool:
        distinct = {id(inputs): inputs for inputs in bases if inputs is not None}.values()
        return all(_agree(trial, trial.resized(inputs, dict.fromkeys(ones, 1))) for inputs in distinct)

    def size(symbol: Any) -> str:
        return "L['inputs'][{}].size()[{}]".format(*trial.axes[symbol])

    guards, refused = [], list[set[Any]]()
    for ones in _combinations(list(trial.axes)):
        if any(known <= set(ones) for known in refused):
            continue
        others, limits = [symbol for symbol in trial.axes if symbol not in ones], []
        if agree(ones, [smallest, largest] if others else [smallest]):
            # A branch may ask for a size of 1 and for a bound on another size, which tracing then never came to.
            if not agree(ones, [trial.scaled(smallest, lambda _: 2, ones)]):
                limits += [f"{size(s)} >= {min(trial.sizes_of(x)[s] for x in trial.usual)}" for s in others]
            if not agree(ones, [_enlarged(trial, largest, ones)]):
                limits += [f"{size(s)} <= {max(trial.sizes_of(x)[s] for x in trial.usual)}" for s in others]
            if not limits:
                continue
        else:
            for symbol in ones if len(ones) > 2 else ():
                fewer = [other for other in ones if other != symbol]
                ones = ones if not fewer or agree(fewer, [smallest, largest]) else fewer
            refused.append(set(ones))
        guards.append(
            " or ".join([*(f"{size(symbol)} != 1" for symbol in ones), *filter(None, [" and ".join(limits)])])
        )
        places = " and ".join(f"axis {axis} of {names[number]!r}" for number, axis in map(trial.axes.__getitem__, ones))
        message = (
            f"the module treats a size of 1 on {places} differently from larger ones, so the engine will refuse it"
        )
        warnings.warn(message + " beyond the samples' other sizes" * bool(limits) + ".", stacklevel=7)
    return guards


def _combinations(symbols: list[Any]) -> list[list[Any]]:
    """The smaller ones first. Where there are too many, those with very few and with nearly all symbols."""
    counts = sorted(range(1, len(symbols) + 1), key=lambda count: min(count, len(symbols) - count))
    every = (list(ones) for count in counts for ones in itertools.combinations(symbols, count))
    return sorted(itertools.islice(every, _MOST_COMBINATIONS), key=len)


def _enlarged(trial: Trial, inputs: Inputs, fixed: Sequence[Any]) -> Inputs | None:
    found = None
    while trial.is_cheap(inputs) and (more := trial.scaled(inputs, lambda n: n * 2 if n < _LONGEST_AXIS else n, fixed)):
        found, inputs = more if trial.is_cheap(more) else found, more
    return found


def needed_layouts(trial: Trial, small: Inputs, names: Sequence[str]) -> tuple[MemoryLayout, ...]:
    """For the inputs of which the module does not only see the values."""

    def minded(layout: Callable[[Any], Any]) -> set[int]:
        """The inputs that are to blame, or all if no single one is."""
        tensors = [number for number, x in enumerate(small) if isinstance(x, torch.Tensor)]
        if not _minds_layouts(trial, small, [layout] * len(small)):
            return set()
        alone = ([layout if other == number else torch.clone for other in range(len(small))] for number in tensors)
        return {number for number, each in zip(tensors, alone) if _minds_layouts(trial, small, each)} or set(tensors)

    strided, shifted = minded(_with_gaps) | minded(_with_channels_last), minded(_shifted)
    return tuple(
        MemoryLayout(names[i], tuple(range(small[i].dim())) if i in strided else None, 0 if i in shifted else None)
        for i in sorted(strided | shifted)
    )


def _minds_layouts(trial: Trial, inputs: Inputs, layouts: Sequence[Callable[[Any], Any]]) -> bool:
    """Other strides take other kernels, whose rounding may tip a choice. So it takes two sets of values to be sure."""
    for signs in (True, False):
        values = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in trial.varied(inputs, signs)]
        laid_out = [layout(x) if isinstance(x, torch.Tensor) else x for layout, x in zip(layouts, values)]
        pairs = [pair for pair in zip(values, laid_out) if isinstance(pair[0], torch.Tensor)]
        if all((a.stride(), a.storage_offset()) == (b.stride(), b.storage_offset()) for a, b in pairs):
            return False
        if _are_alike(trial, values, partial(trial.outcome, laid_out, copy=False), outliers=True):
            return False
    return True


def _are_alike(trial: Trial, inputs: Inputs, other_call: Callable[[], Outcome | None], outliers: bool = False) -> bool:
    """Whether another way to call the module gives what the usual one does, if it gives anything."""
    trial.reset()
    if (other := other_call()) is None:
        return True
    trial.reset()
    usual = trial.outcome(inputs)
    return usual is None or are_close(usual, other, outliers)


def _strided_like(sample: Any, x: Any) -> Any:
    is_expanded = any(stride == 0 for stride in sample.stride())
    return _with_gaps(x) if is_expanded else x.new_empty_strided(x.shape, sample.stride()).copy_(x)


def _with_gaps(x: Any) -> Any:
    """With the axes in reverse, and every other place left out."""
    return x.new_zeros((*reversed(x.shape), 2))[..., 0].permute(list(reversed(range(x.dim())))).copy_(x)


def _with_channels_last(x: Any) -> Any:
    return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1) if x.dim() > 3 else x.clone()


def _shifted(x: Any) -> Any:
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)


def with_orders(trial: Trial, small: Inputs, signature: Signature, keywords: Sequence[str]) -> Signature:
    """Marks the dicts whose order matters. `keywords` are those that the module takes as **kwargs."""

    def matters(path: Path, keys: Sequence[Any]) -> bool:
        for order in _other_orders(tuple(keys))[: _MOST_ORDERS if trial.is_cheap(small) else 2]:
            for inputs in (trial.varied(small, signs=True, integers=True), small):
                if not _are_alike(trial, inputs, partial(trial.outcome, inputs, partial(reorder, path, order))):
                    return True
        return False

    def reorder(path: Path, order: Sequence[Any], arguments: Arguments) -> None:
        held = item_at(trial.flat.by_name(arguments), path) if path else arguments[1]
        for key in order:
            held[key] = held.pop(key)

    for path, held, items in containers(trial.flat.by_name(trial.flat.arguments(small))):
        if path and isinstance(held, dict) and matters(path, list(items)):
            signature = _with_nest(signature, path, is_ordered=True)
    return replace(signature, ordered=tuple(keywords)) if matters((), keywords) else signature


def _other_orders(keys: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The most different ones first."""
    turned = [keys[first:] + keys[:first] for first in range(len(keys))]
    orders = [keys[::-1], *turned, *itertools.islice(itertools.permutations(keys), _MOST_ORDERS)]
    return [order for order in dict.fromkeys(orders) if order != keys]


def with_spare_keys(trial: Trial, small: Inputs, signature: Signature) -> Signature:
    """Lets a dict come back with the keys that the module has added to it, unless the module then reads them."""
    fresh, used = trial.flat.by_name(trial.flat.arguments(small)), list[Arguments]()
    dicts = {path: held for path, held, _ in containers(fresh) if isinstance(held, dict)}
    added = [path for path in trial.flat.edits.assigned if path[-1] not in dicts.get(path[:-1], path[-1:])]

    def carry_over(arguments: Arguments) -> None:
        for path in added:
            item_at(trial.flat.by_name(arguments), path[:-1])[path[-1]] = item_at(trial.flat.by_name(used[0]), path)

    if not added:
        return signature
    trial.reset()
    trial.outcome(trial.varied(small), used.append)
    if _are_alike(trial, small, partial(trial.outcome, small, carry_over)):
        for path in dict.fromkeys(path[:-1] for path in added):
            signature = _with_nest(signature, path, spare=tuple(each[-1] for each in added if each[:-1] == path))
    return signature


def _with_nest(signature: Signature, path: Path, **fields: Any) -> Signature:
    def changed(tree: Tree, rest: Path) -> Tree:
        if not isinstance(tree, Nest) or not rest:
            return replace(tree, **fields) if isinstance(tree, Nest) else tree
        pairs = zip(tree.keys if tree.kind == "dict" else range(len(tree.items)), tree.items)
        return replace(tree, items=tuple(changed(item, rest[1:]) if key == rest[0] else item for key, item in pairs))

    parameters = ((name, changed(tree, path[1:]) if name == path[0] else tree) for name, tree in signature.parameters)
    return replace(signature, parameters=tuple(parameters))
