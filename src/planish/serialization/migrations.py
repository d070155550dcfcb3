"""Bringing the documents of an earlier format up to this one. They are read as JSON, so no old class is needed.

Machine code is never migrated, since only the release that made it runs it.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from planish.cache.members import Member
from planish.ir import dims
from planish.ir.interface import WANTS_PACKED, BatchAxis, Interface, Port, Role, unused
from planish.ir.payload import Payload
from planish.ir.types import I64, TensorType
from planish.serialization.codec import Decoder, Encoder, encode_interface

FORMAT = 2

Json: TypeAlias = Any
Members: TypeAlias = Mapping[str, Member]

_decode = Decoder().decode


def migrated(manifest: Json, members: Members) -> tuple[Json, Members]:
    """Give a file's manifest and members as this format has them."""
    if manifest["planish"] == FORMAT:
        return manifest, members
    graph, usual_sizes = json.loads(members["graph.json"].read().tobytes(), object_hook=_with_serial)
    fields = graph["graph"]
    accuracy, is_tuned = fields.pop("accuracy", []), fields.pop("is_tuned", True)
    interface = replace(_interface(fields), usual_sizes=_decode(usual_sizes))
    options = {
        "ragged": interface.mask and interface.mask.name,
        "precision": _lowest_precision(graph) if accuracy else "f32",
        "tune": "default" if is_tuned else "off",
    }
    saved = {"SavedGraph": {"graph": graph, "accuracy": accuracy}}
    documents = {"graph.json": saved, "interface.json": encode_interface(interface)}
    arrays = {name: member for name, member in members.items() if not name.startswith("code/")}
    written = {name: Member.of(json.dumps(document).encode()) for name, document in documents.items()}
    return {**manifest, "options": options}, arrays | written


def _with_serial(item: Json) -> Json:
    """Give a symbol its serial number. Format 1 had it only in the name, where no input's could begin with "#"."""
    match item:
        case {"symbol": [str(name), _, _] as parts}:
            parts.append((int(name[1:]) if name[1:].isdecimal() else 0) if name.startswith("#") else None)
    return item


def _lowest_precision(graph: Json) -> str:
    """Name the precision of a graph that was lowered. Format 1 does not say which was asked for."""
    text, precisions = json.dumps(graph), {"int8": "int8", "bfloat16": "bf16", "float16": "f16"}
    return next((name for dtype, name in precisions.items() if json.dumps({"dtype": dtype}) in text), "auto")


def _interface(graph: Json) -> Interface:
    """Take the names and the convention out of a graph's fields, and make its interface of them."""
    old = (graph.pop("convention", None) or {"Convention": {}})["Convention"]
    padding = (old.get("unpadding") or {"Unpadding": {}})["Unpadding"]
    if padding.get("at_once"):
        # Whether a run wants packed outputs was the first size of a last input that had no elements.
        graph["inputs"][-1] = Encoder().encode(TensorType(I64, (1,)))
        bind = {"op": {"Bind": {"symbols": Encoder().encode([WANTS_PACKED])}}, "inputs": [len(graph["inputs"]) - 1]}
        graph["nodes"].insert(0, bind | {"results": [], "sources": []})
    types = list(_value_types(graph))
    inputs = _Tensors(graph.pop("input_names"), graph["inputs"])
    outputs = _Tensors(graph.pop("output_names"), [types[number] for number in graph["outputs"]])

    given = inputs.ports(old.get("inputs"), None)
    batch_sizes = Interface(tuple(given.values())).batch_sizes
    made = outputs.ports(old.get("outputs"), batch_sizes)
    for name in given.keys() & padding.get("inputs", ()):
        given[name] = replace(given[name], role="tokens")
    for name in made.keys() & padding.get("outputs", ()):
        made[name] = replace(made[name], role="tokens")
    if padding:
        given[padding["mask"]] = replace(given[padding["mask"]], role="mask")
    for state in (each["State"] for each in old.get("state", ())):
        port = given[state["input"]]
        # Only its type is written, since both formats keep its contents in the same member.
        initial = Payload(np.broadcast_to(np.zeros((), port.dtype), state["initial"]["array"][2]))
        given[port.name] = replace(port, role="state", initial=initial)
        made[state["output"]] = replace(made[state["output"]], name=port.name, role="state")

    input_ports, output_ports = list(given.values()), list(made.values())
    if padding.get("at_once"):
        input_ports.append(inputs.next_port(WANTS_PACKED.name, "parameter"))
        if made.keys() >= set(padding["outputs"]):  # or else some are pieces of a sequence
            output_ports.append(outputs.next_port("positions", "kept"))
            output_ports += [outputs.next_port(name, "packed") for name in padding["outputs"]]
    signature = _decode(old.get("signature"))
    return Interface(tuple(input_ports), tuple(output_ports), inputs.names, outputs.names, signature)


class _Tensors:
    """Deals a graph's inputs or outputs to ports in order, which is how format 1 found them."""

    def __init__(self, names: list[str], types: Json) -> None:
        self.names: tuple[str, ...] = ()
        for name in names:
            self.names += (unused(name, self.names),)
        self._left = zip(self.names, _decode(types))

    def next_port(self, name: str, role: Role = "plain", batch_sizes: Collection[int | str] | None = None) -> Port:
        tensor, type = next(self._left)
        padded = type.with_shape(*(dims.substitute(size, {WANTS_PACKED: 0}) for size in type.shape))
        port = Port(name, type.dtype, (), role=role, tensors=(tensor,))
        return port.of_type(padded if role == "plain" else type, batch_sizes)

    def ports(self, parcels: Json, batch_sizes: Collection[int | str] | None) -> dict[str, Port]:
        if parcels is None:
            return {name: self.next_port(name, "plain", batch_sizes) for name in self.names}
        return {each["Parcel"]["name"]: self._port(batch_sizes, **each["Parcel"]) for each in parcels}

    def _port(self, batch_sizes: Collection[int | str] | None, pieces: int | None, **fields: Json) -> Port:
        name, shape = fields["name"], _decode(fields["shape"])
        if (fields["kind"], fields["optional"], pieces) == ("tensor", False, 1):
            port = self.next_port(name, "plain", batch_sizes)
            # Only the text tells which sizes a long broadcast is of, since it has a symbol of its own.
            if not port.batch_axis and (sides := re.fullmatch(r"broadcast\((.*)\)", str(shape[0]) if shape else "")):
                inner = tuple(size for size in shape[1:] if isinstance(size, str))
                port = replace(port, batch_axis=BatchAxis(tuple(sides[1].split(", ")), inner))
            return replace(port, shape=shape)
        names = (tensor for tensor, _ in self._left)
        fields.update(dtype=_decode(fields["dtype"]), shape=("...",) if shape is None else shape)
        return Port(
            **fields,
            dims=shape and tuple(size if isinstance(size, int) else None for size in shape),
            presence=next(names) if fields["optional"] else None,
            tensors=tuple(next(names) for _ in range(1 if pieces is None else pieces)),
            table=next(names) if pieces is None else None,
        )


def _value_types(item: Json) -> Iterator[Json]:
    """List the types of the values in a graph's fields, and in the graphs within, in the order of their numbers."""
    if isinstance(item, dict) and "nodes" in item:
        yield from item["inputs"]
        for node in item["nodes"]:
            yield from _value_types(node["op"])
            yield from node["results"]
    elif isinstance(item, dict | list):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _value_types(part)
