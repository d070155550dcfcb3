"""Reading an engine file without running or rebuilding any of it."""

import math
from collections.abc import Mapping
from pathlib import Path

from planish.backends.choosing import device_for_stored, find_device
from planish.cli.arrays import Feed
from planish.cli.building import Building
from planish.cli.inspecting import flow
from planish.cli.inspecting.report import Build, Vertex
from planish.cli.made_inputs import made_sizes
from planish.cli.padding import unpadding_of
from planish.cli.ports import convention_of, users_ports
from planish.errors import EngineFileError, PlanishError, PluginError, UnsupportedError
from planish.interface.feeds import bind_sizes
from planish.interface.parcels import pack_feed
from planish.ir import dims, records
from planish.ir.dims import Symbol
from planish.ir.graph import Graph
from planish.serialization.engine_file import EngineFile, release


def describe(path: Path, building: Building, target: str | None, feed: Feed | None) -> Build:
    """Without a `target`, the code that would run here, or else the first."""
    file = EngineFile.open(path)
    try:
        usable = device_for_stored(file.targets, building.device, 1)[1]
    except UnsupportedError:  # it is for a GPU, and there is none
        usable = None
    if target is not None and target not in file.targets:
        raise PlanishError(f"the engine has no code for {target!r}.", f"Its targets are: {', '.join(file.targets)}.")
    target = target or usable or file.targets[0]
    try:
        executable = file.executable(target)
    except EngineFileError:
        if file.release == release() and target not in file.unbuilt:
            raise
        return _from_graph(file, target, path)
    convention = convention_of(executable)
    packings = (weight.packing for weight in executable.weights)
    build = Build(
        *users_ports(executable),
        targets=file.targets,
        target=executable.target,
        runs_here=executable.target == usable and file.release == release(),
        is_current=file.release == release(),
        steps=executable.steps,
        accuracy=dict(executable.accuracy),
        mask=convention.unpadding.mask if convention.unpadding else None,
        file_bytes=path.stat().st_size,
        code_bytes=len(executable.code),
        weight_bytes=sum(math.prod(packing.packed_shape) * packing.dtype.itemsize for packing in packings),
        vertices=[Vertex("step", step.name, step=number) for number, step in enumerate(executable.steps)],
    )
    try:
        saved = file.graph(target)
    except PluginError:  # a native plugin's code is stored, and runs without its module
        return build
    graph, usual = saved.graph, dict(saved.usual_sizes)
    if feed:
        arrays = pack_feed(
            convention.inputs, {each.input: each.initial.array for each in convention.state} | dict(feed)
        )
        sizes = bind_sizes(executable.inputs, [array.shape for array in arrays])
    else:
        sizes = made_sizes(graph, usual, *building.sizes())
    sizes |= dict.fromkeys(records.symbols_in(executable.inputs) - sizes.keys(), 0)  # see `Unpadding`
    program = flow.plan(graph, find_device("cpu", executable.target, 1), usual)
    build.sizes = {symbol.name: size for symbol, size in sizes.items() if symbol.origin == "input"}
    build.buffer_bytes, build.has_further_buffers = flow.buffer_bytes(program, sizes | _token_counts(graph, sizes))
    build.vertices = flow.vertices(graph, program, executable.steps, sizes)
    return build


def _from_graph(file: EngineFile, target: str, path: Path) -> Build:
    """Only the release that made the code need be able to read it."""
    graph = (saved := file.graph(target)).graph
    unpadding = unpadding_of(graph)
    return Build(
        *users_ports(graph),
        targets=file.targets,
        target=target,
        runs_here=False,
        is_current=False,
        accuracy=dict(saved.accuracy),
        mask=unpadding.mask if unpadding else None,
        file_bytes=path.stat().st_size,
    )


def _token_counts(graph: Graph, sizes: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """Removing the padding makes sizes depend on the mask. They are greatest where it hides nothing."""
    if not (unpadding := unpadding_of(graph)):
        return {}
    tokens = dims.evaluate(graph.inputs[graph.input_names.index(unpadding.mask)].type.size, sizes)
    return {symbol: min(tokens, symbol.high) for node in graph.nodes for symbol in node.op.binds}
