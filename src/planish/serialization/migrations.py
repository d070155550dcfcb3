"""Bringing the documents of an earlier format up to this one. They are changed as JSON, so no old class is needed.

Machine code is never migrated, since only the release that made it runs it.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from planish.ir.types import U8, Array

FORMAT = 2

Json: TypeAlias = Any
Members: TypeAlias = Mapping[str, Callable[[], Array]]


def migrated(manifest: Json, members: Members) -> tuple[Json, Members]:
    if manifest["planish"] == FORMAT:
        return manifest, members
    options, saved = _from_format_1(json.loads(members["graph.json"]().tobytes(), object_hook=_with_serial))
    document = np.frombuffer(json.dumps(saved).encode(), U8)
    arrays = {name: member for name, member in members.items() if not name.startswith("code/")}
    return {**manifest, "options": options}, {**arrays, "graph.json": lambda: document}


def _with_serial(item: Json) -> Json:
    """Give a symbol its serial number. Format 1 had it only in the name, where no input's could begin with "#"."""
    match item:
        case {"symbol": [str(name), _, _] as parts}:
            parts.append((int(name[1:]) if name[1:].isdecimal() else 0) if name.startswith("#") else None)
    return item


def _from_format_1(document: Json) -> tuple[Json, Json]:
    """The options, as far as the graph tells them, and the `SavedGraph`."""
    graph, usual_sizes = document
    fields = graph["graph"]
    accuracy, convention = fields.pop("accuracy", []), fields.setdefault("convention", None)
    unpadding = convention and convention["Convention"].get("unpadding")
    options = {
        "ragged": unpadding and unpadding["Unpadding"]["mask"],
        "precision": "auto" if accuracy else "f32",
        "tune": "quick" if fields.pop("is_tuned", True) else "off",
    }
    return options, {"SavedGraph": {"graph": graph, "usual_sizes": usual_sizes, "accuracy": accuracy}}
