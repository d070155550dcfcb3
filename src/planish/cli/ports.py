"""Inputs and outputs as users see them."""

from collections.abc import Mapping, Sequence
from typing import Any

from planish.cli.terminal import say
from planish.errors import InputError
from planish.ir.interface import Port
from planish.ir.types import STRING, DType


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name


def type_text(dtype: DType, shape: Sequence[object] | None) -> str:
    return f"{dtype_name(dtype)}[{'...' if shape is None else ', '.join(map(str, shape))}]"


def port_text(port: Port) -> str:
    return "optional " * port.optional + "sequence of " * (port.kind == "sequence") + type_text(port.dtype, port.shape)


def value_text(value: Any) -> str:
    if isinstance(value, list):
        return f"sequence of {len(value)}"
    return "absent" if value is None else type_text(value.dtype, value.shape)


def port_record(port: Port) -> dict[str, Any]:
    shape = None if port.dims is None else list(port.shape)
    dtype = dtype_name(port.dtype)
    return {"name": port.name, "dtype": dtype, "shape": shape, "kind": port.kind, "optional": port.optional}


def say_port(role: str, name: str, text: str) -> None:
    say(f"  {role:6} {name}: {text}")


def say_ports(inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    for role, ports in {"input": inputs, "output": outputs}.items():
        for port in ports:
            say_port(role, port.name, port_text(port))


def say_accuracy(accuracy: Mapping[str, float]) -> None:
    for name, error in accuracy.items():
        say(f"  error of {name} on the samples: {error:.1e}")


def is_numeric_tensor(port: Port) -> bool:
    return port.kind == "tensor" and not port.optional and port.dtype != STRING


def refuse(reason: str, inputs: Sequence[Port], outputs: Sequence[Port], hint: str) -> None:
    """Unless both lists are empty."""
    roles = {"input": inputs, "output": outputs}
    if listed := [f"{role} {port.name!r} ({port_text(port)})" for role, ports in roles.items() for port in ports]:
        raise InputError(f"{reason} {' or '.join(listed)}.", hint)
