"""An engine to examine: with its file, its graph, and inputs that it takes."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planish.cli.arrays import Feed, typed_feed
from planish.cli.building import Building, open_engine, without
from planish.cli.made_inputs import MISFIT_HINT, make_feed
from planish.cli.models import declared_shapes, is_engine
from planish.cli.terminal import log
from planish.engine import Engine
from planish.errors import InputError
from planish.ir import records
from planish.ir.caching import cached_property
from planish.ir.dims import Symbol
from planish.ir.graph import Graph


@dataclass(frozen=True)
class Opened:
    engine: Engine
    file: Path  # where it is saved, as it was before any run
    origin: Path  # the model, or the engine's file as it was given
    fixed: Mapping[str, Sequence[int | str]]  # the shapes that a model was built with

    @cached_property
    def graph(self) -> Graph:
        return self.engine.graph

    def made_feed(self, building: Building, varied: bool = False) -> Feed:
        shapes, dims = building.sizes()
        return make_feed(
            self.graph, {**dict(self.engine.interface.usual_sizes), **self._tied_sizes}, shapes, dims, varied
        )

    @cached_property
    def _tied_sizes(self) -> dict[Symbol, int]:
        """Fixing one input leaves the others free, but where the model has one name for two sizes, they must agree."""
        free = records.symbols_in(tuple(x.type for x in self.graph.inputs))
        if not self.fixed or not free or not self.origin.is_file():
            return {}
        declared = declared_shapes(self.origin)
        given = (pair for name, shape in self.fixed.items() for pair in zip(declared.get(name) or (), shape))
        sizes = {own: size for own, size in given if isinstance(size, int)}
        return {symbol: sizes[symbol.name] for symbol in free if symbol.name in sizes}

    def tried_feed(self, building: Building, given: Feed | None) -> Feed:
        """One that the engine has taken, and that has exactly its types."""
        log.info("Trying the inputs")
        feed = self.made_feed(building) if given is None else given
        try:
            self.engine.runnable.run(feed)
        except InputError as error:
            if given is not None:
                raise
            raise InputError(f"the inputs that were made do not fit: {error.message}", MISFIT_HINT) from error
        return typed_feed(self.engine.inputs, feed)


@contextmanager
def opened(path: Path, options: Mapping[str, Any], feed: Feed | None) -> Iterator[Opened]:
    """Without a feed, --shapes and --dims are allowed for an engine, since they size the inputs that are made."""
    if feed is None and is_engine(path):
        options = without(options, "shapes", "dims")
    engine = open_engine(path, without(options, "samples") if is_engine(path) else options, feed)
    with tempfile.TemporaryDirectory(prefix="planish-") as folder:
        engine.save(file := Path(folder, "engine"))
        yield Opened(engine, file, path, options.get("shapes", {}))
