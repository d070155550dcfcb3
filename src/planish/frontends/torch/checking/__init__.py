"""Finding what export has left out or assumed without a word, by running a module beside it."""

from dataclasses import replace

from planish.frontends.torch.checking.keys import with_orders, with_spare_keys
from planish.frontends.torch.checking.python_state import refuse_python_state
from planish.frontends.torch.checking.snapshots import Snapshot
from planish.frontends.torch.checking.strides import needed_layouts, refuse_strided_samples
from planish.frontends.torch.checking.trials import Trial
from planish.frontends.torch.checking.unit_sizes import refuse_unit_samples, unit_guards
from planish.frontends.torch.program import Program

__all__ = ["Snapshot", "Trial", "checked"]


def checked(program: Program, trial: Trial) -> Program:
    """Adds the conditions on which the program gives the module's results, or refuses the module."""
    names, signature = list(program.inputs.values()), program.signature
    refuse_python_state(trial)
    refuse_unit_samples(trial)
    guards = unit_guards(trial, names)
    if not trial.is_random:  # random numbers fall on other elements where the strides differ
        refuse_strided_samples(trial)
        signature = replace(signature, layouts=needed_layouts(trial, names))
    signature = with_spare_keys(trial, with_orders(trial, signature))
    return replace(program, signature=signature, guards=[*program.guards, *guards])
