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
from planish.errors import EngineFileError, PlanishError, PluginError, UnsupportedError
from planish.interface.feeds import bind_sizes
from planish.interface.flattening import flatten
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.graph import Graph
from planish.ir.interface import WANTS_PACKED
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
    interface = executable.interface
    packings = (weight.packing for weight in executable.weights)
    build = Build(
        interface.inputs,
        interface.outputs,
        targets=file.targets,
        target=executable.target,
        runs_here=executable.target == usable and file.release == release(),
        is_current=file.release == release(),
        steps=executable.steps,
        accuracy=dict(executable.accuracy),
        mask=interface.mask.name if interface.mask else None,
        file_bytes=path.stat().st_size,
        code_bytes=len(executable.code),
        weight_bytes=sum(math.prod(packing.packed_shape) * packing.dtype.itemsize for packing in packings),
        vertices=[Vertex("step", step.name, step=number) for number, step in enumerate(executable.steps)],
    )
    try:
        saved = file.graph(target)
    except PluginError:  # a native plugin's code is stored, and runs without its module
        return build
    graph, usual = saved.graph, dict(interface.usual_sizes)
    if feed:
        sizes = bind_sizes(executable.inputs, [array.shape for array in flatten(interface, feed)])
    else:
        sizes = made_sizes(graph, usual, *building.sizes())
    sizes |= {WANTS_PACKED: 0}
    program = flow.plan(graph, find_device("cpu", executable.target, 1), usual)
    build.sizes = {symbol.name: size for symbol, size in sizes.items() if symbol.origin == "input"}
    build.buffer_bytes, build.has_further_buffers = flow.buffer_bytes(program, _token_counts(graph, sizes) | sizes)
    build.vertices = flow.vertices(graph, program, executable.steps, sizes)
    return build


def _from_graph(file: EngineFile, target: str, path: Path) -> Build:
    """Only the release that made the code need be able to read it."""
    interface = (saved := file.graph(target)).graph.interface
    return Build(
        interface.inputs,
        interface.outputs,
        targets=file.targets,
        target=target,
        runs_here=False,
        is_current=False,
        accuracy=dict(saved.accuracy),
        mask=interface.mask.name if interface.mask else None,
        file_bytes=path.stat().st_size,
    )


def _token_counts(graph: Graph, sizes: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """Removing the padding makes sizes depend on the mask. They are greatest where it hides nothing."""
    if not (mask := graph.interface.mask):
        return {}
    tokens = dims.evaluate(graph.inputs[graph.input_names.index(mask.tensors[0])].type.size, sizes)
    return {symbol: min(tokens, symbol.high) for node in graph.nodes for symbol in node.op.binds}
