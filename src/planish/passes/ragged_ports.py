"""Remove a graph's padding, and give it the further ports through which Ragged batches come and go."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from planish.errors import UnsupportedError
from planish.ir.graph import Graph, Value, builder
from planish.ir.interface import WANTS_PACKED, Port, Role, with_role
from planish.ir.types import BOOL, I64, ORDERED, STRING, TensorType
from planish.ops import Bind
from planish.ops.build import GraphBuilder, cast, reshape, sliced, where
from planish.passes.padding import Unpadded, remove_padding
from planish.passes.padding.tokens import Tokens

_MOST_NOTES = 3


def with_ragged_ports(graph: Graph, mask: str) -> tuple[Graph, str]:
    """Remove the padding, give the ports their roles, and say where work stays padded and why, if any does."""
    if graph.interface.initial_state or graph.interface.signature.writes:
        raise UnsupportedError(f"ragged={mask!r} cannot be used with a model that changes its buffers or its inputs.")
    unpadded = remove_padding(graph, mask)
    with GraphBuilder(unpadded.graph.copy()) as graph:
        flags = graph.inputs[graph.input_names.index(mask)]
        outputs = list(unpadded.token_outputs) if unpadded.packed else _zero_the_padding(graph, flags)
        ports = graph.interface
        graph.interface = replace(
            ports,
            input_ports=_in_role(_in_role(ports.input_ports, unpadded.token_inputs, "tokens"), [mask], "mask"),
            output_ports=_in_role(ports.output_ports, outputs, "tokens"),
        )
        tokens = with_role(graph.interface.output_ports, "tokens")
        has_texts = any(y.dtype == STRING and y.shape[:2] == flags.shape for y in graph.outputs)
        # Where padding has a say, a Ragged batch must not be given any. And no Ragged can be a piece of a sequence.
        if unpadded.ignores_padding and not has_texts and len(tokens) == len(outputs):
            _add_packed_outputs(graph, unpadded, tokens)
    notes = unpadded.notes[:_MOST_NOTES]
    if len(unpadded.notes) > _MOST_NOTES:
        notes.append(f"So it is in {len(unpadded.notes) - _MOST_NOTES} more places.")
    if not unpadded.packed:
        notes.insert(0, f"No padding could be removed with ragged={mask!r}.")
    return graph, " ".join(notes)


def _in_role(ports: Sequence[Port], tensors: Sequence[str], role: Role) -> tuple[Port, ...]:
    return tuple(replace(port, role=role) if port.is_tensor and port.tensors[0] in tensors else port for port in ports)


def _zero_the_padding(graph: Graph, mask: Value) -> list[str]:
    """Clear the padded positions of the outputs that begin with the mask's axes, and list those."""
    leading = list(map(Tokens(graph, mask).lead, graph.outputs))
    for i, y in enumerate(graph.outputs):
        if leading[i] and y.dtype in ORDERED:
            graph.outputs[i] = where(reshape(cast(mask, BOOL), (*mask.shape, *[1] * (y.rank - 2))), y, 0)
    return list(compress(graph.output_names, leading))


def _add_packed_outputs(graph: Graph, unpadded: Unpadded, tokens: Sequence[Port]) -> None:
    """Give each output of tokens a packed twin. A run gets one of the two, and the other has no rows."""
    builder().add(Bind((WANTS_PACKED,)), [graph.add_input(WANTS_PACKED.name, TensorType(I64, (1,)), "parameter")])
    graph.nodes.insert(0, graph.nodes.pop())  # a GPU would have to finish its work before it reads a size
    assert unpadded.kept is not None
    graph.add_output("positions", unpadded.kept, "kept")
    for port in tokens:
        i, packed = graph.output_names.index(port.tensors[0]), unpadded.token_outputs[port.tensors[0]]
        graph.outputs[i] = sliced(graph.outputs[i], 0, 0, graph.outputs[i].shape[0] * (1 - WANTS_PACKED.dim))
        graph.add_output(port.name, sliced(packed, 0, 0, packed.shape[0] * WANTS_PACKED.dim), "packed")
