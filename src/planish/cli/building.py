"""The options that every command has for making an engine of its MODEL."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from planish import compiler
from planish.cli.arrays import read_arrays
from planish.cli.models import is_engine
from planish.cli.syntax import parse_dims, parse_shapes
from planish.cli.terminal import be_verbose, log
from planish.cli.timing import Arrays
from planish.errors import InputError, PlanishError, PluginError
from planish.runtime.engine import Engine

Verbose = Annotated[
    bool, Option("--verbose", "-v", callback=be_verbose, help="List the stages, and give errors their traceback.")
]


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


@dataclass(frozen=True)
class Building:
    shapes: Annotated[
        list[str] | None,
        _option("INPUT:AxB,...", "Fix, free or rename the dimensions of inputs, as in image:1x3xhxw."),
    ] = None
    dims: Annotated[
        list[str] | None,
        _option("NAME:A:B:C,...", "The least, usual and greatest size of dimensions, as in batch:1:8:64."),
    ] = None
    samples: Annotated[
        list[Path] | None, _option("FILE.npz", "Real inputs, of the usual sizes. Repeat it for several feeds.")
    ] = None
    ragged: Annotated[
        str | None, _option("INPUT", "The padding mask. Nothing is computed for padding; outputs are 0 there.")
    ] = None
    precision: Annotated[str | None, _option("NAME", "f32 (the default), bf16, f16, int8 or auto.")] = None
    tolerance: Annotated[float | None, _option("ERROR", "The relative error that outputs may have on samples.")] = None
    keep_f32: Annotated[list[str] | None, _option("PATTERN", "Nodes whose precision is never lowered.")] = None
    device: Annotated[str | None, _option("NAME", "cpu (the default), cuda or, say, cuda:1.")] = None
    target: Annotated[str | None, _option("NAME", "Another kind of processor, such as x86-64-v3 or aarch64.")] = None
    threads: Annotated[int | None, _option("N", "By default, as many as this process may use.")] = None
    tune: Annotated[str | None, _option("LEVEL", "off, quick (the default) or full.")] = None
    timing_cache: Annotated[Path | None, _option("FILE", "Where measurements are kept between builds.")] = None
    plugin: Annotated[list[str] | None, _option("MODULE", "A module, or a .py file, that registers plugins.")] = None
    fallback: Annotated[
        bool | None, Option(help="Whether PyTorch may run its operators that have no converter. By default it may.")
    ] = None
    verbose: Verbose = False

    def options(self) -> dict[str, Any]:
        """For `compile`. Only those that were given, so that it alone knows the defaults."""
        given = {name: value for name, value in vars(self).items() if value is not None and value != []}
        readers: dict[str, Callable[[Any], Any]] = {
            "shapes": parse_shapes,
            "dims": parse_dims,
            "samples": lambda paths: list(map(read_arrays, paths)),
        }
        wanted = (name for name in given if name not in ("plugin", "verbose"))
        return {name: readers[name](given[name]) if name in readers else given[name] for name in wanted}

    def engine(self, path: Path, options: dict[str, Any], feed: Arrays | None = None) -> Engine:
        """A model is built for the sizes of the feed that it is about to run, unless there are samples."""
        import_plugins(self.plugin or ())
        if is_engine(path):
            if flags := [f"--{name.replace('_', '-')}" for name in options if name not in ("threads", "device")]:
                message = f"{str(path)!r} is built already, so {', '.join(flags)} cannot change it."
                raise PlanishError(message, "Build from its model.")
            log.info("Loading the engine")
            return compiler.load(path, **options)
        if feed is None or "samples" in options:
            return compiler.compile(path, **options)
        try:
            return compiler.compile(path, samples=[feed], **options)
        except InputError as error:  # the user gave an input, and knows of no sample
            raise InputError(error.message.removeprefix("in samples[0], "), error.hint) from error


def with_building(command: Callable[..., None]) -> Callable[..., None]:
    """In the place of a command's parameter `building`, give it an option for each field of that."""

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        command(building=Building(**{field.name: given.pop(field.name) for field in fields(Building)}), **given)

    own = (parameter for name, parameter in inspect.signature(command).parameters.items() if name != "building")
    parameters = [*own, *inspect.signature(Building).parameters.values()]
    vars(spread)["__signature__"] = inspect.Signature(parameters)
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def import_plugins(modules: Sequence[str]) -> None:
    """As with `python -m`, a module is looked for in the current folder too."""
    for module in modules:
        folder = (Path(module).parent if module.endswith(".py") else Path()).resolve()
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        try:
            if module.endswith(".py"):
                _import_file(Path(module))
            else:
                importlib.import_module(module)
        except PlanishError:
            raise
        except Exception as error:
            raise PluginError(f"cannot import --plugin {module!r}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> None:
    """Under its own name, unless another module has that."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
