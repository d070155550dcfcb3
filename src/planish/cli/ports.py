"""Inputs and outputs as users see them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from planish.cli.terminal import say
from planish.engine import Port
from planish.errors import InputError
from planish.ir.convention import Convention, Parcel, plain_parcels
from planish.ir.graph import Graph
from planish.ir.types import STRING, DType
from planish.runtime.executable import Executable

AnyPort: TypeAlias = Port | Parcel


def convention_of(owner: Graph | Executable) -> Convention:
    if owner.convention:
        return owner.convention
    if isinstance(owner, Executable):
        return Convention(plain_parcels(owner.inputs), plain_parcels(owner.outputs))
    inputs, outputs = (x.type for x in owner.inputs), (y.type for y in owner.outputs)
    return Convention(plain_parcels(zip(owner.input_names, inputs)), plain_parcels(zip(owner.output_names, outputs)))


def users_ports(owner: Graph | Executable) -> tuple[list[Parcel], list[Parcel]]:
    """The inputs and the outputs, without the state that an engine keeps to itself."""
    convention = convention_of(owner)
    return (
        [each for each in convention.inputs if all(each.name != state.input for state in convention.state)],
        [each for each in convention.outputs if all(each.name != state.output for state in convention.state)],
    )


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def type_text(dtype: DType, shape: Sequence[object] | None) -> str:
    return f"{dtype_name(dtype)}[{'...' if shape is None else ', '.join(map(str, shape))}]"


def port_text(port: AnyPort) -> str:
    return "optional " * port.optional + "sequence of " * (port.kind == "sequence") + type_text(port.dtype, port.shape)


def value_text(value: Any) -> str:
    if isinstance(value, list):
        return f"sequence of {len(value)}"
    return "absent" if value is None else type_text(value.dtype, value.shape)


def port_record(port: AnyPort) -> dict[str, Any]:
    shape = None if port.shape is None else list(port.shape)
    dtype = dtype_name(port.dtype)
    return {"name": port.name, "dtype": dtype, "shape": shape, "kind": port.kind, "optional": port.optional}


def say_port(role: str, name: str, text: str) -> None:
    say(f"  {role:6} {name}: {text}")


def say_ports(inputs: Sequence[AnyPort], outputs: Sequence[AnyPort]) -> None:
    for role, ports in {"input": inputs, "output": outputs}.items():
        for port in ports:
            say_port(role, port.name, port_text(port))


def say_accuracy(accuracy: Mapping[str, float]) -> None:
    for name, error in accuracy.items():
        say(f"  error of {name} on the samples: {error:.1e}")


def is_numeric_tensor(port: AnyPort) -> bool:
    return port.kind == "tensor" and not port.optional and port.dtype != STRING


def refuse(reason: str, inputs: Sequence[AnyPort], outputs: Sequence[AnyPort], hint: str) -> None:
    """Unless both lists are empty."""
    roles = {"input": inputs, "output": outputs}
    if listed := [f"{role} {port.name!r} ({port_text(port)})" for role, ports in roles.items() for port in ports]:
        raise InputError(f"{reason} {' or '.join(listed)}.", hint)
