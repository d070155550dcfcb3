"""What must hold for every graph. A violation is a fault of planish, or of a damaged engine file."""

from planish.ir import records
from planish.ir.dims import Symbol
from planish.ir.graph import Builder, Graph, Value


class InvalidGraph(Exception):
    pass


def verify(graph: Graph) -> None:
    if (len(graph.inputs), len(graph.outputs)) != (len(graph.input_names), len(graph.output_names)):
        raise InvalidGraph("inputs and outputs need one name each")
    interface = graph.interface
    fed = sorted(name for port in interface.input_ports for name in port.all_tensors)
    read = {name for port in interface.output_ports for name in port.all_tensors}
    if fed != sorted(set(interface.input_tensors)) or not read <= set(interface.output_tensors):
        raise InvalidGraph("the ports do not name the graph's tensors")
    _verify(graph, set(), set())


def _verify(graph: Graph, outer_values: set[Value], outer_symbols: set[Symbol]) -> None:
    values = outer_values | set(graph.inputs)
    symbols = outer_symbols | graph.input_symbols
    for node in graph.nodes:
        name = f"{type(node.op).__name__} from {node.sources}"
        if not values.issuperset(node.inputs):
            raise InvalidGraph(f"{name} reads a value before it is made")
        for region in node.regions:
            _verify(region, values, symbols)
        if not symbols.isdisjoint(node.op.binds):
            raise InvalidGraph(f"{name} binds a symbol a second time")
        symbols.update(node.op.binds)
        stored = tuple(value.type for value in node.outputs)
        if unbound := records.symbols_in((node.op, stored)) - symbols:
            raise InvalidGraph(f"{name} uses the unbound symbols {sorted(map(str, unbound))}")
        with Builder(Graph()):  # takes the checks that the shape rule asks for
            inferred = node.op.infer(*(value.type for value in node.inputs))
        if stored != (inferred if isinstance(inferred, tuple) else (inferred,)):
            raise InvalidGraph(f"{name} has the types {stored}, but its shape rule gives {inferred}")
        values.update(node.outputs)
    if not values.issuperset(graph.outputs):
        raise InvalidGraph("an output is never made")
