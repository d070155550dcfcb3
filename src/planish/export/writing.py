"""An export from start to finish."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from planish.backends.cpu.runtime.tile_trial import TRIAL
from planish.backends.cpu.targets import TARGETS, WIDE_BF16, Target, find_target
from planish.cache.store import Cache
from planish.compiler import falling_back, within_limits
from planish.engine import Engine
from planish.errors import PlanishError, UnsupportedError, log
from planish.export.functions import object_file
from planish.export.header import header
from planish.export.names import check_name
from planish.export.target_code import code_for
from planish.export.weights import WeightsWriter
from planish.serialization.engine_file import EngineFile
from planish.system.atomic import replacing


@falling_back
def write(
    engine: object, folder: Path, name: str, target: str | Sequence[str] | None, system: str | None, cache: bool
) -> list[Path]:
    """Give the paths of the object, the header and the weights. No old file is replaced before all three are ready."""
    check_name(name)
    paths = [folder / f"{name}.{suffix}" for suffix in ("o", "h", "weights")]
    with within_limits():
        file = _file_of(engine)
        targets = _targets(file, target, system)
        log.info("Generating code")
        codes = [code_for(file, each.name, each, Cache.find(cache)) for each in targets]
        if TRIAL in codes[0].exports and (spare := find_target(WIDE_BF16.name, system)) not in targets:
            # An object cannot rebuild itself if its tiles fail.
            targets = _targets(file, [each.name for each in (*targets, spare)], system)
            codes.insert(targets.index(spare), code_for(file, targets[0].name, spare, Cache.find(cache)))
        text = header(name, codes[0].interface, targets)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with ExitStack() as stack:
                object_stream, header_stream, weights_stream = (stack.enter_context(replacing(path)) for path in paths)
                weights = WeightsWriter(weights_stream)
                stored = [(code, list(map(weights.add, code.weights))) for code in codes]
                log.info("Compiling the object")
                object_stream.write(object_file(name, stored, weights.finish(text), weights.size))
                header_stream.write(text.encode())
        except OSError as error:
            raise PlanishError(f"cannot write {name}'s files in {str(folder)!r}: {error.strerror}.") from None
    return paths


def _file_of(engine: object) -> EngineFile:
    if isinstance(engine, str | os.PathLike):
        file = EngineFile.open(engine)
    elif isinstance(engine, Engine):
        file = engine.file
    else:
        raise UnsupportedError(
            f"only an engine or its file can be exported, not a {type(engine).__name__}.",
            hint="planish.compile makes one of a model. A generator needs Python.",
        )
    if file.attachments:
        raise UnsupportedError("a generator cannot be exported: its tokenizer, its sampling and its cache need Python.")
    return file


def _targets(file: EngineFile, wanted: str | Sequence[str] | None, system: str | None) -> list[Target]:
    """Find the targets, best first."""
    if wanted is None and not (wanted := [name for name in file.targets if name in TARGETS]):
        raise UnsupportedError(
            f"this engine was built for {' and '.join(file.targets)}, and only code for a CPU can be exported.",
            hint="Name a kind of processor as the target.",
        )
    names: list[Any] = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
    if not names or not all(isinstance(name, str) for name in names):
        raise UnsupportedError(f"target must be a name or a list of names, not {wanted!r}.")
    found = {name: find_target(name, system) for name in names}
    if len({target.processor.architecture for target in found.values()}) > 1:
        raise UnsupportedError(
            f"one object cannot hold code for {' and '.join(found)}, which are of different architectures.",
            hint="Export once for each architecture, and name its targets.",
        )
    return [found[name] for name in TARGETS if name in found]
