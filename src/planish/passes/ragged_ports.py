"""Remove a graph's padding, and give it the further ports through which Ragged batches come and go."""

from dataclasses import replace

from planish.errors import UnsupportedError
from planish.ir.convention import Convention, Unpadding, plain_parcels
from planish.ir.dims import Symbol
from planish.ir.graph import Graph
from planish.ir.types import BOOL, ORDERED, STRING, TensorType
from planish.ops.build import GraphBuilder, cast, reshape, sliced, where
from planish.passes.padding import remove_padding
from planish.passes.padding.tokens import Tokens

# 1 in a run that wants its token outputs packed, and 0 in one that wants them padded. The other kind is then empty.
_WANTS_PACKED = Symbol("#ragged", 0, 1, serial=0)
_MOST_NOTES = 3


def with_ragged_ports(graph: Graph, mask: str) -> tuple[Graph, str]:
    """Also says where work stays padded, and why, if any does. See `Unpadding` for the ports."""
    signature = graph.convention.signature if graph.convention else None
    if graph.convention and (graph.convention.state or (signature and signature.writes)):
        raise UnsupportedError(f"ragged={mask!r} cannot be used with a model that changes its buffers or its inputs.")
    if graph.convention and graph.convention.is_plain:
        graph = replace(graph, convention=None)  # its sizes may be renamed
    unpadded = remove_padding(graph, mask)
    graph = unpadded.graph
    convention = graph.convention or Convention(
        plain_parcels(zip(graph.input_names, (x.type for x in graph.inputs))),
        plain_parcels(zip(graph.output_names, (y.type for y in graph.outputs))),
    )
    graph = replace(graph, inputs=[*graph.inputs], nodes=[*graph.nodes], outputs=[*graph.outputs])
    graph.input_names, graph.output_names = [*graph.input_names], [*graph.output_names]
    flags = graph.inputs[graph.input_names.index(mask)]
    inputs = tuple(name for name in unpadded.token_inputs if name != mask)
    if unpadded.packed:
        outputs = tuple(unpadded.token_outputs)
    else:
        tokens = Tokens(graph, flags)
        outputs = tuple(name for name, y in zip(graph.output_names, graph.outputs) if tokens.lead(y))
    has_texts = any(y.dtype == STRING and y.shape[:2] == flags.shape for y in graph.outputs)
    # Where padding has a say, a Ragged batch must not be given any.
    at_once = unpadded.ignores_padding and not has_texts
    into = GraphBuilder()
    into.graph = graph
    with into:
        if not unpadded.packed:
            for i, y in enumerate(graph.outputs):
                if graph.output_names[i] in outputs and y.dtype in ORDERED:
                    graph.outputs[i] = where(reshape(cast(flags, BOOL), (*flags.shape, *[1] * (y.rank - 2))), y, 0)
        elif at_once and unpadded.kept is not None:
            wanted = _WANTS_PACKED.dim
            graph.add_input("#ragged", TensorType(BOOL, (wanted, 0)))
            graph.add_output("#kept", sliced(unpadded.kept, 0, 0, flags.shape[0] * wanted))
            for name in outputs:
                i, packed = graph.output_names.index(name), unpadded.token_outputs[name]
                graph.outputs[i] = sliced(graph.outputs[i], 0, 0, flags.shape[0] * (1 - wanted))
                graph.add_output(f"#packed {name}", sliced(packed, 0, 0, packed.shape[0] * wanted))
    graph.convention = replace(convention, unpadding=Unpadding(mask, inputs, outputs, at_once), signature=signature)
    notes = unpadded.notes[:_MOST_NOTES]
    notes += [f"So it is in {len(unpadded.notes) - _MOST_NOTES} more places."] * (len(unpadded.notes) > _MOST_NOTES)
    return graph, " ".join([f"No padding could be removed with ragged={mask!r}."] * (not unpadded.packed) + notes)
