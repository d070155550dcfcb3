"""With PLANISH_DUMP naming a folder, each stage of a build writes what it made there."""

import itertools
import os
from pathlib import Path

_serial = itertools.count()


def dumping() -> bool:
    return bool(os.environ.get("PLANISH_DUMP"))


def dump(name: str, text: str) -> None:
    folder = Path(os.environ["PLANISH_DUMP"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{next(_serial):03}-{name}").write_text(text, encoding="utf-8")
