"""`planish run`: one feed in, one file of outputs out."""

from pathlib import Path
from typing import Annotated

from typer import Option

from planish.cli.arrays import USE_JSON, files_of, read_feed, write_feed
from planish.cli.building import Building, open_engine
from planish.cli.commands.arguments import INPUT_HELP, Model
from planish.cli.models import check_destination, local_path
from planish.cli.ports import refuse, say_port, value_text
from planish.cli.terminal import log, progress, say
from planish.ir.types import STRING


def run(
    model: Model,
    input: Annotated[list[str], Option("--input", "-i", metavar="FILE", help=INPUT_HELP)],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.npz", help="Where the outputs go, by name.")],
    json: Annotated[bool, Option("--json", help="Write them as JSON instead.")] = False,
    *,
    building: Building,
) -> None:
    """Run a model or an engine once, and save its outputs."""
    with progress():
        path = local_path(model)
        options, feed = building.options(path), read_feed(input, path)
        check_destination(output, path, files_of(input, building.samples))
        engine = open_engine(path, options, feed)
        # JSON gives lists, and NumPy's files only arrays.
        needed = [port for port in engine.inputs if port.kind == "sequence" and hasattr(feed.get(port.name), "shape")]
        unwritable = [port for port in engine.outputs if port.kind == "sequence" or port.dtype == STRING]
        refuse("NumPy's files cannot hold", needed, [] if json else unwritable, USE_JSON)
        log.info("Running")
        results = engine.run(feed)
        write_feed(output, results, json)
    say(f"Wrote {output}" if json or output.suffix.lower() == ".npz" else f"Wrote {output}, as an .npz file")
    for name, result in results.items():
        say_port("output", name, value_text(result))
