"""The questions that a model's Python asks about dynamic sizes, including those that export answers without a guard."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy

# The Python modules through which a question about a symbolic size passes.
_BETWEEN = "torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes"


class Conditions(dict[Any, None]):
    """The answers that a call got, in their order, each as a formula that is true."""

    @contextmanager
    def noting(self, shape_env: Any, sizes: Mapping[Any, int] | None = None) -> Iterator[None]:
        """With `sizes`, it also gives the answers, and no guard is added."""

        def answer(node: Any, *args: Any, **kwargs: Any) -> Any:
            if not node.expr.free_symbols <= shape_env.backed_var_to_val.keys():  # it depends on data
                return evaluate(node, *args, **kwargs)
            result = value_of(node.expr, sizes) if sizes else evaluate(node, *args, **kwargs)
            frame = sys._getframe(1)
            while frame.f_globals.get("__name__") in _BETWEEN and frame.f_back:
                frame = frame.f_back
            if not frame.f_globals.get("__name__", "").startswith(("torch.", "planish.")):
                self[(node.expr if result else ~node.expr) if node.is_bool() else sympy.Eq(node.expr, result)] = None
            return result

        evaluate, shape_env.evaluate_sym_node = shape_env.evaluate_sym_node, answer
        try:
            yield
        finally:
            del shape_env.evaluate_sym_node


def value_of(formula: Any, sizes: Mapping[Any, int]) -> Any:
    """A size that depends on data counts as 1."""
    return formula.xreplace({symbol: sympy.Integer(sizes.get(symbol, 1)) for symbol in formula.free_symbols})
