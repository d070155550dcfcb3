"""Inputs and outputs as users see them."""

from collections.abc import Mapping, Sequence
from typing import Any

from planish.cli.terminal import say
from planish.interface.text import dtype_name, port_text
from planish.ir.interface import Port


def port_record(port: Port) -> dict[str, Any]:
    shape = None if port.dims is None else list(port.shape)
    dtype = dtype_name(port.dtype)
    return {"name": port.name, "dtype": dtype, "shape": shape, "kind": port.kind, "optional": port.optional}


def say_port(side: str, name: str, text: str) -> None:
    say(f"  {side:6} {name}: {text}")


def say_ports(inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    for side, ports in {"input": inputs, "output": outputs}.items():
        for port in ports:
            say_port(side, port.name, port_text(port))


def say_accuracy(accuracy: Mapping[str, float]) -> None:
    for name, error in accuracy.items():
        say(f"  error of {name} on the samples: {error:.1e}")
