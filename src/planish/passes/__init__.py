"""Graph to graph, for every device. No pass changes a result by more than rounding."""

from collections.abc import Callable
from functools import partial, reduce

from planish.ir.graph import Graph
from planish.passes import arithmetic, attention, broadcasts, functions, gathers, rotary, scales, views
from planish.passes.horizontal_fusion import fuse_horizontally
from planish.passes.loops import hoist_products
from planish.passes.rules import apply_rules, rules_of
from planish.passes.upsampling import move_upsampling

__all__ = ["PASSES", "optimize"]

_SIMPLIFY = views, broadcasts, gathers, arithmetic

# Recognition waits for the simple spellings, and a scale goes into weights only if nothing recognised has taken it.
PASSES: dict[str, Callable[[Graph], Graph]] = {
    "simplify": partial(apply_rules, rules=rules_of(*_SIMPLIFY)),
    "recognise": partial(apply_rules, rules=rules_of(*_SIMPLIFY, functions, attention)),
    "fold_scales": partial(apply_rules, rules=rules_of(*_SIMPLIFY, scales, rotary)),
    "move_upsampling": move_upsampling,
    "hoist_products": hoist_products,
    "fuse_horizontally": fuse_horizontally,
}


def optimize(graph: Graph) -> Graph:
    """An equal graph that is cheaper to run."""
    return reduce(lambda graph, run: run(graph), PASSES.values(), graph)
