"""`planish verify`: whether an engine is right, and if not, where it goes wrong."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from planish.cli.arrays import files_of, read_feed, write_feed
from planish.cli.building import Building, open_to_examine
from planish.cli.commands.arguments import Inputs, Json, Model
from planish.cli.contenders import find_rivals
from planish.cli.destinations import Destination
from planish.cli.models import files_behind, is_engine, is_pytorch, local_path
from planish.cli.ports import say_port
from planish.cli.terminal import progress, say, say_json, say_table
from planish.cli.wording import counted, some_of
from planish.errors import PlanishError, warn
from planish.interface.text import value_text
from planish.ir.types import STRING
from planish.options import without
from planish.verify import Report, check

# Errors end with 1, and a wrong use of flags with 2.
_MISMATCH = 3


def verify(
    model: Model,
    against: Annotated[
        str, Option(metavar="ORACLE", help="reference (planish's own plain NumPy), onnxruntime or torch.")
    ] = "reference",
    source: Annotated[
        str | None, Option("--model", metavar="MODEL", help="The model that MODEL was built from, if it is an engine.")
    ] = None,
    input: Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE.onnx", help="Write the smallest model that shows a mismatch."),
    ] = None,
    json: Json = False,
    *,
    building: Building,
) -> None:
    """Check an engine's results, and find the first node that goes wrong.

    The exit status is 0 for a match, 3 for a mismatch, and 1 if there could be no comparison. --tolerance is the
    relative L2 error that each output may have: by default 1e-4, or 1e-2 with float16, or 5e-2 with bfloat16 or int8.
    """
    with progress():
        path = local_path(model, building.cache)
        options = building.options(path)
        if source and not is_engine(path):
            raise PlanishError(f"--model names the source of an engine, but {model!r} is a model itself.")
        origin = local_path(source, building.cache) if source else path
        if building.tolerance is not None and not 0 <= building.tolerance < math.inf:
            raise PlanishError(f"--tolerance must be a finite number that is not negative, not {building.tolerance}.")
        if options.get("precision") != "auto":  # or else the build would refuse what is to be examined
            options = without(options, "tolerance")
        if output:
            if is_engine(origin) or is_pytorch(origin):
                raise PlanishError("-o cuts a part out of an ONNX model, and there is none.", "Name it with --model.")
            if Destination(str(output)).is_stream:
                raise PlanishError("-o writes two files, a model and its inputs, so it needs a file's name.")
            if output.suffix.lower() in (".npz", ".json"):
                raise PlanishError(f"{str(output)!r} is the name that its inputs would get.", "End it in .onnx.")
            others = [path, *files_of(input, building.samples)]
            for file in output, output.with_suffix(".npz"), output.with_suffix(".json"):
                Destination(str(file)).check(files_behind(origin, others, building.cache))
        if against in ("onnxruntime", "torch"):
            find_rivals([against], [origin])
        feeds = [read_feed(input, path)] if input else options.get("samples", [])
        engine = open_to_examine(path, options, feeds[0] if feeds else None)
        given, (shapes, dims) = None if is_engine(origin) else origin, building.sizes()
        settings: dict[str, Any] = {"tolerance": building.tolerance, "timing_cache": building.timing_cache}
        settings["cache"] = building.cache is not False
        report = check(engine, given, feeds, against=against, shapes=shapes, dims=dims, **settings)
    if not json:
        _say_outcomes(report, has_model=given is not None)
    record = _record(report)
    if not report.match:
        with progress():
            record |= _findings(report, is_engine(path), output, building)
    if json:
        say_json(record)
    elif not report.match:
        _say_findings(record)
    raise typer.Exit(0 if report.match else _MISMATCH)


def _record(report: Report) -> dict[str, Any]:
    outputs = []
    for name, worst in report.outputs.items():
        feed = [outcome.differences[name] for outcome in report.outcomes].index(worst)
        verdict = {"match": not worst.differs, "error": worst.error, "detail": worst.detail}
        outputs.append({"name": name, **verdict, "feed": feed})
    return {
        "match": report.match,
        "against": report.against,
        "tolerance": report.tolerance,
        "feeds": len(report.outcomes),
        "outputs": outputs,
        **dict.fromkeys(["divergence", "note", "reproduction"]),
    }


def _findings(report: Report, was_saved: bool, output: Path | None, building: Building) -> dict[str, Any]:
    if (found := report.find_divergence()) is None:
        return {"note": _why_no_node(report.against, was_saved)}
    error, detail = found.difference.error, found.difference.detail
    divergence = {"nodes": found.nodes, "operator": found.operator, "error": error, "detail": detail}
    return {"divergence": divergence, "reproduction": output and _write_reproduction(report, output, building)}


def _why_no_node(against: str, was_saved: bool) -> str:
    if was_saved:
        return "No fresh build shows this. The engine may come from another model or other options; build it again."
    if against != "reference":
        return f"No node differs from the reference, so planish and {against} read the model differently."
    return "No part of the model shows this alone, so no node can be named."


def _write_reproduction(report: Report, output: Path, building: Building) -> dict[str, Any] | None:
    if (case := report.reproduce()) is None:
        warn("no fresh build of the model shows the fault, so no part of it is written.")
        return None
    is_plain = all(getattr(x, "dtype", STRING) != STRING for x in case.feed.values())
    inputs = output.with_suffix(".npz" if is_plain else ".json")
    with Destination(str(output)).writing() as stream:
        stream.write(case.model.SerializeToString())
    write_feed(Destination(str(inputs)), case.feed, not is_plain, "input")
    flags = _flags(case.options | {"tolerance": report.tolerance, "plugin": building.plugin})
    words = ["planish", "verify", str(output), "-i", str(inputs), "--against", report.against, *flags]
    nodes = [node.name for node in case.model.graph.node]
    return {"model": str(output), "input": str(inputs), "nodes": nodes, "command": shlex.join(words)}


def _flags(options: Mapping[str, Any]) -> list[str]:
    ranges = [f"'{name}':{':'.join(map(str, sizes))}" for name, sizes in options.get("dims", {}).items()]
    return [
        word
        for name, given in (without(options, "fallback", "cache") | {"dims": ranges}).items()
        for value in (given if isinstance(given, list) else [] if given is None else [given])
        for word in (f"--{name.replace('_', '-')}", str(value))
    ]


def _say_outcomes(report: Report, has_model: bool) -> None:
    worst, count = report.worst, len(report.outcomes)
    reference = "the reference" if has_model else "the reference on the engine's own graph"
    which = f", of which number {report.outcomes.index(worst) + 1} is the worst" if count > 1 else ""
    oracle = reference if report.against == "reference" else report.against
    say(f"Compared with {oracle} on {counted(count, 'feed')}{which}")
    for name, value in worst.feed.items():
        say_port("input", name, value_text(value))
    rows = [
        [name, worst.types[name], f"{each.error:.1e}", f"differs: {each.detail}" if each.differs else "ok"]
        for name, each in worst.differences.items()
    ]
    say("")
    say_table([["output", "type", "error", ""], *rows], left=(0, 1, 3))
    say("")
    wrong = sum(each.differs for each in worst.differences.values())
    verdict = f"Mismatch in {wrong} of" if wrong else "Match in"
    say(f"{verdict} {counted(len(rows), 'output')}, tolerance {report.tolerance:g}")


def _say_findings(report: Mapping[str, Any]) -> None:
    if found := report["divergence"]:
        names = " + ".join(map(repr, found["nodes"])) or "one that planish made"
        say(f"The first node that diverges is {names} ({found['operator']}), with an error of {found['error']:.1e}")
        say(f"  {found['detail']}")
    if report["note"]:
        say(report["note"])
    if case := report["reproduction"]:
        say(f"Wrote {case['model']} with {counted(len(case['nodes']), 'node')} ({some_of(case['nodes'], 8)}). Try:")
        say(f"  {case['command']}")
