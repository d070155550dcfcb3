"""A report for the terminal, and as JSON."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from planish.cli.inspecting.report import Description, HostWork, Report, Survey
from planish.cli.ports import port_record, say_accuracy, say_ports
from planish.cli.steps import profile_record, say_steps, step_record
from planish.cli.terminal import say, say_table
from planish.cli.wording import counted, size_text, some_of
from planish.interface.text import dtype_name


def record(report: Report) -> dict[str, Any]:
    found = report.found
    head = {
        "kind": report.kind,
        "supported": isinstance(found, Description),
        "operators": report.operators,
        "unsupported": list(map(dataclasses.asdict, found.refusals)) if isinstance(found, Survey) else [],
        "unchecked": found.unchecked if isinstance(found, Survey) else [],
        "host_steps": list(map(dataclasses.asdict, found.host)),
    }
    if isinstance(found, Survey):
        return head
    steps = list(map(profile_record, found.profile) if found.profile else map(step_record, found.steps))
    unknown = {"steps": None, "host_steps": None} if found.code_bytes is None else {}
    return {
        **head,
        "inputs": list(map(port_record, found.interface.inputs)),
        "outputs": list(map(port_record, found.interface.outputs)),
        "targets": found.targets,
        "target": found.target,
        "runs_here": found.runs_here,
        "ragged": found.interface.mask and found.interface.mask.name,
        "accuracy": found.accuracy,
        "sizes": found.sizes,
        "memory": {
            "weight_bytes": found.weight_bytes,
            "buffer_bytes": found.buffer_bytes,
            "code_bytes": found.code_bytes,
            "file_bytes": found.file_bytes,
        },
        "steps": steps,
        **unknown,
    }


def status_text(engine: Description) -> str:
    others = ", ".join(target for target in engine.targets if target != engine.target)
    text = f"The code is for {engine.target}{others and f', and also for {others}'}."
    if not engine.is_current:
        remedy = " To see its steps, run: planish build OLD -o NEW" if engine.code_bytes is None else ""
        return f"{text} Another release of planish made it, so loading rebuilds it.{remedy}"
    return text if engine.runs_here else f"{text} It is not what would run here."


def buffers_text(engine: Description) -> str:
    text = size_text(engine.buffer_bytes)
    return f"{text} or more" if engine.has_further_buffers else text


def sizes_text(engine: Description) -> str:
    listed = ", ".join(f"{name} = {size}" for name, size in engine.sizes.items())
    return f"Figures are for {listed}." if listed else ""


def say_report(report: Report) -> None:
    found = report.found
    if report.kind == "model":
        size = f" of {counted(sum(report.operators.values()), 'node')}" if report.operators else ""
        verdict = "is supported" if isinstance(found, Description) else "cannot be built"
        say(f"{report.name} is a model{size} that {verdict}")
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


def _say_build(engine: Description) -> None:
    say_ports(engine.interface.inputs, engine.interface.outputs)
    if mask := engine.interface.mask:
        say(f"  ragged: {mask.name}")
    say_accuracy(engine.accuracy)
    say("")
    say(status_text(engine))
    if engine.code_bytes is None:
        return
    say(f"  steps:  {_tally(Counter(step.name for step in engine.steps))}")
    say(f"  types:  {_tally(Counter(dtype_name(step.dtype) for step in engine.steps))}")
    memory = f"weights {size_text(engine.weight_bytes)}, buffers {buffers_text(engine)}"
    stored = f"code {size_text(engine.code_bytes)}, file {size_text(engine.file_bytes)}"
    say(f"  memory: {memory}, {stored}. {sizes_text(engine)}".rstrip())
    _say_host(engine.host)
    say("")
    say_steps(engine.steps)
