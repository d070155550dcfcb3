"""A session's profile, in the form of onnxruntime's: a list of events that Chrome's trace viewer reads."""

import json
import os
import threading
import time
import weakref
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from planish.compat.exceptions import Fail
from planish.ir.program import Step
from planish.runtime.runner import StepTimes

_MOST_EVENTS = 1_000_000  # as in onnxruntime


class Trace:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._events: list[dict[str, Any]] = []
        stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")
        self.name = f"{prefix}_{stamp}.json"
        # Writes the file, once: when it is called, or else when the session or the process ends.
        self.end = weakref.finalize(self, _write, Path(self.name).absolute(), self._events)

    def add_since(self, start_ns: int, name: str) -> None:
        self._add("Session", name, start_ns, time.time_ns() - start_ns, {})

    def add_steps(self, start_ns: int, steps: Sequence[Step], times: StepTimes) -> None:
        """Lay the steps end to end. One in a loop has the sum of its calls."""
        for step, seconds, calls in zip(steps, times.seconds, times.calls):
            if calls:
                details = {"op_name": step.name, "provider": "CPUExecutionProvider", "nodes": list(step.nodes)}
                name, duration = step.nodes[0] if step.nodes else step.name, round(seconds * 1e9)
                self._add("Node", f"{name}_kernel_time", start_ns, duration, details)
                start_ns += duration

    def _add(self, category: str, name: str, start_ns: int, duration_ns: int, details: dict[str, Any]) -> None:
        if len(self._events) < _MOST_EVENTS:
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            span = {"ph": "X", "ts": (start_ns - self.start_ns) // 1000, "dur": duration_ns // 1000}
            self._events.append({"cat": category, "name": name, **place, **span, "args": details})


def _write(path: Path, events: list[dict[str, Any]]) -> None:
    try:
        path.write_text(json.dumps(events))
    except OSError as error:
        raise Fail(f"cannot write the profile {str(path)!r}: {error.strerror}.") from None
