"""Padding removal: the real tokens of a batch are packed once, and stay so wherever that gives the same results.

`axes` follows the tokens through operators' axis maps, and `ranges` knows what the mask makes of a value. From these
`attention` and `readers` prove where padding has no say, `plan` decides, and `rewriting` builds on `packing`.
Before that, `ties` finds the inputs that share the mask's sizes. After it, `leaks` looks at what stays padded.
"""

from dataclasses import dataclass

from planish import ops
from planish.errors import ModelError
from planish.ir import dims
from planish.ir.graph import Graph, Value
from planish.ir.types import ORDERED
from planish.passes import optimize
from planish.passes.padding import spellings
from planish.passes.padding.leaks import notices_padding
from planish.passes.padding.plan import PaddingPlan
from planish.passes.padding.quantizing import with_row_ranges
from planish.passes.padding.readers import Picking
from planish.passes.padding.rewriting import Rewriting
from planish.passes.padding.ties import tie_to_mask
from planish.passes.rules import apply_rules, rules_of

__all__ = ["Unpadded", "remove_padding", "would_gain"]

_ROW_RANGES = (
    "Dynamic quantisation now takes each row's range from its own real tokens, as in a run of that row alone, "
    "and not from the whole padded batch. So results differ from the padded model's by the error of quantising."
)


@dataclass(frozen=True)
class Unpadded:
    graph: Graph  # with the same padded inputs and outputs; the original if nothing is packed
    notes: list[str]  # why work stays padded
    packed: bool
    token_inputs: list[str]  # those that begin with the mask's two axes
    token_outputs: dict[str, Value]  # for each output that does, its values at the kept positions
    # Flags of the mask's shape. Besides the real positions they have the first of an empty row, those that the model
    # picks, and whole rows where results depend on their padding.
    kept: Value | None = None
    ignores_padding: bool = False  # a row gives what it would give alone, unless some of its padding is kept


def remove_padding(graph: Graph, mask: str) -> Unpadded:
    """Pack the tokens at which the input `mask` is not 0. The graph must be optimised, so that attention is found."""
    tied = tie_to_mask(graph, _mask_input(graph, mask))
    if tied and (unpadded := _unpadded(optimize(tied), mask)).packed:
        return unpadded
    return _unpadded(graph, mask)


def _unpadded(graph: Graph, mask: str) -> Unpadded:
    flags = _mask_input(graph, mask)
    token_inputs = [name for name, x in zip(graph.input_names, graph.inputs) if x.shape[:2] == flags.shape]
    if not _may_be_mask(flags):
        return Unpadded(graph, [f"A mask of the shape {flags.shape} leaves nothing to pack."], False, token_inputs, {})
    respelled, plan, has_row_ranges = _planned(graph, mask)
    notes = [f"{reason[0].upper()}{reason[1:]}, so what it depends on stays padded." for reason in plan.notes]
    if not plan.saves_work:
        notes += [] if notes and len(token_inputs) > 1 else _other_causes(graph, mask, flags, bool(notes))
        return Unpadded(graph, notes, False, token_inputs, {})
    new = Rewriting(respelled, plan)
    ignores_padding = not notes and not notices_padding(respelled, plan)
    notes = [_ROW_RANGES] * has_row_ranges + notes
    return Unpadded(new.graph, notes, True, token_inputs, new.token_outputs, new.packing.kept, ignores_padding)


def _planned(graph: Graph, mask: str) -> tuple[Graph, PaddingPlan, bool]:
    """The graph as it is respelled, its plan, and whether dynamic quantisation has a range for each row."""
    graph = apply_rules(graph, rules_of(spellings))
    if own := with_row_ranges(graph, _mask_input(graph, mask)):
        plan = PaddingPlan(own.graph, _mask_input(own.graph, mask), own.extremes)
        if own.scaled.isdisjoint(y for node in plan.padded for y in node.outputs):
            return own.graph, plan, True
    return graph, PaddingPlan(graph, _mask_input(graph, mask)), False


def would_gain(graph: Graph) -> str | None:
    """An input that keeps the positions where it is 0 out of attention or pooling, so that products could skip them."""
    for name, x in zip(graph.input_names, graph.inputs):
        if _may_be_mask(x):
            tied = tie_to_mask(graph, x)
            _, plan, _ = _planned(optimize(tied) if tied else graph, name)
            working = {type(node.op) for node in plan.packed if node.operations != 0}
            masks = ops.Attention in working or any(not isinstance(each, Picking) for each in plan.readers.values())
            if masks and working - {ops.Attention}:
                return name
    return None


def _may_be_mask(x: Value) -> bool:
    return x.rank == 2 and x.dtype in ORDERED and x.shape[0] != 0 and dims.bounds(x.shape[1])[1] > 1


def _mask_input(graph: Graph, name: str) -> Value:
    if name not in graph.input_names:
        raise ModelError(f"the padding mask {name!r} is not one of the model's inputs, which are {graph.input_names}")
    mask = graph.inputs[graph.input_names.index(name)]
    if mask.rank != 2 or mask.dtype not in ORDERED:
        raise ModelError(f"the padding mask {name!r} must be [batch, tokens] of numbers or booleans, not {mask.type}")
    return mask


def _other_causes(graph: Graph, name: str, mask: Value, explained: bool) -> list[str]:
    shapes = ", ".join(f"{other!r} is {x.type}" for other, x in zip(graph.input_names, graph.inputs))
    if any(x.rank > 1 and x.shape[:2] != mask.shape and dims.symbols(*x.shape[:2]) for x in graph.inputs):
        return [f"Inputs count as tokens only if their first two sizes have the names of those of {name!r}: {shapes}."]
    return [] if explained else [f"No output is computed token by token along the axes of {name!r}: {shapes}."]
