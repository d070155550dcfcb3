"""A report for the terminal, and as JSON."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from planish.cli.inspecting.report import Build, HostWork, Report, Survey
from planish.cli.ports import dtype_name, port_record, say_accuracy, say_ports
from planish.cli.steps import profile_record, say_steps, step_record
from planish.cli.terminal import say, say_table
from planish.cli.wording import counted, size_text, some_of


def record(report: Report) -> dict[str, Any]:
    found = report.found
    head = {
        "kind": report.kind,
        "supported": isinstance(found, Build),
        "operators": report.operators,
        "unsupported": list(map(dataclasses.asdict, found.refusals)) if isinstance(found, Survey) else [],
        "unchecked": found.unchecked if isinstance(found, Survey) else [],
        "host_steps": list(map(dataclasses.asdict, found.host)),
    }
    if isinstance(found, Survey):
        return head
    return (
        head
        | {
            "inputs": list(map(port_record, found.inputs)),
            "outputs": list(map(port_record, found.outputs)),
            "targets": found.targets,
            "target": found.target,
            "runs_here": found.runs_here,
            "ragged": found.mask,
            "accuracy": found.accuracy,
            "sizes": found.sizes,
            "memory": {
                "weight_bytes": found.weight_bytes,
                "buffer_bytes": found.buffer_bytes,
                "code_bytes": found.code_bytes,
                "file_bytes": found.file_bytes,
            },
            "steps": list(map(profile_record, found.profile) if found.profile else map(step_record, found.steps)),
        }
        | dict.fromkeys(["steps", "host_steps"] * (found.code_bytes is None))
    )


def status_text(build: Build) -> str:
    others = [target for target in build.targets if target != build.target]
    text = f"The code is for {build.target}" + f", and also for {', '.join(others)}" * bool(others) + "."
    if not build.is_current:
        remedy = " To see its steps, run: planish build OLD -o NEW" * (build.code_bytes is None)
        return f"{text} Another release of planish made it, so loading rebuilds it.{remedy}"
    return text + " It is not what would run here." * (not build.runs_here)


def buffers_text(build: Build) -> str:
    return size_text(build.buffer_bytes) + " or more" * build.has_further_buffers


def sizes_text(build: Build) -> str:
    listed = ", ".join(f"{name} = {size}" for name, size in build.sizes.items())
    return f"Figures are for {listed}." * bool(listed)


def say_report(report: Report) -> None:
    found = report.found
    if report.kind == "model":
        size = f" of {counted(sum(report.operators.values()), 'node')}" * bool(report.operators)
        say(f"{report.name} is a model{size} that {'is supported' if isinstance(found, Build) else 'cannot be built'}")
    else:
        say(f"{report.name} is an engine")
    if report.operators:
        say(f"  operators: {_tally(Counter(report.operators))}")
    if isinstance(found, Survey):
        _say_survey(found)
    else:
        _say_build(found)


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"


def _say_survey(survey: Survey) -> None:
    say("")
    say("Unsupported:")
    say_table([[f"  {each.node}", each.operator, each.reason] for each in survey.refusals], left=range(3))
    _say_host(survey.host)
    if survey.unchecked:
        say("")
        say(f"Not checked, since the types of their operands are unknown: {some_of(survey.unchecked, 8)}")


def _say_host(host: Sequence[HostWork]) -> None:
    say("")
    say("Host steps, which run in Python:" if host else "No host steps")
    say_table([[f"  {each.name}", ", ".join(each.nodes)] for each in host], left=range(2))


def _say_build(build: Build) -> None:
    say_ports(build.inputs, build.outputs)
    if build.mask is not None:
        say(f"  ragged: {build.mask}")
    say_accuracy(build.accuracy)
    say("")
    say(status_text(build))
    if build.code_bytes is None:
        return
    say(f"  steps:  {_tally(Counter(step.name for step in build.steps))}")
    say(f"  types:  {_tally(Counter(dtype_name(step.dtype) for step in build.steps))}")
    memory = f"weights {size_text(build.weight_bytes)}, buffers {buffers_text(build)}"
    stored = f"code {size_text(build.code_bytes)}, file {size_text(build.file_bytes)}"
    say(f"  memory: {memory}, {stored}. {sizes_text(build)}".rstrip())
    _say_host(build.host)
    say("")
    say_steps(build.steps)
