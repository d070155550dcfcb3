"""`planish inspect`: what a model would become, and what an engine is."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from planish.cli.arrays import files_of, read_feed
from planish.cli.building import Building, expect_built, open_to_examine
from planish.cli.commands.arguments import Inputs, Json, Model
from planish.cli.destinations import Destination
from planish.cli.inspecting.describing import describe
from planish.cli.inspecting.report import Description, Report, Survey
from planish.cli.inspecting.summary import record, say_report
from planish.cli.models import files_behind, is_engine, is_pytorch, local_path
from planish.cli.terminal import progress, say, say_json
from planish.engine import Engine
from planish.errors import InputError, PlanishError, PluginError, UnsupportedError, log, warn
from planish.interface.feeds import Feed
from planish.options import without
from planish.serialization.engine_file import EngineFile


def inspect(
    model: Model,
    html: Annotated[
        str | None, Option(metavar="FILE", help="Also write a page with the fused graph and its times; - is stdout.")
    ] = None,
    input: Inputs = None,
    json: Json = False,
    *,
    building: Building,
) -> None:
    """Describe an engine, or what a model would become.

    For a model, all that is unsupported or would run in Python is listed. An engine is neither run nor rebuilt, except
    that --html times it if it runs here as it is. Of its targets, --target picks the one to describe.
    """
    page_file = Destination(html) if html else None
    if page_file and page_file.is_stdout and json:
        raise PlanishError("the page and the JSON cannot both go to stdout.", "Name a file after --html.")
    with page_file.aside() if page_file else nullcontext():
        report = _report(model, building, input, page_file)
        if page_file:
            from planish.cli.inspecting.page import page

            with page_file.writing() as stream:
                stream.write(page(report))
        if json:
            say_json(record(report))
        else:
            say_report(report)
            if page_file:
                say("")
                say(f"Wrote {page_file}")


def _report(model: str, building: Building, input: list[str] | None, html: Destination | None) -> Report:
    with progress():
        path = local_path(model, building.cache)
        options = building.options(path)
        if html:
            html.check(files_behind(path, files_of(input, building.samples), building.cache), is_text=True)
        feed = read_feed(input, path) if input else options.get("samples", [None])[0]
        if is_engine(path):
            return Report(model, "engine", {}, _engine(path, building, options, feed, bool(html)))
        from planish.cli.inspecting.survey import count_operators  # an engine needs no onnx

        found = _model(path, building, options, feed, bool(html))
        return Report(model, "model", {} if is_pytorch(path) else count_operators(path), found)


def _engine(path: Path, building: Building, options: Mapping[str, Any], feed: Feed | None, timed: bool) -> Description:

    target = options.get("target")
    allowed = [
        "threads",
        "device",
        "cache",
        "shapes",
        "dims",
        "samples",
        *(["target"] if isinstance(target, str) else []),
    ]
    expect_built(path, options, *allowed)
    description = describe(EngineFile.open(path), path.stat().st_size, building, target, feed)
    if timed and description.runs_here:
        engine = open_to_examine(path, without(options, "target", "shapes", "dims"), feed)
        _time(description, engine, path, building, feed)
    return description


def _model(
    path: Path, building: Building, options: Mapping[str, Any], feed: Feed | None, timed: bool
) -> Description | Survey:
    from planish.cli.inspecting.survey import survey

    try:
        engine = open_to_examine(path, options, feed)
    except (UnsupportedError, PluginError):
        log.info("Looking at every node")
        # PyTorch runs what has no converter, and where that is forbidden, the error lists it all.
        found = None if is_pytorch(path) else survey(path, options.get("shapes"), options.get("dims"))
        if not found or not found.refusals:
            raise
        return found
    description = describe(engine.file, engine.file.size(), building, None, feed)
    if timed and description.runs_here:
        _time(description, engine, path, building, feed)
    return description


def _time(description: Description, engine: Engine, path: Path, building: Building, given: Feed | None) -> None:
    try:
        feed = building.input_maker(engine, path).tried(given)
    except InputError as error:
        if given is not None:
            raise
        warn(f"the steps are not timed: {error}")
    else:
        log.info("Timing the steps")
        description.profile = engine.profile(feed)
