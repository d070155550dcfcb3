"""Graphs and executables as JSON. Reading makes only registered records, and imports nothing that a file names."""

import base64
import importlib
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from planish.ir import records
from planish.ir.dims import Call, Polynomial, Symbol
from planish.ir.graph import Graph, Node, Op, Value
from planish.ir.interface import Interface
from planish.ir.payload import Payload
from planish.ir.types import DTYPES, DType

records.register(Call)  # it cannot register itself, since records are built on dimensions
STATE = "state/"
_DTYPES = {dtype.name: dtype for dtype in DTYPES}
# The modules that register a back end's records. Like the operators, they are imported only for a file that has some.
_HOMES = {"CpuCode": "planish.backends.cpu.runtime.code", "GpuCode": "planish.backends.cuda.runtime.code"}


def _no_arrays(*_: object) -> NoReturn:
    raise ValueError("this document cannot hold an array")


def encode_interface(interface: Interface) -> Any:
    """Write an interface as JSON. Its arrays are the members that a save fills with the state of that moment."""
    members = (f"{STATE}{number}" for number in itertools.count())
    return Encoder(lambda _: next(members)).encode(interface)


class Encoder:
    """Writes records as JSON. Tuples become lists, and whatever else JSON lacks becomes {kind: contents}."""

    def __init__(self, store: Callable[[Payload], str] = _no_arrays) -> None:
        self._store = store
        self._numbers: dict[Value, int] = {}
        self._done: dict[int, tuple[Any, Any]] = {}  # by identity, with the item, so that no other takes its place

    def encode(self, item: Any) -> Any:
        if item is None or isinstance(item, (int, str)):
            return item
        if id(item) not in self._done or isinstance(item, Payload):  # which `store` may put in several places
            self._done[id(item)] = item, self._encode(item)
        return self._done[id(item)][1]

    def _encode(self, item: Any) -> Any:
        match item:
            case float():
                return {"float": item.hex()}
            case tuple() | list():
                return [self.encode(part) for part in item]
            case bytes():
                return {"bytes": base64.b64encode(item).decode()}
            case np.dtype():
                return {"dtype": item.name}
            case Symbol():
                return {"symbol": [item.name, item.low, item.high, item.serial]}
            case Polynomial():
                return {"sum": self.encode(item.terms)}
            case Payload():
                return {"array": [self._store(item), item.array.dtype.name, list(item.array.shape)]}
            case Graph():
                return {"graph": self._graph(item)}
        return {
            records.WIRE_NAMES[type(item)]: {name: self.encode(part) for name, part in records.fields(item).items()}
        }

    def _graph(self, graph: Graph) -> dict[str, Any]:
        """Write all but the interface. Values are numbered in the order in which they are made, across regions."""

        def define(values: list[Value] | tuple[Value, ...]) -> Any:
            for value in values:
                self._numbers[value] = len(self._numbers)
            return self.encode([value.type for value in values])

        def node_fields(node: Node) -> dict[str, Any]:
            inputs = [self._numbers[value] for value in node.inputs]
            return {
                "op": self.encode(node.op),
                "inputs": inputs,
                "results": define(node.outputs),
                "sources": node.sources,
            }

        return {
            "inputs": define(graph.inputs),
            "nodes": [node_fields(node) for node in graph.nodes],
            "outputs": [self._numbers[value] for value in graph.outputs],
        }


class Decoder:
    def __init__(self, fetch: Callable[[str, DType, tuple[int, ...]], Payload] = _no_arrays) -> None:
        self._fetch = fetch
        self._values: list[Value] = []

    def decode(self, item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(self.decode, item))
        if not isinstance(item, dict):
            return item
        ((kind, contents),) = item.items()
        match kind:
            case "float":
                return float.fromhex(contents)
            case "bytes":
                return base64.b64decode(contents)
            case "dtype":
                return _DTYPES[contents]
            case "symbol":
                return Symbol(*contents)
            case "sum":
                return Polynomial(self.decode(contents))
            case "array":
                name, dtype, shape = contents
                return self._fetch(name, _DTYPES[dtype], tuple(shape))
            case "graph":
                return self._graph(contents)
        if kind not in records.STORED:
            importlib.import_module(_HOMES.get(kind, "planish.ops"))
        record = records.STORED[kind](**{name: self.decode(part) for name, part in contents.items()})
        return record.linked() if isinstance(record, Op) else record

    def _graph(self, contents: dict[str, Any]) -> Graph:
        def define(types: Any, node: Node | None = None) -> list[Value]:
            values = [Value(type, node) for type in self.decode(types)]
            self._values += values
            return values

        graph = Graph(define(contents["inputs"]))
        for fields in contents["nodes"]:
            inputs = tuple(self._values[number] for number in fields["inputs"])
            node = Node(self.decode(fields["op"]), inputs, tuple(fields["sources"]))
            node.outputs = tuple(define(fields["results"], node))
            graph.nodes.append(node)
        graph.outputs = [self._values[number] for number in contents["outputs"]]
        return graph
