"""Rewrite rules, and the driver that applies them while it rebuilds a graph."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias

from planish.ir.graph import Graph, Node, Op, Value, builder
from planish.ir.rewrite import rebuild
from planish.ops.build import GraphBuilder
from planish.passes.patterns import Hole, Match, Pattern

_log = logging.getLogger("planish.passes")


@dataclass(frozen=True)
class Declined:
    """A near miss. The logger `planish.passes` shows the reason at the debug level."""

    reason: str


# None is for what is not even near.
Outcome: TypeAlias = Value | Declined | None


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: Pattern
    replace: Callable[..., Outcome]
    takes_result: bool
    exclusive: bool


def rewrite(pattern: Callable[..., Pattern], *, exclusive: bool = False) -> Callable[[Callable[..., Outcome]], Rule]:
    """Make a rule of a function that builds a replacement for whatever fits the pattern.

    The two share their parameters' names, and the function's annotations say what each hole takes. A parameter
    named `result` gets the value to be replaced. An `exclusive` rule applies only if nothing else reads the values
    inside the pattern, which would then be computed twice.
    """

    def define(replace: Callable[..., Outcome]) -> Rule:
        parameters = inspect.signature(replace).parameters
        holes = {name: Hole(name, parameters[name].annotation) for name in inspect.signature(pattern).parameters}
        return Rule(replace.__name__, pattern(**holes), replace, "result" in parameters, exclusive)

    return define


def rules_of(*modules: ModuleType) -> list[Rule]:
    """List the rules of some modules, in the order in which they are written and so are tried."""
    return [item for module in modules for item in vars(module).values() if isinstance(item, Rule)]


def apply_rules(graph: Graph, rules: Iterable[Rule]) -> Graph:
    """Rewrite a graph in one sweep. Rules see rewritten operands, and what they make meets the rules in turn."""
    driver = _Driver(graph, list(rules))
    return rebuild(graph, driver, driver.visit)


def readers(value: Value) -> int:
    """For rules: how often the graph reads a value. A read from inside a region counts more than once."""
    driver = builder()
    assert isinstance(driver, _Driver)
    return driver.reads[value]


class _Driver(GraphBuilder):
    """Counts the reads of each new value, by live new nodes and by old nodes that are yet to be visited.

    The counts also tell which nodes a replacement killed, and so whose sources it inherits.
    """

    def __init__(self, old: Graph, rules: list[Rule]) -> None:
        super().__init__()
        self.rules = rules
        self.rules_by_root: dict[type[Op], list[Rule]] = {}
        self.reads: Counter[Value] = Counter()
        self.old_reads: Counter[Value] = Counter()
        for graph in [old, *old.regions()]:
            self.old_reads.update({value: len(users) for value, users in graph.users().items()})

    def visit(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if len(node.outputs) != 1 or node.regions:
            return None
        (result,) = self.add(node.op, inputs)
        born = self._count(result, self.old_reads[node.output])
        killed = [dead for value in inputs for dead in self._count(value, -1)]
        inherited = [source for dead in reversed(killed) if dead.inputs for source in dead.sources]
        for heir in born:
            heir.sources = tuple(dict.fromkeys([*inherited, *heir.sources]))
        return [result]

    def _count(self, value: Value, change: int) -> list[Node]:
        """Change a value's count of reads, and give the nodes that thereby come to life or die."""
        turned, pending = [], [(value, change)]
        while pending:
            value, change = pending.pop()
            was_read = self.reads[value] > 0
            self.reads[value] += change
            node = value.node
            if was_read != (self.reads[value] > 0) and node and len(node.outputs) == 1 and not node.regions:
                turned.append(node)
                pending.extend((operand, -1 if was_read else 1) for operand in node.inputs)
        return turned

    def simplify(self, node: Node) -> Value | None:
        if len(node.outputs) != 1 or not node.inputs:
            return None
        if (folded := super().simplify(node)) is not None:
            return folded
        kind = type(node.op)
        if kind not in self.rules_by_root:
            self.rules_by_root[kind] = [rule for rule in self.rules if rule.pattern.may_start_with(kind)]
        for rule in self.rules_by_root[kind]:
            for match in rule.pattern.matches(node.output, Match()):
                outcome = self._attempt(rule, match, node.output)
                if isinstance(outcome, Value):
                    return outcome
                if outcome is not None:
                    _log.debug("%s declined %s: %s", rule.name, self.sources, outcome.reason)
        return None

    def _attempt(self, rule: Rule, match: Match, result: Value) -> Outcome:
        if rule.exclusive:
            inside = Counter(operand for value in set(match.covered) for operand in value.operands)
            if any(self.reads[value] > inside[value] for value in match.covered[1:]):
                return Declined("a value inside the pattern has another reader")
        outcome = rule.replace(**match.holes, **({"result": result} if rule.takes_result else {}))
        if isinstance(outcome, Value) and outcome.type != result.type:
            return Declined(f"the replacement would be {outcome.type}, not {result.type}")
        return outcome
