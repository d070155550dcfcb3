"""The options that every command has for making an engine of its MODEL."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from planish import compiler
from planish.cli.arrays import read_feed
from planish.cli.models import declared_shapes, is_engine
from planish.cli.syntax import parse_dims, parse_profile, parse_shapes
from planish.cli.terminal import be_verbose
from planish.engine import Engine
from planish.errors import InputError, ModelError, PlanishError, PluginError, log
from planish.interface.feeds import Feed
from planish.options import BuildOptions, without
from planish.verify.made_inputs import InputMaker

Verbose = Annotated[
    bool, Option("--verbose", "-v", callback=be_verbose, help="List the stages, and give errors their traceback.")
]
_KEYWORDS = [*(field.name for field in fields(BuildOptions)), "device", "threads", "timing_cache", "cache"]


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


def _trtexec_shapes(flag: str, which: str) -> Any:
    return Option(flag, metavar="INPUT:AxB,...", help=f"The {which} shapes of inputs, as for trtexec.")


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
    min_shapes: Annotated[list[str] | None, _trtexec_shapes("--minShapes", "least")] = None
    opt_shapes: Annotated[list[str] | None, _trtexec_shapes("--optShapes", "usual")] = None
    max_shapes: Annotated[list[str] | None, _trtexec_shapes("--maxShapes", "greatest")] = None
    samples: Annotated[
        list[str] | None, _option("FILE", "Real inputs, of the usual sizes. Repeat it for several feeds.")
    ] = None
    ragged: Annotated[
        str | None, _option("INPUT", "The padding mask. Nothing is computed for padding; outputs are 0 there.")
    ] = None
    precision: Annotated[str | None, _option("NAME", "f32 (the default), bf16, f16, int8 or auto.")] = None
    fp16: Annotated[bool, Option("--fp16", help="The same as --precision f16.")] = False
    bf16: Annotated[bool, Option("--bf16", help="The same as --precision bf16.")] = False
    int8: Annotated[bool, Option("--int8", help="The same as --precision int8.")] = False
    tolerance: Annotated[float | None, _option("ERROR", "The relative error that outputs may have.")] = None
    keep_f32: Annotated[list[str] | None, _option("PATTERN", "Nodes whose precision is never lowered.")] = None
    device: Annotated[str | None, _option("NAME", "cpu (the default), cuda or, say, cuda:1.")] = None
    target: Annotated[
        list[str] | None, _option("NAME", "A kind of processor, such as x86-64-v3 or aarch64. Repeat it for several.")
    ] = None
    threads: Annotated[int | None, _option("N", "By default, as many as this process may use.")] = None
    tune: Annotated[str | None, _option("LEVEL", "off, default, quick or full.")] = None
    timing_cache: Annotated[Path | None, _option("FILE", "Where measurements are kept between builds.")] = None
    cache: Annotated[bool | None, Option(help="Whether the cache folder is used. By default it is.")] = None
    plugin: Annotated[list[str] | None, _option("MODULE", "A module, or a .py file, that registers plugins.")] = None
    fallback: Annotated[
        bool | None, Option(help="Whether PyTorch may run its operators that have no converter. By default it may.")
    ] = None
    verbose: Verbose = False

    def options(self, path: Path) -> dict[str, Any]:
        """Import the plugins, and list the keywords for `compile`: only those given, so it alone has the defaults."""
        import_plugins(self.plugin or ())
        if self.timing_cache == Path("-"):
            raise PlanishError("--timing-cache is read and written, so it needs a file's name.")
        shapes, dims = self.sizes()
        if self.min_shapes or self.opt_shapes or self.max_shapes:
            profile = parse_profile(self.min_shapes or (), self.opt_shapes or (), self.max_shapes or ())
            if is_engine(path):
                expect_built(path, ["optShapes"])
            named, ranges = _named_ranges(profile, declared_shapes(path))
            shapes, dims = shapes | named, ranges | dims
        targets = list(dict.fromkeys(name.strip() for text in self.target or () for name in text.split(",")))
        given = {name: getattr(self, name) for name in _KEYWORDS} | {
            "shapes": shapes or None,
            "dims": dims or None,
            "samples": [read_feed([sample], path) for sample in self.samples or ()],
            "precision": self._precision(),
            "target": targets[0] if len(targets) == 1 else targets,
        }
        return {name: value for name, value in given.items() if value is not None and value != []}

    def sizes(self) -> tuple[dict[str, tuple[int | str, ...]], dict[str, tuple[int, int, int]]]:
        """Parse --shapes and --dims."""
        return parse_shapes(self.shapes or ()), parse_dims(self.dims or ())

    def input_maker(self, engine: Engine, path: Path) -> InputMaker:
        return InputMaker(engine, path if path.is_file() and not is_engine(path) else None, *self.sizes())

    def _precision(self) -> str | None:
        """Find the one precision that is asked for. trtexec's users add --fp16 to --int8 out of habit."""
        flags = {"int8": self.int8, "f16": self.fp16 and not self.int8, "bf16": self.bf16 and not self.int8}
        asked = list(dict.fromkeys(filter(None, [self.precision, *(name for name, on in flags.items() if on)])))
        if len(asked) > 1:
            raise PlanishError(f"the precisions {' and '.join(asked)} exclude each other.", "Give one, or auto.")
        return asked[0] if asked else self.precision


def open_engine(path: Path, options: Mapping[str, Any], feed: Feed | None = None) -> Engine:
    """Load an engine, or build a model: for the sizes of the feed that it is to run, unless there are samples."""
    if is_engine(path):
        expect_built(path, options, "threads", "device", "cache")
        log.info("Loading the engine")
        return compiler.load(path, **options)
    if feed is None or "samples" in options:
        return compiler.compile(path, **options)
    try:
        return compiler.compile(path, samples=[feed], **options)
    except InputError as error:  # the user gave an input, and knows of no sample
        raise InputError(error.message.removeprefix("in samples[0], "), error.hint) from error


def open_to_examine(path: Path, options: Mapping[str, Any], feed: Feed | None) -> Engine:
    """Open an engine where --samples are feeds and, without a feed, --shapes and --dims size the one that is made."""
    if is_engine(path):
        options = without(options, "samples", *(["shapes", "dims"] if feed is None else []))
    return open_engine(path, options, feed)


def expect_built(engine: Path, options: Iterable[str], *allowed: str) -> None:
    if flags := [f"--{name.replace('_', '-')}" for name in options if name not in allowed]:
        message = f"{str(engine)!r} is built already, so {', '.join(flags)} cannot change it."
        raise PlanishError(message, "Build from its model.")


def _named_ranges(
    profile: Mapping[str, Sequence[tuple[int, int, int]]], declared: Mapping[str, Sequence[int | str | None] | None]
) -> tuple[dict[str, tuple[int | str, ...]], dict[str, tuple[int, int, int]]]:
    """Turn trtexec's ranges into `shapes` and `dims`. An axis keeps the model's name for it, and so its ties."""
    if unknown := [name for name in profile if name not in declared]:
        raise ModelError(f"--optShapes mentions {unknown}, but the model's inputs are {list(declared)}.")
    ranges: dict[str, tuple[int, int, int]] = {}

    def size(input: str, axis: int, sizes: tuple[int, int, int]) -> int | str:
        if sizes[0] == sizes[2]:
            return sizes[0]
        own = dict(enumerate(declared[input] or ())).get(axis)
        name = own if isinstance(own, str) else f"{input}_{axis}"
        while ranges.setdefault(name, sizes) != sizes:  # sizes with different ranges are not meant to be equal
            name += "_"
        return name

    return {name: tuple(size(name, *each) for each in enumerate(axes)) for name, axes in profile.items()}, ranges


def with_building(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `building` by an option for each field of that."""

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        command(building=Building(**{field.name: given.pop(field.name) for field in fields(Building)}), **given)

    own = (parameter for name, parameter in inspect.signature(command).parameters.items() if name != "building")
    parameters = [*own, *inspect.signature(Building).parameters.values()]
    vars(spread)["__signature__"] = inspect.Signature(parameters)
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def import_plugins(modules: Sequence[str]) -> None:
    """Import modules or files. As with `python -m`, a module is looked for in the current folder too."""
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
    """Import a file under its own name, unless another module has that."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
