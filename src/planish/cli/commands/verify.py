"""`planish verify`: whether an engine is right, and if not, where it goes wrong."""

import dataclasses
import math
import shlex
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from planish.cli.arrays import files_of, read_feed, write_feed
from planish.cli.building import Building, without
from planish.cli.commands.arguments import Inputs, Json, Model
from planish.cli.destinations import Destination
from planish.cli.models import files_behind, is_engine, is_pytorch, local_path
from planish.cli.opening import opened
from planish.cli.ports import say_port, value_text
from planish.cli.terminal import progress, say, say_json, say_table
from planish.cli.wording import counted, some_of
from planish.errors import PlanishError
from planish.ir.types import STRING

if TYPE_CHECKING:
    from planish.verify.comparison import Comparison, Outcome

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
    from planish.verify.comparison import Comparison  # the other commands must not pay for it

    with progress():
        path = local_path(model)
        options = building.options(path)
        if source and not is_engine(path):
            raise PlanishError(f"--model names the source of an engine, but {model!r} is a model itself.")
        origin = local_path(source) if source else path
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
            for file in output, output.with_suffix(".npz"), output.with_suffix(".json"):
                Destination(str(file)).check(files_behind(origin, [path, *files_of(input, building.samples)]))
        feeds = [read_feed(input, path)] if input else options.get("samples", [])
        with opened(path, options, feeds[0] if feeds else None) as subject:
            comparison = Comparison(subject, origin, against, building, options, is_engine(path))
            outcomes = comparison.outcomes(feeds)
    worst = max(outcomes, key=lambda outcome: max(outcome.verdicts.values()))
    matches = not any(verdict.differs for verdict in worst.verdicts.values())
    if not json:
        _say_outcomes(comparison, outcomes, worst)
    report = _record(comparison, outcomes, matches)
    if not matches:
        with progress():
            report |= _investigate(comparison, worst, output, building)
    if json:
        say_json(report)
    elif not matches:
        _say_findings(report)
    raise typer.Exit(0 if matches else _MISMATCH)


def _record(comparison: "Comparison", outcomes: Sequence["Outcome"], matches: bool) -> dict[str, Any]:
    outputs = []
    for name in outcomes[0].verdicts:
        number = max(range(len(outcomes)), key=lambda number: outcomes[number].verdicts[name])
        verdict = outcomes[number].verdicts[name]
        outputs.append(
            {
                "name": name,
                "match": not verdict.differs,
                "error": verdict.error,
                "detail": verdict.detail,
                "feed": number,
            }
        )
    return {
        "match": matches,
        "against": comparison.against,
        "tolerance": comparison.standard.tolerance,
        "feeds": len(outcomes),
        "outputs": outputs,
        **dict.fromkeys(["divergence", "note", "reproduction"]),
    }


def _investigate(comparison: "Comparison", worst: "Outcome", output: Path | None, building: Building) -> dict[str, Any]:
    divergence, search = comparison.investigate(worst)
    if divergence is None:
        return {"note": comparison.unexplained()}
    verdict = without(dataclasses.asdict(divergence.verdict), "differs")
    found: dict[str, Any] = {"divergence": {"nodes": divergence.nodes, "operator": divergence.operator, **verdict}}
    if output and not search:
        warnings.warn("no fresh build of the model shows the fault, so no part of it is written.", stacklevel=1)
    elif output and search:
        case = search.smallest()
        is_plain = all(getattr(x, "dtype", STRING) != STRING for x in case.feed.values())
        inputs = output.with_suffix(".npz" if is_plain else ".json")
        with Destination(str(output)).writing() as stream:
            stream.write(case.model.SerializeToString())
        write_feed(Destination(str(inputs)), case.feed, not is_plain, "input")
        options = search.options_for(case) | {"tolerance": comparison.standard.tolerance, "plugin": building.plugin}
        words = ["planish", "verify", str(output), "-i", str(inputs), "--against", comparison.against, *_flags(options)]
        nodes = [node.name for node in case.model.graph.node]
        found["reproduction"] = {
            "model": str(output),
            "input": str(inputs),
            "nodes": nodes,
            "command": shlex.join(words),
        }
    return found


def _flags(options: Mapping[str, Any]) -> list[str]:
    ranges = [f"'{name}':{':'.join(map(str, sizes))}" for name, sizes in options["dims"].items()]
    return [
        word
        for name, given in (without(options, "fallback") | {"dims": ranges}).items()
        for value in (given if isinstance(given, list) else [] if given is None else [given])
        for word in (f"--{name.replace('_', '-')}", str(value))
    ]


def _say_outcomes(comparison: "Comparison", outcomes: Sequence["Outcome"], worst: "Outcome") -> None:
    which = f", of which number {outcomes.index(worst) + 1} is the worst" * (len(outcomes) > 1)
    say(f"Compared with {comparison.oracle_text} on {counted(len(outcomes), 'feed')}{which}")
    for name, value in worst.feed.items():
        say_port("input", name, value_text(value))
    rows = [
        [name, worst.types[name], f"{verdict.error:.1e}", f"differs: {verdict.detail}" if verdict.differs else "ok"]
        for name, verdict in worst.verdicts.items()
    ]
    say("")
    say_table([["output", "type", "error", ""], *rows], left=(0, 1, 3))
    say("")
    wrong, tolerance = sum(verdict.differs for verdict in worst.verdicts.values()), comparison.standard.tolerance
    say(
        f"{f'Mismatch in {wrong} of ' if wrong else 'Match in '}{counted(len(rows), 'output')}, tolerance {tolerance:g}"
    )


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
