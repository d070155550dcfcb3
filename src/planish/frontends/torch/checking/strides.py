"""Export takes tensors to lie in memory like its examples. This finds the inputs of which a module sees that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from planish.errors import ModelError
from planish.frontends.torch.checking.trials import Inputs, Trial, are_close, copied
from planish.ir.pytree import MemoryLayout, Signature


def with_layouts(trial: Trial, signature: Signature, names: Sequence[str]) -> Signature:
    """Marks the inputs of which the module does not only see the values."""
    axes = {i: tuple(range(x.dim())) for i, x in enumerate(trial.small) if isinstance(x, torch.Tensor)}
    strided_layouts = _with_gaps, _with_channels_last, _with_steps
    # As after `x = x.contiguous()`, a change in place may reach only an input that is contiguous.
    spared = [
        i
        for i in map(names.index, dict(signature.writes))
        if _minds(trial, trial.small, {i: _with_gaps})
        if not any(_minds(trial, trial.small, {i: layout}, [i]) for layout in strided_layouts)
    ]

    def blamed(layout: Callable[[Any], Any]) -> set[int]:
        """All inputs, if no single one makes the difference."""
        if not _minds(trial, trial.small, dict.fromkeys(axes, layout), spared):
            return set()
        return {i for i in axes if _minds(trial, trial.small, {i: layout}, spared)} or set(axes)

    for number, inputs in trial.samples.items():
        like = {i: partial(_strided_like, inputs[i]) for i in axes if not inputs[i].is_contiguous()}
        if _minds(trial, inputs, like, spared):
            hint = "An engine works on contiguous copies. Pass such samples if that is what you mean."
            raise ModelError(f"what the module does depends on the strides of samples[{number}].", hint)
    strided, shifted = blamed(_with_gaps) | blamed(_with_channels_last), blamed(_shifted)
    layouts = (
        MemoryLayout(names[i], axes[i] if i in strided else None, 0 if i in shifted else None, i in spared)
        for i in sorted(strided | shifted | set(spared))
    )
    return replace(signature, layouts=tuple(layouts))


def _minds(
    trial: Trial, inputs: Inputs, layouts: Mapping[int, Callable[[Any], Any]], spared: Sequence[int] = ()
) -> bool:
    """Other strides take other kernels, whose rounding may tip a choice. So it takes two sets of values to be sure."""
    for scale in (2, None):
        values = trial.varied(inputs, scale)
        laid_out = [layouts[i](x) if i in layouts else copied(x) for i, x in enumerate(values)]
        if all(laid_out[i].is_contiguous() and not laid_out[i].storage_offset() for i in layouts):
            return False
        usual, other = trial.first_outcome(values), trial.first_outcome(laid_out, copy=False)
        if not usual or not other:
            return False
        unchanged = {("inputs", i): values[i] for i in spared if not laid_out[i].is_contiguous()}
        if are_close(replace(usual, leaves=usual.leaves | unchanged), other, is_loose=True):
            return False
    # Random numbers fall on other elements where the strides differ.
    reseeded = trial.first_outcome(values, seed=1)
    return bool(usual and reseeded and are_close(usual, reseeded, is_loose=True))


def _strided_like(sample: Any, x: Any) -> Any:
    is_expanded = any(stride == 0 for stride in sample.stride())
    return _with_gaps(x) if is_expanded else x.new_empty_strided(x.shape, sample.stride()).copy_(x)


def _with_gaps(x: Any) -> Any:
    """With the axes in reverse, and every other place left out."""
    return x.new_zeros((*reversed(x.shape), 2))[..., 0].permute(list(reversed(range(x.dim())))).copy_(x)


def _with_steps(x: Any) -> Any:
    return x.new_zeros((*x.shape, 2))[..., 0].copy_(x)


def _with_channels_last(x: Any) -> Any:
    return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1) if x.dim() > 3 else copied(x)


def _shifted(x: Any) -> Any:
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)
