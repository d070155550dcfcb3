"""Export takes tensors to lie in memory like its examples. This finds the inputs of which a module sees that."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from planish.errors import ModelError
from planish.frontends.torch.checking.trials import Inputs, Trial, copied
from planish.ir.pytree import MemoryLayout


def refuse_strided_samples(trial: Trial) -> None:
    for number, inputs in trial.samples.items():
        strided = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and not x.is_contiguous()}
        if strided and _minds(trial, inputs, {i: partial(_strided_like, x) for i, x in strided.items()}):
            hint = "An engine works on contiguous copies. Pass such samples if that is what you mean."
            raise ModelError(f"what the module does depends on the strides of samples[{number}].", hint)


def needed_layouts(trial: Trial, names: Sequence[str]) -> tuple[MemoryLayout, ...]:
    """For the inputs of which the module does not only see the values."""
    axes = {i: tuple(range(x.dim())) for i, x in enumerate(trial.small) if isinstance(x, torch.Tensor)}

    def blamed(layout: Callable[[Any], Any]) -> set[int]:
        """All inputs, if no single one makes the difference."""
        if not _minds(trial, trial.small, dict.fromkeys(axes, layout)):
            return set()
        return {i for i in axes if _minds(trial, trial.small, {i: layout})} or set(axes)

    strided, shifted = blamed(_with_gaps) | blamed(_with_channels_last), blamed(_shifted)
    return tuple(
        MemoryLayout(names[i], axes[i] if i in strided else None, 0 if i in shifted else None)
        for i in sorted(strided | shifted)
    )


def _minds(trial: Trial, inputs: Inputs, layouts: Mapping[int, Callable[[Any], Any]]) -> bool:
    """Other strides take other kernels, whose rounding may tip a choice. So it takes two sets of values to be sure."""
    for signs in (True, False):
        values = trial.varied(inputs, signs)
        laid_out = [layouts[i](x) if i in layouts else copied(x) for i, x in enumerate(values)]
        if all(laid_out[i].is_contiguous() and not laid_out[i].storage_offset() for i in layouts):
            return False
        if trial.is_like_usual(values, partial(trial.outcome, laid_out, copy=False), outliers=True):
            return False
    return True


def _strided_like(sample: Any, x: Any) -> Any:
    is_expanded = any(stride == 0 for stride in sample.stride())
    return _with_gaps(x) if is_expanded else x.new_empty_strided(x.shape, sample.stride()).copy_(x)


def _with_gaps(x: Any) -> Any:
    """With the axes in reverse, and every other place left out."""
    return x.new_zeros((*reversed(x.shape), 2))[..., 0].permute(list(reversed(range(x.dim())))).copy_(x)


def _with_channels_last(x: Any) -> Any:
    return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1) if x.dim() > 3 else copied(x)


def _shifted(x: Any) -> Any:
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)
